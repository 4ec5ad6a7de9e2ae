"""`--images`: pictures without labels."""

import glob
import os
from pathlib import Path

from bcn_keras.data.settings import ImagesSettings
from bcn_keras.data.sources.folders import find_pictures
from bcn_keras.data.sources.manifest import read_paths
from bcn_keras.errors import UserError

LIST_SUFFIXES = (".csv", ".tsv", ".txt", ".list", ".lst")


def list_images(settings: ImagesSettings) -> list[str]:
    """The paths in the order given. A name that holds a comma or a star is taken as it is."""
    if not settings.images:
        raise UserError(
            "--images is missing. Give it pictures, a folder, or a file that lists them."
        )
    is_one = os.path.exists(os.path.expanduser(settings.images))
    parts = [settings.images] if is_one else [p.strip() for p in settings.images.split(",")]
    paths = [
        path
        for part in map(os.path.expanduser, filter(None, parts))
        for match in _matches(part)
        for path in _pictures_in(Path(match), settings.path_column)
    ]
    if not paths:
        raise UserError(f"--images={settings.images} holds no pictures.")
    if len(parts) == 1 and not is_one and not os.path.exists(paths[0]):
        raise UserError(f"--images={settings.images} does not exist.")
    return paths


def _matches(pattern: str) -> list[str]:
    if os.path.exists(pattern):
        return [pattern]
    return sorted(glob.glob(pattern, recursive=True)) or [pattern]


def _pictures_in(path: Path, path_column: str | None) -> list[str]:
    if os.path.isdir(path):
        return list(map(str, find_pictures(path)))
    if os.path.isfile(path) and path.suffix.lower() in LIST_SUFFIXES:
        return read_paths(path, path_column)
    return [str(path)]
