"""Tests of whether a model's answers contradict an order of its classes."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from bcn_keras.jobs.class_order import find_misplaced_classes


def test_numbers_that_were_sorted_as_text_are_found():
    names = sorted(map(str, range(12)))
    labels = np.repeat(range(12), 2)
    found = find_misplaced_classes(labels, np.array([int(names[label]) for label in labels]), 12)
    assert {names[label]: output for label, output in found.items()} == {
        str(number): number for number in range(2, 12)
    }


@given(st.permutations(range(8)))
def test_any_other_order_of_a_faultless_model_is_found(order):
    labels = np.repeat(range(8), 3)
    expected = {label: output for label, output in enumerate(order) if label != output}
    assert find_misplaced_classes(labels, np.array(order)[labels], 8) == expected


def test_two_rare_classes_among_many_are_found():
    labels = np.repeat(range(200), [16] * 198 + [2, 2])
    assert find_misplaced_classes(labels, np.where(labels < 198, labels, 397 - labels), 200) == {
        198: 199,
        199: 198,
    }


@pytest.mark.parametrize("answers", [[0, 0, 0], [0, 0, 1], [1, 1, 1]])
def test_classes_that_are_merely_taken_for_others_contradict_nothing(answers):
    labels = np.repeat(range(3), [16, 3, 9])
    assert find_misplaced_classes(labels, np.array(answers)[labels], 3) == {}


@pytest.mark.parametrize(("classes", "accuracy"), [(2, 0.6), (5, 0.5), (50, 0.4), (50, 0.8)])
def test_a_weak_model_in_the_right_order_is_seldom_refused(classes, accuracy):
    rng, refused = np.random.default_rng(0), 0
    for _ in range(100):
        labels = np.repeat(range(classes), rng.integers(3, 17, classes))
        wrong = (labels + rng.integers(1, classes, len(labels))) % classes
        answers = np.where(rng.random(len(labels)) < accuracy, labels, wrong)
        refused += bool(find_misplaced_classes(labels, answers, classes))
    assert refused <= 2
