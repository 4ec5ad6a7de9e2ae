import numpy as np
import tensorflow as tf

from bcn_keras.training.tuning import mixed_precision
from tests.helpers import read_json


def test_the_loss_scale_halves_at_an_overflow_and_grows_again(monkeypatch):
    monkeypatch.setattr(mixed_precision, "GROWTH_STEPS", 2)
    scale, applied, seen = mixed_precision.LossScale(), tf.Variable(0), []
    update = tf.function(lambda overflowed: scale.update(overflowed, lambda: applied.assign_add(1)))
    for overflowed in (False, True, False, False, False):
        update(tf.constant(overflowed))
        seen.append((float(scale.factor) / mixed_precision.FIRST_SCALE, int(applied)))
    assert seen == [(1, 1), (0.5, 1), (0.5, 2), (1, 3), (1, 4)]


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
