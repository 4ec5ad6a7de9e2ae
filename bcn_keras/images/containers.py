"""Separates a picture file's image data from its metadata, without decoding it.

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
START_OF_SCAN = 0xDA
END_OF_IMAGE = 0xD9
COMMENT = 0xFE
ADOBE = 0xEE
# Adobe's segment is not among these, since it says how the colours are coded.
JPEG_METADATA = {*range(0xE0, 0xF0), COMMENT} - {ADOBE}

PNG_START = b"\x89PNG\r\n\x1a\n"
PNG_IMAGE_CHUNKS = {b"IHDR", b"PLTE", b"tRNS", b"IDAT", b"IEND", b"acTL", b"fcTL", b"fdAT"}
WEBP_IMAGE_CHUNKS = {b"VP8 ", b"VP8L", b"ALPH", b"ANIM", b"ANMF"}
GIF_EXTENSION = 0x21
GIF_FRAME_CONTROL = 0xF9
TIFF_IMAGE_TAGS = (
    *("ImageWidth", "ImageLength", "BitsPerSample", "Compression", "PhotometricInterpretation"),
    *("FillOrder", "SamplesPerPixel", "RowsPerStrip", "MaxSampleValue", "PlanarConfiguration"),
    *("Predictor", "ColorMap", "TileWidth", "TileLength", "ExtraSamples", "SampleFormat"),
    *("JPEGTables", "YCbCrSubSampling", "GDAL_NODATA"),
)
HEIF_METADATA_ITEMS = {b"Exif", b"mime", b"uri "}


class FileParts(NamedTuple):
    """A file's image data, and the metadata that may say how to turn or colour it."""

    image_data: list[Piece]
    metadata: list[Piece]


def split_file(contents: bytes) -> FileParts:
    """Separates image data from metadata. An unknown or damaged file is all image data."""
    try:
        if contents.startswith(JPEG_START):
            return _split_jpeg(contents)
        if contents.startswith(PNG_START):
            return _split_png(contents)
        if contents.startswith(b"RIFF") and contents[8:12] == b"WEBP":
            return _split_webp(contents)
        if contents.startswith((b"GIF87a", b"GIF89a")):
            return _split_gif(contents)
        if contents.startswith(tiff.SIGNATURES):
            return _split_tiff(contents)
        if contents[4:8] == b"ftyp":
            return _split_heif(contents)
    except (LookupError, TypeError, ValueError, struct.error):
        pass
    return FileParts([contents], [])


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
    """Returns whether a segment is EXIF that a tool has added. A camera's is far longer."""
    return segment.startswith(b"Exif\0", 4) and len(segment) < 1024


def _split_jpeg(contents: bytes) -> FileParts:
    """Keeps a JPEG's tables and scans, up to its first end marker."""
    header, scans = _jpeg_segments(contents)
    tables = [segment for segment in header if segment[1] not in JPEG_METADATA]
    metadata: list[Piece] = [segment for segment in header if segment[1] in JPEG_METADATA]
    # Previews and a phone's video may follow the picture. NumPy searches without Python's lock.
    data = np.frombuffer(scans, np.uint8)
    markers = np.flatnonzero(data[:-1] == 0xFF)
    ends = markers[data[markers + 1] == END_OF_IMAGE]
    end = int(ends[0]) + 2 if len(ends) else len(scans)
    return FileParts([JPEG_START, PLAIN_JFIF, *tables, scans[:end]], metadata)


def _jpeg_segments(contents: bytes) -> tuple[list[bytes], memoryview]:
    """Gives the segments before the first scan, and all from there on."""
    segments: list[bytes] = []
    offset = len(JPEG_START)
    while True:
        offset = contents.index(0xFF, offset)  # Decoders pass over stray bytes and padding too.
        marker = contents[offset + 1]
        if marker == START_OF_SCAN:
            return segments, memoryview(contents)[offset:]
        if marker in (0x00, 0xFF):
            offset += 1
            continue
        end = offset + 2 + int.from_bytes(contents[offset + 2 : offset + 4])
        segments.append(contents[offset:end])
        offset = end


def _split_png(contents: bytes) -> FileParts:
    """Sorts a PNG's chunks into image data and metadata."""
    image_data: list[Piece] = [PNG_START]
    metadata: list[Piece] = []
    offset = len(PNG_START)
    kind = b""
    while kind != b"IEND":
        length, kind = struct.unpack_from(">I4s", contents, offset)
        chunk = memoryview(contents)[offset : offset + 12 + length]  # With length, type and CRC.
        if kind in PNG_IMAGE_CHUNKS:
            image_data.append(chunk)
        else:
            metadata.append(chunk)
        offset += len(chunk)
    return FileParts(image_data, metadata)


def _split_webp(contents: bytes) -> FileParts:
    """Sorts a WebP's chunks, and gives the image data the header of a file without metadata."""
    image_data: list[Piece] = []
    metadata: list[Piece] = []
    offset = 12  # After "RIFF", the size and "WEBP".
    end = 8 + int.from_bytes(contents[4:8], "little")
    while offset < end:
        kind, length = struct.unpack_from("<4sI", contents, offset)
        padded_length = length + length % 2
        chunk = memoryview(contents)[offset : offset + 8 + padded_length]
        if kind in WEBP_IMAGE_CHUNKS:
            image_data.append(chunk)
        else:
            metadata.append(chunk)
        offset += len(chunk)
    header = struct.pack("<4sI4s", b"RIFF", 4 + sum(map(len, image_data)), b"WEBP")
    return FileParts([header, *image_data], metadata)


def _split_gif(contents: bytes) -> FileParts:
    """Keeps the first frame, which is all that is ever decoded."""

    def palette_size(flags: int) -> int:
        return 3 * 2 ** (flags % 8 + 1) if flags & 0x80 else 0

    def after_blocks(offset: int) -> int:
        while contents[offset]:
            offset += 1 + contents[offset]
        return offset + 1

    offset = 13 + palette_size(contents[10])
    pieces: list[Piece] = [contents[6:offset]]
    while contents[offset] == GIF_EXTENSION:
        end = after_blocks(offset + 2)
        if contents[offset + 1] == GIF_FRAME_CONTROL:
            pieces.append(contents[offset:end])
        offset = end
    # The frame's descriptor, its own palette and the LZW code size stand before its blocks.
    first_block = offset + 11 + palette_size(contents[offset + 9])
    pieces.append(contents[offset : after_blocks(first_block)])
    return FileParts(pieces, [])


def _split_tiff(contents: bytes) -> FileParts:
    """Keeps the first page. Its orientation and profile are tags like those of its layout."""
    with tifffile.TiffFile(io.BytesIO(contents)) as file:
        page = file.pages.first
        pieces: list[Piece] = [contents[:2], b"%d" % page.tags.valueof("Orientation", 1)]
        for name in (*TIFF_IMAGE_TAGS, "InterColorProfile"):
            tag = page.tags.get(name)
            if tag:
                pieces += [name.encode(), _slice(contents, tag.valueoffset, tag.valuebytecount)]
        for start, length in zip(page.dataoffsets, page.databytecounts, strict=True):
            pieces.append(_slice(contents, start, length))
    return FileParts(_checked_for_overlap(contents, pieces), [])


def _split_heif(contents: bytes) -> FileParts:
    """Keeps a HEIC's or AVIF's coded items, and their properties, such as a turn or a profile."""
    meta = dict(_iso_boxes(memoryview(contents)))[b"meta"]
    boxes = dict(_iso_boxes(meta[4:]))  # After its version and flags.
    item_types = _item_types(boxes[b"iinf"])
    pieces: list[Piece] = [boxes[b"iprp"]]
    for extent in sorted(_item_extents(boxes[b"iloc"]), key=lambda extent: extent.item):
        if item_types[extent.item] not in HEIF_METADATA_ITEMS:
            source = boxes[b"idat"] if extent.is_in_idat else contents
            pieces.append(_slice(source, extent.start, extent.length))
    return FileParts(_checked_for_overlap(contents, pieces), [])


def _item_types(item_info: memoryview) -> dict[int, bytes]:
    """Reads an `iinf` box, which gives the type of each item by its number."""
    version = item_info[0]
    first_entry = 8 if version else 6
    types = {}
    for _, entry in _iso_boxes(item_info[first_entry:]):
        layout = ">HH4s" if entry[0] == 2 else ">IH4s"
        item, _, kind = struct.unpack_from(layout, entry, 4)
        types[item] = kind
    return types


def _iso_boxes(data: memoryview) -> Iterator[tuple[bytes, memoryview]]:
    """Yields the type and contents of each box of an ISO media file."""
    offset = 0
    while offset + 8 <= len(data):
        size, kind = struct.unpack_from(">I4s", data, offset)
        header_size = 8
        if size == 1:  # The real size follows, in 64 bits.
            size = int.from_bytes(data[offset + 8 : offset + 16])
            header_size = 16
        if size == 0:  # The box runs to the end.
            size = len(data) - offset
        size = max(size, header_size)
        yield kind, data[offset + header_size : offset + size]
        offset += size


class _ItemExtent(NamedTuple):
    """A run of bytes of one HEIF item. It lies in the `idat` box, or else in the file itself."""

    item: int
    is_in_idat: bool
    start: int
    length: int


def _item_extents(locations: memoryview) -> Iterator[_ItemExtent]:
    """Reads an `iloc` box, which says where the bytes of each item lie."""
    stream = io.BytesIO(locations)

    def read(size: int) -> int:
        field = stream.read(size)
        if len(field) < size:
            raise ValueError("The list of items is cut off.")
        return int.from_bytes(field)

    version = read(4) >> 24
    offset_size, length_size = divmod(read(1), 16)
    base_size, index_size = divmod(read(1), 16)
    number_size = 4 if version == 2 else 2
    item_count = read(number_size)
    for _ in range(item_count):
        item = read(number_size)
        construction_method = read(2) % 16 if version > 0 else 0
        read(2)  # The file that holds it, which is this one.
        base = read(base_size)
        extent_count = read(2)
        for _ in range(extent_count):
            if version > 0:
                read(index_size)
            start = base + read(offset_size)
            length = read(length_size)
            if not length:
                raise ValueError("An item has no stated length.")
            yield _ItemExtent(item, is_in_idat=construction_method == 1, start=start, length=length)


def _slice(data: Piece, start: int, length: int) -> memoryview:
    return memoryview(data)[start : start + length]


def _checked_for_overlap(contents: bytes, pieces: list[Piece]) -> list[Piece]:
    """Returns the `pieces`, or raises `ValueError` if they are far larger than their file.

    A damaged file may list the same bytes so often that hashing them would take hours.
    """
    if sum(map(len, pieces)) > 2 * len(contents) + 1024:
        raise ValueError("The pieces overlap.")
    return pieces
