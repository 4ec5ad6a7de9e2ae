"""Which pictures `review` has drawn for a run. The runs that are added to it inherit them."""

import contextlib
import json
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Literal

from bcn_keras.console import log
from bcn_keras.dataset.identity import current_digests
from bcn_keras.dataset.table import Record
from bcn_keras.files import write_text
from bcn_keras.images.digests import DIGITS

DRAWS = "draws.jsonl"

Kind = Literal["audit", "picks"]


def read_draws(folder: Path, kind: Kind, pictures: Iterable[Record]) -> list[list[str]]:
    """Lists each draw's keys in the order shown, as the identified `pictures` have them today."""
    digests, draws = current_digests(pictures), []
    for line in _lines(folder):
        with contextlib.suppress(ValueError, KeyError):  # A kill may have cut it.
            keys = [(key[:DIGITS], key[DIGITS:]) for key in json.loads(line)[kind]]
            draws.append([digests.get(digest, digest) + box for digest, box in keys])
    return draws


def drawn_for_audits(folder: Path, pictures: Sequence[Record]) -> set[str]:
    """Gives the keys of those identified `pictures` that any audit has drawn."""
    drawn = {key for draw in read_draws(folder, "audit", pictures) for key in draw}
    return drawn.intersection(picture.key for picture in pictures)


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
