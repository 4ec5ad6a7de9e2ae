import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from bcn_keras.dataset.table import Dataset, Record
from bcn_keras.readers.long_tail import cut_long_tail
from bcn_keras.readers.options import DataOptions
from bcn_keras.training.tuning.sampling import Sampler
from tests.helpers import read_csv

COUNTS = np.array([900, 0, 100, 25])
LABELS = np.random.default_rng(0).permutation(np.repeat(np.arange(4, dtype=np.int32), COUNTS))
KINDS = ["instance", "class_balanced", "sqrt", "distinct"]


@pytest.mark.parametrize(("kind", "power"), [("instance", 1), ("sqrt", 0.5), ("class_balanced", 0)])
def test_class_frequencies(kind, power):
    rows = np.concatenate([Sampler(LABELS, 25, kind).epoch(n).ravel() for n in range(20)])
    expected = (COUNTS > 0) * COUNTS**power
    np.testing.assert_allclose(
        np.bincount(LABELS[rows]) / len(rows), expected / expected.sum(), atol=0.01
    )
    assert len(np.unique(rows)) > 1000


@given(st.integers(1, 2000))
def test_an_epoch_shows_every_picture_in_full_batches(batch_size):
    epoch = Sampler(LABELS, batch_size).epoch(3)
    assert epoch.shape[1] == batch_size
    assert len(np.unique(epoch)) == len(LABELS) > epoch.size - batch_size


def test_distinct_labels_at_inaturalists_size():
    labels = np.repeat(np.arange(8142), np.geomspace(20, 2, 8142).astype(int))
    assert all(len(set(labels[rows])) == 512 for rows in Sampler(labels, 512, "distinct").epoch(0))


@pytest.mark.parametrize("kind", KINDS)
def test_a_restart_draws_the_same_batches(kind):
    def draws(seed, first):
        return np.array(
            list(itertools.islice(Sampler(LABELS[:40], 2, kind, seed).batches(first), 50 - first))
        )

    np.testing.assert_array_equal(draws(0, 27), draws(0, 0)[27:])
    assert not np.array_equal(draws(0, 0), draws(1, 0))


def test_the_long_tailed_cut():
    splits = ["train"] * 100 + ["test"] * 5
    index = Dataset.from_records(
        Record(f"{c}{i}", c, s) for c in "abc" for i, s in enumerate(splits)
    )

    def cut(seed):
        return cut_long_tail(index, DataOptions(imbalance_ratio=25, imbalance_seed=seed))

    assert sorted(cut(0).counts()) == [4, 20, 100]
    assert len(cut(0).split("test")) == 15
    assert list(cut(0).paths) == list(cut(0).paths) != list(cut(1).paths)


@pytest.mark.parametrize(("name", "classes"), [("cifar10", 10), ("cifar100", 100)])
def test_the_published_cut_has_cifar_lts_counts(real_data, name, classes):
    rows = [row for row in read_csv(real_data / f"cifar/{name}_lt.csv") if row["split"] == "train"]
    published = Dataset.from_records(Record(row["path"], row["label"]) for row in rows)
    whole = published.take(
        np.unique(published.labels, return_index=True)[1].repeat(50_000 // classes)
    )
    options = DataOptions(imbalance_ratio=100, imbalance_order="published")
    np.testing.assert_array_equal(cut_long_tail(whole, options).counts(), published.counts())
    assert len(cut_long_tail(published, options)) == len(published)
