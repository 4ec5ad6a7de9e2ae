"""Sorts photos into a folder for each class, for `predict --sort_into`. It only ever adds files."""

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
from bcn_keras.readers.sorted_mark import mark_as_model_sorted
from bcn_keras.readers.walk import find_files

UNSURE_FOLDER = "unsure"
# What a folder's name cannot hold, begin with, end in or be, on one system or another.
UNSAFE_CHARACTER = re.compile(
    r'[\x00-\x1f/\\:*?"<>|%]'
    r"|^\."
    r"|[. ]$"
    rf"|^(?=({UNSURE_FOLDER}|con|prn|aux|nul|com\d|lpt\d)(\.|$)).",
    re.IGNORECASE,
)
MAX_NAME_LENGTH = 60  # In characters, each of which takes up to four bytes.


def require_outside_images(flag: str, images: Sequence[str]) -> None:
    """Checks that `flag`, the value of `--sort_into`, is no file and lies in none of `images`."""
    folder = Path(flag).expanduser().resolve()
    if folder.is_file():
        raise UserError(f"--sort_into={flag} is a file. Give a new folder.")
    if any(folder.is_relative_to(Path(path).resolve()) for path in images):
        raise UserError(
            f"--sort_into={flag} lies in --images, where its pictures would be read a second time. "
            "Give a folder elsewhere."
        )


def sort_into(folder: Path, answers: Sequence[tuple[str, Prediction]], copies: bool) -> None:
    """Links or copies each photo into the subfolder of its answer.

    The name of an unsure one begins with its score.

    Args:
        folder: A new folder, or one that holds a part of this same sort, which is then completed.
        answers: Each photo's path and answer.
        copies: Whether to copy the photos even where links are possible.

    Raises:
        UserError: If the folder holds any other file.
    """
    photo_at = _plan_destinations(folder, answers)
    if folder.is_dir():
        _require_only_planned_files(folder, photo_at)
    mark_as_model_sorted(folder)
    for destination, photo in progress("Sorting", len(photo_at), iterable=photo_at.items()):
        if not destination.exists():
            _link_or_copy(photo, destination, copies)
    log.info("Sorted %d pictures into %s.", len(photo_at), folder)


def folder_names(labels: Iterable[str]) -> dict[str, str]:
    """Returns a safe folder name for each label, distinct even on a disk that ignores case."""
    escaped_names = {label: _percent_escaped(label) for label in labels}
    uses = Counter(_case_folded(name) for name in escaped_names.values())
    names = {}
    for label, name in escaped_names.items():
        if uses[_case_folded(name)] == 1 and len(name) <= MAX_NAME_LENGTH:
            names[label] = name
        else:
            names[label] = f"{name[:MAX_NAME_LENGTH]}-{_short_hash(label)}"
    return names


def _plan_destinations(folder: Path, answers: Sequence[tuple[str, Prediction]]) -> dict[Path, str]:
    """Returns the photo that belongs at each destination. One with no label or file gets none."""
    class_folders = folder_names({answer.label for _, answer in answers if answer.label})
    namesakes = defaultdict(set)
    lowest_scores: dict[str, float] = {}  # Of a photo's unsure answers.
    for path, answer in answers:
        if not answer.label or not os.path.isfile(path):
            continue
        subfolder = folder
        if answer.unsure:
            subfolder /= UNSURE_FOLDER
            photo = os.path.abspath(path)
            lowest_scores[photo] = min(answer.score or 0, lowest_scores.get(photo, 1))
        if not answer.novel:  # A novel photo's label says nothing.
            subfolder /= class_folders[answer.label]
        namesakes[subfolder, _case_folded(os.path.basename(path))].add(os.path.abspath(path))

    photo_at = {}
    for (subfolder, _), photos in namesakes.items():
        for photo in sorted(photos):
            stem, suffix = os.path.splitext(os.path.basename(photo))
            if len(photos) > 1:  # Cameras reuse their file names.
                stem += f"-{_short_hash(photo)}"
            if subfolder.is_relative_to(folder / UNSURE_FOLDER):
                stem = f"{_score_prefix(lowest_scores[photo])}{stem}"
            photo_at[subfolder / f"{stem}{suffix}"] = photo
    return photo_at


def _score_prefix(score: float) -> str:
    """Returns the start of a name by which a folder lists the most doubtful photos first."""
    return f"{round(score, 6):.2f}_"  # A stopped job has kept its scores to six digits.


def _require_only_planned_files(folder: Path, photo_at: dict[Path, str]) -> None:
    for file in find_files(folder):
        is_planned = file in photo_at and file.is_file() and filecmp.cmp(file, photo_at[file])
        if not is_planned:
            raise UserError(
                f"--sort_into={folder} holds {file.relative_to(folder)}, which is not of this "
                "sort. Give a new folder."
            )


def _link_or_copy(photo: str, destination: Path, copies: bool) -> None:
    """Links to a photo, or copies it if `copies` is set or no link can be made."""
    destination.parent.mkdir(parents=True, exist_ok=True)
    if not copies:
        with contextlib.suppress(OSError):  # Memory cards have no links, and Windows seldom has.
            destination.symlink_to(photo)
    if not destination.exists():
        with atomic(destination) as draft:
            shutil.copy2(photo, draft)


def _percent_escaped(label: str) -> str:
    return UNSAFE_CHARACTER.sub(lambda match: f"%{ord(match[0]):02X}", label)


def _case_folded(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()


def _short_hash(text: str) -> str:
    return digest_of(os.fsencode(text))[:8]
