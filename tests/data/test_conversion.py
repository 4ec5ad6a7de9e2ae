"""Unusual pictures give the pixels that a viewer shows."""

import contextlib
import hashlib
import io
import struct
from pathlib import Path

import imagecodecs
import numpy as np
import pytest
import tensorflow as tf
import tifffile
from PIL import Image, ImageCms

from bcn_keras.data import known_good
from bcn_keras.data.checking import check_files
from bcn_keras.data.decoding import decode

full_size = tf.function(lambda c: decode(c, 10**5), [tf.TensorSpec((), tf.string)], autograph=False)
RGB = np.random.default_rng(0).integers(0, 256, (24, 40, 3), np.uint8)
RGB[0, :2] = [[0], [255]]
GREY = RGB[..., 0]
WARNING = "do not say which value is white"


@pytest.fixture
def check(tmp_path):
    def run(contents):
        path = tmp_path / f"{hashlib.sha256(contents).hexdigest()}.picture"
        if not path.exists():
            path.write_bytes(contents)
        [checked] = check_files([str(path)], tmp_path)
        return checked

    return run


@pytest.fixture
def shown(check):
    def run(contents):
        checked = check(contents)
        assert not checked.problem
        return full_size(Path(checked.file).read_bytes()).numpy().astype(int)

    return run


def assert_shows(actual, expected, tolerance=0):
    expected = np.broadcast_to(np.atleast_3d(expected), (*np.shape(expected)[:2], 3))
    np.testing.assert_allclose(actual, expected, atol=tolerance)


def tiff(samples, **options):
    tifffile.imwrite(buffer := io.BytesIO(), samples, **options)
    return buffer.getvalue()


def saved(picture, kind, **options):
    picture.save(buffer := io.BytesIO(), kind, **options)
    return buffer.getvalue()


def deep(pixels, bits):
    return (pixels / 255 * (2**bits - 1)).round().astype(np.uint16)


@pytest.mark.parametrize("bits", [8, 10, 11, 12, 14, 16])
@pytest.mark.parametrize("pixels", [GREY, RGB], ids=["grey", "colour"])
def test_a_sensors_bits_in_a_16_bit_file(shown, caplog, pixels, bits):
    png = imagecodecs.png_encode(deep(pixels, bits))
    assert_shows(shown(png), pixels)
    assert_shows(full_size(png), pixels)  # As the exported model sees it.
    assert_shows(shown(tiff(deep(pixels, bits), compression="lzw", byteorder=">")), pixels)
    assert caplog.text.count(WARNING) == (0 if bits == 16 else 2)


def test_a_deep_picture_with_transparency(shown):
    samples = np.uint16([[[4095, 0, 0, 65535], [0, 0, 0, 0]]])
    png = imagecodecs.png_encode(samples)
    for pixels in (shown(png), full_size(png), shown(tiff(samples, extrasamples=["unassalpha"]))):
        assert_shows(pixels, [[[255, 0, 0], [255, 255, 255]]])


@pytest.mark.parametrize("options", [{"bitspersample": 12}, {"extratags": [(281, "H", 1, 4095)]}])
def test_a_declared_depth_is_no_guess(shown, caplog, options):
    assert_shows(shown(tiff(deep(GREY // 5, 12), **options)), GREY // 5)
    assert WARNING not in caplog.text


@pytest.mark.parametrize(
    ("samples", "options", "expected"),
    [
        (np.float32(GREY / 510), {}, GREY / 2),
        (np.float16(RGB / 255), {"photometric": "rgb"}, RGB),
        (np.float32(GREY // 2), {}, GREY // 2),
        (GREY / 10 + 290.05, {}, GREY),
        (np.int16(GREY) * 8 - 1000, {}, GREY),
        (np.uint32(GREY) << 20, {}, GREY),
        (np.float32([[np.nan, 0.2, np.inf, -np.inf]]), {}, [[0, 51, 255, 0]]),
        (np.float32([[np.nan, np.nan]]), {}, [[0, 0]]),
        (np.float32([[-9999, 0.2]]), {"extratags": [(42113, "s", 0, "-9999")]}, [[0, 51]]),
        (255 - GREY, {"photometric": "miniswhite"}, GREY),
        (deep(255 - GREY, 16), {"photometric": "miniswhite"}, GREY),
        (deep(255 - GREY, 12), {"photometric": "miniswhite"}, GREY),
        (GREY < 128, {"photometric": "miniswhite"}, 255 * (GREY >= 128)),
        (np.moveaxis(RGB, -1, 0), {"photometric": "rgb", "planarconfig": "separate"}, RGB),
        (deep(RGB, 16).T, {"photometric": "rgb", "planarconfig": "separate"}, RGB.swapaxes(0, 1)),
        (RGB, {"tile": (16, 16), "compression": "zlib", "bigtiff": True}, RGB),
        (np.stack([GREY, 255 - GREY]), {}, GREY),
        (deep(GREY, 16), {"extratags": [(274, "H", 1, 6)]}, np.rot90(GREY, -1)),
        (np.uint8([[[64, 0, 0, 128]]]), {"extrasamples": ["assocalpha"]}, [[[191, 127, 127]]]),
        (np.uint8([[[64, 0, 0, 0]]]), {"extrasamples": ["unspecified"]}, [[[64, 0, 0]]]),
        (np.uint8([[[0, 0], [9, 255]]]), {"extrasamples": ["unassalpha"]}, [[255, 9]]),
        (np.uint8([[[255, 0, 0, 0]]]), {"photometric": "separated"}, [[[0, 255, 255]]]),
    ],
)
def test_kinds_of_tiff(shown, samples, options, expected):
    assert_shows(shown(tiff(samples, **options)), expected, 1)


@pytest.mark.parametrize("compression", [None, "lzw", "zlib", "packbits", "jpeg"])
def test_a_truncated_tiff_is_refused(check, compression):
    contents = tiff(RGB, compression=compression, rowsperstrip=16)
    assert not check(contents).problem
    assert all(check(contents[:end]).problem for end in (6, 100, -500, -100))


def test_a_tiff_past_the_limit_is_refused_unread(check):
    sides = [struct.pack("<HHII", tag, 4, 1, side) for tag, side in ((256, 40), (257, 24))]
    contents = tiff(GREY, metadata=None)
    for side in sides:
        contents = contents.replace(side, side[:8] + struct.pack("<I", 20_000))
    assert "exceeds limit" in check(contents).problem


def srgb_profile():
    return ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()


def swapped_profile():
    """The first channel is blue, and the last red."""
    return (
        srgb_profile().replace(b"rXYZ", b"?XYZ").replace(b"bXYZ", b"rXYZ").replace(b"?XYZ", b"bXYZ")
    )


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF", "HEIF", "AVIF"])
def test_a_colour_profile_is_applied(shown, kind):
    exif = Image.Exif()
    exif[0x0112] = 6
    picture = Image.new("RGB", (64, 32), (200, 90, 30))
    contents = saved(picture, kind, icc_profile=swapped_profile(), exif=exif.tobytes(), quality=95)
    assert_shows(shown(contents), np.full((64, 32, 3), (30, 90, 200)), 3)


@pytest.mark.parametrize("mode", ["RGBA", "P"])
def test_a_profile_keeps_transparency(shown, mode):
    picture = Image.fromarray(np.uint8([[[200, 90, 30, 255], [0, 0, 0, 0]]])).convert(mode)
    contents = saved(picture, "PNG", icc_profile=swapped_profile())
    assert_shows(shown(contents), [[[30, 90, 200], [255, 255, 255]]], 1)


def test_a_grey_profile(shown):
    linear = imagecodecs.cms_profile("gray", gamma=1.0)
    assert_shows(shown(saved(Image.new("L", (1, 1), 55), "PNG", icc_profile=linear)), [[128]], 1)


@pytest.mark.parametrize("profile", [srgb_profile(), b"damaged", imagecodecs.cms_profile("gray")])
def test_a_profile_that_changes_nothing_costs_no_copy(check, profile):
    checked = check(saved(Image.fromarray(RGB), "JPEG", icc_profile=profile))
    assert checked.file.endswith(".picture")


@pytest.mark.parametrize("options", [{}, {"progressive": True}, {"restart_marker_blocks": 1}])
def test_a_jpeg_may_lack_its_end_marker_but_no_more(check, shown, options):
    whole = saved(Image.fromarray(RGB), "JPEG", **options)
    for cut in (1, 2):
        assert_shows(shown(whole[:-cut]), shown(whole))
    ends = [-20, -200, 300, *([whole.rindex(b"\xff\xd0")] if b"\xff\xd0" in whole else [])]
    assert all(check(whole[:end]).problem for end in ends)


def test_a_guess_is_named_again_when_its_copy_is_reused(check, caplog):
    assert check(tiff(deep(GREY, 12))) == check(tiff(deep(GREY, 12)))
    assert caplog.text.count(WARNING) == 2


def test_what_an_older_version_cached_is_not_trusted(tmp_path, monkeypatch):
    path = tmp_path / "a.png"
    path.write_bytes(imagecodecs.png_encode(deep(GREY, 12)))
    old_digest = hashlib.sha256(path.read_bytes()).hexdigest()[:32]
    with monkeypatch.context() as patch:
        patch.setattr(known_good, "VERSION", known_good.VERSION - 1)
        with contextlib.closing(known_good.KnownGood(tmp_path)) as known:
            known.add([(known_good.stamp(str(path)), old_digest, "")])
    [checked] = check_files([str(path)], tmp_path)
    # Features go by the copy's name, and a run's fingerprint by the user's own bytes.
    assert (
        Path(checked.file).name[:32]
        == hashlib.sha256(Path(checked.file).read_bytes()).hexdigest()[:32]
    )
    assert checked.digest == old_digest
