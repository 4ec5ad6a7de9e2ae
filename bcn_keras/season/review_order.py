"""Which unlabelled pictures are most worth a person's time."""

from typing import NamedTuple

import numpy as np
from scipy.cluster import hierarchy
from scipy.spatial import distance

from bcn_keras.dataset.directions import gaps_from, unit_vectors
from bcn_keras.dataset.table import rows_by_class

SHORTLIST = 5  # For each picture wanted. The others are never compared with those picked.
CLUSTER_SIZE = 12  # On average. The larger they are, the more is left to untick.
NOVEL_PER_HALVING = 5  # Of their worth, so that a folder of junk cannot fill the page.


class Unreviewed(NamedTuple):
    """A row for each picture.

    Attributes:
        directions: Centred unit vectors.
        classes: The best few, from the first down.
        scores: Their probabilities.
        novel: Whether it is unlike all the classes.
    """

    directions: np.ndarray
    classes: np.ndarray
    scores: np.ndarray
    novel: np.ndarray


def review_order(
    pool: Unreviewed, counts: np.ndarray, limit: int, radius: float
) -> tuple[list[int], int]:
    """The best rows, and how many were passed over for lying within `radius` of one of those.

    A picture is worth the model's doubt about it, times the rarity of its likely classes, times its
    distance from the nearest picked so far. Each pick counts towards its classes' `counts`.
    """
    counts, picked, twins = counts.clip(1).astype(float), list[int](), 0
    ranked = np.argsort(-_worth(pool, counts, 0), kind="stable")
    # A later shortlist is reached only where nearly all of the one before were near-duplicates.
    for rows in np.split(ranked, range(SHORTLIST * limit, len(ranked), SHORTLIST * limit)):
        part = Unreviewed(*(each[rows] for each in pool))
        left = np.ones(len(rows), bool)
        gaps = _gaps(part.directions, pool.directions[picked])
        while len(picked) < limit:
            twins += int(np.sum(left & (gaps <= radius)))
            if not (left := left & (gaps > radius)).any():
                break
            worth = _worth(part, counts, int(pool.novel[picked].sum())) * gaps
            best = int(np.where(left, worth, -1).argmax())
            picked.append(int(rows[best]))
            counts[part.classes[best]] += part.scores[best] * ~part.novel[best]
            left[best] = False
            gaps = np.minimum(gaps, _gaps(part.directions, part.directions[best, None]))
    return picked, twins


def clusters(directions: np.ndarray) -> list[tuple[int, float]]:
    """Each picture's cluster, and its distance from the centre. The most promising are first."""
    if len(directions) < 2:
        return [(0, 0.0)] * len(directions)
    gaps = distance.squareform(gaps_from(directions @ directions.T), checks=False)
    found = hierarchy.fcluster(
        hierarchy.ward(gaps), -(-len(directions) // CLUSTER_SIZE), "maxclust"
    )
    members, places = rows_by_class(found), dict[int, tuple[int, float]]()
    sums = np.stack([directions[rows].sum(axis=0) for rows in members])
    # The length of a sum grows with both the size and the tightness.
    for number, own in enumerate(np.argsort(-np.linalg.norm(sums, axis=1), kind="stable")):
        distances = gaps_from(directions[members[own]] @ unit_vectors(sums[[own]])[0])
        places |= {row: (number, gap) for row, gap in zip(members[own], distances, strict=True)}
    return [places[row] for row in range(len(directions))]


def _worth(pool: Unreviewed, counts: np.ndarray, novel_so_far: int) -> np.ndarray:
    doubt = np.sqrt((1 - pool.scores[:, 0] + pool.scores[:, 1]).clip(0))
    # Over the best few alone, so a picture that could be anything counts for little.
    rarity = (pool.scores / counts[pool.classes]).sum(axis=1)
    return np.maximum(doubt * rarity, pool.novel * 0.5 ** (novel_so_far / NOVEL_PER_HALVING))


def _gaps(directions: np.ndarray, others: np.ndarray) -> np.ndarray:
    """From each to the nearest of the others. Beyond a right angle, all are alike."""
    return gaps_from((directions @ others.T).max(axis=1, initial=0))
