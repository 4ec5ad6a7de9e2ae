"""Stamps, which name one version of a file without reading it."""

import hashlib
import os

from bcn_keras.common.shards import file_of


def stamp(path: str) -> bytes:
    """Returns a key for one version of a file, which changes with its path, size and times.

    It is empty if the file cannot be found.
    """
    try:
        status = os.stat(file_of(path))
    except (OSError, ValueError):
        return b""
    version = f" {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"
    return hashlib.sha256(os.fsencode(os.path.abspath(path) + version)).digest()[:16]
