"""Folds and hold-outs that keep look-alike pictures on one side.

Split at random, a photo from a burst nearly always has a twin in training, and the estimate is far
too good. So what is held out is a whole *unit*: a group that the manifest names, near-duplicates,
or where photos come in bursts a cluster of one class's most similar pictures. Where they do not,
such a cluster is a viewpoint or a colour, and holding it out makes the estimate far too bad.
"""

import numpy as np
import scipy.sparse
from scipy.cluster import hierarchy
from scipy.spatial import distance

from bcn_keras.data.directions import centred_directions, gaps_from
from bcn_keras.data.index import NO_GROUP, Index, rows_by_class

NEAR_DUPLICATE = 0.25  # Of the typical distance between two pictures of one class.
# Photos come in bursts if most have one of their class with at least this cosine. The median is
# 0.89 for shelves filmed with a phone, and 0.62 to 0.72 for independent cars, plankton and birds.
BURST = 0.82
MAX_CLUSTERED = 1000  # Further pictures of a class join the nearest of these.


def find_units(
    index: Index, descriptors: np.ndarray | None, clusters: int, assume_bursts: bool = False
) -> np.ndarray:
    """Numbers each row's unit. Copies of a file always share one.

    Args:
        index: Checked pictures.
        descriptors: A vector for each row. Without them, only copies and groups are joined.
        clusters: The most units that a class of bursts is divided into.
        assume_bursts: Whether to take it that there are bursts, without looking.
    """
    grouped = np.flatnonzero(index.groups != NO_GROUP)
    loose = np.flatnonzero(index.groups == NO_GROUP)
    links = [_links(np.arange(len(index)), index.digests), _links(grouped, index.groups[grouped])]
    if descriptors is not None and len(loose):
        vectors = centred_directions(descriptors)
        radius = near_duplicate_radius(vectors, index.labels)
        if not (assume_bursts or come_in_bursts(vectors[loose], index.labels[loose])):
            clusters = MAX_CLUSTERED
        classes = [loose[rows] for rows in rows_by_class(index.labels[loose]) if len(rows) > 1]
        links += [rows[_similarity_links(vectors[rows], clusters, radius)] for rows in classes]
    ends = np.concatenate(links, axis=1)
    graph = scipy.sparse.coo_array((np.ones(ends.shape[1]), tuple(ends)), (len(index),) * 2)
    return scipy.sparse.csgraph.connected_components(graph, directed=False)[1]


def come_in_bursts(vectors: np.ndarray, labels: np.ndarray) -> bool:
    """From the first pictures of each class, since a burst's files stand together."""
    classes = [vectors[rows[:30]] for rows in rows_by_class(labels) if len(rows) > 1]
    nearest = [np.sort(own @ own.T, axis=1)[:, -2] for own in classes]
    return bool(nearest) and bool(np.median(np.concatenate(nearest)) >= BURST)


def near_duplicate_radius(vectors: np.ndarray, labels: np.ndarray) -> float:
    classes = [rows for rows in rows_by_class(labels) if len(rows) > 1]
    spreads = [np.median(distance.pdist(vectors[rows[:50]])) for rows in classes]
    return NEAR_DUPLICATE * float(np.median(spreads or [0]))


def _links(rows: np.ndarray, keys: np.ndarray) -> np.ndarray:
    """Pairs, (2, n), that tie each row to the first with its key."""
    _, first, inverse = np.unique(keys, return_index=True, return_inverse=True)
    return np.stack([rows, rows[first[inverse]]])


def _similarity_links(vectors: np.ndarray, clusters: int, radius: float) -> np.ndarray:
    rows = np.arange(len(vectors))
    core = np.unique(np.linspace(0, len(rows) - 1, min(len(rows), MAX_CLUSTERED)).astype(int))
    similarity = vectors @ vectors[core].T
    gaps = gaps_from(similarity[core])
    tree = hierarchy.ward(distance.squareform(gaps, checks=False))
    return np.concatenate(
        [
            _links(core, hierarchy.fcluster(tree, clusters, "maxclust")),
            core[np.array(np.nonzero(gaps <= radius))],
            np.stack([rows, core[similarity.argmax(axis=1)]]),
        ],
        axis=1,
    )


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


def hold_out(labels: np.ndarray, units: np.ndarray, fraction: float, seed: int) -> np.ndarray:
    """A mask of about `fraction` of each class. It never takes a class's last picture."""
    rng = np.random.default_rng(seed)
    counts = np.bincount(labels)
    left, held = counts.copy(), np.zeros(len(labels), bool)
    # Rounded at random, so that small classes are held out in their share too.
    wanted = np.floor(fraction * counts + rng.random(len(counts)))
    members = rows_by_class(units)
    for rows in (members[i] for i in rng.permutation(len(members))):
        classes, sizes = np.unique(labels[rows], return_counts=True)
        missing = wanted[classes] - (counts - left)[classes]
        if missing.sum() >= sizes.sum() / 2 and np.all(left[classes] > sizes):
            held[rows] = True
            left[classes] -= sizes
    return held
