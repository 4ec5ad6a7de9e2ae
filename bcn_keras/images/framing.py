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
Augmentation = Literal["none", "flip", "crop", "resized_crop", "turn"]
View = Literal["plain", "mirrored", "turned", "transposed"]
VIEWS: dict[View, Callable[[np.ndarray], np.ndarray]] = {
    "plain": np.asarray,
    "mirrored": np.fliplr,
    "turned": np.rot90,
    "transposed": lambda pixels: pixels.swapaxes(0, 1),
}
AUGMENTATION_HELP = (
    "In training: nothing, a random flip, a flip and a random crop, a flip and a crop of random "
    "area and shape, or a flip and quarter turns."
)

# The share of a side that a random crop keeps, where evaluation keeps the whole shorter side.
RANDOM_CROP_FRACTION = 0.875
# A resized crop draws its share of the area and its aspect ratio from these, up to so many times.
CROP_AREA_RANGE = (0.08, 1.0)
CROP_ASPECT_RANGE = (3 / 4, 4 / 3)
CROP_ATTEMPTS = 10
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
    """Returns the corners of what `framed` keeps of a picture of that size."""
    return _crop_corners(size, spec, spec.crop_fraction, position=np.full(2, 0.5))


def augmented(
    picture: Image.Image, spec: PictureSpec, kind: Augmentation, rng: np.random.Generator
) -> np.ndarray:
    """Returns a random view of the picture for training, which `rng` alone decides."""
    if kind == "resized_crop":
        pixels = _squared(picture.crop(_resized_crop_corners(picture.size, rng)), spec)
    elif kind == "crop":
        fraction = spec.crop_fraction if spec.crop_fraction < 1 else RANDOM_CROP_FRACTION
        corners = _crop_corners(picture.size, spec, fraction, position=rng.random(2))
        pixels = _squared(picture.crop(corners), spec)
    else:
        pixels = framed(picture, spec)
        quarter_turns = int(rng.integers(4))  # Drawn even if unused: a seed's flips rest on it.
        if kind == "turn":
            pixels = np.rot90(pixels, quarter_turns)
    if kind != "none" and rng.random() < 0.5:
        return np.fliplr(pixels)
    return pixels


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
        return _resized(picture, size, size)
    width, height = (max(round(size * side / max(picture.size)), 1) for side in picture.size)
    inner = _resized(picture, width, height)
    # The median colour of the picture's edge, so that a plain background goes on without a seam.
    edge = np.concatenate([inner[0], inner[-1], inner[:, 0], inner[:, -1]])
    pixels = np.full((size, size, 3), np.sort(edge, axis=0)[len(edge) // 2])
    top, left = (size - height) // 2, (size - width) // 2
    pixels[top : top + height, left : left + width] = inner
    return pixels


def _resized(picture: Image.Image, width: int, height: int) -> np.ndarray:
    """Resizes the width first, since each pass rounds and Pillow's order depends on its version."""
    narrow = picture.resize((width, picture.height), Image.Resampling.BILINEAR)
    return np.asarray(narrow.resize((width, height), Image.Resampling.BILINEAR))


def _crop_corners(size: Size, spec: PictureSpec, fraction: float, position: np.ndarray) -> Corners:
    """Places a crop with `fraction` of each side of the picture, or of its largest square.

    It is the square's where the framing is "crop", since the other framings cut nothing off.
    """
    whole = np.full(2, min(size)) if spec.framing == "crop" else np.array(size)
    return _corners_at(size, np.ceil(whole * fraction), position)


def _resized_crop_corners(size: Size, rng: np.random.Generator) -> Corners:
    """Places a crop of the first drawn area and aspect ratio that fit, or the largest square."""
    width, height = size
    narrowest, widest = CROP_ASPECT_RANGE
    areas = rng.uniform(*CROP_AREA_RANGE, CROP_ATTEMPTS) * width * height
    aspects = narrowest * (widest / narrowest) ** rng.random(CROP_ATTEMPTS)
    crop_sizes = np.sqrt([areas * aspects, areas / aspects]).round().T
    fitting = crop_sizes[np.all((crop_sizes >= 1) & (crop_sizes <= size), axis=1)]
    crop_size = fitting[0] if len(fitting) else np.full(2, min(size))
    return _corners_at(size, crop_size, position=rng.random(2))


def _corners_at(size: Size, crop_size: np.ndarray, position: np.ndarray) -> Corners:
    """Places a crop at `position`, which runs from 0 at the top left to 1 at the bottom right."""
    top_left = np.floor((size - crop_size + 1) * position)
    left, top = map(int, top_left)
    right, bottom = map(int, top_left + crop_size)
    return left, top, right, bottom
