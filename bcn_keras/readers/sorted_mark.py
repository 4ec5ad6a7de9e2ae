"""The mark on a folder that a model has sorted, whose folders' names are no person's labels."""

import os
from collections.abc import Iterable
from pathlib import Path

from bcn_keras.common.files import write_text

MARK = ".bcn_keras_guesses"
EXPLANATION = (
    "A model has sorted the pictures in this folder, so --data asks before it takes them as "
    "labelled. Delete this file once you have checked them all.\n"
)


def mark_as_guesses(folder: Path) -> None:
    """Leaves the mark in `folder`."""
    write_text(folder / MARK, EXPLANATION)


def question_about(data: Path, files: Iterable[Path]) -> str:
    """Gives what to ask if any of the `files` in `data` lie under a mark, and otherwise nothing."""
    folders = {data, *(file.parent for file in files)}
    folders |= {above for folder in folders for above in folder.parents}
    if marked := sorted(folder for folder in folders if os.path.exists(folder / MARK)):
        return (
            f"predict --sort_into has made {marked[0]}, so its folders hold a model's guesses. "
            "Use them as labels only if you have checked every picture."
        )
    return ""
