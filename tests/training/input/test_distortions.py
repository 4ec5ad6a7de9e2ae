"""RandAugment's operations against Pillow's, on which its paper's code is built."""

import numpy as np
import pytest
import tensorflow as tf
from PIL import Image, ImageEnhance, ImageOps

from bcn_keras.training.input.distortions import OPERATIONS, apply, erase_at_random, rand_augment

TILES = np.random.default_rng(0).integers(40, 200, (12, 12, 3), np.uint8)
PICTURE = Image.fromarray(TILES).resize((48, 48), Image.Resampling.BILINEAR)
PIXELS = tf.constant(np.asarray(PICTURE))
GREY = {"fillcolor": (128, 128, 128), "resample": Image.Resampling.BILINEAR}


def affine(*matrix):
    return PICTURE.transform(PICTURE.size, Image.Transform.AFFINE, matrix, **GREY)


# Pillow's pixels have their centres at halves, which shifts a shear by half its slope.
IN_PILLOW = {
    "identity": lambda _: PICTURE,
    "rotate": lambda s: PICTURE.rotate(30 * s, **GREY),
    "shear_x": lambda s: affine(1, 0.3 * s, -0.15 * s, 0, 1, 0),
    "shear_y": lambda s: affine(1, 0, 0, 0.3 * s, 1, -0.15 * s),
    "shift_x": lambda s: affine(1, 0, round(48 * 150 / 331 * s), 0, 1, 0),
    "shift_y": lambda s: affine(1, 0, 0, 0, 1, round(48 * 150 / 331 * s)),
    "brightness": lambda s: ImageEnhance.Brightness(PICTURE).enhance(1 + 0.9 * s),
    "colour": lambda s: ImageEnhance.Color(PICTURE).enhance(1 + 0.9 * s),
    "contrast": lambda s: ImageEnhance.Contrast(PICTURE).enhance(1 + 0.9 * s),
    "sharpness": lambda s: ImageEnhance.Sharpness(PICTURE).enhance(1 + 0.9 * s),
    "posterize": lambda s: ImageOps.posterize(PICTURE, 8 - round(4 * abs(s))),
    "solarize": lambda s: ImageOps.solarize(PICTURE, 255 * (1 - abs(s))),
    "auto_contrast": lambda _: ImageOps.autocontrast(PICTURE),
    "equalize": lambda _: ImageOps.equalize(PICTURE),
}


@pytest.mark.parametrize("strength", [-0.9, 0.7])
@pytest.mark.parametrize("name", OPERATIONS)
def test_an_operation_is_pillows(name, strength):
    ours = apply(OPERATIONS[name], PIXELS, tf.constant(strength)).numpy().astype(int)
    error = np.abs(ours - IN_PILLOW[name](strength))[1:-1, 1:-1].mean()
    change = np.abs(ours - PICTURE).mean()
    assert error < min(2, change / 2) or (name, error) == ("identity", 0)


def seeds(count):
    return [tf.constant([0, number], tf.int64) for number in range(count)]


def test_rand_augment_follows_its_seed_and_its_strength():
    def augmented(magnitude):
        function = tf.function(lambda seed: rand_augment(PIXELS, magnitude, seed), autograph=False)
        return np.array([function(seed) for seed in seeds(60)], int)

    weak, again, strong = map(augmented, (3, 3, 25))
    np.testing.assert_array_equal(weak, again)
    assert len(np.unique(strong, axis=0)) > 45
    assert np.abs(strong - PIXELS.numpy()).mean() > 1.5 * np.abs(weak - PIXELS.numpy()).mean()


def test_erasing_covers_one_rectangle_by_its_chance():
    erase = tf.function(lambda seed: erase_at_random(PIXELS, 0.25, seed), autograph=False)
    changes = [np.any(erase(seed) != PIXELS, axis=-1) for seed in seeds(400)]
    erased = [change for change in changes if change.any()]
    assert 75 < len(erased) < 125
    for change in erased:
        np.testing.assert_array_equal(change, np.outer(change.any(axis=1), change.any(axis=0)))
        assert 0.015 < change.mean() < 0.35
