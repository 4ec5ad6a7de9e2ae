"""Which unlabelled pictures are most worth a person's time."""

from typing import NamedTuple

import numpy as np

from bcn_keras.dataset.directions import gaps_from

SHORTLIST = 5  # For each picture wanted. The others are never compared with those picked.
NOVEL_PER_HALVING = 5  # Of their worth, so that a folder of junk cannot fill the page.


class Pool(NamedTuple):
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
    pool: Pool, counts: np.ndarray, limit: int, radius: float
) -> tuple[list[int], int]:
    """The best rows, and how many were passed over for lying within `radius` of one of those.

    A picture is worth the model's doubt about it, times the rarity of its likely classes, times its
    distance from the nearest picked so far. Each pick counts towards its classes' `counts`.
    """
    counts, picked, twins = counts.clip(1).astype(float), list[int](), 0
    ranked = np.argsort(-_worth(pool, counts, 0), kind="stable")
    # A later shortlist is reached only where nearly all of the one before were near-duplicates.
    for rows in np.split(ranked, range(SHORTLIST * limit, len(ranked), SHORTLIST * limit)):
        part = Pool(*(each[rows] for each in pool))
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


def _worth(pool: Pool, counts: np.ndarray, novel_so_far: int) -> np.ndarray:
    doubt = np.sqrt((1 - pool.scores[:, 0] + pool.scores[:, 1]).clip(0))
    # Over the best few alone, so a picture that could be anything counts for little.
    rarity = (pool.scores / counts[pool.classes]).sum(axis=1)
    return np.maximum(doubt * rarity, pool.novel * 0.5 ** (novel_so_far / NOVEL_PER_HALVING))


def _gaps(directions: np.ndarray, others: np.ndarray) -> np.ndarray:
    """From each to the nearest of the others. Beyond a right angle, all are alike."""
    return gaps_from((directions @ others.T).max(axis=1, initial=0))
