import itertools

import numpy as np
import pytest
import tensorflow as tf

import bcn_keras
from bcn_keras.training.tuning import mixed_precision
from bcn_keras.training.tuning.feed import Feed
from tests.helpers import read_json


def test_the_loss_scale_halves_at_an_overflow_and_grows_again(monkeypatch):
    monkeypatch.setattr(mixed_precision, "GROWTH_STEPS", 2)
    scale, applied, seen = mixed_precision.LossScale(), tf.Variable(0), []
    update = tf.function(lambda *sums: scale.update(*sums, lambda: applied.assign_add(1)))
    for loss, gradient_sum in [(1, 1), (1, np.inf), (1, 1), (1, 1), (1, 1), (np.inf, np.nan)]:
        update(tf.constant(loss, tf.float32), tf.constant(gradient_sum, tf.float32))
        seen.append((float(scale.factor) / mixed_precision.FIRST_SCALE, int(applied)))
    assert seen == [(1, 1), (0.5, 1), (0.5, 2), (1, 3), (1, 4), (1, 4)]


def test_steps_that_overflow_are_skipped(train, tmp_path, monkeypatch):
    monkeypatch.setattr(mixed_precision, "FIRST_SCALE", 2.0**24)
    flags = {"recipe": "none", "epochs": 4, "gaspp": True, "gaspp_filters": 4, "image_size": 16}
    train(tmp_path, precision="mixed_float16", **flags)
    stored = np.load(max(tmp_path.glob("checkpoints/*")))
    applied, *_, factor, _ = (stored[name] for name in stored if name.startswith("optimizer"))
    assert 0 < applied < 20
    assert factor == 2.0 ** (24 - (20 - applied))
    first, *_, last = read_json(tmp_path / "run.json")["history"]
    assert last["loss"] < first["loss"]


def overflow_at(monkeypatch, steps):
    """Gives those steps pixels that are too large for float16."""
    take, counter = Feed.take, itertools.count(1)

    def enlarged(feed):
        [(pixels, targets)] = take(feed)
        return [(tf.cast(pixels, tf.float32) * (1e6 if next(counter) in steps else 1), targets)]

    monkeypatch.setattr(Feed, "take", enlarged)


FLOAT16 = {"recipe": "none", "epochs": 3, "image_size": 16, "precision": "mixed_float16"}


@pytest.mark.parametrize("xla", [False, True])
def test_an_overflow_in_the_forward_pass_skips_its_step_and_leaves_no_trace(
    train, tmp_path, monkeypatch, xla
):
    monkeypatch.setattr(mixed_precision, "FIRST_SCALE", 1.0)
    overflow_at(monkeypatch, {1, 6, 7, 8, 9, 10})  # The whole second epoch too.
    run = bcn_keras.open_run(train(tmp_path, xla=xla, **FLOAT16))
    assert np.load(max(tmp_path.glob("checkpoints/*")))["optimizer/0"] == 15 - 6
    assert all(np.isfinite(weight).all() for weight in run.model.get_weights())
    assert ["loss" in epoch for epoch in run.record.history] == [True, False, True]


def test_a_model_that_always_overflows_ends_the_job(train, tmp_path, monkeypatch):
    overflow_at(monkeypatch, range(99))
    with pytest.raises(bcn_keras.UserError, match="give another --precision"):
        train(tmp_path, **FLOAT16)
