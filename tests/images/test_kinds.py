"""Unusual pictures give the pixels that a viewer shows."""

import io
import struct

import imagecodecs
import numpy as np
import pytest
import tifffile
from PIL import Image, ImageCms

from bcn_keras.images.decoding import UnreadableError, decode
from bcn_keras.images.depth import Extent, range_for

RGB = np.random.default_rng(0).integers(0, 256, (24, 40, 3), np.uint8)
RGB[0, :2] = [[0], [255]]
GREY = RGB[..., 0]


def shown(contents, value_range=None):
    return np.asarray(decode(contents, value_range).picture, int)


def problem(contents):
    try:
        decode(contents)
    except UnreadableError as error:
        return str(error)
    return ""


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
def test_a_sensors_bits_in_a_16_bit_file(pixels, bits):
    png = imagecodecs.png_encode(deep(pixels, bits))
    assert_shows(shown(png), pixels)
    assert_shows(shown(tiff(deep(pixels, bits), compression="lzw", byteorder=">")), pixels)
    assert bool(decode(png).note) == (bits < 16)


def test_a_deep_picture_with_transparency():
    samples = np.uint16([[[4095, 0, 0, 65535], [0, 0, 0, 0]]])
    png = imagecodecs.png_encode(samples)
    for pixels in (shown(png), shown(tiff(samples, extrasamples=["unassalpha"]))):
        assert_shows(pixels, [[[255, 0, 0], [255, 255, 255]]])


@pytest.mark.parametrize("options", [{"bitspersample": 12}, {"extratags": [(281, "H", 1, 4095)]}])
def test_a_declared_depth_is_no_guess(options):
    assert_shows(shown(tiff(deep(GREY // 5, 12), **options)), GREY // 5)
    assert decode(tiff(deep(GREY // 5, 12), **options), (0, 9)).extent is None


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
def test_kinds_of_tiff(samples, options, expected):
    assert_shows(shown(tiff(samples, **options)), expected, 1)


@pytest.mark.parametrize("compression", [None, "lzw", "zlib", "packbits", "jpeg"])
def test_a_truncated_tiff_is_refused(compression):
    contents = tiff(RGB, compression=compression, rowsperstrip=16)
    assert not problem(contents)
    assert all(problem(contents[:end]) for end in (6, 100, -500, -100))


def test_a_tiff_past_the_limit_is_refused_unread():
    sides = [struct.pack("<HHII", tag, 4, 1, side) for tag, side in ((256, 40), (257, 24))]
    contents = tiff(GREY, metadata=None)
    for side in sides:
        contents = contents.replace(side, side[:8] + struct.pack("<I", 20_000))
    assert "exceeds limit" in problem(contents)


def srgb_profile():
    return ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()


def swapped_profile():
    """The first channel is blue, and the last red."""
    return (
        srgb_profile().replace(b"rXYZ", b"?XYZ").replace(b"bXYZ", b"rXYZ").replace(b"?XYZ", b"bXYZ")
    )


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF", "AVIF"])
def test_a_colour_profile_is_applied(kind):
    exif = Image.Exif()
    exif[0x0112] = 6
    picture = Image.new("RGB", (64, 32), (200, 90, 30))
    contents = saved(picture, kind, icc_profile=swapped_profile(), exif=exif.tobytes(), quality=95)
    assert_shows(shown(contents), np.full((64, 32, 3), (30, 90, 200)), 3)


@pytest.mark.parametrize("mode", ["RGBA", "P"])
def test_a_profile_keeps_transparency(mode):
    picture = Image.fromarray(np.uint8([[[200, 90, 30, 255], [0, 0, 0, 0]]])).convert(mode)
    contents = saved(picture, "PNG", icc_profile=swapped_profile())
    assert_shows(shown(contents), [[[30, 90, 200], [255, 255, 255]]], 1)


def test_a_grey_profile():
    linear = imagecodecs.cms_profile("gray", gamma=1.0)
    assert_shows(shown(saved(Image.new("L", (1, 1), 55), "PNG", icc_profile=linear)), [[128]], 1)


@pytest.mark.parametrize("profile", [srgb_profile(), b"damaged", imagecodecs.cms_profile("gray")])
def test_a_profile_that_changes_nothing(profile):
    assert_shows(shown(saved(Image.fromarray(RGB), "PNG", icc_profile=profile)), RGB)


@pytest.mark.parametrize("options", [{}, {"progressive": True}, {"restart_marker_blocks": 1}])
def test_a_jpeg_may_lack_its_end_marker_but_no_more(options):
    whole = saved(Image.fromarray(RGB), "JPEG", **options)
    for cut in (1, 2):
        assert_shows(shown(whole[:-cut]), shown(whole))
    ends = [-20, -200, 300, *([whole.rindex(b"\xff\xd0")] if b"\xff\xd0" in whole else [])]
    assert all(problem(whole[:end]) for end in ends)


@pytest.mark.parametrize(
    ("brightest", "expected"),
    [
        ([np.uint16(2040), np.uint16(2060)], (0, 4095)),
        ([np.uint16(200), np.float32(0.5)], (0, 255)),
        ([np.float32(0.2), np.float32(0.5)], (0, 1)),
        ([np.float32(0.5), np.float32(300.5)], (0, 300.5)),
        ([np.int16(-5), np.int16(900)], (-5, 900)),
    ],
)
def test_a_data_set_has_one_range(brightest, expected):
    assert range_for([Extent.of(np.array([0, x], x.dtype)) for x in brightest]) == expected


@pytest.mark.parametrize("brightest", [2040, 2060])
def test_in_that_range_a_value_shows_alike_whatever_is_beside_it(brightest):
    samples = np.uint16([[1000, brightest]])
    stated = tiff(samples, extratags=[(281, "H", 1, brightest)])
    png, pillow = imagecodecs.png_encode(samples), Image.fromarray(samples)
    for form in (png, stated, tiff(np.float32(samples)), pillow, samples[..., None]):
        decoded = decode(form, (0, 4095))
        assert (decoded.picture.getpixel((0, 0)), decoded.note) == ((62, 62, 62), "")


def test_transparency_is_laid_on_white_and_the_callers_picture_stays():
    picture = Image.fromarray(np.uint8([[[0, 0, 0, 0], [0, 100, 200, 128], [9, 9, 9, 255]]]))
    assert shown(picture).tolist() == [[[255] * 3, [127, 177, 227], [9] * 3]]
    assert picture.mode == "RGBA"


def test_only_a_glance_decodes_a_large_jpeg_at_a_smaller_scale():
    contents = saved(Image.fromarray(RGB).resize((1600, 1200)), "JPEG")
    assert [decode(contents, min_side=side).picture.height for side in (150, 151, 0)] == [
        150,
        300,
        1200,
    ]


@pytest.mark.parametrize(
    "contents",
    [
        tiff(deep(RGB, 12)),
        tiff(deep(GREY, 16), photometric="miniswhite"),
        imagecodecs.png_encode(deep(RGB, 12)),
    ],
    ids=["colour TIFF", "inverted TIFF", "colour PNG"],
)
def test_a_deep_pil_picture_is_its_file_or_says_that_it_may_not_be(contents):
    picture = Image.open(io.BytesIO(contents))
    assert decode(picture, (0, 4095)) == decode(contents, (0, 4095))
    picture.load()
    assert "give its path" in decode(picture, (0, 4095)).note
