"""Tests of the optimisers against the update rules that PyTorch documents."""

import keras
import numpy as np
import pytest

from bcn_keras.common.errors import UserError
from bcn_keras.training.recipe.stages import FullStage, StepSchedule
from bcn_keras.training.tuning.optimizers import SGD, AdamW, build_optimizer, warmup_cosine
from tests.helpers import normal

GRADIENTS = normal(12, 5) * [1, 1, 1e-3, 1e-8, 0]
RATES = 0.1 * (1 + np.cos(np.pi * np.arange(12) / 12)) / 2


def trajectory(optimizer, name="kernel"):
    weight, seen = keras.Variable(np.ones(5, "f"), name=name), []
    for gradient in GRADIENTS:
        optimizer.apply([gradient.astype("f")], [weight])
        seen.append(weight.numpy())
    return seen


def test_sgd_step_for_step():
    weight, velocity = np.ones(5), 0
    actual = trajectory(SGD(warmup_cosine(0.1, 12, 0), momentum=0.9, decay=0.05))
    for gradient, rate, seen in zip(GRADIENTS, RATES, actual, strict=True):
        velocity = 0.9 * velocity + gradient + 0.05 * weight
        weight = weight - rate * velocity
        np.testing.assert_allclose(seen, weight, atol=1e-6)


def test_adamw_step_for_step():
    weight, mean, square = np.ones(5), 0, 0
    actual = trajectory(AdamW(warmup_cosine(0.1, 12, 0), decay=0.05))
    for step, (gradient, rate, seen) in enumerate(zip(GRADIENTS, RATES, actual, strict=True), 1):
        mean, square = 0.9 * mean + 0.1 * gradient, 0.999 * square + 0.001 * gradient**2
        direction = mean / (1 - 0.9**step) / (np.sqrt(square / (1 - 0.999**step)) + 1e-8)
        weight = weight * (1 - rate * 0.05) - rate * direction
        np.testing.assert_allclose(seen, weight, atol=2e-5)


@pytest.mark.parametrize("name", ["sgd", "adamw"])
def test_bcns_weights_take_no_decay(name):
    spec = FullStage(optimizer=name, learning_rate=0.1, weight_decay=0.1)
    assert trajectory(build_optimizer(spec, 100, 10), "adaptive_weights")[-1][-1] == 1
    assert trajectory(build_optimizer(spec, 100, 10), "kernel")[-1][-1] < 0.9


def test_warmup_then_cosine():
    rate = warmup_cosine(1.0, steps=7, warmup_steps=3)
    np.testing.assert_allclose(
        [rate(i) for i in (0, 1, 2, 3, 5, 7)], [0.25, 0.5, 0.75, 1, 0.5, 0], atol=1e-6
    )


def test_the_step_schedule_is_cao_et_als():
    schedule = StepSchedule(decay_at="0.8,0.9", decay_factor=0.01)
    spec = FullStage(learning_rate=0.1, warmup_epochs=5, schedule=schedule)
    rate = build_optimizer(spec, steps=2000, steps_per_epoch=10)._learning_rate
    expected = np.repeat([0.1, 1e-3, 1e-5], [1600, 200, 200])
    expected[:50] *= np.arange(1, 51) / 51
    steps = [*range(60), 1599, 1600, 1799, 1800, 1999]
    np.testing.assert_allclose([rate(step) for step in steps], expected[steps], rtol=1e-5)


@pytest.mark.parametrize("shares", ["160,180", "", "0.8;0.9", "nan"])
def test_its_falls_must_be_shares(shares):
    with pytest.raises(UserError, match="--decay_at"):
        StepSchedule(decay_at=shares)
