"""The SavedModel's decoder gives Pillow's pixels, or says that it does not."""

import contextlib
import functools
import io

import imagecodecs
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageCms

from bcn_keras.export import decoding
from bcn_keras.export.decoding import decode_in_graph
from bcn_keras.images.decoding import decode
from bcn_keras.images.depth import GUESSED_RANGE
from bcn_keras.images.framing import PictureSpec, framed
from bcn_keras.images.graph_framing import frame_in_graph
from bcn_keras.readers.walk import find_pictures

NOISE = Image.fromarray(np.random.default_rng(0).integers(0, 256, (24, 40, 3), np.uint8))


@functools.cache
def traced(value_range):
    signature = [tf.TensorSpec((), tf.string)]
    return tf.function(lambda x: decode_in_graph(x, value_range), signature, autograph=False)


def in_graph(contents, value_range=None):
    pixels, note = traced(value_range)(contents)
    return pixels.numpy().astype(int), note.numpy().decode()


def encoded(picture, kind="PNG", **options):
    picture.save(buffer := io.BytesIO(), kind, **options)
    return buffer.getvalue()


@pytest.mark.parametrize("framing", ["crop", "stretch", "pad"])
@pytest.mark.parametrize("resampling", ["bilinear", "bicubic", "lanczos"])
@given(st.integers(1, 150), st.integers(1, 150), st.sampled_from([1.0, 0.875, 0.3]))
def test_it_frames_byte_for_byte(framing, resampling, height, width, fraction):
    array = np.random.default_rng(0).integers(0, 256, (height, width, 3), np.uint8)
    spec = PictureSpec(32, framing, fraction, resampling=resampling)
    [actual] = frame_in_graph(tf.constant(array[None]), spec)
    np.testing.assert_array_equal(actual, framed(Image.fromarray(array), spec))


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP"])
@pytest.mark.parametrize("byte_order", "<>")
def test_every_orientation(kind, byte_order):
    for orientation in range(10):
        exif = Image.Exif()
        exif.endian, exif[0x010F], exif[0x0112] = byte_order, "A camera", orientation
        contents = encoded(NOISE, kind, exif=exif.tobytes(), lossless=True)
        np.testing.assert_array_equal(in_graph(contents)[0], decode(contents).picture)


def test_damaged_exif_is_ignored():
    contents = encoded(NOISE, "JPEG", exif=b"Exif\0\0MM\0*\xff\xff\xff\xff")
    assert in_graph(contents)[0].shape == (24, 40, 3)


@pytest.mark.parametrize("value_range", [None, (100.0, 3000.0)])
@pytest.mark.parametrize("channels", [1, 3, 4])
def test_deep_pictures(value_range, channels):
    samples = np.random.default_rng(0).integers(0, 2040, (9, 9, channels), np.uint16)
    samples[..., 3:] *= 32
    pixels, note = in_graph(png := imagecodecs.png_encode(samples), value_range)
    expected = decode(png, value_range)
    np.testing.assert_allclose(pixels, expected.picture, atol=channels == 4)
    assert note == expected.note == ("" if value_range else GUESSED_RANGE)


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP"])
def test_it_says_that_it_has_not_applied_a_profile(kind):
    wide, srgb = (
        imagecodecs.cms_profile("adobergb"),
        ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes(),
    )
    assert in_graph(encoded(NOISE, kind, icc_profile=wide))[1] == decoding.PROFILE_IGNORED
    assert in_graph(encoded(NOISE, kind))[1] == ""
    assert kind == "PNG" or in_graph(encoded(NOISE, kind, icc_profile=srgb))[1] == ""


def test_every_real_file_is_refused_or_noted_or_right(real_data):
    right = 0
    for path in find_pictures(real_data / "formats"):
        with contextlib.suppress(tf.errors.OpError, UnicodeDecodeError):
            pixels, note = in_graph(path.read_bytes())
            if not note:
                np.testing.assert_allclose(
                    pixels, decode(str(path)).picture, 0, 1, err_msg=path.name
                )
                right += 1
    assert right > 40


@pytest.mark.parametrize(("turn", "note"), [(1, ""), (6, decoding.XMP_IGNORED)])
def test_it_says_that_it_has_not_turned_by_xmp(turn, note):
    assert in_graph(encoded(NOISE, "JPEG", xmp=b'<x tiff:Orientation="%d"/>' % turn))[1] == note
