"""From a picture as a list names it to its file."""

import copy
import os
import re
import unicodedata
import urllib.parse
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple, Self

from bcn_keras.console import log, some
from bcn_keras.data.sources.names import split_on_the_way
from bcn_keras.data.sources.walk import find_files, is_picture_name
from bcn_keras.errors import UserError

Parts = tuple[str, ...]
AS_WRITTEN = 1000  # Scores above any match of a path's last parts.


class Fit(NamedTuple):
    """The files that fit a written path best, and how many of its last parts they share."""

    score: int = 0
    files: Sequence[str] = ()


def paths_in(flag: str) -> list[str]:
    """With commas between. A name that holds a comma is taken as it is."""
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


def _parts(path: str) -> Parts:
    """As Windows and macOS compare them: without regard to case or to how accents are stored."""
    folded = unicodedata.normalize("NFKC", path).casefold().replace("\\", "/")
    return tuple(part for part in folded.split("/") if part not in ("", ".", ".."))


def _as_number(stem: str) -> str:
    """Spreadsheets drop the zeros before an id. No file has such a name, so it comes last."""
    return "\0" + stem.lstrip("0") if stem.isdecimal() else stem


def _spellings(written: str) -> Iterator[str]:
    yield written
    if written.isdecimal():
        yield _as_number(written)
    if is_url(written) or written.startswith(("file:", "/data/")):
        # Label Studio puts a local file in the query, and eight digits before an upload's name.
        path = urllib.parse.unquote(written.split("?d=")[-1].split("?")[0])
        yield path
        yield re.sub(r"/[0-9a-f]{8}-([^/]+)$", r"/\1", path)


class _Tree:
    """Some pictures by every ending of their paths, with and without the suffix."""

    def __init__(self, root: str, files: Iterable[Path]) -> None:
        self.endings: dict[Parts, list[str]] = defaultdict(list)
        self.folders: set[str] = set()
        self.depth = len(_parts(root))
        for file in filter(is_picture_name, map(str, files)):
            *folders, name = _parts(file)[self.depth :]
            stem = name.rpartition(".")[0]
            self.folders.update(folders)
            for start in range(len(folders) + 1):
                for last in {name, stem, _as_number(stem)}:
                    self.endings[*folders[start:], last].append(file)

    def fit(self, parts: Parts) -> Fit:
        for length in range(len(parts), 0, -1):
            files = self.endings.get(parts[-length:], [])
            if files and length < len(parts) and parts[-length - 1] in self.folders:
                # cat/1.jpg is lost, and dog/1.jpg is another picture.
                files = [file for file in files if len(_parts(file)) == self.depth + length]
            if files:
                return Fit(length, files)
        return Fit()


class Locator:
    """Takes a path as it is written if it leads to a file, and else searches under `root`."""

    def __init__(self, root: Path) -> None:
        self.root = self.start = str(root)
        self._trees: dict[tuple[str, bool], _Tree] = {}

    def starting_in(self, folder: Path) -> Self:
        """For a list that lies deeper than `root`, with paths that start beside it."""
        other = copy.copy(self)
        other.start = str(folder)
        return other

    def fit(self, written: str) -> Fit:
        literal = self._literal(written)
        if os.path.isfile(literal):
            return Fit(AS_WRITTEN, [literal])
        # macOS stores accents apart from their letters.
        for path in {unicodedata.normalize(form, literal) for form in ("NFC", "NFD")} - {literal}:
            if os.path.isfile(path):
                return Fit(AS_WRITTEN, [path])
        folder, name = os.path.split(literal)
        if os.path.isdir(folder or "."):
            if files := self._tree(folder, deep=False).fit(_parts(name)).files:
                return Fit(AS_WRITTEN - 1, files)
            if folder != os.path.normpath(self.start) and len(_parts(written)) > 1:
                return Fit()  # Its folder is here, so the picture is lost and not elsewhere.
        tree = self._tree(self.root, deep=True)
        return next((f for s in _spellings(written) if (f := tree.fit(_parts(s))).files), Fit())

    def locate(
        self, source: Path, written: Sequence[str], splits: Sequence[str | None]
    ) -> list[str]:
        """A file for each path of `source`. One that nothing fits stays, to be named as missing."""
        fits = [self.fit(path) for path in written]
        best: dict[str, int] = defaultdict(int)
        for score, files in fits:
            if len(files) == 1:
                best[files[0]] = max(best[files[0]], score)
        located = []
        for path, split, fit in zip(written, splits, fits, strict=True):
            # A file that another row names more exactly is that row's.
            free = [file for file in fit.files if best.get(file, 0) <= fit.score]
            located.append(self._only_one(source, path, split, free))
        if written and not best and not any(fit.files for fit in fits):
            self._say_none_found(source, written[0])
        return located

    def _only_one(self, source: Path, written: str, split: str | None, files: list[str]) -> str:
        if len(files) < 2:
            return files[0] if files else self._literal(written)
        inside = {Path(os.path.relpath(file, self.root)): file for file in files}
        own = [
            f for path, f in inside.items() if split and split_on_the_way(path.parts[:-1]) == split
        ]
        if len(own) != 1:
            raise UserError(
                f"{source} lists {written}, and {len(files)} files fit: {some(list(inside))}. "
                "Write more of its path, or give the folder that it is in as --image_root."
            )
        return own[0]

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

    def _tree(self, folder: str, deep: bool) -> _Tree:
        if (folder, deep) not in self._trees:
            files = find_files(Path(folder), skip_locked=True) if deep else Path(folder).glob("*")
            self._trees[folder, deep] = _Tree(folder, files)
        return self._trees[folder, deep]
