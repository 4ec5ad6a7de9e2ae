"""Ranks unlabelled pictures by how much they are worth a person's time, and clusters them."""

import math
from typing import NamedTuple

import numpy as np
from scipy.cluster import hierarchy
from scipy.spatial import distance

from bcn_keras.dataset.directions import distances_from_cosines, unit_vectors
from bcn_keras.dataset.table import rows_by_class

# Candidates for each picture that is wanted. The others are never compared with those picked.
SHORTLIST_PER_PICK = 5
MEAN_CLUSTER_SIZE = 12  # The larger the clusters are, the more is left to untick.
# A novel picture's worth halves after so many, so that a folder of junk cannot fill the page.
NOVEL_PICKS_PER_HALVING = 5


class Unreviewed(NamedTuple):
    """The pictures to pick from, as arrays with a row for each.

    Attributes:
        directions: The backbone's vectors, centred and of unit length.
        classes: The model's best few classes, from the first down.
        scores: Their probabilities.
        novel: Whether the picture is unlike all the classes.
    """

    directions: np.ndarray
    classes: np.ndarray
    scores: np.ndarray
    novel: np.ndarray


def review_order(
    pool: Unreviewed, counts: np.ndarray, limit: int, radius: float
) -> tuple[list[int], int]:
    """Picks the pictures that are most worth labelling, one at a time.

    A picture is worth the model's doubt about it, times the rarity of its likely classes, times its
    distance from the nearest picture picked so far. Each pick makes its likely classes less rare.

    Args:
        pool: The pictures to pick from.
        counts: The number of each class's training pictures.
        limit: The most pictures to pick.
        radius: The distance within which a picture is a near-duplicate of a pick.

    Returns:
        The picked rows with the best first, and how many were passed over as near-duplicates.
    """
    expected_counts = counts.clip(1).astype(float)
    picked: list[int] = []
    num_near_duplicates = 0
    ranked = np.argsort(-_worth(pool, expected_counts, num_novel_picked=0), kind="stable")
    shortlist_size = SHORTLIST_PER_PICK * limit
    # A later shortlist is reached only where nearly all of the one before were near-duplicates.
    for rows in np.split(ranked, range(shortlist_size, len(ranked), shortlist_size)):
        shortlist = Unreviewed(*(column[rows] for column in pool))
        is_candidate = np.ones(len(rows), bool)
        distances = _distance_to_nearest(shortlist.directions, pool.directions[picked])
        while len(picked) < limit:
            num_near_duplicates += int(np.sum(is_candidate & (distances <= radius)))
            is_candidate &= distances > radius
            if not is_candidate.any():
                break
            num_novel_picked = int(pool.novel[picked].sum())
            worth = _worth(shortlist, expected_counts, num_novel_picked) * distances
            best = int(np.where(is_candidate, worth, -1).argmax())

            picked.append(int(rows[best]))
            is_candidate[best] = False
            if not shortlist.novel[best]:
                expected_counts[shortlist.classes[best]] += shortlist.scores[best]
            to_best = _distance_to_nearest(shortlist.directions, shortlist.directions[best, None])
            distances = np.minimum(distances, to_best)
    return picked, num_near_duplicates


def assign_clusters(directions: np.ndarray) -> list[tuple[int, float]]:
    """Clusters unit vectors by Ward's method.

    Returns:
        For each vector, the number of its cluster and its distance from that cluster's centre. The
        clusters that are largest and tightest get the lowest numbers.
    """
    if len(directions) < 2:
        return [(0, 0.0)] * len(directions)
    pair_distances = distance.squareform(
        distances_from_cosines(directions @ directions.T), checks=False
    )
    max_clusters = math.ceil(len(directions) / MEAN_CLUSTER_SIZE)
    cluster_ids = hierarchy.fcluster(hierarchy.ward(pair_distances), max_clusters, "maxclust")
    members = rows_by_class(cluster_ids)

    # The length of a cluster's sum grows with both its size and its tightness.
    sums = np.stack([directions[rows].sum(axis=0) for rows in members])
    best_first = np.argsort(-np.linalg.norm(sums, axis=1), kind="stable")
    assignments = {}
    for number, cluster in enumerate(best_first):
        rows = members[cluster]
        centre = unit_vectors(sums[[cluster]])[0]
        for row, to_centre in zip(
            rows, distances_from_cosines(directions[rows] @ centre), strict=True
        ):
            assignments[row] = (number, to_centre)
    return [assignments[row] for row in range(len(directions))]


def _worth(pool: Unreviewed, counts: np.ndarray, num_novel_picked: int) -> np.ndarray:
    """Returns each picture's worth by itself: doubt times rarity, or its novelty if greater."""
    doubt = np.sqrt((1 - pool.scores[:, 0] + pool.scores[:, 1]).clip(0))
    # The sum is over the best few classes, so a picture that could be anything counts for little.
    rarity = (pool.scores / counts[pool.classes]).sum(axis=1)
    novelty = pool.novel * 0.5 ** (num_novel_picked / NOVEL_PICKS_PER_HALVING)
    return np.maximum(doubt * rarity, novelty)


def _distance_to_nearest(directions: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Returns each direction's distance to the nearest of `others`, up to that of a right angle."""
    return distances_from_cosines((directions @ others.T).max(axis=1, initial=0))
