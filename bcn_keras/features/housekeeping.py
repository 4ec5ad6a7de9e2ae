"""How large the cache is, and keeping it so."""

import os
import shutil
import time
from pathlib import Path

from bcn_keras.console import log, table
from bcn_keras.errors import UserError
from bcn_keras.files import cache_folder, remove, size_of

CAP_VARIABLE, DEFAULT_CAP = "BCN_KERAS_CACHE_GB", 100
SHARE_OF_FREE_SPACE = 0.5
IN_USE_SECONDS = 6 * 3600  # A job may still be reading features that it asked for so recently.
PARTS = {
    "features": "A backbone's features",
    "engines": "The last few models, converted for ONNX Runtime",
    "names": "Class names, as a backbone reads them",
    "pictures": "Checks and converted copies of pictures",
    "unpacked": "Unpacked archives",
    "tfds": "Copies of TFDS sets",
}


def cap() -> float:
    """The most bytes of features to keep."""
    try:
        return 1e9 * float(os.environ.get(CAP_VARIABLE) or DEFAULT_CAP)
    except ValueError:
        raise UserError(f"{CAP_VARIABLE} must be a number of gigabytes.") from None


def room() -> float:
    """The bytes that new features may take."""
    return min(cap(), SHARE_OF_FREE_SPACE * shutil.disk_usage(cache_folder()).free)


def mark_used(folder: Path) -> None:
    folder.mkdir(exist_ok=True)
    os.utime(folder)


def make_room(needed: int) -> None:
    """Deletes the sets of features that have gone unused the longest, to stay under the cap."""
    sets = sorted(cache_folder("features").iterdir(), key=os.path.getmtime)
    idle = [each for each in sets if time.time() - os.path.getmtime(each) > IN_USE_SECONDS]
    sizes = {each: size_of(each) for each in sets} if idle else {}
    for each in idle:
        if sum(sizes.values()) + needed > cap():
            shutil.rmtree(each, ignore_errors=True)
            del sizes[each]


def show(clear: bool = False) -> None:
    """The `cache` command. It touches only the folders that this package makes."""
    root = cache_folder()
    rows = [(name, f"{size_of(root / name) / 1e9:.2f}", what) for name, what in PARTS.items()]
    log.info("The cache is %s. Its features are capped at %g GB.", root, cap() / 1e9)
    log.info("%s", table([("Folder", "GB", "Holds"), *rows]))
    if clear:
        for name in PARTS:
            remove(root / name)
        log.info("All of that has been deleted.")
