import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from bcn_keras.dataset.splits import NO_FOLD, Splits
from bcn_keras.dataset.table import Dataset, Record
from tests.helpers import normal

class_sizes = st.lists(st.integers(1, 40), min_size=2, max_size=8)


def pictures(labels, **columns):
    """Each keyword is a field of the records, with a value for each."""
    return Dataset.from_records(
        Record(f"{i:04d}", str(label), **{field: each[i] for field, each in columns.items()})
        for i, label in enumerate(labels)
    )


@given(st.integers(0, 99))
def test_bursts_never_straddle_folds(seed):
    bursts = np.repeat(np.arange(36), 3)
    labels = bursts // 12
    vectors = normal(36, 20, seed=seed)[bursts] + 0.02 * normal(len(bursts), 20)
    folds = Splits.of(pictures(labels), vectors, 5).folds(5, seed)
    assert np.all(folds.reshape(-1, 3) == folds[::3, None])
    assert all(len(set(folds[labels == label])) == 5 for label in range(3))


@pytest.mark.parametrize(("spread", "units"), [(0.3, 3 * 5), (1.5, 3 * 20)])
def test_similar_pictures_are_held_out_together_only_where_they_come_in_bursts(spread, units):
    views = np.repeat(np.arange(15), 4)
    vectors = normal(15, 200)[views] + spread * normal(60, 200, seed=1)
    assert len(set(Splits.of(pictures(views // 5), vectors, 5).units)) == units


def test_groups_and_copies_are_joined_whatever_they_look_like():
    dataset = pictures([0, 1, 0, 0, 1, 1], group=["g", "g", "h", "", "", ""], digest="abcdee")
    assert Splits.of(dataset).units.tolist() == [0, 0, 1, 2, 3, 3]


@given(class_sizes)
def test_every_class_of_two_or_more_is_tested_and_trained_on(sizes):
    labels = np.repeat(np.arange(len(sizes)), sizes)
    folds = Splits.of(pictures(labels), normal(len(labels), 30), 5).folds(5, 0)
    assert [len(set(folds[labels == c])) for c in range(len(sizes))] == [min(n, 5) for n in sizes]


@given(class_sizes, st.floats(0.05, 0.9), st.integers(0, 9))
def test_a_hold_out_is_stratified_and_never_takes_the_last_picture(sizes, fraction, seed):
    labels = np.repeat(np.arange(len(sizes)), sizes)
    held = np.bincount(labels, Splits.of(pictures(labels)).hold_out(fraction, seed))
    assert np.all(held < sizes)
    assert np.all(abs(held - fraction * np.array(sizes)) <= 1)


def test_a_hold_out_takes_whole_units():
    labels, units = np.arange(100) % 2, np.arange(100) // 4
    held = Splits(pictures(labels), units).hold_out(0.2, 0).reshape(-1, 4)
    assert held.sum() == 20
    assert np.all(held == held[:, :1])


@pytest.mark.parametrize("groups", ["abcdefghijkl", ["a", *[""] * 11]])
def test_near_duplicates_are_linked_across_groups(groups):
    vectors = normal(12, 200)
    vectors[7] = vectors[0] + 0.01 * normal(200, seed=1)
    units = Splits.of(pictures([0] * 12, group=groups), vectors).units
    assert (units[0], len(set(units))) == (units[7], 11)


def test_what_shares_a_unit_with_a_split_nearer_to_training_has_leaked():
    rows = [
        ("train", "a", "site", (), False),
        ("test", "a", "", (), True),
        ("test", "a", "", (0, 0, 5, 5), True),
        ("val", "b", "site", (), True),
        ("val", "c", "", (), False),
        ("test", "c", "", (), True),
        ("test", "d", "elsewhere", (), False),
    ]
    *columns, expected = zip(*rows, strict=True)
    fields = dict(zip(("split", "digest", "group", "box"), columns, strict=True))
    assert tuple(Splits.of(pictures([0] * len(rows), **fields)).leaked()) == expected


@given(st.integers(0, 99))
def test_what_the_weights_have_learnt_from_is_never_held_out(seed):
    labels, groups = np.arange(60) % 3, np.arange(60) // 2
    is_seen = np.random.default_rng(seed).random(60) < 0.3
    splits = Splits.of(
        pictures(labels, group=groups.astype(str), seen_by=np.where(is_seen, "backbone", ""))
    )
    is_tainted = np.isin(groups, groups[is_seen])
    assert np.array_equal(splits.folds(5, seed) == NO_FOLD, is_tainted)
    held = splits.hold_out(0.2, seed)
    assert held.any()
    assert not held[is_tainted].any()
