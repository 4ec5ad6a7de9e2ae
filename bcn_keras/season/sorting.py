"""`predict --sort_into`: a folder for each class. It only ever adds files."""

import contextlib
import filecmp
import os
import re
import shutil
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path

from bcn_keras.common.console import log, progress
from bcn_keras.common.errors import UserError
from bcn_keras.common.files import atomic
from bcn_keras.images.digests import digest_of
from bcn_keras.inference.decision import Prediction
from bcn_keras.readers.sorted_mark import mark_as_guesses
from bcn_keras.readers.walk import find_files

UNSURE = "unsure"
# What a folder's name cannot hold, begin with, end in or be, on one system or another.
UNSAFE = re.compile(
    rf'[\x00-\x1f/\\:*?"<>|%]|^\.|[. ]$|^(?=({UNSURE}|con|prn|aux|nul|com\d|lpt\d)(\.|$)).', re.I
)
LONGEST_NAME = 60  # Characters, of up to four bytes.


def require_apart(flag: str, images: Sequence[str]) -> None:
    folder = Path(flag).expanduser().resolve()
    if folder.is_file():
        raise UserError(f"--sort_into={flag} is a file. Give a new folder.")
    if any(folder.is_relative_to(Path(each).resolve()) for each in images):
        raise UserError(
            f"--sort_into={flag} lies in --images, where its pictures would be read a second time. "
            "Give a folder elsewhere."
        )


def sort_into(folder: Path, answers: Sequence[tuple[str, Prediction]], copies: bool) -> None:
    """Takes each photo's path and answer. It goes on in a folder that holds a part of this sort."""
    places = _places(folder, answers)
    for file in find_files(folder) if folder.is_dir() else ():
        if not (file in places and file.is_file() and filecmp.cmp(file, places[file])):
            raise UserError(
                f"--sort_into={folder} holds {file.relative_to(folder)}, which is not of this "
                "sort. Give a new folder."
            )
    mark_as_guesses(folder)
    for place, photo in progress("Sorting", len(places), iterable=places.items()):
        if not place.exists():
            _put(photo, place, copies)
    log.info("Sorted %d pictures into %s.", len(places), folder)


def folder_names(labels: Iterable[str]) -> dict[str, str]:
    """A name of its own for each, even on a disk that ignores case."""
    names = {label: UNSAFE.sub(lambda x: f"%{ord(x[0]):02X}", label) for label in labels}
    alike = Counter(map(_folded, names.values()))
    return {
        label: name
        if alike[_folded(name)] == 1 and len(name) <= LONGEST_NAME
        else f"{name[:LONGEST_NAME]}-{_mark(label)}"
        for label, name in names.items()
    }


def _places(folder: Path, answers: Sequence[tuple[str, Prediction]]) -> dict[Path, str]:
    """Each photo by its place. A novel one's label says nothing, so it gets no class."""
    names = folder_names({answer.label for _, answer in answers if answer.label})
    namesakes = defaultdict(set)
    for path, answer in answers:
        if answer.label and os.path.isfile(path):
            own = Path(UNSURE * answer.unsure, names[answer.label] * (not answer.novel))
            namesakes[own, _folded(os.path.basename(path))].add(os.path.abspath(path))
    places = {}
    for (own, _), photos in namesakes.items():
        for photo in sorted(photos):  # Cameras reuse their names.
            stem, suffix = os.path.splitext(os.path.basename(photo))
            mark = f"-{_mark(photo)}" * (len(photos) > 1)
            places[folder / own / f"{stem}{mark}{suffix}"] = photo
    return places


def _put(photo: str, place: Path, copies: bool) -> None:
    place.parent.mkdir(parents=True, exist_ok=True)
    if not copies:
        with contextlib.suppress(OSError):  # Memory cards have no links, and Windows seldom.
            place.symlink_to(photo)
    if not place.exists():
        with atomic(place) as draft:
            shutil.copy2(photo, draft)


def _folded(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()


def _mark(text: str) -> str:
    return digest_of(os.fsencode(text))[:8]
