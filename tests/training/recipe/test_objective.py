import numpy as np
import pytest
import scipy.special

from bcn_keras.ops.class_weights import adaptive_weights
from bcn_keras.training.recipe.objective import Objective
from bcn_keras.training.tuning.step import BatchLoss
from tests.helpers import normal

COUNTS, LABELS, LOGITS = np.array([50, 5, 1]), np.int32([0, 0, 1, 2]), normal(4, 3)
P = scipy.special.softmax(LOGITS, axis=1)
ENTROPY = -np.log(P[np.arange(4), LABELS])


def total(reweight=False, **flags):
    objective = BatchLoss(Objective.of(flags), COUNTS)
    return float(objective(LABELS, LOGITS, reweight=np.array(reweight)) + sum(objective.losses))


@pytest.mark.parametrize(
    ("flags", "term"),
    [
        ({}, 0),
        ({"regularizer": "pc"}, 10 * np.square(P[:2] - P[2:]).sum() / 2),
        (
            {"regularizer": "bcn", "bcn_strength": 2},
            2 * np.square(P * adaptive_weights(COUNTS)).sum() / 4,
        ),
        ({"regularizer": "bcn", "bcn_weighting": "identity"}, np.square(P).sum() / 4),
    ],
)
def test_regularisers_add_to_the_loss(flags, term):
    assert total(**flags) == pytest.approx(ENTROPY.mean() + term, rel=1e-5)


@pytest.mark.parametrize("regularizer", ["bcn", "pc"])
def test_a_normalised_loss_weighs_its_two_terms_to_one(regularizer):
    flags = {"regularizer": regularizer, f"{regularizer}_strength": 7}
    assert total(normalize_loss=True, **flags) == pytest.approx(total(**flags) / 8, rel=1e-5)


def test_label_smoothing():
    expected = 0.8 * ENTROPY.mean() - 0.2 * np.log(P).mean()
    assert total(label_smoothing=0.2) == pytest.approx(expected, rel=1e-5)


def test_deferred_reweighting():
    expected = np.average(ENTROPY, weights=1 / (1 - 0.9**COUNTS)[LABELS])
    assert total(reweight=True, cb_beta=0.9) == pytest.approx(expected, rel=1e-5)
