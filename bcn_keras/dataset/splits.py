"""Every division of pictures into those that a model learns from and those that measure it.

Split at random, a photo from a burst nearly always has a near-duplicate in training, and the
estimate is far too good. So a *unit* lies on one side: all that is linked by a copy, a box of one
photo, a group or a near-duplicate, or where photos come in bursts a cluster of one class's most
similar pictures. Where they do not, such a cluster is a viewpoint or a colour, and holding it out
makes the estimate far too bad.

Units are the connected components of a graph. Its *links* are pairs of rows, of shape (2, n).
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
    distances_from_cosines,
    near_duplicate_radius,
)
from bcn_keras.dataset.table import Dataset, rows_by_class

# Photos come in bursts if most have one of their class with at least this cosine. The median is
# 0.89 for shelves filmed with a phone, and 0.62 to 0.72 for independent cars, plankton and birds.
MIN_BURST_COSINE = 0.82
MAX_CLUSTERED = 1000  # Further pictures of a class join the nearest of these.
FOLDS = 5
BURST_SIZE = 5
BY_SIZE = 0  # In place of a number of clusters, this asks for one for every `BURST_SIZE` pictures.
PICTURES_TESTED_FOR_BURSTS = 30  # In each class.
MIN_HOLD_OUT_CLUSTERS = 10  # The clusters of a class, from which a hold-out picks.
MAX_CHAIN_PICTURES = 30  # A hold-out may cut a longer chain of near-duplicates.
HOLD_OUT_DRAWS = 20
MAX_PICTURES_COMPARED = 20_000  # Among more pictures, any draw of a hold-out is typical.
NO_FOLD = -1  # Always trained on, and never tested.
SAME_UNIT_WORDING = (
    "a copy, a near-duplicate, a box of the same photo or a picture of the same group"
)


@dataclasses.dataclass(frozen=True)
class Splits:
    """Some `pictures` and each one's unit number, from which folds and hold-outs are drawn."""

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
        links = _copy_and_group_links(pictures)
        if descriptors is not None:
            directions = centred_directions(descriptors)
            links += _near_duplicate_links(pictures, directions)
            links += _burst_links(pictures, directions, clusters, fewest)
        return cls(pictures, _connected_components(links, len(pictures)))

    @classmethod
    def for_hold_out(cls, pictures: Dataset, descriptors: np.ndarray | None) -> Self:
        """Finds units that are small enough for a few of them to resemble their class.

        On a fixed rig, near-duplicates chain all the pictures of one kind of part together. Such a
        chain is cut into clusters, and scoring still leaves out any true near-duplicate.
        """
        splits = cls.of(pictures, descriptors, clusters=BY_SIZE, fewest=MIN_HOLD_OUT_CLUSTERS)
        if descriptors is None:
            return splits
        directions = centred_directions(descriptors)
        class_sizes = np.bincount(pictures.labels)
        links = _copy_and_group_links(pictures)
        for rows in rows_by_class(splits.units):
            class_size = class_sizes[pictures.labels[rows[0]]]
            longest_chain = max(MAX_CHAIN_PICTURES, class_size / MIN_HOLD_OUT_CLUSTERS)
            if len(rows) > longest_chain and not pictures.groups[rows].any():
                links.append(rows[_cluster_links(directions[rows], len(rows) // BURST_SIZE)])
            else:
                links.append(_links_by_key(rows, splits.units[rows]))
        return cls(pictures, _connected_components(links, len(pictures)))

    @classmethod
    def used_by(cls, known: Dataset, pictures: Dataset, is_test: bool) -> np.ndarray:
        """Returns a mask of the `pictures` that share a unit with one that a run has used.

        Args:
            known: The run's own table.
            pictures: The pictures that are to measure it.
            is_test: Whether the pictures that it has calibrated on count too, and not only those
                that it has learnt from.
        """
        splits = cls.of(known.followed_by(pictures))
        is_used = splits.leaked() if is_test else splits.seen
        return is_used[len(known) :]

    def with_whole_classes(self, share: float) -> Self:
        """Makes each of the smallest classes one unit, up to that `share` of the classes."""
        labels = self.pictures.labels
        classes = sorted(rows_by_class(labels), key=len)
        merged_rows = np.concatenate(classes[: math.ceil(share * len(classes))])
        links = [
            _links_by_key(np.arange(len(labels)), self.units),
            _links_by_key(merged_rows, labels[merged_rows]),
        ]
        return dataclasses.replace(self, units=_connected_components(links, len(labels)))

    def linked_to(self, mask: np.ndarray) -> np.ndarray:
        """Returns a mask of the pictures that share a unit with any of `mask`."""
        return np.isin(self.units, self.units[mask])

    @property
    def seen(self) -> np.ndarray:
        """A mask of the pictures that can measure nothing, as the model has learnt their unit."""
        return self.linked_to(self.pictures.seen_by != "")

    def leaked(self) -> np.ndarray:
        """Returns a mask of the val and test pictures with a unit in a split nearer to training."""
        splits = self.pictures.splits
        is_usable = self.pictures.is_usable
        learnt = self.seen | self.linked_to(is_usable & (splits == "train"))
        calibrated = self.linked_to(is_usable & (splits == "val"))
        return is_usable & (((splits != "train") & learnt) | ((splits == "test") & calibrated))

    def folds(self, count: int, seed: int) -> np.ndarray:
        """Returns each picture's fold out of `count`, or `NO_FOLD` if it may not be held out."""
        folds = np.full(len(self.units), NO_FOLD)
        eligible = self._may_be_held_out()
        if eligible.any():
            labels = self.pictures.labels[eligible]
            folds[eligible] = assign_folds(labels, self.units[eligible], count, seed)
        return folds

    def hold_out(self, fraction: float, seed: int, vectors: np.ndarray | None = None) -> np.ndarray:
        """Returns a mask of about `fraction` of each class, which never has a class's last picture.

        Given the pictures' `vectors`, it is the one of several draws that is most like the whole.
        """
        rng = np.random.default_rng(seed)
        if vectors is None or len(vectors) > MAX_PICTURES_COMPARED:
            return self._draw_hold_out(fraction, rng)
        draws = [self._draw_hold_out(fraction, rng) for _ in range(HOLD_OUT_DRAWS)]
        directions = centred_directions(vectors)
        return min(draws, key=lambda held: _mean_shift(held, directions, self.pictures.labels))

    def smallest_unit(self) -> np.ndarray:
        """Returns a mask of the smallest unit that can be held out without emptying a class.

        The mask is all false if there is no such unit.
        """
        labels = self.pictures.labels
        eligible = self._may_be_held_out()
        class_sizes = np.bincount(labels)
        for rows in sorted(rows_by_class(self.units), key=len):
            classes, in_unit = np.unique(labels[rows], return_counts=True)
            if eligible[rows[0]] and np.all(class_sizes[classes] > in_unit):
                return self.units == self.units[rows[0]]
        return np.zeros(len(labels), bool)

    def _draw_hold_out(self, fraction: float, rng: np.random.Generator) -> np.ndarray:
        """Takes whole units in random order, while their classes are short of their quotas."""
        labels = self.pictures.labels
        eligible = self._may_be_held_out()
        class_sizes = np.bincount(labels)
        # Rounded at random, so that small classes are held out in their share too.
        quotas = np.floor(fraction * class_sizes + rng.random(len(class_sizes)))
        # Of a class that is partly seen, half the new pictures are left to learn from.
        unseen = np.bincount(labels[eligible], minlength=len(class_sizes))
        quotas = np.where(unseen == class_sizes, quotas, np.minimum(quotas, unseen // 2))

        is_held = np.zeros(len(labels), bool)
        held_counts = np.zeros_like(class_sizes)
        rows_of_units = rows_by_class(self.units)
        for unit in rng.permutation(len(rows_of_units)):
            rows = rows_of_units[unit]
            classes, in_unit = np.unique(labels[rows], return_counts=True)
            shortfall = quotas[classes] - held_counts[classes]
            remaining = class_sizes[classes] - held_counts[classes]
            is_wanted = shortfall.sum() >= in_unit.sum() / 2
            if eligible[rows[0]] and is_wanted and np.all(remaining > in_unit):
                is_held[rows] = True
                held_counts[classes] += in_unit
        return is_held

    def _may_be_held_out(self) -> np.ndarray:
        """Returns a mask of the pictures whose unit the model has not learnt from.

        If it has seen some pictures, and the rest are all of one class, the mask is all false. One
        class alone would measure nothing.
        """
        unseen = ~self.seen
        if unseen.all() or len(np.unique(self.pictures.labels[unseen])) > 1:
            return unseen
        return np.zeros_like(unseen)


def _mean_shift(held: np.ndarray, directions: np.ndarray, labels: np.ndarray) -> float:
    """Measures how far each class's held-out pictures lie from all of it, on average.

    It is scaled to what a random sample of their number would have, or large draws would win.
    """
    shifts = []
    for rows in rows_by_class(labels):
        held_rows = rows[held[rows]]
        held_count = held[rows].sum()
        if 0 < held_count < len(rows):
            offset = directions[held_rows].mean(axis=0) - directions[rows].mean(axis=0)
            variance = directions[rows].var(axis=0).sum()
            shifts.append(held_count * (offset @ offset) / (variance or 1))
    return float(np.mean(shifts)) if shifts else np.inf


def without_leaks(table: Dataset) -> Dataset:
    """Returns the usable pictures, less the val and test ones that have `leaked`."""
    return table.take(table.is_usable & ~Splits.of(table).leaked())


def _copy_and_group_links(pictures: Dataset) -> list[np.ndarray]:
    """Links the pictures that share a digest, as copies and a photo's boxes do, or a group."""
    links = []
    for names in (pictures.digests, pictures.groups):
        named = np.flatnonzero(names != "")
        links.append(_links_by_key(named, names[named]))
    return links


def _near_duplicate_links(pictures: Dataset, directions: np.ndarray) -> list[np.ndarray]:
    """Links the near-duplicates within each class, across groups too."""
    radius = near_duplicate_radius(directions, pictures.labels)
    classes = [rows for rows in rows_by_class(pictures.labels) if len(rows) > 1]
    return [rows[_links_within_radius(directions[rows], radius)] for rows in classes]


def _burst_links(
    pictures: Dataset, directions: np.ndarray, clusters: int, fewest: int
) -> list[np.ndarray]:
    """Links each class into clusters, if its pictures come in bursts (see `Splits.of`).

    Clusters only stand in where no group is named.
    """
    ungrouped = np.flatnonzero(pictures.groups == "")
    labels = pictures.labels[ungrouped]
    if not come_in_bursts(directions[ungrouped], labels):
        return []
    classes = [ungrouped[rows] for rows in rows_by_class(labels) if len(rows) > 1]
    links = []
    for rows in classes:
        count = max(math.ceil(len(rows) / BURST_SIZE), fewest) if clusters == BY_SIZE else clusters
        links.append(rows[_cluster_links(directions[rows], count)])
    return links


def come_in_bursts(vectors: np.ndarray, labels: np.ndarray) -> bool:
    """Returns whether most pictures have a very close neighbour in their class, by unit vectors.

    It looks at the first pictures of each class, since a burst's files stand together.
    """
    nearest_cosines = []
    for rows in rows_by_class(labels):
        if len(rows) > 1:
            sample = vectors[rows[:PICTURES_TESTED_FOR_BURSTS]]
            # The greatest cosine is a picture's with itself.
            nearest_cosines.append(np.sort(sample @ sample.T, axis=1)[:, -2])
    if not nearest_cosines:
        return False
    return bool(np.median(np.concatenate(nearest_cosines)) >= MIN_BURST_COSINE)


def _links_by_key(rows: np.ndarray, keys: np.ndarray) -> np.ndarray:
    """Links each row to the first that has the same key."""
    _, first, inverse = np.unique(keys, return_index=True, return_inverse=True)
    return np.stack([rows, rows[first[inverse]]])


def _links_within_radius(directions: np.ndarray, radius: float) -> np.ndarray:
    """Returns links that connect all the rows within `radius` of each other."""
    count = len(directions)
    all_rows = np.arange(count)
    links = []
    for block in np.array_split(all_rows, 1 + count**2 // PAIRS_AT_ONCE):
        in_block, neighbours = np.nonzero(
            distances_from_cosines(directions[block] @ directions.T) <= radius
        )
        # One link for each row connects the same rows as all the pairs, in far less memory.
        components = _connected_components([np.stack([block[in_block], neighbours])], count)
        links.append(_links_by_key(all_rows, components))
    return np.concatenate(links, axis=1)


def _connected_components(links: list[np.ndarray], row_count: int) -> np.ndarray:
    """Returns the number of each row's component, in the graph of all these links."""
    edges = np.concatenate(links, axis=1)
    graph = scipy.sparse.coo_array((np.ones(edges.shape[1]), tuple(edges)), (row_count, row_count))
    return scipy.sparse.csgraph.connected_components(graph, directed=False)[1]


def _cluster_links(directions: np.ndarray, clusters: int) -> np.ndarray:
    """Links the rows into at most so many `clusters`, by Ward's method on a sample of them."""
    rows = np.arange(len(directions))
    sample = np.unique(np.linspace(0, len(rows) - 1, min(len(rows), MAX_CLUSTERED)).astype(int))
    cosines = directions @ directions[sample].T
    tree = hierarchy.ward(
        distance.squareform(distances_from_cosines(cosines[sample]), checks=False)
    )
    within_sample = _links_by_key(sample, hierarchy.fcluster(tree, clusters, "maxclust"))
    to_nearest_in_sample = np.stack([rows, sample[cosines.argmax(axis=1)]])
    return np.concatenate([within_sample, to_nearest_in_sample], axis=1)


def assign_folds(labels: np.ndarray, units: np.ndarray, folds: int, seed: int) -> np.ndarray:
    """Returns each row's fold. Every class is spread as evenly as its units allow.

    The smallest class goes first. Its units, from the largest down, each join the fold that has
    the fewest pictures of that class, or in a tie the fewest of all.
    """
    rng = np.random.default_rng(seed)
    fold_of_unit = np.full(units.max() + 1, -1)
    fold_sizes = rng.random(folds)  # Under one picture: it only breaks ties.
    for rows in sorted(rows_by_class(labels), key=len):
        class_units, sizes = np.unique(units[rows], return_counts=True)
        is_placed = fold_of_unit[class_units] >= 0  # A smaller class has shared the unit.
        class_counts = np.bincount(
            fold_of_unit[class_units[is_placed]], weights=sizes[is_placed], minlength=folds
        ).astype(float)
        largest_first = np.lexsort((rng.random(len(class_units)), -sizes))
        for i in largest_first:
            if not is_placed[i]:
                fold = np.lexsort((fold_sizes, class_counts))[0]
                fold_of_unit[class_units[i]] = fold
                class_counts[fold] += sizes[i]
                fold_sizes[fold] += sizes[i]
    return fold_of_unit[units]
