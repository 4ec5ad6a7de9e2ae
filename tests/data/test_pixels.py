"""Answers read pictures with Pillow, and must see what training saw through TensorFlow."""

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from bcn_keras.data import pixels, transforms
from bcn_keras.data.checking import check_files
from bcn_keras.data.feeds import picture_feed
from bcn_keras.data.in_memory import read_pixels
from bcn_keras.data.picture_settings import PictureSettings


@pytest.mark.parametrize("framing", ["crop", "stretch", "pad"])
@given(st.integers(1, 150), st.integers(1, 150), st.sampled_from([1.0, 0.875, 0.3]))
def test_both_frame_alike(framing, height, width, fraction):
    array = np.random.default_rng(0).integers(0, 256, (height, width, 3), np.uint8)
    settings = PictureSettings(32, framing, fraction)
    expected = transforms.framed(tf.constant(array[None]), settings)[0]
    np.testing.assert_allclose(pixels.framed(Image.fromarray(array), settings), expected, atol=0.01)


def test_both_read_real_files_alike_and_refuse_the_same(real_data, tmp_path):
    paths = [str(path) for path in sorted((real_data / "formats").rglob("*.*"))]
    paths += map(str, sorted((real_data / "cars/images").iterdir())[:10])
    settings, compared = PictureSettings(32, "stretch"), 0
    feed = picture_feed([], settings)
    for path, checked in zip(paths, check_files(paths, tmp_path), strict=True):
        if checked.problem:
            with pytest.raises(pixels.UnreadableError):
                read_pixels(path, settings)
            continue
        expected = feed.load(tf.constant(checked.file), None)
        np.testing.assert_allclose(read_pixels(path, settings), expected, 0, 1.01, True, path)
        compared += 1
    assert compared > 65
