"""From a picture as a list names it to its file.

Cameras reuse their names, so a like name proves nothing. Paths that lead nowhere are mended only by
one rule for the whole list: they all lose the same start, and what is left ends one file's path.
"""

import copy
import functools
import itertools
import os
import re
import unicodedata
import urllib.parse
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Self

from bcn_keras.common.console import log, some
from bcn_keras.common.errors import UserError
from bcn_keras.dataset.names import split_on_the_way
from bcn_keras.readers.walk import find_files, is_picture_name

PathParts = tuple[str, ...]


def paths_in(flag: str) -> list[str]:
    """The paths in a comma-separated flag. An existing name with a comma is one path."""
    is_one = os.path.exists(os.path.expanduser(flag))
    parts = [flag] if is_one else [part.strip() for part in flag.split(",")]
    return [os.path.expanduser(part) for part in parts if part]


def picture_folder(image_root: str | None, otherwise: Path) -> Path:
    if not image_root:
        return otherwise
    folder = Path(image_root).expanduser().absolute()
    if not folder.is_dir():
        raise UserError(f"--image_root={image_root} is not a folder.")
    return folder


def is_url(written: str) -> bool:
    return bool(re.match(r"(https?|s3|gs|ftp|azure-blob)://", written, re.IGNORECASE))


def shared_start(paths: Iterable[PathParts]) -> PathParts:
    levels = zip(*set(paths), strict=False)
    return tuple(names[0] for names in itertools.takewhile(lambda x: len(set(x)) == 1, levels))


def _parts(path: str) -> PathParts:
    """As Windows and macOS compare them: without regard to case or to how accents are stored."""
    folded = unicodedata.normalize("NFKC", path).casefold().replace("\\", "/")
    return tuple(part for part in folded.split("/") if part not in ("", ".", ".."))


def _as_number(stem: str) -> str:
    """Spreadsheets write the id 007 as 7 or 7.0. No file has such a name, so it comes last."""
    return "\0" + whole.lstrip("0") if (whole := stem.removesuffix(".0")).isdecimal() else stem


def _plain(written: str) -> PathParts:
    """The names in a path, without what a URL adds to it."""
    if not (is_url(written) or written.startswith(("file:", "/data/"))):
        return _parts(written)
    # Label Studio puts a local file in the query, and eight digits before an upload's name.
    path = urllib.parse.unquote(written.split("?d=")[-1].split("?")[0])
    return _parts(re.sub(r"^.*/upload/(?:\d+/)?[0-9a-f]{8}-(?=[^/]+$)", "", path))


class _Tree:
    """Some pictures by every ending of their paths, with and without the suffix."""

    def __init__(self, files: Iterable[Path]) -> None:
        self._files = [(x, _parts(x)) for x in map(os.path.abspath, files) if is_picture_name(x)]
        self._endings = functools.cache(self._of_length)

    def _of_length(self, length: int) -> dict[PathParts, list[str]]:
        endings = defaultdict(list)
        for file, parts in self._files:
            stem = parts[-1].rpartition(".")[0]
            for last in {parts[-1], stem, _as_number(stem)}:
                endings[*parts[-length:-1], last].append(file)
        return endings

    def ending_in(self, parts: PathParts) -> list[str]:
        endings, as_number = self._endings(len(parts)), (*parts[:-1], *map(_as_number, parts[-1:]))
        return endings.get(parts) or endings.get(as_number, [])


class Locator:
    """Takes a path as it is written if it leads to a file, and else searches under `root`.

    Without `may_shorten`, a file must end in all of the written path.
    """

    def __init__(self, root: Path, may_shorten: bool = True) -> None:
        self.root = self.start = str(root)
        self.may_shorten = may_shorten
        self._trees: dict[tuple[str, bool], _Tree] = {}

    def starting_in(self, folder: Path) -> Self:
        """For a list that lies deeper than `root`, with paths that start beside it."""
        other = copy.copy(self)
        other.start = str(folder)
        return other

    def may_name_a_picture(self, cell: str) -> bool:
        """To tell a column of paths from the others. It does not say which picture."""
        return bool(self._as_written(cell) or self._tree(self.root).ending_in(_plain(cell)[-1:]))

    def lies_in(self, folder: str, file: str) -> bool:
        """Whether some picture has that name in a folder of that name."""
        ending = _plain(folder)[-1:] + _plain(file)
        found = self._as_written(f"{folder}/{file}") or self._tree(self.root).ending_in(ending)
        return bool(folder and file and found)

    def locate(
        self, source: Path, written: Sequence[str], splits: Sequence[str | None] = ()
    ) -> list[str]:
        """A file for each path of `source`. One that nothing fits stays, to be named as missing."""
        fits = {path: self._as_written(path) for path in written}
        mended = {} if all(fits.values()) else self._mended(source, fits)
        if written and not (mended or any(fits.values())):
            self._say_none_found(source, written[0])
        return [
            self._only_one(source, path, fits[path] or self._in_split(mended.get(path, []), split))
            for path, split in itertools.zip_longest(written, splits)
        ]

    def _as_written(self, written: str) -> list[str]:
        literal = self._literal(written)
        # macOS stores accents apart from their letters.
        for path in (literal, *(unicodedata.normalize(form, literal) for form in ("NFC", "NFD"))):
            if os.path.isfile(path):
                return [path]
        folder, name = os.path.split(literal)
        if not os.path.isdir(folder or "."):
            return []
        files = self._tree(folder, deep=False).ending_in(_parts(name))
        return [os.path.join(folder, os.path.basename(file)) for file in files]

    def _mended(self, source: Path, fits: dict[str, list[str]]) -> dict[str, list[str]]:
        """The files of the paths that lead nowhere, under the rule that cuts least off them."""
        # Where a path's folder is here, or serves other paths, its picture is lost and not moved.
        served = {_plain(path)[:-1] for path, files in fits.items() if files}
        lost = {
            path: parts
            for path, files in fits.items()
            if not files and (parts := _plain(path))[:-1] not in served
            if len(parts) < 2 or not os.path.isdir(os.path.dirname(self._literal(path)))
        }
        shared = shared_start(parts[:-1] for parts in lost.values())
        may_cut = self.may_shorten and len(lost) == len(fits)
        taken = {os.path.abspath(file) for files in fits.values() for file in files}
        for cut in range(1 + len(shared) * may_cut if lost else 0):
            tree = self._tree(self.root)
            found = {
                path: files
                for path, parts in lost.items()
                if (files := [file for file in tree.ending_in(parts[cut:]) if file not in taken])
            }
            if found and not cut:
                return found
            if found and self._is_proven(found, [lost[path][cut:] for path in found], len(lost)):
                start = "/".join(shared[:cut])
                log.info("%s: paths in %s are read as under %s.", source, start, self.root)
                return found
        return {}

    def _is_proven(self, found: dict[str, list[str]], rests: list[PathParts], total: int) -> bool:
        """A cut must suit most paths. One bare name suits too many, unless it lies in `root`."""
        if len(found) == 1 and len(rests[0]) == 1:
            [[file, *_]] = found.values()
            return total == 1 and os.path.dirname(file) == os.path.abspath(self.root)
        return 2 * len(found) >= total

    def _in_split(self, files: list[str], split: str | None) -> list[str]:
        """Those in the split's own folder, or else in none, or else in that for training."""
        by_split = defaultdict(list)
        for file in files:
            folders = Path(os.path.relpath(file, self.root)).parts[:-1]
            by_split[split_on_the_way(folders)].append(file)
        # Val and test are often cut from the training folder, but never the other way.
        allowed = filter(None, map(by_split.get, (split, None, "train")))
        return next(allowed, []) if split else files

    def _only_one(self, source: Path, written: str, files: list[str]) -> str:
        if len(files) > 1:
            names = some([os.path.relpath(file, self.root) for file in files])
            raise UserError(
                f"{source} lists {written}, and {len(files)} files fit: {names}. Write more of "
                "its path, name a column of folders as in --path_column=site,file, or give the "
                "folder that it is in as --image_root."
            )
        return files[0] if files else self._literal(written)

    def _say_none_found(self, source: Path, example: str) -> None:
        if is_url(example):
            raise UserError(
                f"{source} holds only URLs, such as {example}, as an iNaturalist export does. "
                "Download the pictures, add a column of their file names, and name it with "
                "--path_column. If they lie in another folder, give it as --image_root."
            )
        log.warning(
            "None of the pictures that %s lists, such as %s, is under %s. Give their folder as "
            "--image_root.",
            *(source, example, self.root),
        )

    def _literal(self, written: str) -> str:
        return os.path.normpath(os.path.join(self.start, written.replace("\\", "/")))

    def _tree(self, folder: str, deep: bool = True) -> _Tree:
        if (folder, deep) not in self._trees:
            files = find_files(Path(folder), skip_locked=True) if deep else Path(folder).glob("*")
            self._trees[folder, deep] = _Tree(files)
        return self._trees[folder, deep]
