"""What reviews have shown, and the order in which an audit draws a season's pictures.

A run remembers its draws, so that an audit and the picks never mix.
"""

import contextlib
import json
import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Literal, NamedTuple

from bcn_keras.common.console import log
from bcn_keras.common.files import write_text
from bcn_keras.dataset.identity import current_digests
from bcn_keras.dataset.table import Dataset, Record
from bcn_keras.images.digests import DIGITS, digest_of

DRAWS = "draws.jsonl"

Kind = Literal["audit", "picks"]


class Draw(NamedTuple):
    """The pictures of one review, in the order shown.

    Attributes:
        keys: Which pictures they are.
        path_marks: The `path_mark` of where each lay then, if the run has kept that.
    """

    keys: list[str]
    path_marks: list[str]


def path_mark(path: str) -> str:
    """Hashes a path, which is then known again without being stored."""
    return digest_of(os.fsencode(os.path.abspath(path)))[:12]


def read_draws(folder: Path, kind: Kind, pictures: Iterable[Record]) -> list[Draw]:
    """Lists a run's draws, with the keys that the identified `pictures` have today."""
    digests, draws = current_digests(pictures), []
    for line in _lines(folder):
        with contextlib.suppress(ValueError, KeyError):  # A kill may have cut it.
            stored = json.loads(line)
            parts = [(key[:DIGITS], key[DIGITS:]) for key in stored[kind]]
            keys = [digests.get(digest, digest) + box for digest, box in parts]
            draws.append(Draw(keys, stored.get("path_marks", [])))
    return draws


def drawn_for_audits(folder: Path, pictures: Sequence[Record]) -> set[str]:
    """Gives the keys of those identified `pictures` that any audit has drawn."""
    drawn = {key for draw in read_draws(folder, "audit", pictures) for key in draw.keys}
    return drawn.intersection(picture.key for picture in pictures)


def settled_in(table: Dataset) -> dict[str, str]:
    """Gives the labels of a run's training pictures and discards, by their keys."""
    is_decided = (table.labels >= 0) | (table.labelled_by == "review")
    return {x.key: x.label for x in table.take(is_decided & (table.splits == "train")).records()}


def spent(draws: Iterable[Draw], settled: Iterable[str]) -> set[str]:
    """Gives the keys of the audits that the run has since trained on, be it only in part.

    People train on an audit's mistakes, so what is left of it would flatter the model.
    """
    settled = {*settled}
    return {key for draw in draws if not settled.isdisjoint(draw.keys) for key in draw.keys}


def in_audit_order(pictures: Iterable[Record], excluded: set[str]) -> list[Record]:
    """Shuffles identified pictures by their contents, and keeps one of each.

    So any run draws the same sample, and a larger one begins with it.
    """
    by_key = {x.key: x for x in pictures if not x.problem and x.key not in excluded}
    return [by_key[key] for key in sorted(by_key, key=lambda key: digest_of(key.encode()))]


def note_draw(folder: Path, kind: Kind, pictures: Sequence[Record]) -> None:
    """Makes the run remember what a review has shown."""
    draw: dict[str, list[str]] = {kind: [picture.key for picture in pictures]}
    if kind == "audit":
        draw["path_marks"] = [path_mark(picture.path) for picture in pictures]
    if (line := json.dumps(draw)) in _lines(folder):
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
