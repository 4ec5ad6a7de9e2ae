"""Embedded ICC profiles, which say what colours a picture's numbers stand for."""

import functools
import io
import itertools

import numpy as np
from PIL import Image, ImageCms

MODE_OF_COLOUR_SPACE = {"RGB": "RGB", "GRAY": "L", "CMYK": "CMYK"}
MAX_INVISIBLE_CHANGE = 2  # Of 255. The many sRGB profiles differ among themselves by this much.


def to_srgb(picture: Image.Image) -> Image.Image:
    """Converts a picture to sRGB by its profile: as RGB, or as RGBA if it has transparency."""
    plain = _in_mode(picture, "RGBA" if picture.has_transparency_data else "RGB")
    transform = _transform_for(picture)
    if transform is None:
        return plain
    source = picture if picture.mode == transform.input_mode else plain
    shown = transform.apply(_in_mode(source, transform.input_mode))
    if plain.mode == "RGBA":
        shown.putalpha(plain.getchannel("A"))
    return shown


def changes_colours(profile: bytes) -> bool:
    """Returns whether a profile is one that `to_srgb` applies."""
    return _transform_to_srgb(profile) is not None


def _in_mode(picture: Image.Image, mode: str) -> Image.Image:
    """Converts a picture to `mode`, without the copy that `convert` makes if it is in it."""
    return picture if picture.mode == mode else picture.convert(mode)


def _transform_for(picture: Image.Image) -> ImageCms.ImageCmsTransform | None:
    """Returns the transform for a picture's profile, if it has one that fits its mode."""
    profile = picture.info.get("icc_profile")
    if not profile or not isinstance(profile, bytes):
        return None
    if picture.mode == "CMYK":
        fitting_modes = ["CMYK"]
    elif Image.getmodebase(picture.mode) == "L":
        fitting_modes = ["RGB", "L"]
    else:
        fitting_modes = ["RGB"]
    transform = _transform_to_srgb(profile)
    return transform if transform and transform.input_mode in fitting_modes else None


@functools.lru_cache(16)
def _transform_to_srgb(contents: bytes) -> ImageCms.ImageCmsTransform | None:
    """Builds the transform from a profile to sRGB.

    It returns `None` for sRGB under any name, and for a damaged profile, which viewers ignore too.
    """
    try:
        profile = ImageCms.ImageCmsProfile(io.BytesIO(contents))
        mode = MODE_OF_COLOUR_SPACE[profile.profile.xcolor_space.strip()]
        transform = ImageCms.buildTransform(profile, ImageCms.createProfile("sRGB"), mode, "RGB")
    except (OSError, KeyError, ValueError, ImageCms.PyCMSError):
        return None
    colours = np.array([list(itertools.product(range(0, 256, 17), repeat=3))], np.uint8)
    probe = Image.fromarray(colours).convert(mode)
    change = np.asarray(transform.apply(probe), int) - np.asarray(probe.convert("RGB"))
    return transform if np.abs(change).max() > MAX_INVISIBLE_CHANGE else None
