"""Finds the pictures that are unlike all others of their class."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import scipy.stats

from bcn_keras.checks.findings import Finding
from bcn_keras.dataset.directions import distances_from_cosines, unit_vectors
from bcn_keras.dataset.table import Dataset, rows_by_class

MIN_CLASS_SIZE = 3  # In a class of two pictures, either may be the odd one.
MAX_PICTURES_COMPARED = 2000  # In a larger class, each picture is compared with an even sample.
MIN_OUTLIER_DEVIATIONS = 3.5


class _ClassNeighbours(NamedTuple):
    """The nearest neighbour of each picture within one class.

    Attributes:
        rows: The dataset's row of each picture's nearest neighbour.
        distances: How far away that neighbour is.
        usual_pair_distance: The usual distance between any two pictures of the class.
    """

    rows: np.ndarray
    distances: np.ndarray
    usual_pair_distance: float


def find_outliers(dataset: Dataset, vectors: np.ndarray) -> Iterator[Finding]:
    """Yields the outliers, the oddest first, each beside the nearest picture of its class.

    That nearest picture must be unusually far both for the whole set and for the class, since some
    classes vary more. It must also be further than a usual pair of the class, or a photo would
    stand out for not being part of a burst.

    Args:
        dataset: The labelled pictures. Later copies of a picture are passed over.
        vectors: A frozen backbone's vector of each.
    """
    originals = dataset.originals()
    dataset = dataset.take(originals)
    vectors = unit_vectors(vectors[originals])
    class_rows = [rows for rows in rows_by_class(dataset.labels) if len(rows) >= MIN_CLASS_SIZE]
    if not class_rows:
        return
    by_class = [_find_neighbours(vectors, rows) for rows in class_rows]

    rows = np.concatenate(class_rows)
    neighbour_rows = np.concatenate([neighbours.rows for neighbours in by_class])
    oddness = _oddness([neighbours.distances for neighbours in by_class])
    is_beyond_usual_pair = np.concatenate(
        [neighbours.distances > neighbours.usual_pair_distance for neighbours in by_class]
    )
    outliers = np.flatnonzero(is_beyond_usual_pair & (oddness > MIN_OUTLIER_DEVIATIONS))
    for i in sorted(outliers, key=lambda i: -oddness[i]):
        detail = f"{oddness[i]:.1f} standard deviations further from its class than usual"
        neighbour_path = dataset.paths[neighbour_rows[i]]
        yield Finding.at("outlier", dataset, rows[i], other=neighbour_path, detail=detail)


def _find_neighbours(vectors: np.ndarray, class_rows: np.ndarray) -> _ClassNeighbours:
    """Finds each picture's nearest neighbour within one class. `vectors` are of unit length."""
    class_vectors = vectors[class_rows]
    step = math.ceil(len(class_rows) / MAX_PICTURES_COMPARED)
    compared = np.arange(0, len(class_rows), step)
    cosines = class_vectors @ class_vectors[compared].T
    cosines[compared, np.arange(len(compared))] = np.nan  # No picture is its own neighbour.
    distances = distances_from_cosines(cosines)
    # The usual pair is measured from the class's most central picture, which no outlier is.
    median_distances = np.nanquantile(distances[compared], 0.5, axis=1, method="lower")
    return _ClassNeighbours(
        rows=class_rows[compared[np.nanargmin(distances, axis=1)]],
        distances=np.nanmin(distances, axis=1),
        usual_pair_distance=float(median_distances.min()),
    )


def _oddness(distances_by_class: list[np.ndarray]) -> np.ndarray:
    """Returns how many standard deviations further than usual each picture's neighbour is.

    It is the smaller of two figures: that against the whole set, and that against its class.
    """
    all_distances = np.concatenate(distances_by_class)
    set_median = np.median(all_distances)
    excess_in_set = all_distances - set_median
    # The set's median counts as one more picture of each class, which steadies a small class's.
    excess_in_class = np.concatenate(
        [distances - np.median([*distances, set_median]) for distances in distances_by_class]
    )
    return np.minimum(_in_deviations(excess_in_set), _in_deviations(excess_in_class))


def _in_deviations(values: np.ndarray) -> np.ndarray:
    """Divides values by an estimate of their standard deviation that outliers do not sway."""
    deviation = float(scipy.stats.median_abs_deviation(values, scale="normal"))
    return values / max(deviation, 1e-6)
