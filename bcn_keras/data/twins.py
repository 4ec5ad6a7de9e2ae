"""Near-duplicates of a model's training pictures, among those that are to measure it.

A backbone can take two empty seas or two specks for the same. So a twin must also have its light
and dark in the same places.
"""

from typing import NamedTuple, Self

import numpy as np
from PIL import Image

from bcn_keras.data.dataset import Dataset, Record
from bcn_keras.data.directions import PAIRS_AT_ONCE, gaps_from, near_duplicate_radius, unit_vectors
from bcn_keras.data.identity import identified
from bcn_keras.data.in_memory import decoded
from bcn_keras.data.picture_settings import PictureSettings
from bcn_keras.data.pixels import UnreadableError
from bcn_keras.hardware import in_parallel

WIDTH = 128
SIDE = 16
# A pair is twins within this many radii, if its thumbnails have at least this correlation.
LIKENESSES = ((1.0, 0.7), (2.0, 0.99))


def sketched(vectors: np.ndarray) -> np.ndarray:
    """Folds vectors to `WIDTH` numbers, which keeps their distances nearly as they were."""
    padded = np.pad(vectors, [(0, 0), (0, -vectors.shape[1] % WIDTH)])
    return padded.reshape(len(vectors), -1, WIDTH).sum(axis=1)


class Twins(NamedTuple):
    """Each training picture's key, and its sketch's direction from their `centre`."""

    keys: np.ndarray
    directions: np.ndarray
    centre: np.ndarray
    radius: float

    @classmethod
    def of(cls, train: Dataset, sketches: np.ndarray) -> Self:
        directions = unit_vectors(sketches - (centre := sketches.mean(axis=0)))
        radius = near_duplicate_radius(directions, train.labels)
        return cls(train.keys.astype(bytes), directions.astype(np.float16), centre, radius)

    def among(self, pictures: Dataset, sketches: np.ndarray, known: Dataset) -> np.ndarray:
        """A mask of the `pictures` that have a twin. `known` says where the training ones are."""
        directions, own = unit_vectors(sketches - self.centre), self.directions.astype(np.float32)
        blocks = np.array_split(directions, 1 + len(directions) * len(own) // PAIRS_AT_ONCE)
        nearest = np.concatenate([(block @ own.T).argmax(axis=1) for block in blocks])
        gaps = gaps_from(np.sum(directions * own[nearest], axis=1))
        rows = np.flatnonzero(gaps <= LIKENESSES[-1][0] * self.radius)

        places = dict(zip(known.keys, range(len(known)), strict=True))
        others = identified(
            [known.record(places[key.decode()]) for key in self.keys[nearest[rows]]]
        )
        pairs = zip(map(pictures.record, rows.tolist()), others, strict=True)
        correlations = np.fromiter(in_parallel(lambda pair: _correlation(*pair), pairs), float)
        # Where the training picture is gone, the backbone's word has to do.
        correlations = np.nan_to_num(correlations, nan=LIKENESSES[0][1])
        is_twin = np.zeros(len(pictures), bool)
        for radii, least in LIKENESSES:
            is_twin[rows] |= (gaps[rows] <= radii * self.radius) & (correlations >= least)
        return is_twin


def _correlation(one: Record, other: Record) -> float:
    """Of their grey thumbnails, or of one with the other's mirror image. NaN if one is lost."""
    try:
        first, second = _thumbnail(one), _thumbnail(other)
    except UnreadableError:
        return np.nan
    return float(max(np.sum(first * second), np.sum(first * second[:, ::-1])))


def _thumbnail(picture: Record) -> np.ndarray:
    shown = decoded(picture, PictureSettings(SIDE)).picture
    grey = np.asarray(shown.convert("F").resize((SIDE, SIDE), Image.Resampling.BOX))
    return unit_vectors((grey - grey.mean()).reshape(1, -1)).reshape(SIDE, SIDE)
