import keras
import numpy as np
import pytest
import scipy.special
from hypothesis import given
from hypothesis import strategies as st

from bcn_keras import losses
from tests.helpers import gradient, normal

COUNTS = np.array([81, 16, 1])


def entropy(labels, logits):
    return -scipy.special.log_softmax(logits, axis=1)[np.arange(len(labels)), labels]


def cb_focal(labels, logits):
    weights = 0.1 / (1 - 0.9**COUNTS)
    miss = 1 - np.exp(-entropy(labels, logits))
    return (weights / weights.mean())[labels] * miss**0.5 * entropy(labels, logits)


def hinge(labels, logits):
    rows = zip(labels, logits, strict=True)
    return [sum(max(0, 1 - s if k == y else 1 + s) for k, s in enumerate(row)) for y, row in rows]


def pairwise(labels, logits):
    p, half = scipy.special.softmax(logits, axis=1), len(labels) // 2
    gaps = [
        np.sum((p[i] - p[i + half]) ** 2) * (labels[i] != labels[i + half]) for i in range(half)
    ]
    return entropy(labels, logits) + 4 * np.mean(gaps or [0])


CASES = [
    (losses.ClassBalancedFocal(COUNTS, beta=0.9), cb_focal),
    # The margins are 0.5 · (1/3, 1/2, 1), on logits of 30 times the cosine.
    (losses.LDAM(COUNTS), lambda y, z: entropy(y, z - np.diag([5, 7.5, 15])[y])),
    (losses.LogitAdjusted(COUNTS, 0.5), lambda y, z: entropy(y, z + 0.5 * np.log(COUNTS / 98))),
    (losses.OneVsAllHinge(), hinge),
    (losses.PairwiseConfusion(4.0), pairwise),
]
every_loss = pytest.mark.parametrize(("loss", "definition"), CASES, ids=[c[0].name for c in CASES])


@every_loss
@given(st.lists(st.integers(0, 2), min_size=1, max_size=7))
def test_it_equals_its_definition_for_any_form_of_labels(loss, definition, labels):
    labels, logits = np.array(labels), 2 * normal(len(labels), 3)
    expected = np.mean(definition(labels, logits.astype(float)))
    for form in (labels, labels[:, None], np.eye(3)[labels]):
        assert float(loss(form, logits)) == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize(("loss", "definition"), CASES[:4], ids=[c[0].name for c in CASES[:4]])
def test_a_soft_label_gives_the_mean_of_its_classes_losses(loss, definition):
    logits, soft = 2 * normal(4, 3), scipy.special.softmax(normal(4, 3, seed=1), axis=1)
    by_class = np.stack([definition(np.full(4, c), logits.astype(float)) for c in range(3)], 1)
    assert float(loss(soft, logits)) == pytest.approx((soft * by_class).sum(1).mean(), rel=1e-4)


def test_pairwise_confusion_counts_a_pair_as_far_as_its_labels_differ():
    logits, soft = 2 * normal(2, 3), np.float32([[0.7, 0.3, 0], [0.4, 0, 0.6]])
    p = scipy.special.softmax(logits, axis=1)
    expected = -(soft * np.log(p)).sum() / 2 + 4 * (1 - 0.7 * 0.4) * np.sum((p[0] - p[1]) ** 2)
    assert float(CASES[4][0](soft, logits)) == pytest.approx(expected, rel=1e-4)


@every_loss
def test_label_smoothing_spreads_a_share_over_all_classes(loss, definition):
    smoothing, logits = loss.from_config(loss.get_config() | {"label_smoothing": 0.3}), normal(1, 3)
    expected = float(loss(np.float32([[0.1, 0.8, 0.1]]), logits))
    assert float(smoothing(np.array([1]), logits)) == pytest.approx(expected, rel=1e-5)


@every_loss
def test_finite_gradients_when_one_class_dominates(loss, definition):
    logits = np.float32([[1e4, 0, 0], [1e4, 0, 0]])
    assert np.isfinite(gradient(lambda z: loss(np.array([0, 1]), z), logits)).all()


@every_loss
def test_it_fits_and_reloads(loss, definition, tmp_path):
    x, labels = normal(10, 4), np.arange(10) % 3
    model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(3)])
    model.compile(keras.optimizers.SGD(0.05), loss)
    before = model.evaluate(x, labels, verbose=0)
    model.fit(x, labels, batch_size=4, epochs=5, verbose=0)
    model.save(tmp_path / "model.keras")
    reloaded = keras.saving.load_model(tmp_path / "model.keras")
    assert reloaded.loss.get_config() == loss.get_config()
    assert reloaded.evaluate(x, labels, verbose=0) < before
