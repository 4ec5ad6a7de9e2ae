"""Samples of more than 8 bits, or of floating point, as a picture of 8 bits."""

from typing import NamedTuple

import numpy as np
from PIL import Image

from bcn_keras.console import caveat, some
from bcn_keras.data.limits import WHITE_LEVELS


class Shown(NamedTuple):
    """A picture, and whether its file left open which value is white."""

    picture: Image.Image
    is_guess: bool = False


def warn_of_guesses(paths: list[str]) -> None:
    if paths:
        caveat(
            f"These pictures do not say which value is white: {some(paths, 3)}. Whole numbers are "
            "read as the fewest bits, from 8 to 14 or else 16, that hold the picture's brightest "
            "value. Fractions from 0 to 1 run from black to white, and any other range is "
            "stretched. If their brightness must compare, save them with 8 bits on one scale."
        )


def to_8_bits(
    colour: np.ndarray,
    alpha: np.ndarray | None = None,
    white: float | None = None,
    white_is_zero: bool = False,
) -> Shown:
    """`colour` is (height, width, 1 or 3). A sample that is not a number shows black."""
    low, high = (0, white) if white else _guess_range(colour)
    bands = list(np.moveaxis(colour, -1, 0))
    images = [_band(band, *((high, low) if white_is_zero else (low, high))) for band in bands]
    if alpha is not None:
        opaque = 1 if alpha.dtype.kind == "f" else np.iinfo(alpha.dtype).max
        # A sensor's depth may limit the alpha too.
        images.append(_band(alpha, 0, high if alpha.max() == high else opaque))
    picture = Image.merge(("L", "LA", "RGB", "RGBA")[len(images) - 1], images)
    return Shown(picture, is_guess=not white and (low, high) != (0, WHITE_LEVELS[-1]))


def _guess_range(samples: np.ndarray) -> tuple[float, float]:
    is_float = samples.dtype.kind == "f"
    values = samples[np.isfinite(samples)] if is_float else samples
    low, high = (float(values.min()), float(values.max())) if values.size else (0, 0)
    if is_float and low >= 0 and high <= 1:
        return 0, 1
    if low >= 0 and high <= WHITE_LEVELS[-1] and not (is_float and np.any(values % 1)):
        return 0, next(level for level in WHITE_LEVELS if level >= high)
    return low, high if high > low else low + 1


def _band(samples: np.ndarray, black: float, white: float) -> Image.Image:
    if (samples.dtype, black, white) == (np.uint8, 0, 255):
        return Image.fromarray(samples)
    scaled = (samples.astype(np.float64) - black) * 255 / (white - black)
    return Image.fromarray(np.nan_to_num(scaled.clip(0, 255)).round().astype(np.uint8))
