import dataclasses

import numpy as np
import pytest
import scipy.special
import scipy.stats
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics as reference

from bcn_keras.dataset.table import Dataset, Record
from bcn_keras.inference.calibration import HeldOut, fit_temperature
from bcn_keras.inference.trade_off import TradeOff
from bcn_keras.reports.report import write_predictions
from bcn_keras.reports.scores import Scored, expected_calibration_error
from bcn_keras.reports.summary import more_labels_advice
from bcn_keras.runs.record import RunRecord
from tests.helpers import normal, read_csv


def held_out(logits, labels):
    return HeldOut(logits, np.asarray(labels), np.full(len(labels), 1 / len(labels)))


def scored(labels, logits, counts, unsure_below=0.5):
    index = Dataset.from_records(Record(f"{row:06d}", str(y)) for row, y in enumerate(labels))
    return answered(index, list(map(str, range(len(counts)))), counts, logits / 2, unsure_below, 5)


def answered(pictures, names, counts, logits, unsure_below, top_k):
    flags = {"group_thresholds": "10,100"}
    record = RunRecord({}, flags, "", list(names), counts, unsure_below=unsure_below)
    decision = record.decision(None, None)
    answers = decision.answers(decision.evidence({"logits": logits}), top_k)
    return Scored("test", pictures, answers, record, decision)


@given(st.integers(0, 99))
def test_against_scikit_learn(seed):
    labels = np.repeat(np.arange(7), [30, 9, 8, 5, 3, 2, 1])
    logits = normal(58, 7, seed=seed) + np.eye(7)[labels]
    actual = scored(labels, logits, [100, 99, 10, 9, 9, 1, 0], unsure_below=0.27).metrics
    predicted, sure = logits.argmax(axis=1), scipy.special.softmax(logits / 2, 1).max(1) >= 0.27
    precisions, recalls, _, sizes = reference.precision_recall_fscore_support(
        labels, predicted, zero_division=np.nan
    )
    table = np.array([list(row.values())[1:] for row in actual["per_class"].values()], float)
    np.testing.assert_allclose(table.T, [sizes, precisions, recalls])
    expected = {
        "num_images": 58,
        "sure_coverage": sure.mean(),
        "sure_precision": reference.accuracy_score(labels[sure], predicted[sure]),
        "top1": reference.accuracy_score(labels, predicted),
        "top5": reference.top_k_accuracy_score(labels, logits, k=5),
        "balanced_accuracy": reference.balanced_accuracy_score(labels, predicted),
        "frequent": recalls[0],
        "common": recalls[1:3].mean(),
        "rare": recalls[3:].mean(),
    }
    assert {name: actual[name] for name in expected} == pytest.approx(expected)


@pytest.mark.parametrize("wrong", [0, 7, 40])
def test_the_interval_of_equal_classes_is_wilsons(wrong):
    labels = np.arange(40) % 4
    logits = np.eye(4)[(labels + (np.arange(40) < wrong)) % 4]
    expected = scipy.stats.binomtest(40 - wrong, 40).proportion_ci(method="wilson")
    actual = scored(labels, logits, [5] * 4).metrics["balanced_accuracy_interval"]
    np.testing.assert_allclose(actual, expected, atol=1e-6)


def test_the_interval_covers_the_truth_on_a_long_tail():
    rng, recalls = np.random.default_rng(0), np.array([0.9, 0.8, 0.7, 0.6, 0.5])
    labels, covered = np.repeat(np.arange(5), [100, 30, 8, 3, 2]), []
    for _ in range(1000):
        logits = np.eye(5)[(labels + (rng.random(len(labels)) > recalls[labels])) % 5]
        low, high = scored(labels, logits, [5] * 5).metrics["balanced_accuracy_interval"]
        covered.append(low <= recalls.mean() <= high)
    assert 0.9 <= np.mean(covered) < 0.99


def test_calibration_error_by_hand():
    scores, right = np.array([0.95, 1.0, 0.5, 0.5]), np.array([True, False, True, True])
    assert expected_calibration_error(scores, right) == pytest.approx((0.475 + 0.5) / 2)


@pytest.mark.parametrize("temperature", [0.05, 1, 6])
def test_the_true_temperature_is_found(temperature):
    logits = 2 * normal(5000, 4)
    labels = (logits + np.random.default_rng(1).gumbel(size=logits.shape)).argmax(axis=1)
    assert fit_temperature(held_out(temperature * logits, labels)) == pytest.approx(
        temperature, rel=0.06
    )


def test_a_few_right_answers_give_no_certainty():
    logits = np.eye(2)[[0, 1] * 4]
    temperature = fit_temperature(held_out(logits, [0, 1] * 4))
    assert scipy.special.softmax(logits[0] / temperature)[0] == pytest.approx(0.95, abs=1e-3)


def test_users_text_stays_text_in_a_spreadsheet(tmp_path):
    index = Dataset.from_records([Record("@a.jpg", "=1+1"), Record("b.jpg", 'say "x", y')])
    answers = answered(index, index.class_names, [1, 1], np.eye(2), unsure_below=0.9, top_k=1)
    write_predictions(tmp_path / "predictions.csv", answers)
    assert [list(row.values()) for row in read_csv(tmp_path / "predictions.csv")] == [
        ["'@a.jpg", "'=1+1", "'=1+1", "0.731059", "true", ""],
        ["b.jpg", 'say "x", y', 'say "x", y', "0.731059", "true", ""],
    ]


@pytest.mark.parametrize(
    ("source", "advice"), [("folds", "With about 40 more,"), ("val", "a val split of about 60,")]
)
def test_it_says_where_more_labels_would_count(source, advice):
    few = TradeOff(np.ones((20, 1)), np.ones((20, 1), bool), np.full(20, 0.05), np.arange(20))
    own = scored([0, 1], np.eye(2), [10, 10])
    flags = own.record.flags | {"target_precision": 0.95}
    record = dataclasses.replace(own.record, flags=flags, calibrated_on=source)
    own = Scored("test", own.pictures, own.answers, record, record.decision(None, few))
    assert advice in more_labels_advice(own.metrics)
