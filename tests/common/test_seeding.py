"""A job is decided by its own seed, and leaves its caller's random numbers alone."""

import random

import keras
import numpy as np
import tensorflow as tf

from tests.helpers import top_scores


def draws():
    of_tensors = tf.random.uniform(()), tf.random.uniform((), seed=1), keras.random.uniform(())
    return random.random(), np.random.rand(), *map(float, of_tensors)


def test_fit_neither_changes_nor_follows_the_global_generators(train, tmp_path, narrow_fc):
    keras.utils.set_random_seed(7)
    expected = [draws(), draws()]
    flags = {"recipe": "none", "head": "fc", "head_epochs": 1, "epochs": 1, "val_fraction": 0.2}

    keras.utils.set_random_seed(7)
    before = draws()
    first = train(tmp_path / "first", **flags)
    assert [before, draws()] == expected

    tf.random.set_seed(None)
    assert top_scores(train(tmp_path / "second", **flags)) == top_scores(first)
