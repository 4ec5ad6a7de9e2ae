"""Finds the downloaded files of pictures that an export knows only by an address or an id."""

import os
import urllib.parse
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path

from bcn_keras.readers.layouts.layout import Location
from bcn_keras.readers.walk import find_files, is_picture_name

# Any one folder on the way to a file (or ""), and the file's name without a picture's suffix.
FileKey = tuple[str, str]
# One way in which the downloads may have been named: the key of each id's file.
NamingScheme = Mapping[str, FileKey]


def file_key(written: str, folder: str = "") -> FileKey:
    """Returns the case-folded key for a file's name, or for the last part of a path or URL."""
    path = urllib.parse.unquote(written.split("?")[0]).replace("\\", "/")
    name = path.rpartition("/")[2]
    stem = name.rpartition(".")[0] if is_picture_name(name) else name
    return folder.casefold(), stem.casefold()


def pictures_at(location: Location) -> list[str]:
    """Returns the full paths of the pictures in the folder, beside the file or in --image_root."""
    root = Path(location.locator.root)
    files = location.files if root == location.path else find_files(root, skip_locked=True)
    return [os.path.abspath(file) for file in files if is_picture_name(file.name)]


def keys_of_path(path: str) -> set[FileKey]:
    """Returns the keys that find a file: its name alone, and with each of its folders."""
    *folders, name = path.casefold().split(os.sep)
    _, stem = file_key(name)
    return {(folder, stem) for folder in ("", *folders)}


def match_downloads(
    pictures: Sequence[str],
    schemes: Iterable[NamingScheme],
    keys_of: Callable[[str], Iterable[FileKey]] = keys_of_path,
) -> dict[str, list[str]]:
    """Returns each id's files, by the one naming scheme that finds files for the most ids.

    Cameras reuse their file names, so a key that two ids share finds nothing.

    Args:
        pictures: The paths of the files that are there.
        schemes: The ways in which they may have been named. The first wins a tie.
        keys_of: Returns the keys that find a path.
    """
    files_by_key = defaultdict(list)
    for picture in pictures:
        for key in keys_of(picture):
            files_by_key[key].append(picture)

    def match(scheme: NamingScheme) -> dict[str, list[str]]:
        uses = Counter(scheme.values())
        return {
            picture_id: files_by_key[key]
            for picture_id, key in scheme.items()
            if uses[key] == 1 and key in files_by_key
        }

    return max(map(match, schemes), key=len)


def match_single_downloads(location: Location, schemes: Iterable[NamingScheme]) -> dict[str, str]:
    """Returns the file of each id for which `match_downloads` finds exactly one."""
    matches = match_downloads(pictures_at(location), schemes)
    return {picture_id: files[0] for picture_id, files in matches.items() if len(files) == 1}
