"""The marker file in a folder that a model has sorted, whose subfolders are only predictions."""

import os
from collections.abc import Iterable
from pathlib import Path

from bcn_keras.common.files import write_text

MARK = ".bcn_keras_guesses"
EXPLANATION = (
    "A model has sorted the pictures in this folder, so --data asks before it takes them as "
    "labelled. Delete this file once you have checked them all.\n"
)


def mark_as_model_sorted(folder: Path) -> None:
    """Writes the marker file into `folder`."""
    write_text(folder / MARK, EXPLANATION)


def question_if_model_sorted(data: Path, files: Iterable[Path]) -> str:
    """Returns what to ask the user if `data` or any of its `files` lies in a marked folder.

    The result is empty if none does.
    """
    folders = {data, *(file.parent for file in files)}
    folders |= {ancestor for folder in folders for ancestor in folder.parents}
    marked = sorted(folder for folder in folders if os.path.exists(folder / MARK))
    if not marked:
        return ""
    return (
        f"predict --sort_into has made {marked[0]}, so its folders hold a model's guesses. "
        "Use them as labels only if you have checked every picture."
    )
