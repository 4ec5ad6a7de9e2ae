"""The maths of `--min_recall`, against SciPy's binomial test and plain counting."""

import numpy as np
import pytest
import scipy.special
import scipy.stats
from hypothesis import given
from hypothesis import strategies as st

from bcn_keras.common.errors import UserError
from bcn_keras.inference.decision import Decision, Evidence
from bcn_keras.inference.hierarchy import Hierarchy
from bcn_keras.inference.recall import ClassScores, parse_min_recall, units_needed
from bcn_keras.inference.trade_off import Thresholds

NAMES = ["a", "b", "c"]


def drawn(seed, size):
    """The logits and labels of a model that is right about three times in four."""
    rng = np.random.default_rng(seed)
    labels = rng.integers(3, size=size)
    return (1.5 * np.eye(3)[labels] + rng.normal(size=(size, 3))).astype(np.float32), labels


def decision_on(logits, labels, wanted, units=None):
    units = np.arange(len(labels)) if units is None else units
    scores = scipy.special.softmax(logits, axis=1)
    held_out = ClassScores.of(scores, labels, np.ones(len(labels)) / len(labels), units)
    plain = Decision(NAMES, 1.0, Thresholds(0.0), Hierarchy([()] * 3), class_scores=held_out)
    return plain.at_recall(wanted)


def answers_to(decision, logits):
    no = np.zeros(len(logits), bool)
    return decision.answers(Evidence(logits, no, no), top_k=3)


@given(st.integers(0, 999), st.sampled_from([0.5, 0.8, 0.9, 0.95]))
def test_the_threshold_is_the_highest_that_a_binomial_test_allows(seed, recall):
    logits, labels = drawn(seed, 400)
    [limit] = decision_on(logits, labels, {"b": recall}).recall_limits
    scores = scipy.special.softmax(logits, axis=1)
    of_class = np.sort(scores[labels == 1, 1])[::-1]
    size = len(of_class)
    found = next(k for k in range(size + 1) if scipy.stats.binom.sf(k - 1, size, recall) <= 0.05)
    assert limit.threshold == pytest.approx(of_class[found - 1])
    raises_alarm = (scores[:, 1] >= limit.threshold) | (scores.argmax(axis=1) == 1)
    assert limit.false_alarms == pytest.approx(raises_alarm[labels != 1].mean())
    assert limit.false_alarms_before == pytest.approx((scores.argmax(1) == 1)[labels != 1].mean())


@pytest.mark.parametrize("wanted", [{"a": 0.9}, {"a": 0.8, "c": 0.8}])
def test_nine_runs_in_ten_reach_the_recall_on_new_pictures(wanted):
    new_logits, new_labels = drawn(9999, 6000)
    reached = []
    for seed in range(100):
        answers = answers_to(decision_on(*drawn(seed, 300), wanted), new_logits).classes[:, 0]
        for name, recall in wanted.items():
            label = NAMES.index(name)
            reached.append(np.mean(answers[new_labels == label] == label) >= recall)
    assert 0.9 <= np.mean(reached) < 1


def test_copies_of_a_picture_prove_no_more_than_it_does():
    logits, labels = drawn(0, 60)
    units = np.tile(np.arange(60), 10)
    decision = decision_on(np.tile(logits, (10, 1)), np.tile(labels, 10), {"a": 0.95}, units)
    [limit] = decision.recall_limits
    assert (limit.units, limit.proven < 0.95) == (np.sum(labels == 0), True)
    assert f"needs 59 unrelated pictures of a, and has {limit.units}." in limit.describe()
    assert 0.95 ** units_needed(0.95) <= 0.05 < 0.95 ** (units_needed(0.95) - 1)


def test_a_label_from_a_low_score_comes_first_and_is_unsure():
    decision = decision_on(*drawn(0, 600), {"a": 0.95})
    answers = answers_to(decision, np.log(np.float32([[0.3, 0.6, 0.1], [0.001, 0.899, 0.1]])))
    assert answers.classes.tolist() == [[0, 1, 2], [1, 2, 0]]
    assert answers.unsure.tolist() == [True, False]
    np.testing.assert_allclose(answers.scores[0], [0.3, 0.6, 0.1], atol=1e-6)


def test_one_frame_of_a_burst_raises_the_alarm():
    decision = decision_on(*drawn(0, 600), {"a": 0.95})
    empty, lynx = ({"logits": np.float32(logits)} for logits in ([-9, 9, 0], [1, 0, 0]))
    bursts = decision.predictions([[empty, lynx, empty], [empty, empty]], top_k=1)
    assert [burst.label for burst in bursts] == ["a", "b"]


def test_the_flag_takes_any_class_name_and_refuses_what_cannot_be_proven():
    assert parse_min_recall("Fox, red:0.9, a:b : 95%") == {"Fox, red": 0.9, "a:b": 0.95}
    for flag in ("fox", "fox:1", "fox:95", ":0.9x"):
        with pytest.raises(UserError, match="a share between 0 and 1"):
            parse_min_recall(flag)
