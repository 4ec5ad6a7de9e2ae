"""The search for the file that a list means by a picture's path.

Cameras reuse their file names, so an equal name proves nothing. Paths that lead nowhere are mended
only by one rule for the whole list: they all lose the same start, and what is left must be the end
of one file's path.
"""

import copy
import functools
import itertools
import math
import os
import re
import threading
import unicodedata
import urllib.parse
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path
from typing import Self

from bcn_keras.common.console import log, some
from bcn_keras.common.errors import UserError
from bcn_keras.common.parallel import for_each_file
from bcn_keras.dataset.names import is_mask, split_in_folders
from bcn_keras.readers.walk import find_files, is_picture_name

PathParts = tuple[str, ...]


def paths_in(flag: str) -> list[str]:
    """Returns the paths in a comma-separated flag. An existing name with a comma is one path."""
    is_one_path = os.path.exists(os.path.expanduser(flag))
    paths = [flag] if is_one_path else [path.strip() for path in flag.split(",")]
    return [os.path.expanduser(path) for path in paths if path]


def picture_folder(image_root: str | None, default: Path) -> Path:
    """Returns the folder of `--image_root`, which must exist, or `default` without that flag."""
    if not image_root:
        return default
    folder = Path(image_root).expanduser().absolute()
    if not folder.is_dir():
        raise UserError(f"--image_root={image_root} is not a folder.")
    return folder


def is_url(written: str) -> bool:
    """Returns whether a path is an address on the web or in cloud storage."""
    return bool(re.match(r"(https?|s3|gs|ftp|azure-blob)://", written, re.IGNORECASE))


def shared_start(paths: Iterable[PathParts]) -> PathParts:
    """Returns the leading names that all the paths have in common."""
    levels = zip(*set(paths), strict=False)
    shared_levels = itertools.takewhile(lambda names: len(set(names)) == 1, levels)
    return tuple(names[0] for names in shared_levels)


def _folded_parts(path: str) -> PathParts:
    """Splits a path into names that compare as on Windows and macOS.

    Neither their case nor how their accents are stored makes a difference.
    """
    folded = unicodedata.normalize("NFKC", path).casefold().replace("\\", "/")
    return tuple(part for part in folded.split("/") if part not in ("", ".", ".."))


def _number_key(stem: str) -> str:
    """Returns one key for all spellings of a number, and any other stem as it is.

    Spreadsheets write the id 007 as 7 or 7.0. The key starts with a character that no file's name
    has, so it never competes with an exact match.
    """
    digits = stem.removesuffix(".0")
    return "\0" + digits.lstrip("0") if digits.isdecimal() else stem


def _written_parts(written: str) -> PathParts:
    """Returns the folded names in a list's path, without what a URL adds to it."""
    if not (is_url(written) or written.startswith(("file:", "/data/"))):
        return _folded_parts(written)
    # Label Studio puts a local file in the query, and eight digits before an upload's name.
    path = urllib.parse.unquote(written.split("?d=")[-1].split("?")[0])
    return _folded_parts(re.sub(r"^.*/upload/(?:\d+/)?[0-9a-f]{8}-(?=[^/]+$)", "", path))


class _EndingIndex:
    """An index of pictures by every ending of their paths, with and without the suffix."""

    def __init__(self, files: Iterable[Path]) -> None:
        pictures = filter(is_picture_name, map(os.path.abspath, files))
        self._files = [(file, _folded_parts(file)) for file in pictures]
        self._endings = functools.cache(self._index_endings)

    def _index_endings(self, length: int) -> dict[PathParts, list[str]]:
        """Groups the files by the last `length` names in their paths."""
        endings = defaultdict(list)
        for file, parts in self._files:
            stem = parts[-1].rpartition(".")[0]
            for last in {parts[-1], stem, _number_key(stem)}:
                endings[*parts[-length:-1], last].append(file)
        return endings

    def ending_in(self, parts: PathParts) -> list[str]:
        """Returns the files whose paths end in `parts`, or else in the same number."""
        endings = self._endings(len(parts))
        as_number = (*parts[:-1], *map(_number_key, parts[-1:]))
        return endings.get(parts) or endings.get(as_number, [])


class Locator:
    """Finds the files of listed pictures: as they are written, or else by a search under `root`.

    Attributes:
        root: The folder that is searched.
        start: The folder that relative paths start in.
        may_shorten: Whether the paths may lose a shared start. Otherwise a file's path must end in
            all of the written path.
    """

    def __init__(self, root: Path, may_shorten: bool = True) -> None:
        self.root = str(root)
        self.start = str(root)
        self.may_shorten = may_shorten
        self._indexes: dict[tuple[str, bool], _EndingIndex] = {}
        self._indexing = threading.Lock()
        self._num_candidates = math.inf

    @classmethod
    def among(cls, files: Collection[str], start: Path) -> Self:
        """Returns a locator that searches only the `files`, for a list that may name many more."""
        locator = cls(Path(*shared_start(Path(file).absolute().parent.parts for file in files)))
        locator._indexes[locator.root, True] = _EndingIndex(map(Path, files))
        locator._num_candidates = len(files)
        return locator.starting_in(start)

    def starting_in(self, folder: Path) -> Self:
        """Returns a locator for a list that lies below `root`, whose paths start in `folder`."""
        other = copy.copy(self)
        other.start = str(folder)
        return other

    def may_name_a_picture(self, cell: str) -> bool:
        """Returns whether a cell leads to a file, or ends in the name of a picture under `root`.

        This tells a column of paths from the others. It does not say which picture is meant.
        """
        if self._find_as_written(cell):
            return True
        return bool(self._index(self.root).ending_in(_written_parts(cell)[-1:]))

    def lies_in(self, folder: str, file: str) -> bool:
        """Returns whether some picture is named `file`, and lies in a folder named `folder`."""
        ending = _written_parts(folder)[-1:] + _written_parts(file)
        found = self._find_as_written(f"{folder}/{file}")
        if not found:
            found = self._index(self.root).ending_in(ending)
        return bool(folder and file and found)

    def locate(
        self, source: Path, written: Sequence[str], splits: Sequence[str | None] = ()
    ) -> list[str]:
        """Returns a file for each path. One that no file fits is kept, to be named as missing.

        Args:
            source: The list that holds the paths, for messages.
            written: The paths as the list writes them.
            splits: Each path's split, if known. It chooses among files of the same name.

        Raises:
            UserError: If several files fit one path, or the list holds only URLs.
        """
        direct, mended = self._search(source, written)
        if written and not (mended or any(direct.values())):
            self._report_none_found(source, written[0])
        located = []
        for path, split in itertools.zip_longest(written, splits):
            files = direct[path] or self._narrow_to_split(mended.get(path, []), split)
            located.append(self._single_file(source, path, files))
        return located

    def fitting_files(self, source: Path, written: Sequence[str]) -> dict[str, list[str]]:
        """Returns the files that each of a list's paths could mean, which may be none or many."""
        direct, mended = self._search(source, written)
        return direct | mended

    def _search(
        self, source: Path, written: Sequence[str]
    ) -> tuple[dict[str, list[str]], dict[str, list[str]]]:
        """Returns the files of each path as it is written, and those of any that were mended."""
        distinct = list(dict.fromkeys(written))
        direct = dict(zip(distinct, for_each_file(self._find_as_written, distinct), strict=True))
        return direct, {} if all(direct.values()) else self._mend_paths(source, direct)

    def _find_as_written(self, written: str) -> list[str]:
        """Returns the file at a path, or else those in its folder whose names fit loosely."""
        literal = self._literal_path(written)
        # macOS stores accents apart from their letters.
        spellings = (unicodedata.normalize(form, literal) for form in ("NFC", "NFD"))
        for path in dict.fromkeys([literal, *spellings]):
            if os.path.isfile(path):
                return [path]
        folder, name = os.path.split(literal)
        if not os.path.isdir(folder or "."):
            return []
        files = self._index(folder, recursive=False).ending_in(_folded_parts(name))
        return [os.path.join(folder, os.path.basename(file)) for file in files]

    def _mend_paths(self, source: Path, direct: dict[str, list[str]]) -> dict[str, list[str]]:
        """Finds files for the paths that lead nowhere, by the rule that cuts least off them.

        Args:
            source: The list that holds the paths, for messages.
            direct: Every path of the list, with the files that it leads to as it is written.
        """
        moved = self._possibly_moved(direct)
        if not moved:
            return {}
        shared = shared_start(parts[:-1] for parts in moved.values())
        max_cut = len(shared) if self.may_shorten and len(moved) == len(direct) else 0
        taken = {os.path.abspath(file) for files in direct.values() for file in files}
        index = self._index(self.root)
        for cut in range(max_cut + 1):
            found = {}
            for path, parts in moved.items():
                files = [file for file in index.ending_in(parts[cut:]) if file not in taken]
                if files:
                    found[path] = files
            if not found:
                continue
            if cut == 0:
                return found
            endings = [moved[path][cut:] for path in found]
            if self._is_cut_proven(found, endings, len(moved)):
                start = "/".join(shared[:cut])
                log.info("%s: paths in %s are read as under %s.", source, start, self.root)
                return found
        return {}

    def _possibly_moved(self, direct: dict[str, list[str]]) -> dict[str, PathParts]:
        """Returns the paths that lead nowhere and whose pictures may lie elsewhere, with parts.

        Where a path's folder exists, or serves other paths, its picture is lost and not moved.
        """
        working_folders = {_written_parts(path)[:-1] for path, files in direct.items() if files}
        is_folder = functools.cache(os.path.isdir)
        moved = {}
        for path, files in direct.items():
            if files:
                continue
            parts = _written_parts(path)
            if parts[:-1] in working_folders:
                continue
            if len(parts) < 2 or not is_folder(os.path.dirname(self._literal_path(path))):
                moved[path] = parts
        return moved

    def _is_cut_proven(
        self, found: dict[str, list[str]], endings: list[PathParts], num_paths: int
    ) -> bool:
        """Returns whether a cut finds files for at least half of the `num_paths` paths.

        One bare name fits too many files to prove anything. It counts only if it is the only path,
        and its file lies in `root` itself.
        """
        if len(found) == 1 and len(endings[0]) == 1:
            [files] = found.values()
            return num_paths == 1 and os.path.dirname(files[0]) == os.path.abspath(self.root)
        return 2 * len(found) >= min(num_paths, self._num_candidates)

    def _narrow_to_split(self, files: list[str], split: str | None) -> list[str]:
        """Keeps the files in the split's folder, or else in no split's, or else in training's."""
        if not split:
            return files
        by_split = defaultdict(list)
        for file in files:
            folders = Path(os.path.relpath(file, self.root)).parts[:-1]
            by_split[split_in_folders(folders)].append(file)
        # Val and test are often cut from the training folder, but never the other way.
        for allowed in (split, None, "train"):
            if allowed in by_split:
                return by_split[allowed]
        return []

    def _single_file(self, source: Path, written: str, files: list[str]) -> str:
        """Returns the one file that fits, or the literal path if none does. It refuses several."""
        pngs = [file for file in files if file.endswith(".png")]
        if len(files) == len(pngs) + 1 and all(map(is_mask, pngs)):  # A photo and its masks.
            files = [file for file in files if file not in pngs]
        if len(files) > 1:
            names = some([os.path.relpath(file, self.root) for file in files])
            raise UserError(
                f"{source} lists {written}, and {len(files)} files fit: {names}. Write more of "
                "its path, name a column of folders as in --path_column=site,file, or give the "
                "folder that it is in as --image_root."
            )
        return files[0] if files else self._literal_path(written)

    def _report_none_found(self, source: Path, example: str) -> None:
        """Warns that none of a list's pictures was found. A list of URLs is refused."""
        if is_url(example):
            raise UserError(
                f"{source} holds only URLs, such as {example}, as an iNaturalist export does. "
                "Download the pictures, add a column of their file names, and name it with "
                "--path_column. If they lie in another folder, give it as --image_root."
            )
        log.warning(
            "None of the pictures that %s lists, such as %s, is under %s. Give their folder as "
            "--image_root.",
            source,
            example,
            self.root,
        )

    def _literal_path(self, written: str) -> str:
        """Returns where a path leads from `start`, whether or not a file is there."""
        return os.path.normpath(os.path.join(self.start, written.replace("\\", "/")))

    def _index(self, folder: str, recursive: bool = True) -> _EndingIndex:
        """Returns the index of a folder's pictures, which is built once."""
        with self._indexing:
            if (folder, recursive) not in self._indexes:
                path = Path(folder)
                files = find_files(path, skip_locked=True) if recursive else path.glob("*")
                self._indexes[folder, recursive] = _EndingIndex(files)
        return self._indexes[folder, recursive]
