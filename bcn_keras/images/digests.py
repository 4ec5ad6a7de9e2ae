"""Digests that tell which picture a file holds, whatever keywords or ratings it has been given."""

import hashlib
import io
import re

from PIL import ExifTags

from bcn_keras.images.containers import FileParts, Piece, earlier_versions, split_file
from bcn_keras.images.decoding import Image
from bcn_keras.images.profiles import changes_colours

DIGEST_DIGITS = 32
TURNING_ORIENTATIONS = range(2, 9)  # They turn or mirror a picture.
# Only such metadata can hold an orientation or a profile. To look costs a PNG a whole decoding.
MAY_CHANGE_THE_VIEW = re.compile(rb"exif|xmp|icc|orientation", re.IGNORECASE)


def digest_of(*pieces: Piece) -> str:
    """Hashes some bytes to `DIGEST_DIGITS` hexadecimal digits."""
    digest = hashlib.sha256()
    for piece in pieces:
        digest.update(piece)
    return digest.hexdigest()[:DIGEST_DIGITS]


def picture_digest(contents: bytes) -> str:
    """Hashes a file's image data, with any orientation or profile that changes how it looks."""
    parts = split_file(contents)
    return digest_of(*parts.image_data, change_of_view(contents, parts))


def change_of_view(contents: bytes, parts: FileParts) -> bytes:
    """Spells out the turn and profile that a file's metadata asks for. It is empty for neither."""
    if any(map(MAY_CHANGE_THE_VIEW.search, parts.metadata)):
        return _orientation_and_profile(contents)
    return b""


def file_digests(contents: bytes) -> tuple[str, ...]:
    """Returns the digests that runs up to format 3, which hashed whole files, may know it by.

    The first is the file's as it is. Any others are those from before metadata was added to it.
    """
    earlier = earlier_versions(contents)
    if not earlier:
        return (digest_of(contents),)
    view = _orientation_and_profile(contents)
    looking_alike = [old for old in earlier if _orientation_and_profile(old) == view]
    return digest_of(contents), *map(digest_of, looking_alike)


def _orientation_and_profile(contents: bytes) -> bytes:
    """Spells out the turn and profile that decoding applies. It is empty for a plain picture."""
    try:
        with Image.open(io.BytesIO(contents)) as picture:
            orientation = picture.getexif().get(ExifTags.Base.Orientation, 1)
            profile = picture.info.get("icc_profile")
    except Exception:  # Each of Pillow's decoders fails in a way of its own.
        return contents  # What cannot be read is never the same as what can.
    turn = b"orientation %d" % int(orientation) if orientation in TURNING_ORIENTATIONS else b""
    if isinstance(profile, bytes) and changes_colours(profile):
        return turn + profile
    return turn
