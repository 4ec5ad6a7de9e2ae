import numpy as np
import pytest
import scipy.optimize
import scipy.special
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.utils.class_weight import compute_sample_weight

from bcn_keras.models import solvers
from bcn_keras.training.probe.design import LoadedDesign, design_matrix
from bcn_keras.training.probe.fits import softmax_loss
from bcn_keras.training.recipe.objective import Objective
from bcn_keras.training.tuning.step import BatchLoss
from tests.helpers import gradient, normal

LABELS = np.repeat([0, 1, 2], [20, 7, 3])
DESIGN = normal(30, 6) + normal(3, 6, seed=1)[LABELS]
ZEROS = np.zeros(3, "f")


@pytest.mark.parametrize("blocks", [1, 4])
def test_ridge_is_scikit_learns_with_balanced_weights(blocks):
    fits = solvers.ridge(np.array_split(DESIGN, blocks), LABELS, 3, [0.1, 5])
    for fit, penalty in zip(fits, [0.1, 5], strict=True):
        reference = Ridge(penalty).fit(
            DESIGN, np.eye(3)[LABELS], compute_sample_weight("balanced", LABELS)
        )
        np.testing.assert_allclose(fit(DESIGN), reference.predict(DESIGN), atol=1e-4)


def test_softmax_is_scikit_learns():
    [fit] = solvers.softmax(DESIGN, LABELS, [(solvers.SoftmaxLoss(ZEROS, ZEROS), 0.5)])
    reference = LogisticRegression(C=2, fit_intercept=False, tol=1e-8).fit(DESIGN, LABELS)
    np.testing.assert_allclose(fit.weights, reference.coef_.T, atol=0.02)


def test_the_softmax_loss_and_its_gradient():
    loss, logits = (
        solvers.SoftmaxLoss(np.array([0, -1, -2.0]), np.array([3, 1, 0.5])),
        DESIGN[:, :3].astype(float),
    )

    def definition(flat):
        p, adjusted = (scipy.special.softmax(flat.reshape(-1, 3) + x, 1) for x in (0, loss.offsets))
        return np.sum(loss.confusion * p**2) - np.log(adjusted[np.arange(30), LABELS]).sum()

    value, slopes = loss.with_gradient(logits, LABELS)
    assert value == pytest.approx(definition(logits))
    np.testing.assert_allclose(
        slopes.ravel(), scipy.optimize.approx_fprime(logits.ravel(), definition), atol=1e-4
    )


def test_the_kernel_route_gives_the_same_weights_as_the_full_design():
    parts, shares = {"vector": DESIGN, "local": normal(30, 80)}, {"vector": 0.3, "local": 0.7}
    loaded = LoadedDesign.of(parts)
    coordinates = loaded.coordinates(shares)
    assert coordinates.shape == (30, 30)
    [short], [full] = (
        solvers.ridge([x], LABELS, 3, [2.0]) for x in (coordinates, design_matrix(parts, shares))
    )
    np.testing.assert_allclose(
        loaded.design_weights(shares, coordinates, short.weights), full.weights, atol=1e-4
    )
    np.testing.assert_allclose(short.bias, full.bias, atol=1e-4)


@pytest.mark.parametrize("loss", ["cross_entropy", "logit_adjusted"])
@pytest.mark.parametrize("weighting", [None, "log", "power", "identity"])
def test_the_probe_and_the_stages_minimise_one_objective(loss, weighting):
    bcn = {"regularizer": "bcn", "bcn_strength": 2.0, "bcn_weighting": weighting}
    settings, counts = (
        Objective.of({"loss": loss} | (bcn if weighting else {})),
        np.bincount(LABELS),
    )
    objective, logits = BatchLoss(settings, counts), DESIGN[:, :3]

    def total(logits):
        return 30 * (objective(LABELS, logits, reweight=np.array(False)) + sum(objective.losses))

    value, slopes = softmax_loss(settings, counts).with_gradient(logits, LABELS)
    assert value == pytest.approx(float(total(logits)), rel=1e-5)
    np.testing.assert_allclose(slopes, gradient(total, logits), atol=1e-5)


def test_kernel_ridge_is_scikit_learns():
    targets, weights, kernel = normal(30, 3, seed=2), np.linspace(1, 3, 30) / 60, DESIGN @ DESIGN.T
    reference = Ridge(2.0).fit(DESIGN, targets, 30 * weights).predict(DESIGN)
    fit = solvers.kernel_ridge(kernel, targets, weights, 2.0)
    np.testing.assert_allclose(fit(kernel), reference, atol=1e-4)
