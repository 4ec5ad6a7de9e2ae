"""What pages, plots and heat maps share. Jinja escapes all text, and a page holds its pictures."""

import base64
import dataclasses
import io
import os
import warnings
from collections.abc import Sequence
from pathlib import Path

import jinja2
import matplotlib
import numpy as np
from matplotlib.figure import Figure
from PIL import Image

from bcn_keras.common.cache import cache_entry, read_checked, write_checked
from bcn_keras.common.console import progress
from bcn_keras.common.files import atomic, printable
from bcn_keras.dataset.pictures import Picture, glance_at
from bcn_keras.dataset.table import Record
from bcn_keras.images.digests import digest_of
from bcn_keras.images.framing import PictureSpec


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


def templates(package: str = "bcn_keras.reports") -> jinja2.Environment:
    return jinja2.Environment(
        loader=jinja2.PackageLoader(package, ""),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
    )


def data_url(kind: str, contents: bytes) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(contents).decode()}"


def jpeg_url(picture: Image.Image, side: int) -> str:
    picture.thumbnail((side, side))
    picture.save(file := io.BytesIO(), "JPEG", quality=75)
    return data_url("jpeg", file.getvalue())


def thumbnails(pictures: Sequence[Picture], spec: PictureSpec, side: int) -> list[str | None]:
    """URLs of the whole pictures or boxes. `None` for one that cannot be read."""
    spec = dataclasses.replace(spec, image_size=side)
    urls = glance_at(pictures, spec, lambda picture: jpeg_url(picture, side))
    return list(progress("Drawing", len(pictures), iterable=urls))


def kept_thumbnails(pictures: Sequence[Record], spec: PictureSpec, side: int) -> list[str | None]:
    """The same through the cache, for identified pictures that later pages will show again."""
    entry = cache_entry("features", "thumbnails", spec.value_range, side)
    names = [digest_of(os.fsencode(each.key)) for each in pictures]
    files = [entry / name[:2] / name for name in names]
    urls = [(read_checked(file) or b"").decode() or None for file in files]
    new = [row for row, url in enumerate(urls) if not url]
    for row, url in zip(new, thumbnails([pictures[row] for row in new], spec, side), strict=True):
        urls[row] = url
        if url and pictures[row].digest:
            write_checked(files[row], url.encode())
    return urls
