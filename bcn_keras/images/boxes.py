"""Bounding boxes, which mark the part of a picture that the model is to see."""

import contextlib
import math
import re
from collections.abc import Sequence

from PIL import Image

# Left, top, width and height of the upright picture, in pixels or as fractions. () is all of it.
Box = tuple[float, ...]
LARGEST_FRACTION = 1.1  # Detectors overshoot the edge a little.
BLUR_PATCHES = 4  # Along each side of a blurred box.


def box_of(numbers: Sequence[str | float], form: str = "corner and size") -> Box:
    """Makes a box of four numbers, less any part of it above or to the left of the picture.

    Args:
        numbers: The numbers, or their texts. If all are empty, the box is the whole picture.
        form: What they give: "corner and size", "corners" or "centre and size".

    Raises:
        ValueError: If they are not four clear numbers, or enclose no pixel.
    """
    if all(number == "" for number in numbers):
        return ()
    try:
        x, y, width, height = (float(str(number).replace(",", ".")) for number in numbers)
    except ValueError:
        raise ValueError("it must be four numbers") from None
    is_in_pixels = max(x, y, width, height) > LARGEST_FRACTION
    if is_in_pixels and any(re.fullmatch(r"[1-9]\d?,\d{3}", str(number)) for number in numbers):
        raise ValueError("its comma could mark thousands or decimals")
    if form == "corners":
        width, height = width - x, height - y
    elif form == "centre and size":
        x, y = x - width / 2, y - height / 2
    box = max(x, 0.0), max(y, 0.0), width + min(x, 0), height + min(y, 0)
    if not (math.isfinite(x + y + width + height) and min(box[2:]) > 0):
        raise ValueError(f"read as its {form}, it holds no pixel")
    return tuple(round(number, 6) for number in box)


def parse_box(cell: str) -> Box:
    """Reads a box's corner and size from one cell, with any brackets and separators."""
    inner = cell.strip("[]() ")
    spaced = re.split(r",?[\s;]+", inner)
    return box_of(spaced if len(spaced) == 4 else inner.split(","))


def box_text(box: Box) -> str:
    """Returns the box as numbers with spaces between. It is empty for a whole picture."""
    return " ".join(f"{number:.12g}" for number in box)


def cut_out(picture: Image.Image, box: Box) -> Image.Image:
    """Crops a picture to a box, and keeps at least one pixel.

    Raises:
        ValueError: If the box lies outside the picture.
    """
    return picture.crop(_corners_in(picture, box))


def blur(picture: Image.Image, box: Box) -> None:
    """Blurs a box of a picture in place, so far that no face in it can be known."""
    with contextlib.suppress(ValueError):  # A box outside the picture hides nothing.
        corners = _corners_in(picture, box)
        part = picture.crop(corners)
        patches = part.resize((BLUR_PATCHES, BLUR_PATCHES), Image.Resampling.BOX)
        picture.paste(patches.resize(part.size, Image.Resampling.BILINEAR), corners)


def _corners_in(picture: Image.Image, box: Box) -> tuple[int, int, int, int]:
    """Returns a box's left, top, right and bottom in a picture's pixels."""
    x_scale, y_scale = picture.size if max(box) <= LARGEST_FRACTION else (1, 1)
    x, y, width, height = box
    left, top = round(x * x_scale), round(y * y_scale)
    if left >= picture.width or top >= picture.height:
        raise ValueError(f"its box lies outside its {picture.width} × {picture.height} pixels")
    right = min(max(round((x + width) * x_scale), left + 1), picture.width)
    bottom = min(max(round((y + height) * y_scale), top + 1), picture.height)
    return left, top, right, bottom
