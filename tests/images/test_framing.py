import numpy as np
import pytest
from PIL import Image

from bcn_keras.common.errors import UserError
from bcn_keras.images.framing import PictureSpec, framed

NOISE = Image.fromarray(np.random.default_rng(0).integers(0, 256, (64, 100, 3), np.uint8))


def test_a_crop_takes_the_centre():
    expected = NOISE.crop((34, 16, 66, 48)).resize((16, 16), Image.Resampling.BILINEAR)
    np.testing.assert_array_equal(framed(NOISE, PictureSpec(16, crop_fraction=0.5)), expected)


def test_padding_goes_on_in_the_colour_of_the_edge():
    picture = Image.new("RGB", (64, 16), (200, 10, 90))
    picture.paste((0, 0, 0), (20, 4, 40, 12))
    pixels = framed(picture, PictureSpec(32, "pad"))
    assert np.all(pixels[:12] == (200, 10, 90))
    assert pixels[16, 15].tolist() == [0, 0, 0]


@pytest.mark.parametrize("text", ["4095", "9,1", "a,b", "0,inf", "nan,1"])
def test_a_bad_range_is_refused(text):
    with pytest.raises(UserError, match="--value_range"):
        PictureSpec(value_range=text)
