import dataclasses

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from bcn_keras.data.holdout import assign_folds, find_units, hold_out
from bcn_keras.data.index import Index, Record
from tests.helpers import normal

class_sizes = st.lists(st.integers(1, 40), min_size=2, max_size=8)


def index_of(labels, groups=None, digests=None):
    groups = groups or [""] * len(labels)
    records = [Record(f"{i:04d}", str(y), "train", groups[i]) for i, y in enumerate(labels)]
    digests = np.array(digests or [record.path for record in records], object)
    return dataclasses.replace(Index.from_records(records), digests=digests)


@given(st.integers(0, 99))
def test_bursts_never_straddle_folds(seed):
    bursts = np.repeat(np.arange(36), 3)
    labels = bursts // 12
    vectors = normal(36, 20, seed=seed)[bursts] + 0.02 * normal(len(bursts), 20)
    folds = assign_folds(labels, find_units(index_of(labels), vectors, 5), 5, seed)
    assert np.all(folds.reshape(-1, 3) == folds[::3, None])
    assert all(len(set(folds[labels == label])) == 5 for label in range(3))


@pytest.mark.parametrize(("spread", "units"), [(0.3, 3 * 5), (1.5, 3 * 20)])
def test_similar_pictures_are_held_out_together_only_where_they_come_in_bursts(spread, units):
    views = np.repeat(np.arange(15), 4)
    vectors = normal(15, 200)[views] + spread * normal(60, 200, seed=1)
    assert len(set(find_units(index_of(views // 5), vectors, 5))) == units


def test_groups_and_copies_are_joined_whatever_they_look_like():
    index = index_of([0, 1, 0, 0, 1, 1], ["g", "g", "h", "", "", ""], list("abcdee"))
    assert find_units(index, None, 5).tolist() == [0, 0, 1, 2, 3, 3]


@given(class_sizes)
def test_every_class_of_two_or_more_is_tested_and_trained_on(sizes):
    labels = np.repeat(np.arange(len(sizes)), sizes)
    folds = assign_folds(labels, find_units(index_of(labels), normal(len(labels), 30), 5), 5, 0)
    assert [len(set(folds[labels == c])) for c in range(len(sizes))] == [min(n, 5) for n in sizes]


@given(class_sizes, st.floats(0.05, 0.9), st.integers(0, 9))
def test_a_hold_out_is_stratified_and_never_takes_the_last_picture(sizes, fraction, seed):
    labels = np.repeat(np.arange(len(sizes)), sizes)
    held = np.bincount(labels, hold_out(labels, np.arange(len(labels)), fraction, seed))
    assert np.all(held < sizes)
    assert np.all(abs(held - fraction * np.array(sizes)) <= 1)


def test_a_hold_out_takes_whole_units():
    labels, units = np.arange(100) % 2, np.arange(100) // 4
    held = hold_out(labels, units, 0.2, 0).reshape(-1, 4)
    assert held.sum() == 20
    assert np.all(held == held[:, :1])
