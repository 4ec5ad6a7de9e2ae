"""Samples of more than 8 bits, or of floating point, as a picture of 8 bits.

Such a file rarely says which value is white. One range is settled for a whole data set, since a
value must mean the same in every picture.
"""

from collections.abc import Collection
from typing import NamedTuple, Self

import numpy as np
from PIL import Image

# Sensors of fewer bits write them into 16 unscaled. White is the first that no sample exceeds.
WHITE_LEVELS = tuple(2**bits - 1 for bits in (*range(8, 15), 16))
GUESSED_RANGE = "its range of values is guessed from its own brightest pixel"

ValueRange = tuple[float, float]  # Black and white.


class Extent(NamedTuple):
    """A picture's least and greatest sample, and whether all are whole, or fractions of one."""

    low: float
    high: float
    is_whole: bool
    is_fraction: bool

    @classmethod
    def of(cls, samples: np.ndarray) -> Self:
        is_float = samples.dtype.kind == "f"
        values = samples[np.isfinite(samples)] if is_float else samples
        low, high = (float(values.min()), float(values.max())) if values.size else (0, 0)
        return cls(
            low, high, not (is_float and np.any(values % 1)), is_float and 0 <= low <= high <= 1
        )


class Decoded(NamedTuple):
    """An 8-bit picture.

    Attributes:
        extent: Of its samples, if its file does not say which value is white.
        note: Why it may not be what the model was trained on, if there is a reason.
    """

    picture: Image.Image
    extent: Extent | None = None
    note: str = ""


def range_for(extents: Collection[Extent]) -> ValueRange:
    """The range of the fewest bits that hold all the samples, or else of the samples themselves."""
    if all(each.is_fraction for each in extents):
        return 0, 1
    low = min(each.low for each in extents)
    high = max(each.high for each in extents)
    if low >= 0 and high <= WHITE_LEVELS[-1] and all(x.is_whole or x.is_fraction for x in extents):
        return 0, next(level for level in WHITE_LEVELS if level >= high)
    return low, high if high > low else low + 1


def to_8_bits(
    colour: np.ndarray,
    value_range: ValueRange | None,
    alpha: np.ndarray | None = None,
    white: float | None = None,
    white_is_zero: bool = False,
) -> Decoded:
    """`colour` is (height, width, 1 or 3). A sample that is not a number shows black.

    The `white` that a file declares outranks the data set's `value_range`. With neither, the
    picture is a data set of its own.
    """
    extent, note = Extent.of(colour) if white is None else None, ""
    if extent is None:
        value_range = 0, white or 1
    elif value_range is None or (extent.is_fraction and value_range[1] in WHITE_LEVELS):
        value_range = range_for([extent])  # Fractions are no readings of a sensor.
        note = GUESSED_RANGE if value_range[1] not in (1, WHITE_LEVELS[-1]) else ""
    low, high = value_range
    is_plain = (colour.dtype, colour.shape[-1], low, high) == (np.uint8, 3, 0, 255)
    if is_plain and alpha is None and not white_is_zero:  # Its bands would be one more copy.
        return Decoded(Image.fromarray(colour), extent, note)
    bands = list(np.moveaxis(colour, -1, 0))
    images = [_band(band, *((high, low) if white_is_zero else (low, high))) for band in bands]
    if alpha is not None:
        opaque = 1 if alpha.dtype.kind == "f" else np.iinfo(alpha.dtype).max
        # A sensor's depth may limit the alpha too.
        images.append(_band(alpha, 0, high if alpha.max() == high else opaque))
    return Decoded(Image.merge(("L", "LA", "RGB", "RGBA")[len(images) - 1], images), extent, note)


def _band(samples: np.ndarray, black: float, white: float) -> Image.Image:
    if (samples.dtype, black, white) == (np.uint8, 0, 255):
        return Image.fromarray(samples)
    scaled = (samples.astype(np.float64) - black) * 255 / (white - black)
    return Image.fromarray(np.nan_to_num(scaled.clip(0, 255)).round().astype(np.uint8))
