"""Pictures that are unlike all others of their class."""

from collections.abc import Iterator

import numpy as np
import scipy.stats

from bcn_keras.checks.findings import Finding
from bcn_keras.dataset.directions import gaps_from, unit_vectors
from bcn_keras.dataset.table import Dataset, rows_by_class

FEWEST = 3  # Of two pictures, either may be the odd one.
MAX_COMPARED = 2000
DEVIATIONS = 3.5


def outliers(dataset: Dataset, vectors: np.ndarray) -> Iterator[Finding]:
    """The oddest first, each beside the nearest picture of its class.

    That one must be unusually far for the whole set and for the class, since some classes vary
    more. It must also be further than a usual pair of the class, or a photo would stand out for not
    being part of a burst.
    """
    originals = dataset.originals()
    dataset = dataset.take(originals)
    vectors = unit_vectors(vectors[originals])
    if not (classes := [rows for rows in rows_by_class(dataset.labels) if len(rows) >= FEWEST]):
        return
    gaps, nearest, pairs = zip(*(_nearest(vectors[rows]) for rows in classes), strict=True)
    usual = np.median(np.concatenate(gaps))
    in_set = np.concatenate(gaps) - usual
    in_class = np.concatenate([own - np.median([*own, usual]) for own in gaps])
    oddness = np.minimum(*(x / max(_deviation(x), 1e-6) for x in (in_set, in_class)))
    is_far = np.concatenate([own > pair for own, pair in zip(gaps, pairs, strict=True)])
    rows = np.concatenate(classes)
    others = np.concatenate([own[places] for own, places in zip(classes, nearest, strict=True)])
    for i in sorted(np.flatnonzero(is_far & (oddness > DEVIATIONS)), key=lambda i: -oddness[i]):
        detail = f"{oddness[i]:.1f} standard deviations further from its class than usual"
        yield Finding.at("outlier", dataset, rows[i], dataset.paths[others[i]], detail)


def _deviation(values: np.ndarray) -> float:
    return float(scipy.stats.median_abs_deviation(values, scale="normal"))


def _nearest(vectors: np.ndarray) -> tuple[np.ndarray, np.ndarray, float]:
    """Each one's distance to its nearest, that one's place, and a usual distance in the class."""
    compared = np.arange(0, len(vectors), -(-len(vectors) // MAX_COMPARED))
    cosines = vectors @ vectors[compared].T
    cosines[compared, np.arange(len(compared))] = np.nan
    gaps = gaps_from(cosines)
    # From its most central picture, which no outlier is.
    pair = np.nanquantile(gaps[compared], 0.5, axis=1, method="lower").min()
    return np.nanmin(gaps, axis=1), compared[np.nanargmin(gaps, axis=1)], float(pair)
