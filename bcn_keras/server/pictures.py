"""Decoding of the pictures that clients send. It runs in a `Helper` of limited memory."""

import io
import math

import numpy as np
from PIL import ImageDraw

from bcn_keras.common.hardware import cores
from bcn_keras.common.parallel import in_parallel
from bcn_keras.dataset.pictures import ModelInput
from bcn_keras.images.decoding import JPEG_START, Image, UnreadableError, decode
from bcn_keras.images.depth import Decoded
from bcn_keras.images.framing import PictureSpec, seen_part
from bcn_keras.server.limits import MAX_MEGAPIXELS

SentPicture = bytes | np.ndarray  # A file's contents, or pixels.

TOO_LARGE = "too large for the server, though not for the predict command"
SHRUNK = "it is so large that the server decoded it at a smaller scale"
MIN_SHRUNK_SIDE = 2048
PREVIEW_SIDE = 480


def model_input(sent: SentPicture, spec: PictureSpec) -> ModelInput:
    """Decodes and frames a picture for the model.

    Raises:
        UnreadableError: The picture is broken or too large.
    """
    return ModelInput.of(_decode_within_limits(sent, spec), spec)


def model_inputs(batch: list[SentPicture], spec: PictureSpec) -> list[ModelInput | None]:
    """Decodes several pictures at once: as many as the memory for the largest allowed one holds.

    A picture that fails gets `None`, since only its own call of `model_input` can tell why.
    """
    sizes = [_megapixels(sent) if isinstance(sent, bytes) else sent.size / 3e6 for sent in batch]
    threads = min(cores(), len(batch), int(MAX_MEGAPIXELS / max(*sizes, 1)))
    if threads < 2:
        return [None] * len(batch)

    def try_to_read(sent: SentPicture) -> ModelInput | None:
        try:
            return model_input(sent, spec)
        except UnreadableError:
            return None

    return list(in_parallel(try_to_read, batch, threads))


def preview(sent: bytes, spec: PictureSpec) -> bytes:
    """Returns a small, upright JPEG of the whole picture, dimmed but for what the model sees."""
    picture = _decode_within_limits(sent, spec, PREVIEW_SIDE).picture
    scale = PREVIEW_SIDE / max(picture.size)
    size = max(round(picture.width * scale), 1), max(round(picture.height * scale), 1)
    picture = picture.resize(size, reducing_gap=2)

    seen_box = seen_part(size, spec)
    shown = picture.point(lambda level: level // 3)
    shown.paste(picture.crop(seen_box), seen_box)
    left, top, right, bottom = seen_box
    ImageDraw.Draw(shown).rectangle((left, top, right - 1, bottom - 1), outline="#ffd23f", width=4)

    file = io.BytesIO()
    shown.save(file, "JPEG", quality=85)
    return file.getvalue()


def _decode_within_limits(sent: SentPicture, spec: PictureSpec, min_side: int = 0) -> Decoded:
    """Decodes a picture. One that is too large is shrunk if it is a JPEG, and otherwise refused."""
    if isinstance(sent, np.ndarray):
        return decode(Image.fromarray(sent))
    megapixels = _megapixels(sent)
    can_shrink = sent.startswith(JPEG_START) and megapixels > MAX_MEGAPIXELS / 2
    if megapixels <= MAX_MEGAPIXELS:
        try:
            return decode(sent, spec.levels, min_side=min_side)
        except UnreadableError:
            # A progressive JPEG can need more memory than there is, and then passes for broken.
            if not can_shrink:
                raise
    if not can_shrink:
        raise UnreadableError(f"over the server's limit of {MAX_MEGAPIXELS} megapixels")
    return decode(sent, spec.levels, min_side=min_side or MIN_SHRUNK_SIDE)._replace(note=SHRUNK)


def _megapixels(contents: bytes) -> float:
    """Returns a picture's size by its header alone, or 0 if that cannot be read."""
    try:
        return math.prod(Image.open(io.BytesIO(contents)).size) / 1e6
    except Exception:  # `decode` says what is wrong with it.
        return 0
