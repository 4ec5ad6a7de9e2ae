"""Pictures' vectors as directions, which is how they are compared."""

import numpy as np

from bcn_keras.dataset.table import rows_by_class

NEAR_DUPLICATE = 0.25  # Of the typical distance between two pictures of one class.
PAIRS_AT_ONCE = 2**24


def unit_vectors(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-12)


def centred_directions(descriptors: np.ndarray) -> np.ndarray:
    return unit_vectors(descriptors - descriptors.mean(axis=0))


def gaps_from(cosines: np.ndarray) -> np.ndarray:
    """The distances between unit vectors."""
    return np.sqrt(np.maximum(2 - 2 * cosines, 0))


def near_duplicate_radius(directions: np.ndarray, labels: np.ndarray) -> float:
    classes = [directions[rows[:50]].astype(float) for rows in rows_by_class(labels)]
    gaps = (gaps_from(x @ x.T)[np.triu_indices(len(x), 1)] for x in classes if len(x) > 1)
    return NEAR_DUPLICATE * float(np.median([np.median(each) for each in gaps] or [0]))
