"""Frames a decoded picture as a model's square input: RGB bytes, (size, size, 3)."""

import contextlib
import math
from collections.abc import Callable
from types import ModuleType
from typing import Any, Literal

import numpy as np

from bcn_keras.common.errors import UserError
from bcn_keras.common.options import Options, option
from bcn_keras.images.decoding import Image
from bcn_keras.images.depth import ValueRange

Size = tuple[int, int]  # Width and height.
Corners = tuple[int, int, int, int]  # Left, top, right and bottom.
Resampling = Literal["bilinear", "bicubic", "lanczos"]
View = Literal["plain", "mirrored", "turned", "transposed"]
VIEWS: dict[View, Callable[[np.ndarray], np.ndarray]] = {
    "plain": np.asarray,
    "mirrored": np.fliplr,
    "turned": np.rot90,
    "transposed": lambda pixels: pixels.swapaxes(0, 1),
}
BLOCK_SIDE = 4  # Contrast is measured between the means of blocks, which hide noise.


class PictureSpec(Options):
    """The settings by which a picture becomes a model's input."""

    TITLE = "Pictures"

    image_size: int = option(224, "The side of the model's square input, in pixels.", 16, 2048)
    framing: Literal["crop", "stretch", "pad"] = option(
        "crop",
        "How a picture becomes square: keep its centre, stretch it, or pad it with the colour of "
        "its edge.",
    )
    crop_fraction: float = option(
        1.0, "The share of each side that is kept, around the centre.", 0.1, 1
    )
    value_range: str | None = option(
        None,
        "The values that are black and white in 16-bit and floating-point pictures, such as "
        "0,4095. Default: the narrowest usual range that holds all the training pictures.",
    )
    resampling: Resampling = option(
        "bilinear",
        "The filter that resizes a picture. In train, the default is the one that the backbone's "
        "weights were made with.",
    )

    def __post_init__(self) -> None:
        with contextlib.suppress(ValueError):
            if self.levels is None or -math.inf < self.levels[0] < self.levels[1] < math.inf:
                return
        raise UserError(f"--value_range={self.value_range} must be two rising numbers: 0,4095.")

    @property
    def levels(self) -> ValueRange | None:
        """The `value_range` as numbers, (black, white), or `None` if it is not set."""
        if not self.value_range:
            return None
        black, white = map(float, self.value_range.split(","))
        return black, white


def framed(picture: Image.Image, spec: PictureSpec) -> np.ndarray:
    """Returns the picture's pixels as the model sees them outside training."""
    return _squared(picture.crop(seen_part(picture.size, spec)), spec)


def seen_part(size: Size, spec: PictureSpec) -> Corners:
    """Returns the corners of what `framed` keeps of a picture of that size.

    That is `crop_fraction` of each side of the picture, or under "crop" of its largest square.
    """
    whole = np.full(2, min(size)) if spec.framing == "crop" else np.array(size)
    kept = np.ceil(whole * spec.crop_fraction).astype(int)
    left, top = ((size - kept + 1) // 2).tolist()
    width, height = kept.tolist()
    return left, top, left + width, top + height


def contrast(pixels: Any, xp: ModuleType = np) -> Any:
    """Returns for each picture the widest range of any channel, between small blocks' means.

    Args:
        pixels: A batch of square pictures, (batch, size, size, 3).
        xp: NumPy, or `keras.ops` for a graph.
    """
    blocks_per_side = pixels.shape[1] // BLOCK_SIDE
    side = blocks_per_side * BLOCK_SIDE
    bands = xp.reshape(pixels[:, :side, :side], (-1, BLOCK_SIDE, side * 3))
    band_means = xp.mean(bands, axis=1)
    blocks = xp.mean(xp.reshape(band_means, (-1, BLOCK_SIDE, 3)), axis=1)
    blocks = xp.reshape(blocks, (-1, blocks_per_side * blocks_per_side, 3))
    return xp.max(xp.max(blocks, axis=1) - xp.min(blocks, axis=1), axis=1)


def _squared(picture: Image.Image, spec: PictureSpec) -> np.ndarray:
    """Resizes a picture to the model's square: by padding if `spec` says so, or else stretching."""
    size = spec.image_size
    if spec.framing != "pad":
        return _resized(picture, size, size, spec.resampling)
    width, height = (max(round(size * side / max(picture.size)), 1) for side in picture.size)
    inner = _resized(picture, width, height, spec.resampling)
    # The median colour of the picture's edge, so that a plain background goes on without a seam.
    edge = np.concatenate([inner[0], inner[-1], inner[:, 0], inner[:, -1]])
    pixels = np.full((size, size, 3), np.sort(edge, axis=0)[len(edge) // 2])
    top, left = (size - height) // 2, (size - width) // 2
    pixels[top : top + height, left : left + width] = inner
    return pixels


def _resized(picture: Image.Image, width: int, height: int, resampling: Resampling) -> np.ndarray:
    """Resizes the width first, since each pass rounds and Pillow's order depends on its version."""
    pillows_filter = Image.Resampling[resampling.upper()]
    narrow = picture.resize((width, picture.height), pillows_filter)
    return np.asarray(narrow.resize((width, height), pillows_filter))
