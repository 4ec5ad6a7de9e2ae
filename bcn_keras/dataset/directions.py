"""Compares pictures by the directions of their feature vectors, whatever their lengths."""

import numpy as np

from bcn_keras.dataset.table import rows_by_class

# A near-duplicate lies within this share of the typical distance between two pictures of a class.
NEAR_DUPLICATE_SHARE = 0.25
PAIRS_AT_ONCE = 2**24  # Limits the memory that a block of pairwise similarities takes.
PICTURES_SAMPLED_PER_CLASS = 50


def unit_vectors(vectors: np.ndarray) -> np.ndarray:
    """Scales each row to length one. A row of zeros stays zero."""
    return vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-12)


def centred_directions(descriptors: np.ndarray) -> np.ndarray:
    """Returns the direction of each row from the mean of all rows, as a unit vector."""
    return unit_vectors(descriptors - descriptors.mean(axis=0))


def distances_from_cosines(cosines: np.ndarray) -> np.ndarray:
    """Returns the Euclidean distances between unit vectors that have these cosines."""
    return np.sqrt(np.maximum(2 - 2 * cosines, 0))


def near_duplicate_radius(directions: np.ndarray, labels: np.ndarray) -> float:
    """Returns the distance within which two directions count as near-duplicates.

    It is a share of the median distance within a class, or zero if no class has two pictures.
    """
    class_medians = []
    for rows in rows_by_class(labels):
        sample = directions[rows[:PICTURES_SAMPLED_PER_CLASS]].astype(float)
        if len(sample) > 1:
            distances = distances_from_cosines(sample @ sample.T)
            class_medians.append(np.median(distances[np.triu_indices(len(sample), 1)]))
    if not class_medians:
        return 0.0
    return NEAR_DUPLICATE_SHARE * float(np.median(class_medians))
