"""The training pictures as a search sees them."""

import dataclasses
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np

from bcn_keras.data.dataset import rows_by_class
from bcn_keras.data.splits import NO_FOLD
from bcn_keras.probe.design import Design, Loaded

FOLDS = 5
# Up to this many pictures, all are searched on and fitted through their N × N kernel.
MAX_ROWS = 4000
SAMPLED_PER_CLASS = 10  # Where a search must leave pictures out, it keeps this many of a class.


class Names(NamedTuple):
    """Unit vectors of the pictures, (rows, d), and of the classes' names, (classes, d)."""

    pictures: np.ndarray
    classes: np.ndarray


@dataclasses.dataclass(frozen=True)
class Examples:
    """Labelled rows of a design, in folds.

    Attributes:
        counts: Training pictures per class.
        rows: Those that are searched on: all, or a sample of a large set.
        loaded: Their part of the design.
        names: Where the backbone reads text.
        savepoints: A folder for the state of the fits on all the rows of a large set.
    """

    design: Design
    labels: np.ndarray
    folds: np.ndarray
    counts: np.ndarray
    rows: np.ndarray
    loaded: Loaded
    names: Names | None
    savepoints: Path | None = None

    @classmethod
    def load(
        cls,
        design: Design,
        labels: np.ndarray,
        folds: np.ndarray,
        counts: np.ndarray,
        names: Names | None,
        seed: int,
    ) -> Self:
        rows = sample(labels, MAX_ROWS, SAMPLED_PER_CLASS, seed)
        loaded = Loaded.of(design.load(rows, design.centres))
        return cls(design, labels, folds, counts, rows, loaded, names)

    @property
    def is_whole(self) -> bool:
        return len(self.rows) == len(self.labels)

    def take(self, rows: np.ndarray) -> "Examples":
        """Of a set that is loaded whole."""
        names = self.names._replace(pictures=self.names.pictures[rows]) if self.names else None
        kept = self.labels[rows], self.folds[rows], self.counts, np.arange(len(rows))
        return Examples(self.design, *kept, self.loaded.take(rows), names)

    def cosines(
        self, rows: np.ndarray, classes: np.ndarray | slice = slice(None)
    ) -> np.ndarray | float:
        return self.names.pictures[rows] @ self.names.classes[classes].T if self.names else 0.0


def splits(
    labels: np.ndarray, folds: np.ndarray, halved: bool = False
) -> list[tuple[np.ndarray, np.ndarray]]:
    """The rows to train on and to test. A class that lies wholly in one fold is not tested.

    `halved` trains on half of each class, from as few folds as hold that many.
    """
    pairs = []
    for fold in np.unique(folds[folds != NO_FOLD]):
        train = np.flatnonzero(folds != fold)
        if halved and len(train):
            train = train[np.argsort((folds[train] - fold) % FOLDS, kind="stable")]
            halves = [rows[: (len(rows) + 1) // 2] for rows in rows_by_class(labels[train])]
            train = train[np.concatenate(halves)]
        test = np.flatnonzero((folds == fold) & np.isin(labels, labels[train]))
        if len(test):
            pairs.append((train, test))
    return pairs


def sample(labels: np.ndarray, limit: int, per_class: int, seed: int) -> np.ndarray:
    """At most `limit` rows. Classes are thinned as far as `per_class`, and then left out."""
    classes, rng = rows_by_class(labels), np.random.default_rng(seed)
    sizes = np.array([len(rows) for rows in classes])
    if sizes.sum() <= limit:
        return np.arange(len(labels))
    caps = (cap for cap in range(per_class, limit) if np.minimum(sizes, cap).sum() <= limit)
    cap = max(caps, default=per_class)
    thinned = [rng.permutation(classes[i])[:cap] for i in rng.permutation(len(classes))]
    return np.sort(np.concatenate(thinned)[:limit])
