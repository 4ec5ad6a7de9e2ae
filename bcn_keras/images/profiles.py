"""Embedded ICC profiles, which say what colours a picture's numbers stand for."""

import functools
import io
import itertools

import numpy as np
from PIL import Image, ImageCms

MODES = {"RGB": "RGB", "GRAY": "L", "CMYK": "CMYK"}
UNSEEN = 2  # Of 255. The many sRGB profiles differ among themselves by this much.


def to_srgb(picture: Image.Image) -> Image.Image:
    """As RGB, or as RGBA if it has any transparency."""
    plain = _in_mode(picture, "RGBA" if picture.has_transparency_data else "RGB")
    if not (transform := _transform_for(picture)):
        return plain
    source = picture if picture.mode == transform.input_mode else plain
    shown = transform.apply(_in_mode(source, transform.input_mode))
    if plain.mode == "RGBA":
        shown.putalpha(plain.getchannel("A"))
    return shown


def changes_colours(profile: bytes) -> bool:
    """Whether a profile is one that `to_srgb` applies."""
    return _transform(profile) is not None


def _in_mode(picture: Image.Image, mode: str) -> Image.Image:
    """`convert` would copy one that is in it already."""
    return picture if picture.mode == mode else picture.convert(mode)


def _transform_for(picture: Image.Image) -> ImageCms.ImageCmsTransform | None:
    profile = picture.info.get("icc_profile")
    transform = _transform(profile) if profile and isinstance(profile, bytes) else None
    is_grey = Image.getmodebase(picture.mode) == "L"
    fitting = ["CMYK"] if picture.mode == "CMYK" else ["RGB", "L"] if is_grey else ["RGB"]
    return transform if transform and transform.input_mode in fitting else None


@functools.lru_cache(16)
def _transform(contents: bytes) -> ImageCms.ImageCmsTransform | None:
    """`None` for sRGB under any name, and for a damaged profile, which viewers ignore too."""
    try:
        profile = ImageCms.ImageCmsProfile(io.BytesIO(contents))
        mode = MODES[profile.profile.xcolor_space.strip()]
        transform = ImageCms.buildTransform(profile, ImageCms.createProfile("sRGB"), mode, "RGB")
    except (OSError, KeyError, ValueError, ImageCms.PyCMSError):
        return None
    colours = np.array([list(itertools.product(range(0, 256, 17), repeat=3))], np.uint8)
    probe = Image.fromarray(colours).convert(mode)
    change = np.asarray(transform.apply(probe), int) - np.asarray(probe.convert("RGB"))
    return transform if np.abs(change).max() > UNSEEN else None
