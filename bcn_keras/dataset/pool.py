"""The pool of unlabelled pictures to learn from, and their pseudo-labels.

No picture of the pool may share a unit with a picture that measures the model.
"""

import dataclasses
from collections.abc import Callable

import numpy as np

from bcn_keras.common.console import log, some
from bcn_keras.dataset.identity import check_pictures
from bcn_keras.dataset.near_duplicates import NearDuplicateIndex, sketched
from bcn_keras.dataset.splits import SAME_UNIT_WORDING, Splits
from bcn_keras.dataset.table import Dataset
from bcn_keras.images.digests import digest_of

Vectors = Callable[[Dataset], np.ndarray]  # Returns a backbone's vector for each picture.

NO_PICTURES = Dataset.from_records([])


def check_pool(pool: Dataset, table: Dataset) -> Dataset:
    """Keeps the pictures that can be read, less copies of each other and of the checked `table`."""
    if not len(pool):
        return pool
    pool = check_pictures(pool).usable()
    pool = pool.take(pool.originals())
    table_keys = set(table.keys)
    return pool.take(np.array([key not in table_keys for key in pool.keys], bool))


def without_test_neighbours(
    pool: Dataset, tests: Dataset, of_pool: Vectors, of_tests: Vectors
) -> Dataset:
    """Removes from the pool every picture that shares a unit with one that measures the model.

    Args:
        pool: The checked unlabelled pictures.
        tests: The pictures that are to measure the model.
        of_pool: Gives the vectors of the pool's pictures, by which near-duplicates are found.
        of_tests: Gives the vectors of the `tests`, from the same backbone.
    """
    if not (len(pool) and len(tests)):
        return pool
    index = NearDuplicateIndex.of(tests, sketched(of_tests(tests)))
    is_near_duplicate = index.has_near_duplicate(pool, sketched(of_pool(pool)))
    is_test_or_like_one = np.concatenate([is_near_duplicate, np.ones(len(tests), bool)])
    is_linked = Splits.of(pool.followed_by(tests)).linked_to(is_test_or_like_one)[: len(pool)]
    if is_linked.any():
        log.info(
            "%d unlabelled pictures are left out, since a val or test picture is %s: %s.",
            is_linked.sum(),
            SAME_UNIT_WORDING,
            some(pool.paths[is_linked].tolist(), 3),
        )
    return pool.take(~is_linked)


def fingerprint(pool: Dataset, *more: str) -> str:
    """Hashes the contents of the pool's pictures and any `more` texts. Paths play no part."""
    return digest_of("".join([*sorted(pool.keys), *more]).encode())


@dataclasses.dataclass(frozen=True)
class PseudoLabels:
    """Unlabelled `pictures`, with a model's `probabilities` for each, (pictures, classes)."""

    pictures: Dataset
    probabilities: np.ndarray

    def after(self, train: Dataset) -> Dataset:
        """Returns `train` followed by these pictures, each labelled with its likeliest class."""
        labels = self.probabilities.argmax(axis=1).astype(train.labels.dtype)
        return train.followed_by(dataclasses.replace(self.pictures, labels=labels))
