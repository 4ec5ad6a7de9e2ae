"""What is made of a picture that was sent. It runs in a `Helper` whose memory is limited."""

import contextlib
import io
import math

import numpy as np
from PIL import ImageDraw

from bcn_keras.images.decoding import JPEG_START, Image, UnreadableError, decode
from bcn_keras.images.depth import Decoded
from bcn_keras.images.framing import PictureSpec, framed, seen_part
from bcn_keras.server.limits import MAX_MEGAPIXELS

Sent = bytes | np.ndarray

TOO_LARGE = "too large for the server, though not for the predict command"
SHRUNK = "it is so large that the server decoded it at a smaller scale"
SHRUNK_SIDE, VIEW_SIDE = 2048, 480


def model_input(sent: Sent, spec: PictureSpec) -> tuple[np.ndarray, str]:
    """The pixels and the note. It raises `UnreadableError`."""
    decoded = _decoded(sent, spec)
    return framed(decoded.picture, spec), decoded.note


def view(sent: bytes, spec: PictureSpec) -> bytes:
    """A small, upright JPEG of the whole picture, dimmed but for the part that the model sees."""
    picture = _decoded(sent, spec, VIEW_SIDE).picture
    scale = VIEW_SIDE / max(picture.size)
    size = max(round(picture.width * scale), 1), max(round(picture.height * scale), 1)
    picture = picture.resize(size, reducing_gap=2)
    left, top, right, bottom = part = seen_part(size, spec)
    shown = picture.point(lambda level: level // 3)
    shown.paste(picture.crop(part), part)
    ImageDraw.Draw(shown).rectangle((left, top, right - 1, bottom - 1), outline="#ffd23f", width=4)
    shown.save(file := io.BytesIO(), "JPEG", quality=85)
    return file.getvalue()


def _decoded(sent: Sent, spec: PictureSpec, min_side: int = 0) -> Decoded:
    if isinstance(sent, np.ndarray):
        return decode(Image.fromarray(sent))
    megapixels = _megapixels(sent)
    can_shrink = sent.startswith(JPEG_START) and megapixels > MAX_MEGAPIXELS / 2
    if megapixels <= MAX_MEGAPIXELS:
        # A progressive JPEG can need more memory than there is, and then passes for broken.
        with contextlib.suppress(*[UnreadableError] * can_shrink):
            return decode(sent, spec.levels, min_side=min_side)
    if not can_shrink:
        raise UnreadableError(f"over the server's limit of {MAX_MEGAPIXELS} megapixels")
    return decode(sent, spec.levels, min_side=min_side or SHRUNK_SIDE)._replace(note=SHRUNK)


def _megapixels(contents: bytes) -> float:
    """By its header alone."""
    try:
        return math.prod(Image.open(io.BytesIO(contents)).size) / 1e6
    except Exception:  # `decode` says what is wrong with it.
        return 0
