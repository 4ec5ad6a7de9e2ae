"""Which pictures `review` has drawn for a run. The runs that are added to it inherit them."""

import contextlib
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

from bcn_keras.console import log
from bcn_keras.files import write_text

DRAWS = "draws.jsonl"

Kind = Literal["audit", "picks"]


def read_draws(folder: Path, kind: Kind) -> list[list[str]]:
    """Each one's pictures, by their keys, in the order in which they were shown."""
    draws = []
    for line in _lines(folder):
        with contextlib.suppress(ValueError, KeyError):  # A kill may have cut it.
            draws.append(json.loads(line)[kind])
    return draws


def drawn_for_audits(folder: Path) -> set[str]:
    return {key for draw in read_draws(folder, "audit") for key in draw}


def note_draw(folder: Path, kind: Kind, keys: Sequence[str]) -> None:
    if (line := json.dumps({kind: keys})) in _lines(folder):
        return
    try:
        with (folder / DRAWS).open("a", encoding="utf-8") as file:
            file.write(f"{line}\n")
    except OSError as error:
        log.warning("The run in %s will not remember these pictures: %s.", folder, error.strerror)


def inherit_draws(origin: Path, folder: Path) -> None:
    if lines := _lines(origin):
        write_text(folder / DRAWS, "\n".join(lines) + "\n")


def _lines(folder: Path) -> list[str]:
    file = folder / DRAWS
    return file.read_text("utf-8", "replace").splitlines() if file.is_file() else []
