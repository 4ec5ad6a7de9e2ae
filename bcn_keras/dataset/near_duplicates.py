"""Finds near-duplicates of a model's training pictures among those that are to measure it.

It compares both a backbone's vectors and thumbnails, since neither is enough alone. A backbone can
take two empty seas for the same, and a picture that was saved smaller for another. Thumbnails miss
a burst's next frame, and all agree on a fixed rig.
"""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
from PIL import Image

from bcn_keras.common.console import progress
from bcn_keras.dataset.directions import (
    PAIRS_AT_ONCE,
    distances_from_cosines,
    near_duplicate_radius,
    unit_vectors,
)
from bcn_keras.dataset.pictures import glance_at
from bcn_keras.dataset.table import Dataset
from bcn_keras.images.framing import PictureSpec

SKETCH_WIDTH = 128
THUMBNAIL_SIDE = 16
SIMILAR_CORRELATION = 0.7  # The thumbnails of unrelated photos rarely reach it.
COPY_CORRELATION = 0.99  # The thumbnail of a resized or compressed copy reaches it.
# A copy is also far nearer than other pictures: within this share of the distance to its rival,
# which is the fifth nearest.
MAX_SHARE_OF_RIVAL_DISTANCE = 0.25
RIVAL_RANK = 5


def sketched(vectors: np.ndarray) -> np.ndarray:
    """Folds a backbone's vectors to `SKETCH_WIDTH` numbers, which nearly keeps their distances."""
    padded = np.pad(vectors, [(0, 0), (0, -vectors.shape[1] % SKETCH_WIDTH)])
    return padded.reshape(len(vectors), -1, SKETCH_WIDTH).sum(axis=1)


class NearDuplicateIndex(NamedTuple):
    """An index of a model's training pictures, in which new pictures are looked up.

    Attributes:
        keys: Each picture's `Record.key`, as bytes.
        thumbnails: Each picture's grey thumbnail.
        directions: The direction of each picture's sketch from `centre`.
        centre: The mean of the sketches.
        radius: The distance within which two directions count as near.
    """

    keys: np.ndarray
    thumbnails: np.ndarray
    directions: np.ndarray
    centre: np.ndarray
    radius: float

    @classmethod
    def of(
        cls, train: Dataset, sketches: np.ndarray, earlier: "NearDuplicateIndex | None" = None
    ) -> Self:
        """Builds the index.

        Args:
            train: The checked pictures to index.
            sketches: Their `sketched` vectors.
            earlier: An earlier run's index, whose pictures need not be decoded again.
        """
        keys = train.keys.astype(bytes)
        thumbnails = dict(zip(earlier.keys, earlier.thumbnails, strict=True)) if earlier else {}
        is_new = np.array([key not in thumbnails for key in keys], bool)
        thumbnails.update(zip(keys[is_new], _thumbnails(train.take(is_new)), strict=True))
        centre = sketches.mean(axis=0)
        directions = unit_vectors(sketches - centre)
        return cls(
            keys=keys,
            thumbnails=np.stack([thumbnails[key] for key in keys]),
            directions=directions.astype(np.float16),
            centre=centre,
            radius=near_duplicate_radius(directions, train.labels),
        )

    def shows(self, keys: Sequence[str], pictures: Dataset) -> list[bool]:
        """Returns for each key whether its stored thumbnail is exactly that of its picture.

        `keys` and `pictures` are paired in order. A blank thumbnail matches nothing.
        """
        stored = dict(zip(self.keys.astype(str), self.thumbnails, strict=True))
        return [
            key in stored and thumbnail.any() and np.array_equal(stored[key], thumbnail)
            for key, thumbnail in zip(keys, _thumbnails(pictures), strict=True)
        ]

    def has_near_duplicate(self, pictures: Dataset, sketches: np.ndarray) -> np.ndarray:
        """Returns a mask of the checked `pictures` that have a near-duplicate, mirrored or not."""
        known_directions = self.directions.astype(np.float32)
        known = _standardised(self.thumbnails)
        directions = unit_vectors(sketches - self.centre)
        thumbnails = _thumbnails(pictures)
        plain = _standardised(thumbnails)
        mirrored = _standardised(thumbnails[..., ::-1])
        min_cosine = 1 - self.radius**2 / 2
        block_count = 1 + len(pictures) * len(known) // PAIRS_AT_ONCE
        masks = []
        for rows in np.array_split(np.arange(len(pictures)), block_count):
            correlations = np.maximum(plain[rows] @ known.T, mirrored[rows] @ known.T)
            is_near = directions[rows] @ known_directions.T >= min_cosine
            is_similar = (is_near & (correlations >= SIMILAR_CORRELATION)).any(axis=1)
            masks.append(is_similar | _is_copy(correlations))
        return np.concatenate(masks)


def _is_copy(correlations: np.ndarray) -> np.ndarray:
    """Returns a mask of the rows whose best correlation is nearly perfect, and stands out."""
    rival_column = -min(RIVAL_RANK, correlations.shape[1])
    best = correlations.max(axis=1)
    rival = np.partition(correlations, rival_column, axis=1)[:, rival_column]
    stands_out = distances_from_cosines(
        best
    ) < MAX_SHARE_OF_RIVAL_DISTANCE * distances_from_cosines(rival)
    return (best >= COPY_CORRELATION) & stands_out


def _standardised(thumbnails: np.ndarray) -> np.ndarray:
    """Flattens thumbnails to centred unit vectors, whose dot products are correlations."""
    flat = thumbnails.reshape(len(thumbnails), -1).astype(np.float32)
    return unit_vectors(flat - flat.mean(axis=1, keepdims=True))


def _thumbnails(pictures: Dataset) -> np.ndarray:
    """Returns the pictures' thumbnails. A picture that cannot be read gets a black one."""
    # At four times the size, or a JPEG's blocks would shift it by a part of a pixel.
    thumbnails = glance_at(pictures.records(), PictureSpec(4 * THUMBNAIL_SIDE), _thumbnail)
    bar = progress("Comparing", len(pictures), iterable=thumbnails)
    blank = np.zeros((THUMBNAIL_SIDE, THUMBNAIL_SIDE))
    filled = [blank if thumbnail is None else thumbnail for thumbnail in bar]
    return np.array(filled, np.uint8).reshape(-1, THUMBNAIL_SIDE, THUMBNAIL_SIDE)


def _thumbnail(picture: Image.Image) -> np.ndarray:
    """Shrinks a picture to a grey square, and stretches its contrast to the range of a byte."""
    size = (THUMBNAIL_SIDE, THUMBNAIL_SIDE)
    grey = np.asarray(picture.convert("F").resize(size, Image.Resampling.BOX))
    return np.rint(255 * (grey - grey.min()) / max(np.ptp(grey), 1)).astype(np.uint8)
