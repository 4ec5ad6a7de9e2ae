"""Decodes grey and RGB TIFFs.

Pillow would cut deep colour to its top byte, and it opens few files in floating point.
"""

import io
import logging

import numpy as np
import tifffile
from PIL import ExifTags, Image
from tifffile import EXTRASAMPLE, PHOTOMETRIC

from bcn_keras.images.depth import WHITE_LEVELS, Decoded, ValueRange, to_8_bits

SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
GREY_AND_RGB = (PHOTOMETRIC.MINISWHITE, PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.RGB)
MAX_BYTES = 2**30
MAX_PIXELS = 2**28  # 268 megapixels, above any phone's and all that plain WebP can hold.

logging.getLogger("tifffile").setLevel(logging.CRITICAL)  # It remarks on every odd tag.


def read_tiff(contents: bytes, value_range: ValueRange | None) -> Decoded | None:
    """Decodes a TIFF's first page to 8 bits.

    Returns:
        The picture, or `None` for other formats and other kinds of TIFF, such as palettes and CMYK.

    Raises:
        ValueError: If the file is truncated or too large.
    """
    if not contents.startswith(SIGNATURES):
        return None
    with tifffile.TiffFile(io.BytesIO(contents)) as file:
        if not file.pages:
            raise ValueError("TIFF file is truncated")
        page = file.pages.first
        if page.photometric not in GREY_AND_RGB or page.bitspersample not in range(8, 65):
            return None
        if page.imagewidth * page.imagelength > MAX_PIXELS or page.nbytes > MAX_BYTES:
            raise ValueError(f"size exceeds limit of {MAX_PIXELS} pixels or 1 GB")
        samples = _samples(page)
        channels = 3 if samples.shape[-1] >= 3 and not _alpha_kind(page, 1) else 1
        alpha_kind = _alpha_kind(page, channels)
        picture, extent, note = to_8_bits(
            samples[..., :channels],
            value_range,
            alpha=samples[..., channels] if alpha_kind else None,
            white=_declared_white(page, samples),
            white_is_zero=page.photometric == PHOTOMETRIC.MINISWHITE,
        )
        if alpha_kind == EXTRASAMPLE.ASSOCALPHA:  # The colours are already multiplied by it.
            picture = Image.merge(picture.mode[:-1] + "a", picture.split()).convert(picture.mode)
        picture.info["icc_profile"] = page.iccprofile
        picture.getexif()[ExifTags.Base.Orientation] = int(page.tags.valueof("Orientation", 1))
    return Decoded(picture, extent, note)


def _samples(page: tifffile.TiffPage) -> np.ndarray:
    """Returns (height, width, samples), whether the file interleaves them or keeps planes.

    Samples that are marked as no data become NaN. Unsigned ones stay as they are, since their
    type tells the picture's range.
    """
    stack = page.asarray(squeeze=False, maxworkers=1)  # (planes, depth, height, width, interleaved)
    planes = stack[:, 0]
    samples = np.moveaxis(planes, 0, -1).reshape(page.imagelength, page.imagewidth, -1)
    if "GDAL_NODATA" in page.tags and samples.dtype.kind != "u":  # Often -9999.
        return np.where(samples == page.nodata, np.nan, samples)
    return samples


def _alpha_kind(page: tifffile.TiffPage, position: int) -> int:
    """Returns the kind of alpha that the sample at `position` is, or zero if it is no alpha."""
    extra = dict(enumerate(page.extrasamples, page.samplesperpixel - len(page.extrasamples)))
    return extra.get(position, EXTRASAMPLE.UNSPECIFIED)


def _declared_white(page: tifffile.TiffPage, samples: np.ndarray) -> int | None:
    """Returns the value of white, if the file's bit depth or tags state it credibly."""
    if samples.dtype.kind != "u":
        return None
    if page.bitspersample < 16:
        return 2**page.bitspersample - 1
    # Many programs write the container's limit here, or the brightest pixel. Neither says a thing.
    stated = int(np.max(page.tags.valueof("MaxSampleValue", 0)))
    return stated if samples.max() <= stated and stated in WHITE_LEVELS[:-1] else None
