"""The drawing and encoding that pages, plots and heat maps share.

Jinja escapes all text, and a page holds its pictures as data URLs.
"""

import base64
import dataclasses
import io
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
from bcn_keras.dataset.pictures import Picture, glance_at, open_for_showing
from bcn_keras.dataset.table import Record
from bcn_keras.images.digests import digest_of
from bcn_keras.images.framing import PictureSpec, framed


def escape_maths(text: str) -> str:
    """Escapes a user's text for Matplotlib, which reads what stands between dollars as maths."""
    return printable(text).replace("$", r"\$")


def encode_figure(figure: Figure, file_format: str) -> bytes:
    """Returns a figure as the contents of an undated file, with no warning of missing glyphs."""
    file = io.BytesIO()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        figure.savefig(file, format=file_format, dpi=110, metadata={"Date": None})
    return file.getvalue()


def save(figure: Figure, path: Path) -> None:
    """Writes a figure to a PNG file, atomically."""
    with atomic(path) as draft:
        draft.write_bytes(encode_figure(figure, "png"))


def to_image(pixels: np.ndarray) -> Image.Image:
    """Returns pixels as an image, rounded and clipped to the levels from 0 to 255."""
    return Image.fromarray(pixels.round().clip(0, 255).astype(np.uint8))


def shown_pixels(picture: Picture, spec: PictureSpec) -> np.ndarray:
    """Returns a picture as the model sees it, but with any people blurred."""
    return framed(open_for_showing(picture, spec).picture, spec).astype(np.float32)


def overlay_heat(pixels: np.ndarray, heat: np.ndarray) -> Image.Image:
    """Lays the heat in colour over the picture in grey, so that nothing red is taken for heat."""
    colours = 255 * matplotlib.colormaps["inferno"](heat)[..., :3]
    return to_image(0.45 * pixels.mean(axis=-1, keepdims=True) + 0.65 * colours)


def dim_outside(pixels: np.ndarray, mask: np.ndarray) -> Image.Image:
    """Returns the picture, dimmed wherever `mask` is zero."""
    return to_image(pixels * (0.15 + 0.85 * mask[..., None]))


def templates(package: str = "bcn_keras.reports") -> jinja2.Environment:
    """Returns a Jinja environment for a package's pages, in which an undefined name is an error."""
    return jinja2.Environment(
        loader=jinja2.PackageLoader(package, ""),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
    )


def data_url(subtype: str, contents: bytes) -> str:
    """Returns the data URL of an image file whose media type is `image/<subtype>`."""
    return f"data:image/{subtype};base64,{base64.b64encode(contents).decode()}"


def jpeg_url(picture: Image.Image, side: int) -> str:
    """Shrinks a picture in place to fit `side`, and returns it as the data URL of a JPEG."""
    picture.thumbnail((side, side))
    file = io.BytesIO()
    picture.save(file, "JPEG", quality=75)
    return data_url("jpeg", file.getvalue())


def thumbnails(pictures: Sequence[Picture], spec: PictureSpec, side: int) -> list[str | None]:
    """Returns data URLs of the whole pictures or boxes, and `None` for one that cannot be read."""
    spec = dataclasses.replace(spec, image_size=side)
    urls = glance_at(pictures, spec, lambda picture: jpeg_url(picture, side), open_for_showing)
    return list(progress("Drawing", len(pictures), iterable=urls))


def cached_thumbnails(pictures: Sequence[Record], spec: PictureSpec, side: int) -> list[str | None]:
    """Returns `thumbnails` through the cache, for pictures that later pages will show again.

    Only the thumbnail of a picture that has a digest is written to the cache.
    """
    folder = cache_entry("features", "thumbnails", spec.value_range, side)
    names = [digest_of(repr((picture.key, picture.people)).encode()) for picture in pictures]
    files = [folder / name[:2] / name for name in names]
    urls = [_read_cached_url(file) for file in files]

    missing_rows = [row for row, url in enumerate(urls) if not url]
    new_urls = thumbnails([pictures[row] for row in missing_rows], spec, side)
    for row, url in zip(missing_rows, new_urls, strict=True):
        urls[row] = url
        if url and pictures[row].digest:
            write_checked(files[row], url.encode())
    return urls


def _read_cached_url(file: Path) -> str | None:
    contents = read_checked(file)
    return contents.decode() if contents else None
