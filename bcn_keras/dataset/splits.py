"""Every division of pictures into those that a model learns from and those that measure it.

Split at random, a photo from a burst nearly always has a twin in training, and the estimate is far
too good. So a *unit* lies on one side: all that is linked by a copy, a box of one photo, a group or
a near-duplicate, or where photos come in bursts a cluster of one class's most similar pictures.
Where they do not, such a cluster is a viewpoint or a colour, and holding it out makes the estimate
far too bad.
"""

import dataclasses
import math
from typing import Self

import numpy as np
import scipy.sparse
from scipy.cluster import hierarchy
from scipy.spatial import distance

from bcn_keras.dataset.directions import (
    PAIRS_AT_ONCE,
    centred_directions,
    gaps_from,
    near_duplicate_radius,
)
from bcn_keras.dataset.table import Dataset, rows_by_class

# Photos come in bursts if most have one of their class with at least this cosine. The median is
# 0.89 for shelves filmed with a phone, and 0.62 to 0.72 for independent cars, plankton and birds.
BURST = 0.82
MAX_CLUSTERED = 1000  # Further pictures of a class join the nearest of these.
FOLDS = 5
BY_SIZE, BURST_SIZE = 0, 5  # In place of a number of clusters: one for so many pictures.
FEWEST_TO_HOLD_OUT, LONGEST_CHAIN = 10, 30  # Clusters of a class, and pictures.
DRAWS, MOST_COMPARED = 20, 20_000  # Of a hold-out. Among more pictures, any draw is typical.
NO_FOLD = -1  # Always trained on, and never tested.
AS_SEEN = "a copy, a near-duplicate, a box of the same photo or a picture of the same group"


@dataclasses.dataclass(frozen=True)
class Splits:
    """Some `pictures`, with the number of each one's unit."""

    pictures: Dataset
    units: np.ndarray

    @classmethod
    def of(
        cls,
        pictures: Dataset,
        descriptors: np.ndarray | None = None,
        clusters: int = MAX_CLUSTERED,
        fewest: int = 1,
    ) -> Self:
        """Finds the units.

        Args:
            pictures: Checked pictures.
            descriptors: A vector for each. Without them, only copies, boxes and groups link.
            clusters: The most units that a class of bursts is divided into, or `BY_SIZE`.
            fewest: The fewest that `BY_SIZE` gives.
        """
        links = [_links_among(pictures.digests), _links_among(pictures.groups)]
        if descriptors is not None:
            vectors = centred_directions(descriptors)
            links += _likeness_links(pictures, vectors, clusters, fewest)
        return cls(pictures, _components(np.concatenate(links, axis=1), len(pictures)))

    @classmethod
    def for_hold_out(cls, pictures: Dataset, descriptors: np.ndarray | None) -> Self:
        """Finds units that are small enough for a few of them to resemble their class.

        On a fixed rig, near-duplicates chain all the pictures of one kind of part together. Such a
        chain is cut into clusters, and scoring still leaves out any true near-duplicate.
        """
        splits = cls.of(pictures, descriptors, BY_SIZE, FEWEST_TO_HOLD_OUT)
        if descriptors is None:
            return splits
        vectors, sizes = centred_directions(descriptors), np.bincount(pictures.labels)
        links = [_links_among(pictures.digests), _links_among(pictures.groups)]
        for rows in rows_by_class(splits.units):
            longest = max(LONGEST_CHAIN, sizes[pictures.labels[rows[0]]] / FEWEST_TO_HOLD_OUT)
            if len(rows) > longest and not pictures.groups[rows].any():
                links.append(rows[_cluster_links(vectors[rows], len(rows) // BURST_SIZE)])
            else:
                links.append(_links(rows, splits.units[rows]))
        return cls(pictures, _components(np.concatenate(links, axis=1), len(pictures)))

    @classmethod
    def used_by(cls, known: Dataset, pictures: Dataset, is_test: bool) -> np.ndarray:
        """A mask of the `pictures` that share a unit with one of a run's `known` that it has used.

        For a test, that includes what it has calibrated on.
        """
        splits = cls.of(known.followed_by(pictures))
        return (splits.leaked() if is_test else splits.seen)[len(known) :]

    def with_whole_classes(self, share: float) -> Self:
        """With that share of the classes each in one unit, from the smallest up."""
        classes = sorted(rows_by_class(labels := self.pictures.labels), key=len)
        whole = np.concatenate(classes[: math.ceil(share * len(classes))])
        links = _links(np.arange(len(labels)), self.units), _links(whole, labels[whole])
        return dataclasses.replace(self, units=_components(np.hstack(links), len(labels)))

    def linked_to(self, mask: np.ndarray) -> np.ndarray:
        """A mask of the pictures that share a unit with any of `mask`."""
        return np.isin(self.units, self.units[mask])

    @property
    def seen(self) -> np.ndarray:
        """The pictures that can measure nothing, since the model has learnt from their unit."""
        return self.linked_to(self.pictures.seen_by != "")

    def leaked(self) -> np.ndarray:
        """The val and test pictures whose unit also lies in a split that is nearer to training."""
        splits, is_usable = self.pictures.splits, self.pictures.is_usable
        learnt = self.seen | self.linked_to(is_usable & (splits == "train"))
        calibrated = self.linked_to(is_usable & (splits == "val"))
        return is_usable & (((splits != "train") & learnt) | ((splits == "test") & calibrated))

    def folds(self, count: int, seed: int) -> np.ndarray:
        """Each picture's fold, or `NO_FOLD`."""
        folds, free = np.full(len(self.units), NO_FOLD), self._free()
        if free.any():
            folds[free] = assign_folds(self.pictures.labels[free], self.units[free], count, seed)
        return folds

    def hold_out(self, fraction: float, seed: int, vectors: np.ndarray | None = None) -> np.ndarray:
        """A mask of about `fraction` of each class. It never takes a class's last picture.

        Given the pictures' `vectors`, it is the one of several draws that is most like the whole.
        """
        rng = np.random.default_rng(seed)
        if vectors is None or len(vectors) > MOST_COMPARED:
            return self._drawn(fraction, rng)
        draws = [self._drawn(fraction, rng) for _ in range(DRAWS)]
        directions, labels = centred_directions(vectors), self.pictures.labels
        return min(draws, key=lambda held: _unlikeness(held, directions, labels))

    def smallest_unit(self) -> np.ndarray:
        """A mask of the smallest unit that can be held out, and is none of its classes' last."""
        labels, free = self.pictures.labels, self._free()
        counts = np.bincount(labels)
        for rows in sorted(rows_by_class(self.units), key=len):
            classes, sizes = np.unique(labels[rows], return_counts=True)
            if free[rows[0]] and np.all(counts[classes] > sizes):
                return self.units == self.units[rows[0]]
        return np.zeros(len(labels), bool)

    def _drawn(self, fraction: float, rng: np.random.Generator) -> np.ndarray:
        labels = self.pictures.labels
        free = self._free()
        counts = np.bincount(labels)
        left, held = counts.copy(), np.zeros(len(labels), bool)
        # Rounded at random, so that small classes are held out in their share too.
        wanted = np.floor(fraction * counts + rng.random(len(counts)))
        # Of a class that is partly seen, half the new pictures are left to learn from.
        unseen = np.bincount(labels[free], minlength=len(counts))
        wanted = np.where(unseen == counts, wanted, np.minimum(wanted, unseen // 2))
        members = rows_by_class(self.units)
        for rows in (members[i] for i in rng.permutation(len(members))):
            classes, sizes = np.unique(labels[rows], return_counts=True)
            missing = wanted[classes] - (counts - left)[classes]
            if free[rows[0]] and missing.sum() >= sizes.sum() / 2 and np.all(left[classes] > sizes):
                held[rows] = True
                left[classes] -= sizes
        return held

    def _free(self) -> np.ndarray:
        """The pictures that may be held out. Those of one class alone would measure nothing."""
        free = ~self.seen
        return free & (free.all() or len(np.unique(self.pictures.labels[free])) > 1)


def _unlikeness(held: np.ndarray, directions: np.ndarray, labels: np.ndarray) -> float:
    """Measures how far each class's held-out pictures lie from all of it, on average.

    It is scaled to what a random sample of their number would have, or large draws would win.
    """
    gaps = []
    for rows in rows_by_class(labels):
        if 0 < (count := held[rows].sum()) < len(rows):
            gap = directions[rows[held[rows]]].mean(axis=0) - directions[rows].mean(axis=0)
            gaps.append(count * (gap @ gap) / (directions[rows].var(axis=0).sum() or 1))
    return float(np.mean(gaps)) if gaps else np.inf


def for_fitting(table: Dataset) -> Dataset:
    """The usable pictures, less any val or test one whose unit is trained on."""
    return table.take(table.is_usable & ~Splits.of(table).leaked())


def _likeness_links(
    pictures: Dataset, vectors: np.ndarray, clusters: int, fewest: int
) -> list[np.ndarray]:
    """Near-duplicates link across groups too. Clusters only stand in where no group is named."""
    labels, loose = pictures.labels, np.flatnonzero(pictures.groups == "")
    radius = near_duplicate_radius(vectors, labels)
    classes = [rows for rows in rows_by_class(labels) if len(rows) > 1]
    links = [rows[_close_links(vectors[rows], radius)] for rows in classes]
    if come_in_bursts(vectors[loose], labels[loose]):
        classes = [loose[rows] for rows in rows_by_class(labels[loose]) if len(rows) > 1]
        for rows in classes:
            by_size = max(math.ceil(len(rows) / BURST_SIZE), fewest)
            count = by_size if clusters == BY_SIZE else clusters
            links.append(rows[_cluster_links(vectors[rows], count)])
    return links


def come_in_bursts(vectors: np.ndarray, labels: np.ndarray) -> bool:
    """From the first pictures of each class, since a burst's files stand together."""
    classes = [vectors[rows[:30]] for rows in rows_by_class(labels) if len(rows) > 1]
    nearest = [np.sort(own @ own.T, axis=1)[:, -2] for own in classes]
    return bool(nearest) and bool(np.median(np.concatenate(nearest)) >= BURST)


def _links(rows: np.ndarray, keys: np.ndarray) -> np.ndarray:
    """Pairs, (2, n), that tie each row to the first with its key."""
    _, first, inverse = np.unique(keys, return_index=True, return_inverse=True)
    return np.stack([rows, rows[first[inverse]]])


def _links_among(names: np.ndarray) -> np.ndarray:
    named = np.flatnonzero(names != "")
    return _links(named, names[named])


def _close_links(vectors: np.ndarray, radius: float) -> np.ndarray:
    """Pairs that connect all the rows within `radius` of each other, a block of rows at a time."""
    every, links = np.arange(len(vectors)), []
    for rows in np.array_split(every, 1 + len(vectors) ** 2 // PAIRS_AT_ONCE):
        own, others = np.nonzero(gaps_from(vectors[rows] @ vectors.T) <= radius)
        links.append(_links(every, _components(np.stack([rows[own], others]), len(vectors))))
    return np.concatenate(links, axis=1)


def _components(links: np.ndarray, count: int) -> np.ndarray:
    graph = scipy.sparse.coo_array((np.ones(links.shape[1]), tuple(links)), (count, count))
    return scipy.sparse.csgraph.connected_components(graph, directed=False)[1]


def _cluster_links(vectors: np.ndarray, clusters: int) -> np.ndarray:
    rows = np.arange(len(vectors))
    core = np.unique(np.linspace(0, len(rows) - 1, min(len(rows), MAX_CLUSTERED)).astype(int))
    similarity = vectors @ vectors[core].T
    tree = hierarchy.ward(distance.squareform(gaps_from(similarity[core]), checks=False))
    in_clusters = _links(core, hierarchy.fcluster(tree, clusters, "maxclust"))
    return np.concatenate([in_clusters, [rows, core[similarity.argmax(axis=1)]]], axis=1)


def assign_folds(labels: np.ndarray, units: np.ndarray, folds: int, seed: int) -> np.ndarray:
    """Each row's fold. Every class is spread as evenly as its units allow, the smallest first."""
    rng = np.random.default_rng(seed)
    fold_of_unit = np.full(units.max() + 1, -1)
    totals = rng.random(folds)  # Under one picture: it only breaks ties.
    for rows in sorted(rows_by_class(labels), key=len):
        own, sizes = np.unique(units[rows], return_counts=True)
        placed = fold_of_unit[own] >= 0
        loads = np.bincount(fold_of_unit[own[placed]], sizes[placed], folds).astype(float)
        for i in np.lexsort((rng.random(len(own)), -sizes)):
            if not placed[i]:
                fold = fold_of_unit[own[i]] = np.lexsort((totals, loads))[0]
                loads[fold] += sizes[i]
                totals[fold] += sizes[i]
    return fold_of_unit[units]
