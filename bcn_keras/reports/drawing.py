"""What the plots and the heat maps share."""

import io
import warnings
from pathlib import Path

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from PIL import Image

from bcn_keras.files import atomic, printable


def literal(text: str) -> str:
    """A user's text for Matplotlib, which would read what stands between dollars as maths."""
    return printable(text).replace("$", r"\$")


def encoded(figure: Figure, kind: str) -> bytes:
    file = io.BytesIO()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        figure.savefig(file, format=kind, dpi=110, metadata={"Date": None})
    return file.getvalue()


def save(figure: Figure, path: Path) -> None:
    with atomic(path) as draft:
        draft.write_bytes(encoded(figure, "png"))


def picture(pixels: np.ndarray) -> Image.Image:
    return Image.fromarray(pixels.round().clip(0, 255).astype(np.uint8))


def heated(pixels: np.ndarray, heat: np.ndarray) -> Image.Image:
    """The heat in colour over the picture in grey, so that a red object is not taken for heat."""
    colours = 255 * matplotlib.colormaps["inferno"](heat)[..., :3]
    return picture(0.45 * pixels.mean(axis=-1, keepdims=True) + 0.65 * colours)


def masked(pixels: np.ndarray, kept: np.ndarray) -> Image.Image:
    return picture(pixels * (0.15 + 0.85 * kept[..., None]))
