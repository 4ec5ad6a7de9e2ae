"""Unlabelled pictures to learn from. None may share a unit with a picture that measures a model."""

import dataclasses
from collections.abc import Callable

import numpy as np

from bcn_keras.common.console import log, some
from bcn_keras.dataset.identity import check_pictures
from bcn_keras.dataset.near_duplicates import NearDuplicateIndex, sketched
from bcn_keras.dataset.splits import AS_SEEN, Splits
from bcn_keras.dataset.table import Dataset
from bcn_keras.images.digests import digest_of

Vectors = Callable[[Dataset], np.ndarray]  # A backbone's, for each picture.

NO_PICTURES = Dataset.from_records([])


def check_pool(pool: Dataset, table: Dataset) -> Dataset:
    """Those that can be read, and are no copy of another or of one in the checked `table`."""
    if not len(pool):
        return pool
    pool = check_pictures(pool).usable()
    pool = pool.take(pool.originals())
    keys = {*table.keys}
    return pool.take(np.array([key not in keys for key in pool.keys], bool))


def apart_from(pool: Dataset, tests: Dataset, of_pool: Vectors, of_tests: Vectors) -> Dataset:
    """The `pool`, less all that shares a unit with any of the `tests`."""
    if not (len(pool) and len(tests)):
        return pool
    twins = NearDuplicateIndex.of(tests, sketched(of_tests(tests)))
    is_twin = twins.among(pool, sketched(of_pool(pool)))
    is_tainted = np.concatenate([is_twin, np.ones(len(tests), bool)])
    is_linked = Splits.of(pool.followed_by(tests)).linked_to(is_tainted)[: len(pool)]
    if is_linked.any():
        log.info(
            "%d unlabelled pictures are left out, since a val or test picture is %s: %s.",
            *(is_linked.sum(), AS_SEEN, some(pool.paths[is_linked].tolist(), 3)),
        )
    return pool.take(~is_linked)


def fingerprint(pool: Dataset, *more: str) -> str:
    """Changes with its pictures' contents, but not their place."""
    return digest_of("".join([*sorted(pool.keys), *more]).encode())


@dataclasses.dataclass(frozen=True)
class PseudoLabels:
    """Unlabelled `pictures`, with a model's `probabilities` for each, (pictures, classes)."""

    pictures: Dataset
    probabilities: np.ndarray

    def after(self, train: Dataset) -> Dataset:
        """Both as one set, with the likeliest class as each guess's label."""
        labels = self.probabilities.argmax(axis=1).astype(train.labels.dtype)
        return train.followed_by(dataclasses.replace(self.pictures, labels=labels))

    def targets(self, labels: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """The probabilities to learn for some `rows` of that set, whose `labels` these are."""
        targets = np.zeros((len(rows), self.probabilities.shape[1]), np.float32)
        targets[np.arange(len(rows)), labels[rows]] = 1
        places = rows - (len(labels) - len(self.pictures))
        targets[places >= 0] = self.probabilities[places[places >= 0]]
        return targets
