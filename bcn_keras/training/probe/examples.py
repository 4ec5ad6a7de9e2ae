"""The arrays that the search works on: labelled rows of a design matrix, in folds."""

import dataclasses
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np

from bcn_keras.dataset.table import rows_by_class
from bcn_keras.models.cross_validation import Fold, split_into_folds
from bcn_keras.models.heads import Shares
from bcn_keras.training.probe.design import Design, LoadedDesign, Parts, design_matrix
from bcn_keras.training.recipe.recipe import MAX_ROWS, Recipe

MIN_SAMPLED_PER_CLASS = 10  # Where a search must leave pictures out, a class keeps this many.


class NameVectors(NamedTuple):
    """Unit vectors of the pictures, (rows, d), and of the classes' names, (classes, d)."""

    pictures: np.ndarray
    classes: np.ndarray


@dataclasses.dataclass(frozen=True)
class Examples:
    """The training pictures as rows of a design matrix, with their labels and folds.

    Attributes:
        design: Computes the matrix's rows.
        labels: Each row's class.
        fold_numbers: Each row's fold.
        counts: The number of training pictures in each class.
        searched_rows: The rows that the search sees: all, or a sample of a large set.
        loaded: The part of the matrix that the searched rows make, in memory.
        names: The vectors to compare pictures with class names, if the backbone reads text.
        savepoints: A folder for the state of the long fits on all the rows of a large set.
        num_views: How many of the last rows are turned or mirrored copies. They are never tested.
    """

    design: Design
    labels: np.ndarray
    fold_numbers: np.ndarray
    counts: np.ndarray
    searched_rows: np.ndarray
    loaded: LoadedDesign
    names: NameVectors | None
    savepoints: Path | None = None
    num_views: int = 0

    @classmethod
    def load(
        cls,
        design: Design,
        labels: np.ndarray,
        fold_numbers: np.ndarray,
        counts: np.ndarray,
        names: NameVectors | None,
        seed: int,
    ) -> Self:
        """Loads all the design's rows into memory, or a sample if there are over `MAX_ROWS`.

        The sample keeps ten pictures of a class, so it holds some 400 classes at most.
        """
        rows = class_sample(labels, MAX_ROWS, MIN_SAMPLED_PER_CLASS, seed)
        loaded = LoadedDesign.of(design.load(rows, design.centres))
        return cls(design, labels, fold_numbers, counts, rows, loaded, names)

    @property
    def is_all_loaded(self) -> bool:
        """Whether every row is in memory, and not only a sample."""
        return len(self.searched_rows) == len(self.labels)

    def take(self, rows: np.ndarray) -> "Examples":
        """Returns some of the rows as examples of their own. All rows must be loaded."""
        num_views = int(np.sum(rows >= len(self.labels) - self.num_views))
        return self._with_rows(rows, self.loaded.take(rows), num_views)

    def with_views(self, shown_rows: np.ndarray, views: Parts) -> "Examples":
        """Returns the examples with `views` as further rows, which show the `shown_rows` turned.

        Each view gets the label and the fold of the row that it shows.
        """
        parts = {
            name: np.concatenate([part, views[name]]) for name, part in self.loaded.parts.items()
        }
        rows = np.concatenate([self.searched_rows, shown_rows])
        return self._with_rows(rows, LoadedDesign.of(parts), num_views=len(shown_rows))

    def folds(self, recipe: Recipe) -> list[Fold]:
        """Returns the rounds of cross-validation, whose rows count among the searched ones."""
        labels = self.labels[self.searched_rows]
        folds = split_into_folds(
            labels, self.fold_numbers[self.searched_rows], recipe.relies_on_names
        )
        first_view = len(labels) - self.num_views
        return [Fold(train, test[test < first_view]) for train, test in folds]

    def blocks(self, rows: np.ndarray, shares: Shares) -> Iterable[np.ndarray]:
        """Returns the design matrix of some rows in blocks, from memory if all are loaded."""
        if not self.is_all_loaded:
            return self.design.blocks(rows, shares)
        return [design_matrix({name: self.loaded.parts[name][rows] for name in shares}, shares)]

    def cosines(
        self, rows: np.ndarray, classes: np.ndarray | slice = slice(None)
    ) -> np.ndarray | float:
        """Returns the cosines of the rows' pictures with the classes' names, or 0 without names."""
        return self.names.pictures[rows] @ self.names.classes[classes].T if self.names else 0.0

    def _with_rows(self, rows: np.ndarray, loaded: LoadedDesign, num_views: int) -> "Examples":
        return Examples(
            self.design,
            self.labels[rows],
            self.fold_numbers[rows],
            self.counts,
            searched_rows=np.arange(len(rows)),
            loaded=loaded,
            names=self.names._replace(pictures=self.names.pictures[rows]) if self.names else None,
            num_views=num_views,
        )


def class_sample(labels: np.ndarray, limit: int, min_per_class: int, seed: int) -> np.ndarray:
    """Draws at most `limit` rows, as evenly from the classes as their sizes allow.

    The large classes are thinned first. If `min_per_class` of each are still too many, random
    classes are left out.
    """
    classes = rows_by_class(labels)
    sizes = np.array([len(rows) for rows in classes])
    if sizes.sum() <= limit:
        return np.arange(len(labels))
    caps = (cap for cap in range(min_per_class, limit) if np.minimum(sizes, cap).sum() <= limit)
    cap = max(caps, default=min_per_class)
    rng = np.random.default_rng(seed)
    thinned = [rng.permutation(classes[i])[:cap] for i in rng.permutation(len(classes))]
    return np.sort(np.concatenate(thinned)[:limit])
