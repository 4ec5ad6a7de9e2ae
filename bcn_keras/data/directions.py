"""Pictures' vectors as directions, which is how they are compared."""

import numpy as np


def unit_vectors(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-12)


def centred_directions(descriptors: np.ndarray) -> np.ndarray:
    return unit_vectors(descriptors - descriptors.mean(axis=0))


def gaps_from(cosines: np.ndarray) -> np.ndarray:
    """The distances between unit vectors."""
    return np.sqrt(np.maximum(2 - 2 * cosines, 0))
