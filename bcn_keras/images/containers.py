"""Parting a picture file's image data from its metadata, without decoding it.

Each format's function keeps what a decoder turns into samples. Stored digests rest on these very
bytes, so what is kept must never change.
"""

import io
import struct
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import tifffile

from bcn_keras.images import tiff

Piece = bytes | memoryview

JPEG_START = b"\xff\xd8"
# What libjpeg writes first. With it, a JPEG that has no metadata is its own image data.
PLAIN_JFIF = b"\xff\xe0\x00\x10JFIF\x00\x01\x01\x00\x00\x01\x00\x01\x00\x00"
START_OF_SCAN, END_OF_IMAGE, COMMENT, ADOBE = 0xDA, 0xD9, 0xFE, 0xEE
# Adobe's segment is not among these, since it says how the colours are coded.
JPEG_METADATA = {*range(0xE0, 0xF0), COMMENT} - {ADOBE}

PNG_START = b"\x89PNG\r\n\x1a\n"
PNG_IMAGE_CHUNKS = {b"IHDR", b"PLTE", b"tRNS", b"IDAT", b"IEND", b"acTL", b"fcTL", b"fdAT"}
WEBP_IMAGE_CHUNKS = {b"VP8 ", b"VP8L", b"ALPH", b"ANIM", b"ANMF"}
GIF_EXTENSION, GIF_FRAME_CONTROL = 0x21, 0xF9
TIFF_IMAGE_TAGS = (
    *("ImageWidth", "ImageLength", "BitsPerSample", "Compression", "PhotometricInterpretation"),
    *("FillOrder", "SamplesPerPixel", "RowsPerStrip", "MaxSampleValue", "PlanarConfiguration"),
    *("Predictor", "ColorMap", "TileWidth", "TileLength", "ExtraSamples", "SampleFormat"),
    *("JPEGTables", "YCbCrSubSampling", "GDAL_NODATA"),
)
HEIF_METADATA_ITEMS = {b"Exif", b"mime", b"uri "}


class Parted(NamedTuple):
    """A file's image data, and the metadata that may say how to turn or colour it."""

    image_data: list[Piece]
    metadata: list[Piece]


def parted(contents: bytes) -> Parted:
    """Parts a file of any format. One that is unknown or damaged is all image data."""
    try:
        if contents.startswith(JPEG_START):
            return _jpeg(contents)
        if contents.startswith(PNG_START):
            return _png(contents)
        if contents.startswith(b"RIFF") and contents[8:12] == b"WEBP":
            return _webp(contents)
        if contents.startswith((b"GIF87a", b"GIF89a")):
            return _gif(contents)
        if contents.startswith(tiff.SIGNATURES):
            return _tiff(contents)
        if contents[4:8] == b"ftyp":
            return _heif(contents)
    except (LookupError, TypeError, ValueError, struct.error):
        pass
    return Parted([contents], [])


def earlier_versions(contents: bytes) -> list[bytes]:
    """Gives what a JPEG may have been before tools added keywords, a comment or EXIF to it."""
    if not contents.startswith(JPEG_START):
        return []
    try:
        header, scans = _jpeg_segments(contents)
    except (LookupError, ValueError):
        return []
    versions = []
    for is_added in (_is_keywords, _is_comment, _is_a_tools_exif):
        kept = [segment for segment in header if not is_added(segment)]
        if kept != header:
            versions.append(b"".join([JPEG_START, *kept, scans]))
            header = kept
    return versions


def _is_keywords(segment: bytes) -> bool:
    return segment.startswith((b"http://ns.adobe.com/", b"Photoshop 3.0\0"), 4)  # XMP and IPTC.


def _is_comment(segment: bytes) -> bool:
    return segment[1] == COMMENT


def _is_a_tools_exif(segment: bytes) -> bool:
    """A camera's is far longer."""
    return segment.startswith(b"Exif\0", 4) and len(segment) < 1024


def _jpeg(contents: bytes) -> Parted:
    header, scans = _jpeg_segments(contents)
    tables = [segment for segment in header if segment[1] not in JPEG_METADATA]
    metadata: list[Piece] = [segment for segment in header if segment[1] in JPEG_METADATA]
    # Previews and a phone's video may follow the picture. NumPy searches without Python's lock.
    data = np.frombuffer(scans, np.uint8)
    markers = np.flatnonzero(data[:-1] == 0xFF)
    ends = markers[data[markers + 1] == END_OF_IMAGE]
    end = int(ends[0]) + 2 if len(ends) else len(scans)
    return Parted([JPEG_START, PLAIN_JFIF, *tables, scans[:end]], metadata)


def _jpeg_segments(contents: bytes) -> tuple[list[bytes], memoryview]:
    """Gives the segments before the first scan, and all from there on."""
    segments, at = list[bytes](), len(JPEG_START)
    while True:
        at = contents.index(0xFF, at)  # Decoders pass over stray bytes and padding too.
        marker = contents[at + 1]
        if marker == START_OF_SCAN:
            return segments, memoryview(contents)[at:]
        if marker in (0x00, 0xFF):
            at += 1
            continue
        end = at + 2 + int.from_bytes(contents[at + 2 : at + 4])
        segments.append(contents[at:end])
        at = end


def _png(contents: bytes) -> Parted:
    parts, at, kind = Parted([PNG_START], []), len(PNG_START), b""
    while kind != b"IEND":
        length, kind = struct.unpack_from(">I4s", contents, at)
        chunk = memoryview(contents)[at : at + 12 + length]
        (parts.image_data if kind in PNG_IMAGE_CHUNKS else parts.metadata).append(chunk)
        at += len(chunk)
    return parts


def _webp(contents: bytes) -> Parted:
    chunks, metadata, at = list[Piece](), list[Piece](), 12
    while at < 8 + int.from_bytes(contents[4:8], "little"):
        kind, length = struct.unpack_from("<4sI", contents, at)
        chunk = memoryview(contents)[at : at + 8 + length + length % 2]
        (chunks if kind in WEBP_IMAGE_CHUNKS else metadata).append(chunk)
        at += len(chunk)
    header = struct.pack("<4sI4s", b"RIFF", 4 + sum(map(len, chunks)), b"WEBP")
    return Parted([header, *chunks], metadata)


def _gif(contents: bytes) -> Parted:
    """Keeps the first frame, which is all that is ever decoded."""

    def palette_size(flags: int) -> int:
        return 3 * 2 ** (flags % 8 + 1) if flags & 0x80 else 0

    def after_blocks(at: int) -> int:
        while contents[at]:
            at += 1 + contents[at]
        return at + 1

    at = 13 + palette_size(contents[10])
    pieces: list[Piece] = [contents[6:at]]
    while contents[at] == GIF_EXTENSION:
        end = after_blocks(at + 2)
        if contents[at + 1] == GIF_FRAME_CONTROL:
            pieces.append(contents[at:end])
        at = end
    pieces.append(contents[at : after_blocks(at + 11 + palette_size(contents[at + 9]))])
    return Parted(pieces, [])


def _tiff(contents: bytes) -> Parted:
    """Keeps the first page. Its orientation and profile are tags like those of its layout."""
    with tifffile.TiffFile(io.BytesIO(contents)) as file:
        page = file.pages.first
        pieces: list[Piece] = [contents[:2], b"%d" % page.tags.valueof("Orientation", 1)]
        for name in (*TIFF_IMAGE_TAGS, "InterColorProfile"):
            if tag := page.tags.get(name):
                pieces += [name.encode(), _slice(contents, tag.valueoffset, tag.valuebytecount)]
        for start, length in zip(page.dataoffsets, page.databytecounts, strict=True):
            pieces.append(_slice(contents, start, length))
    return Parted(_no_larger_than(contents, pieces), [])


def _heif(contents: bytes) -> Parted:
    """Keeps a HEIC's or AVIF's coded items, and their properties, such as a turn or a profile."""
    boxes = dict(_boxes(dict(_boxes(memoryview(contents)))[b"meta"][4:]))
    listing = boxes[b"iinf"]
    kinds = {}
    for _, entry in _boxes(listing[8 if listing[0] else 6 :]):
        number, _, kind = struct.unpack_from(">HH4s" if entry[0] == 2 else ">IH4s", entry, 4)
        kinds[number] = kind
    pieces: list[Piece] = [boxes[b"iprp"]]
    for number, is_in_meta, start, length in sorted(_extents(boxes[b"iloc"]), key=lambda x: x[0]):
        if kinds[number] not in HEIF_METADATA_ITEMS:
            pieces.append(_slice(boxes[b"idat"] if is_in_meta else contents, start, length))
    return Parted(_no_larger_than(contents, pieces), [])


def _boxes(data: memoryview) -> Iterator[tuple[bytes, memoryview]]:
    """Gives the type and contents of each box of an ISO media file."""
    at = 0
    while at + 8 <= len(data):
        size, kind = struct.unpack_from(">I4s", data, at)
        header = 8
        if size == 1:
            size, header = int.from_bytes(data[at + 8 : at + 16]), 16
        size = max(size or len(data) - at, header)
        yield kind, data[at + header : at + size]
        at += size


def _extents(locations: memoryview) -> Iterator[tuple[int, bool, int, int]]:
    """Reads an `iloc` box: each extent's item, whether `idat` holds it, its start and length."""
    stream = io.BytesIO(locations)

    def read(size: int) -> int:
        if len(field := stream.read(size)) < size:
            raise ValueError("The list of items is cut off.")
        return int.from_bytes(field)

    version = read(4) >> 24
    offset_size, length_size = divmod(read(1), 16)
    base_size, index_size = divmod(read(1), 16)
    number_size = 4 if version == 2 else 2
    for _ in range(read(number_size)):
        number = read(number_size)
        is_in_meta = version > 0 and read(2) % 16 == 1
        read(2)  # The file that holds it, which is this one.
        base = read(base_size)
        for _ in range(read(2)):
            read(index_size if version else 0)
            start, length = base + read(offset_size), read(length_size)
            if not length:
                raise ValueError("An item has no stated length.")
            yield number, is_in_meta, start, length


def _slice(data: Piece, start: int, length: int) -> memoryview:
    return memoryview(data)[start : start + length]


def _no_larger_than(contents: bytes, pieces: list[Piece]) -> list[Piece]:
    """A damaged file may list the same bytes so often that hashing them would take hours."""
    if sum(map(len, pieces)) > 2 * len(contents) + 1024:
        raise ValueError("The pieces overlap.")
    return pieces
