import numpy as np
import pytest
import scipy.special
import scipy.stats
from hypothesis import given
from hypothesis import strategies as st

from bcn_keras.inference.calibration import HeldOut
from bcn_keras.inference.hierarchy import Hierarchy
from bcn_keras.inference.trade_off import NEVER, TradeOff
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
    return TradeOff.of(held_out, np.arange(len(labels)), 1.0, Hierarchy(lineages))


def of_scores(scores, right, units=None):
    weights = np.full(len(scores), 1 / len(scores))
    units = np.arange(len(scores)) if units is None else units
    return TradeOff(np.array(scores)[:, None], np.array(right)[:, None], weights, units)


@given(st.integers(0, 99))
def test_the_threshold_is_the_lowest_score_whose_bound_reaches_the_precision(seed):
    rng = np.random.default_rng(seed)
    scores, units = rng.beta(4, 1, 200).round(2), rng.integers(0, 120, 200)
    right, weights = rng.random(200) < scores, rng.dirichlet(np.full(200, 5))

    def is_proven(least):
        own = weights * (scores >= least) / weights[scores >= least].sum()
        count = 1 / sum(own[units == unit].sum() ** 2 for unit in set(units))
        bound = scipy.stats.beta.ppf(
            0.02, count * (own @ right) + 0.5, count * (own @ ~right) + 0.5
        )
        return least >= 1 - 4 * 0.15 and bound >= 0.85

    answers = TradeOff(scores[:, None], right[:, None], weights, units)
    assert answers.thresholds(0.85).unsure_below == min(filter(is_proven, scores), default=NEVER)


@pytest.mark.parametrize(("count", "burst"), [(100, 1), (400, 1), (2000, 1), (1000, 5)])
def test_the_precision_is_reached_in_nine_runs_of_ten(count, burst):
    """The scores flatter the model, so the floor does not suffice. A burst shares its luck."""
    rng, reached, coverages = np.random.default_rng(0), [], []
    every = rng.beta(3, 0.35, 20_000)
    for _ in range(200):
        scores = rng.choice(every, count // burst)
        right, units = rng.random(len(scores)) < scores**2, np.arange(len(scores))
        answers = of_scores(*(np.repeat(each, burst) for each in (scores, right, units)))
        sure = every[every >= answers._lowest_sure_score(0.95)]
        reached.append(not len(sure) or np.mean(sure**2) >= 0.95)
        coverages.append(len(sure) / len(every))
    assert np.mean(reached) >= 0.9
    assert np.mean(coverages) > 0.02 + 0.3 * (count >= 400)


def test_a_low_score_is_never_sure_however_well_the_others_do():
    answers = of_scores([0.99] * 900 + [0.81, 0.58], [True] * 902)
    assert answers.thresholds(0.95).unsure_below == 0.81


def test_with_too_few_labels_it_is_sure_of_nothing_and_says_how_many_would_help():
    few = of_scores([1.0] * 20, [True] * 20)
    assert few.thresholds(0.95).unsure_below > 1
    assert few.outlook(0.95) == (40, pytest.approx(1))
    assert few.outlook(0.95, unlabelled=35).labels == 35
    assert few.outlook(0.95, unlabelled=10) is None
    enough = of_scores([1.0] * 60, [True] * 60)
    assert (enough.thresholds(0.95).unsure_below, enough.outlook(0.95)) == (1, None)
    assert of_scores([1.0] * 60, [True] * 60, np.arange(60) // 2).thresholds(0.95).unsure_below > 1
    assert of_scores([0.9] * 20, [True, False] * 10).outlook(0.95) is None


def test_a_parent_of_all_is_left_out_and_namesakes_are_told_apart():
    names = Hierarchy(LINEAGES).names
    assert names == ["food/fruit/apple", "fruit", "pear", "food/juice/apple", "juice"]


@given(st.integers(0, 99))
def test_a_parents_score_is_the_sum_of_its_classes(seed):
    p, hierarchy = scipy.special.softmax(normal(7, seed=seed)), Hierarchy(LINEAGES)
    own = LINEAGES[p.argmax()]
    below = [[each[:depth] == own[:depth] for each in LINEAGES] for depth in range(len(own), 1, -1)]
    assert hierarchy.scores(p[None])[0].tolist() == pytest.approx(
        ([p[x].sum() for x in below] + [0, 0])[:2]
    )
    right = hierarchy.are_right(np.full(7, p.argmax()), np.arange(7))
    assert right.T.tolist() == (below + [[False] * 7] * 2)[:2]


@pytest.mark.parametrize("precision", [0.8, 0.9, 0.95])
def test_the_parents_of_unsure_answers_reach_the_precision_on_other_pictures(precision):
    def answers(seed):
        logits = 2 * normal(4000, 7, seed=seed)
        noise = np.random.default_rng(seed + 9).gumbel(size=logits.shape)
        return trade_off(logits, (logits + noise).argmax(axis=1), LINEAGES)

    (unsure_below, parent_from, _), (scores, right, *_) = (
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
    answers = trade_off(np.log([[0.9, 0.1]] * 200), [0] * 100 + [1] * 100, [(), ()])
    assert answers.thresholds(0.95).unsure_below == NEVER


def test_a_weak_model_is_offered_nearly_the_precision_that_it_has():
    rng = np.random.default_rng(0)
    scores = rng.uniform(0.1, 0.9, 3000)
    right = rng.random(3000) < scores
    offers = of_scores(scores, right).offers(0.95)
    assert [coverage for coverage, _ in offers] == [0.25, 0.5, 0.75]
    for coverage, precision in offers:
        reached = right[scores >= np.quantile(scores, 1 - coverage)].mean()
        assert reached - 0.05 < precision < reached
