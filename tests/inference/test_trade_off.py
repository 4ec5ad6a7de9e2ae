import numpy as np
import pytest
import scipy.special
from hypothesis import given
from hypothesis import strategies as st

from bcn_keras.inference.calibration import HeldOut, TradeOff
from bcn_keras.inference.hierarchy import Hierarchy
from tests.helpers import normal

LINEAGES = [
    *[("food", "fruit", "apple")] * 2,
    ("food", "fruit", "pear"),
    ("food", "fruit"),
    *[("food", "juice", "apple")] * 2,
    ("food",),
]


def trade_off(logits, labels, lineages):
    held_out = HeldOut(logits, np.asarray(labels), np.full(len(labels), 1 / len(labels)))
    return TradeOff.of(held_out, 1.0, Hierarchy(lineages))


@pytest.mark.parametrize(("precision", "threshold"), [(1, 0.8), (0.75, 0.6), (0.5, 0.55)])
def test_the_unsure_threshold(precision, threshold):
    scores = np.array([0.9, 0.8, 0.7, 0.6, 0.55])
    answers = trade_off(np.log(np.stack([scores, 1 - scores], axis=1)), [0, 0, 1, 0, 1], [(), ()])
    assert answers.thresholds(precision).unsure_below == pytest.approx(threshold)


def test_a_parent_of_all_is_left_out_and_namesakes_are_told_apart():
    names = Hierarchy(LINEAGES).names
    assert names == ["food/fruit/apple", "fruit", "pear", "food/juice/apple", "juice"]


@given(st.integers(0, 99))
def test_a_parents_score_is_the_sum_of_its_classes(seed):
    p, hierarchy = scipy.special.softmax(normal(7, seed=seed)), Hierarchy(LINEAGES)
    own = LINEAGES[p.argmax()]
    below = [[each[:depth] == own[:depth] for each in LINEAGES] for depth in range(len(own), 1, -1)]
    assert hierarchy.scores(p).tolist() == pytest.approx(([p[x].sum() for x in below] + [0, 0])[:2])
    right = hierarchy.are_right(np.full(7, p.argmax()), np.arange(7))
    assert right.T.tolist() == (below + [[False] * 7] * 2)[:2]


@pytest.mark.parametrize("precision", [0.8, 0.9, 0.95])
def test_the_parents_of_unsure_answers_reach_the_precision_on_other_pictures(precision):
    def answers(seed):
        logits = 2 * normal(4000, 7, seed=seed)
        noise = np.random.default_rng(seed + 9).gumbel(size=logits.shape)
        return trade_off(logits, (logits + noise).argmax(axis=1), LINEAGES)

    (unsure_below, parent_from, _), (scores, right, _) = (
        answers(0).thresholds(precision),
        answers(1),
    )
    given = [
        next((bool(r) for s, r in zip(own[1:], true[1:], strict=True) if s >= parent_from), None)
        for own, true in zip(scores, right, strict=True)
        if own[0] < unsure_below
    ]
    assert np.mean([x for x in given if x is not None]) > precision - 0.02
    assert 0.5 < parent_from < precision + 0.03


def test_answers_with_one_score_are_sure_together_or_not_at_all():
    answers = trade_off(np.log([[0.9, 0.1]] * 4), [0, 0, 1, 1], [(), ()])
    assert answers.thresholds(0.95).unsure_below == 1
