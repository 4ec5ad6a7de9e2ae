"""Near-duplicates of a model's training pictures, among those that are to measure it.

Neither sign is enough alone. A backbone can take two empty seas for the same, and a picture that
was saved smaller for another. Thumbnails miss a burst's next frame, and all agree on a fixed rig.
"""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
from PIL import Image

from bcn_keras.common.console import progress
from bcn_keras.dataset.directions import (
    PAIRS_AT_ONCE,
    gaps_from,
    near_duplicate_radius,
    unit_vectors,
)
from bcn_keras.dataset.pictures import glance_at
from bcn_keras.dataset.table import Dataset
from bcn_keras.images.framing import PictureSpec

WIDTH, SIDE = 128, 16  # Of a sketch, and of a thumbnail.
ALIKE = 0.7  # A correlation of thumbnails that unrelated photos rarely reach.
SAME = 0.99  # That of a picture that was resized or compressed.
# The same picture is also far nearer than others are: within this share of the fifth's distance.
APART, RIVAL = 0.25, 5


def sketched(vectors: np.ndarray) -> np.ndarray:
    """Folds a backbone's vectors to `WIDTH` numbers, which nearly keeps their distances."""
    padded = np.pad(vectors, [(0, 0), (0, -vectors.shape[1] % WIDTH)])
    return padded.reshape(len(vectors), -1, WIDTH).sum(axis=1)


class NearDuplicateIndex(NamedTuple):
    """Each training picture's key, grey thumbnail, and its sketch's direction from `centre`."""

    keys: np.ndarray
    thumbnails: np.ndarray
    directions: np.ndarray
    centre: np.ndarray
    radius: float

    @classmethod
    def of(
        cls, train: Dataset, sketches: np.ndarray, earlier: "NearDuplicateIndex | None" = None
    ) -> Self:
        """Those of an `earlier` run save decoding its pictures again."""
        keys = train.keys.astype(bytes)
        drawn = dict(zip(earlier.keys, earlier.thumbnails, strict=True)) if earlier else {}
        is_new = np.array([key not in drawn for key in keys], bool)
        drawn.update(zip(keys[is_new], _thumbnails(train.take(is_new)), strict=True))
        directions = unit_vectors(sketches - (centre := sketches.mean(axis=0)))
        radius = near_duplicate_radius(directions, train.labels)
        thumbnails = np.stack([drawn[key] for key in keys])
        return cls(keys, thumbnails, directions.astype(np.float16), centre, radius)

    def shows(self, keys: Sequence[str], pictures: Dataset) -> list[bool]:
        """Says of each key whether its thumbnail is exactly that of the picture in its place."""
        stored = dict(zip(self.keys.astype(str), self.thumbnails, strict=True))
        return [
            key in stored and thumbnail.any() and np.array_equal(stored[key], thumbnail)
            for key, thumbnail in zip(keys, _thumbnails(pictures), strict=True)
        ]

    def among(self, pictures: Dataset, sketches: np.ndarray) -> np.ndarray:
        """A mask of the checked `pictures` that have a twin, mirrored or not."""
        known_directions = self.directions.astype(np.float32)
        known = _patterns(self.thumbnails)
        directions = unit_vectors(sketches - self.centre)
        thumbnails = _thumbnails(pictures)
        plain = _patterns(thumbnails)
        mirrored = _patterns(thumbnails[..., ::-1])
        every, masks = np.arange(len(pictures)), []
        for rows in np.array_split(every, 1 + len(every) * len(known) // PAIRS_AT_ONCE):
            correlations = np.maximum(plain[rows] @ known.T, mirrored[rows] @ known.T)
            is_near = directions[rows] @ known_directions.T >= 1 - self.radius**2 / 2
            masks.append((is_near & (correlations >= ALIKE)).any(axis=1) | _is_same(correlations))
        return np.concatenate(masks)


def _is_same(correlations: np.ndarray) -> np.ndarray:
    place = -min(RIVAL, correlations.shape[1])
    best = correlations.max(axis=1)
    rival = np.partition(correlations, place, axis=1)[:, place]
    return (best >= SAME) & (gaps_from(best) < APART * gaps_from(rival))


def _patterns(thumbnails: np.ndarray) -> np.ndarray:
    """Unit vectors, whose products are correlations."""
    flat = thumbnails.reshape(len(thumbnails), -1).astype(np.float32)
    return unit_vectors(flat - flat.mean(axis=1, keepdims=True))


def _thumbnails(pictures: Dataset) -> np.ndarray:
    def thumbnail(picture: Image.Image) -> np.ndarray:
        grey = np.asarray(picture.convert("F").resize((SIDE, SIDE), Image.Resampling.BOX))
        return np.rint(255 * (grey - grey.min()) / max(np.ptp(grey), 1)).astype(np.uint8)

    # At four times the size, or a JPEG's blocks would shift it by a part of a pixel.
    found = glance_at(pictures.records(), PictureSpec(4 * SIDE), thumbnail)
    blank = np.zeros((SIDE, SIDE))
    drawn = progress("Comparing", len(pictures), iterable=found)
    return np.array([blank if x is None else x for x in drawn], np.uint8).reshape(-1, SIDE, SIDE)
