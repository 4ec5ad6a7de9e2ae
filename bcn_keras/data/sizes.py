"""How large a set's pictures are."""

import contextlib

import numpy as np
from PIL import Image

from bcn_keras.data.index import Index

SAMPLE = 64


def typical_side(index: Index) -> float:
    """The median shorter side, from the headers of a few training pictures. 0 if none opens."""
    files, sides = index.split("train").paths, []
    for file in files[:: max(len(files) // SAMPLE, 1)]:
        with (
            contextlib.suppress(OSError, ValueError, Image.DecompressionBombError),
            Image.open(file) as picture,
        ):
            sides.append(min(picture.size))
    return float(np.median(sides or [0]))
