"""A picture stays the same picture when only its metadata changes, unless that turns it."""

import hashlib
import io

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import ExifTags, Image, PngImagePlugin

from bcn_keras.images.decoding import UnreadableError, decode
from bcn_keras.images.digests import file_digests, picture_digest

KINDS = ["jpeg", "png", "webp", "tiff", "gif", "avif"]
XMP = b'<x:xmpmeta xmlns:x="adobe:ns:meta/">heron</x:xmpmeta>'


def saved(kind, seed=0, artist=None, orientation=None, xmp=None):
    pixels = np.random.default_rng(seed).integers(0, 256, (16, 24, 3), np.uint8)
    exif, text, options = Image.Exif(), PngImagePlugin.PngInfo(), {}
    if artist:
        exif[ExifTags.Base.Artist] = artist
        options["comment"] = artist.encode()
    if orientation:
        exif[ExifTags.Base.Orientation] = orientation
    if xmp:
        text.add_itxt("XML:com.adobe.xmp", xmp)
        options |= {"xmp": xmp, "pnginfo": text}
    if exif:
        options["exif"] = exif
    Image.fromarray(pixels).save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


@pytest.mark.parametrize("kind", KINDS)
def test_metadata_changes_the_file_and_not_the_digest(kind):
    files = [saved(kind), saved(kind, artist="Ada"), saved(kind, 0, "Someone else", 1, XMP)]
    assert len(set(files)) == 3
    assert len(set(map(picture_digest, files))) == 1
    assert picture_digest(saved(kind, seed=1)) != picture_digest(files[0])


@pytest.mark.parametrize("kind", sorted({*KINDS} - {"gif"}))
def test_each_turn_is_another_picture(kind):
    digests = [picture_digest(saved(kind, orientation=turn)) for turn in range(1, 9)]
    assert len(set(digests)) == 8
    assert picture_digest(saved(kind, artist="Ada", orientation=6)) == digests[5]


@pytest.mark.parametrize("kind", ["jpeg", "png", "webp"])
def test_a_file_with_no_metadata_keeps_the_digest_of_format_3(kind):
    assert picture_digest(saved(kind)) == hashlib.sha256(saved(kind)).hexdigest()[:32]


def test_a_tagged_jpeg_is_known_by_the_hash_of_its_file_before():
    before, after = saved("jpeg", artist="Ada"), saved("jpeg", artist="Ada", xmp=XMP)
    assert hashlib.sha256(before).hexdigest()[:32] in file_digests(after)
    plain = hashlib.sha256(saved("jpeg")).hexdigest()[:32]
    assert plain in file_digests(after)
    assert plain not in file_digests(saved("jpeg", orientation=6))


@given(st.sampled_from(KINDS), st.integers(0, 2000), st.binary(max_size=8), st.booleans())
def test_a_damaged_file_has_a_digest_too(kind, place, noise, is_cut):
    whole = saved(kind, artist="Ada", orientation=6)
    damaged = whole[:place] + noise + (b"" if is_cut else whole[place + len(noise) :])
    assert len(picture_digest(damaged)) == 32
    assert file_digests(damaged)[0] == hashlib.sha256(damaged).hexdigest()[:32]


def test_real_files_of_one_digest_decode_alike(real_data):
    seen = {}
    files = [file for file in (real_data / "formats").rglob("*") if file.is_file()]
    for file in files:
        contents = file.read_bytes()
        try:
            pixels = np.asarray(decode(contents).picture).tobytes()
        except UnreadableError:
            continue
        assert seen.setdefault(picture_digest(contents), pixels) == pixels, file
    assert len(seen) > 50
