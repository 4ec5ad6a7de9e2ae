"""Pictures that an export knows by an address or an id, and that somebody has downloaded."""

import os
import urllib.parse
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path

from bcn_keras.readers.layouts.layout import Location
from bcn_keras.readers.walk import find_files, is_picture_name

Name = tuple[str, str]  # Any folder on the way to a file or none, and its name without the suffix.
Naming = Mapping[str, Name]  # What each picture's id would be stored as.


def name_of(written: str, folder: str = "") -> Name:
    """Of a file's name, or the end of a path or URL."""
    name = urllib.parse.unquote(written.split("?")[0]).replace("\\", "/").rpartition("/")[2]
    return folder.casefold(), (
        name.rpartition(".")[0] if is_picture_name(name) else name
    ).casefold()


def pictures_at(location: Location) -> list[str]:
    """The full paths of those in the folder, beside the file, or under `--image_root`."""
    root = Path(location.locator.root)
    files = location.files if root == location.path else find_files(root, skip_locked=True)
    return [os.path.abspath(file) for file in files if is_picture_name(file.name)]


def names_of_file(path: str) -> set[Name]:
    *folders, name = path.casefold().split(os.sep)
    _, stem = name_of(name)
    return {(folder, stem) for folder in ("", *folders)}


def downloaded(
    pictures: Sequence[str],
    namings: Iterable[Naming],
    names: Callable[[str], Iterable[Name]] = names_of_file,
) -> dict[str, list[str]]:
    """Each id's files, by the one naming that finds the most.

    Cameras reuse their names, so one that two ids would have finds nothing.
    """
    files = defaultdict(list)
    for picture in pictures:
        for name in names(picture):
            files[name].append(picture)

    def found(naming: Naming) -> dict[str, list[str]]:
        claims = Counter(naming.values())
        return {key: files[x] for key, x in naming.items() if claims[x] == 1 and x in files}

    return max(map(found, namings), key=len)


def one_file_each(location: Location, namings: Iterable[Naming]) -> dict[str, str]:
    found = downloaded(pictures_at(location), namings)
    return {key: files[0] for key, files in found.items() if len(files) == 1}
