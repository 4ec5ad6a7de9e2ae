"""Scales *deep* samples, of more than 8 bits or of floating point, to a picture of 8 bits.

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
    """The range and kind of a picture's samples.

    Attributes:
        low: The least sample.
        high: The greatest sample.
        is_whole: Whether all are whole numbers.
        is_fraction: Whether all are floating-point numbers from 0 to 1.
    """

    low: float
    high: float
    is_whole: bool
    is_fraction: bool

    @classmethod
    def of(cls, samples: np.ndarray) -> Self:
        """Measures the finite samples."""
        is_float = samples.dtype.kind == "f"
        values = samples[np.isfinite(samples)] if is_float else samples
        low, high = (float(values.min()), float(values.max())) if values.size else (0, 0)
        return cls(
            low=low,
            high=high,
            is_whole=not (is_float and np.any(values % 1)),
            is_fraction=is_float and 0 <= low <= high <= 1,
        )


class Decoded(NamedTuple):
    """An 8-bit picture.

    Attributes:
        picture: The pixels.
        extent: The extent of its original samples, if its file does not say which value is white.
        note: Why it may not be what the model was trained on, if there is a reason.
    """

    picture: Image.Image
    extent: Extent | None = None
    note: str = ""


def range_for(extents: Collection[Extent]) -> ValueRange:
    """Returns the range of the fewest bits that hold all the samples, or else their own range."""
    if all(extent.is_fraction for extent in extents):
        return 0, 1
    low = min(extent.low for extent in extents)
    high = max(extent.high for extent in extents)
    fits_16_bits = low >= 0 and high <= WHITE_LEVELS[-1]
    if fits_16_bits and all(extent.is_whole or extent.is_fraction for extent in extents):
        return 0, next(level for level in WHITE_LEVELS if level >= high)
    if high > low:
        return low, high
    return low, low + 1


def to_8_bits(
    colour: np.ndarray,
    value_range: ValueRange | None,
    alpha: np.ndarray | None = None,
    white: float | None = None,
    white_is_zero: bool = False,
) -> Decoded:
    """Scales samples to an 8-bit picture. A sample that is not a number shows black.

    Args:
        colour: The samples, (height, width, 1 or 3).
        value_range: The data set's black and white. Without it or `white`, the picture is a data
            set of its own.
        alpha: The opacity, (height, width).
        white: The white that the file declares, which outranks `value_range`.
        white_is_zero: Whether the scale is inverted.
    """
    extent = Extent.of(colour) if white is None else None
    note = ""
    if extent is None:
        value_range = 0, white or 1
    elif value_range is None or (extent.is_fraction and value_range[1] in WHITE_LEVELS):
        value_range = range_for([extent])  # Fractions are no readings of a sensor.
        if value_range[1] not in (1, WHITE_LEVELS[-1]):
            note = GUESSED_RANGE
    return Decoded(_scaled_picture(colour, alpha, value_range, white_is_zero), extent, note)


def _scaled_picture(
    colour: np.ndarray, alpha: np.ndarray | None, value_range: ValueRange, white_is_zero: bool
) -> Image.Image:
    """Scales each band to 8 bits, and merges them into a picture."""
    low, high = value_range
    is_8_bit_rgb = colour.dtype == np.uint8 and colour.shape[-1] == 3 and (low, high) == (0, 255)
    if is_8_bit_rgb and alpha is None and not white_is_zero:  # Its bands would be one more copy.
        return Image.fromarray(colour)
    black, white = (high, low) if white_is_zero else (low, high)
    bands = [_scaled_band(samples, black, white) for samples in np.moveaxis(colour, -1, 0)]
    if alpha is not None:
        opaque = 1 if alpha.dtype.kind == "f" else np.iinfo(alpha.dtype).max
        # A sensor's depth may limit the alpha too.
        bands.append(_scaled_band(alpha, 0, high if alpha.max() == high else opaque))
    mode = ("L", "LA", "RGB", "RGBA")[len(bands) - 1]
    return Image.merge(mode, bands)


def _scaled_band(samples: np.ndarray, black: float, white: float) -> Image.Image:
    if (samples.dtype, black, white) == (np.uint8, 0, 255):
        return Image.fromarray(samples)
    scaled = (samples.astype(np.float64) - black) * 255 / (white - black)
    return Image.fromarray(np.nan_to_num(scaled.clip(0, 255)).round().astype(np.uint8))
