"""Pages that need no network. Jinja escapes all text, and every picture is inside the page."""

import base64
import io
from collections.abc import Sequence

import jinja2
from PIL import Image

from bcn_keras.console import progress
from bcn_keras.data.in_memory import Picture, decoded
from bcn_keras.data.picture_settings import PictureSettings
from bcn_keras.data.pixels import UnreadableError
from bcn_keras.hardware import in_parallel


def templates() -> jinja2.Environment:
    return jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, ""),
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


def thumbnails(pictures: Sequence[Picture], side: int) -> list[str | None]:
    """Of the whole pictures or boxes. `None` for one that cannot be read."""
    settings = PictureSettings(side)

    def url(picture: Picture) -> str | None:
        try:
            return jpeg_url(decoded(picture, settings).picture, side)
        except UnreadableError:
            return None

    return list(progress("Drawing", len(pictures), iterable=in_parallel(url, pictures)))
