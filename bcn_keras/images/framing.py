"""From a decoded picture to a model's square input: RGB bytes, (size, size, 3)."""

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

CROP_FRACTION = 0.875  # Of a random crop, where evaluation keeps the whole shorter side.
AREAS = (0.08, 1.0)
ASPECTS = (3 / 4, 4 / 3)
ATTEMPTS = 10
BLOCK = 4  # Pixels a side, whose mean hides noise.


class PictureSpec(Options):
    """How a picture becomes a model's input."""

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
        if not self.value_range:
            return None
        black, white = map(float, self.value_range.split(","))
        return black, white


def framed(picture: Image.Image, spec: PictureSpec) -> np.ndarray:
    """As the model sees the picture outside training."""
    return _squared(picture.crop(seen_part(picture.size, spec)), spec)


def seen_part(size: Size, spec: PictureSpec) -> Corners:
    """What `framed` keeps of a picture of that size."""
    return _kept(size, spec, spec.crop_fraction, np.full(2, 0.5))


def augmented(
    picture: Image.Image, spec: PictureSpec, kind: Augmentation, rng: np.random.Generator
) -> np.ndarray:
    """A random view of the picture, which `rng` alone decides."""
    if kind == "resized_crop":
        pixels = _squared(picture.crop(_random_part(picture.size, rng)), spec)
    elif kind == "crop":
        fraction = spec.crop_fraction if spec.crop_fraction < 1 else CROP_FRACTION
        pixels = _squared(picture.crop(_kept(picture.size, spec, fraction, rng.random(2))), spec)
    else:
        pixels = np.rot90(framed(picture, spec), int(rng.integers(4)) * (kind == "turn"))
    return np.fliplr(pixels) if kind != "none" and rng.random() < 0.5 else pixels


def contrast(pixels: Any, xp: ModuleType = np) -> Any:
    """The most that any channel varies in each of a batch of square pictures.

    `xp` is NumPy, or `keras.ops` for a graph.
    """
    n = pixels.shape[1] // BLOCK
    bands = xp.reshape(pixels[:, : n * BLOCK, : n * BLOCK], (-1, BLOCK, n * BLOCK * 3))
    blocks = xp.mean(xp.reshape(xp.mean(bands, axis=1), (-1, BLOCK, 3)), axis=1)
    blocks = xp.reshape(blocks, (-1, n * n, 3))
    return xp.max(xp.max(blocks, axis=1) - xp.min(blocks, axis=1), axis=1)


def _squared(picture: Image.Image, spec: PictureSpec) -> np.ndarray:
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
    """The width first. Each pass rounds, and Pillow's own order depends on its version."""
    narrow = picture.resize((width, picture.height), Image.Resampling.BILINEAR)
    return np.asarray(narrow.resize((width, height), Image.Resampling.BILINEAR))


def _kept(size: Size, spec: PictureSpec, fraction: float, place: np.ndarray) -> Corners:
    """`fraction` of the largest square, or where nothing is to be cut off, of the picture."""
    whole = np.full(2, min(size)) if spec.framing == "crop" else np.array(size)
    return _placed(size, np.ceil(whole * fraction), place)


def _random_part(size: Size, rng: np.random.Generator) -> Corners:
    """The first drawn area and aspect ratio that fit the picture, or else its largest square."""
    areas = rng.uniform(*AREAS, ATTEMPTS) * size[0] * size[1]
    aspects = ASPECTS[0] * (ASPECTS[1] / ASPECTS[0]) ** rng.random(ATTEMPTS)
    extents = np.sqrt([areas * aspects, areas / aspects]).round().T
    fitting = extents[np.all((extents >= 1) & (extents <= size), axis=1)]
    return _placed(size, next(iter(fitting), np.full(2, min(size))), rng.random(2))


def _placed(size: Size, extent: np.ndarray, place: np.ndarray) -> Corners:
    """`place` runs from 0 at the top left to 1 at the bottom right."""
    corner = np.floor((size - extent + 1) * place)
    left, top, right, bottom = map(int, (*corner, *corner + extent))
    return left, top, right, bottom
