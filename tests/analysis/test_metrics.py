import numpy as np
import pytest
import scipy.special
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics as reference

from bcn_keras.analysis.calibration import HeldOut, fit_temperature, fit_unsure_threshold
from bcn_keras.analysis.metrics import compute_metrics, expected_calibration_error
from bcn_keras.analysis.results import write_predictions
from bcn_keras.data.index import Index, Record
from bcn_keras.serving.ranking import rank
from tests.helpers import normal, read_csv


def held_out(logits, labels):
    return HeldOut(logits, np.asarray(labels), np.full(len(labels), 1 / len(labels)))


@given(st.integers(0, 99))
def test_against_scikit_learn(seed):
    labels = np.repeat(np.arange(7), [30, 9, 8, 5, 3, 2, 1])
    logits = normal(58, 7, seed=seed) + np.eye(7)[labels]
    counts = np.array([100, 99, 10, 9, 9, 1, 0])
    actual = compute_metrics(labels, rank(np.array_split(logits, 3), 2.0, 5), counts, [10, 100])
    predicted = logits.argmax(axis=1)
    recalls = reference.recall_score(labels, predicted, average=None)
    del actual["ece"]
    assert actual == pytest.approx(
        {
            "num_images": 58,
            "top1": reference.accuracy_score(labels, predicted),
            "top5": reference.top_k_accuracy_score(labels, logits, k=5),
            "balanced_accuracy": reference.balanced_accuracy_score(labels, predicted),
            "frequent": recalls[0],
            "common": recalls[1:3].mean(),
            "rare": recalls[3:].mean(),
        }
    )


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


@pytest.mark.parametrize(("precision", "threshold"), [(1, 0.8), (0.75, 0.6), (0.5, 0.55)])
def test_the_unsure_threshold(precision, threshold):
    scores = np.array([0.9, 0.8, 0.7, 0.6, 0.55])
    answers = held_out(np.log(np.stack([scores, 1 - scores], axis=1)), [0, 0, 1, 0, 1])
    assert fit_unsure_threshold(answers, 1.0, precision) == pytest.approx(threshold)


def test_users_text_stays_text_in_a_spreadsheet(tmp_path):
    index = Index.from_records([Record("@a.jpg", "=1+1"), Record("b.jpg", 'say "x", y')])
    write_predictions(tmp_path, index, rank([np.eye(2)], 1.0, 1), unsure_below=0.9)
    assert [list(row.values()) for row in read_csv(tmp_path / "predictions.csv")] == [
        ["'@a.jpg", "'=1+1", "'=1+1", "0.731059", "true"],
        ["b.jpg", 'say "x", y', 'say "x", y', "0.731059", "true"],
    ]
