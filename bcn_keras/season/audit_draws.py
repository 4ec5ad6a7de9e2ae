"""A run's log of what its reviews have shown, and the order in which an audit draws pictures.

A run remembers its draws, so that an audit and the picks of an ordinary review never mix.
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
from bcn_keras.images.digests import DIGEST_DIGITS, digest_of

DRAWS_FILE = "draws.jsonl"

DrawKind = Literal["audit", "picks"]


class Draw(NamedTuple):
    """The pictures of one review, in the order shown.

    Attributes:
        keys: The pictures' keys.
        path_marks: The `path_mark` of where each lay then. It is empty if the run has not kept
            those.
    """

    keys: list[str]
    path_marks: list[str]


def path_mark(path: str) -> str:
    """Hashes a path, so that it can be known again without being stored."""
    return digest_of(os.fsencode(os.path.abspath(path)))[:12]


def read_draws(folder: Path, kind: DrawKind, pictures: Iterable[Record]) -> list[Draw]:
    """Reads a run's draws of one kind.

    Args:
        folder: The run's folder.
        kind: Whether to read the audits, or the picks of the ordinary reviews.
        pictures: Pictures with their digests. A draw that knows one of them by an older kind of
            digest gets its current key.
    """
    current_digest_of = current_digests(pictures)

    def current_key(stored_key: str) -> str:
        digest, box = stored_key[:DIGEST_DIGITS], stored_key[DIGEST_DIGITS:]
        return current_digest_of.get(digest, digest) + box

    draws = []
    for line in _read_lines(folder):
        # Pass over a line that a killed job has cut short, and a draw of the other kind.
        with contextlib.suppress(ValueError, KeyError):
            stored = json.loads(line)
            keys = [current_key(key) for key in stored[kind]]
            draws.append(Draw(keys, stored.get("path_marks", [])))
    return draws


def keys_drawn_for_audits(folder: Path, pictures: Sequence[Record]) -> set[str]:
    """Returns the keys of those `pictures` that an audit has drawn. They need their digests."""
    drawn_keys = {key for draw in read_draws(folder, "audit", pictures) for key in draw.keys}
    return drawn_keys.intersection(picture.key for picture in pictures)


def settled_labels(run_pictures: Dataset) -> dict[str, str]:
    """Returns the labels of a run's training pictures by key, with an empty one for a discard."""
    is_decided = (run_pictures.labels >= 0) | (run_pictures.labelled_by == "review")
    settled = run_pictures.take(is_decided & (run_pictures.splits == "train"))
    return {picture.key: picture.label for picture in settled.records()}


def keys_of_spent_audits(audit_draws: Iterable[Draw], settled_keys: Iterable[str]) -> set[str]:
    """Returns all the keys of each audit that the run has since trained on, be it only in part.

    People train on an audit's mistakes, so what is left of it would flatter the model.
    """
    settled = set(settled_keys)
    spent_draws = [draw for draw in audit_draws if not settled.isdisjoint(draw.keys)]
    return {key for draw in spent_draws for key in draw.keys}


def in_audit_order(pictures: Iterable[Record], excluded_keys: set[str]) -> list[Record]:
    """Shuffles pictures by a hash of their contents, and keeps one copy of each.

    So any run draws the same sample, and a larger sample begins with it. The pictures need their
    digests. Those that have a problem are left out.
    """
    by_key = {
        picture.key: picture
        for picture in pictures
        if not picture.problem and picture.key not in excluded_keys
    }
    return [by_key[key] for key in sorted(by_key, key=lambda key: digest_of(key.encode()))]


def record_draw(folder: Path, kind: DrawKind, pictures: Sequence[Record]) -> None:
    """Adds what a review has shown to the run's log, or warns if the log cannot be written."""
    draw: dict[str, list[str]] = {kind: [picture.key for picture in pictures]}
    if kind == "audit":
        draw["path_marks"] = [path_mark(picture.path) for picture in pictures]
    line = json.dumps(draw)
    if line in _read_lines(folder):
        return
    try:
        folder.mkdir(exist_ok=True)
        with (folder / DRAWS_FILE).open("a", encoding="utf-8") as file:
            file.write(f"{line}\n")
    except OSError as error:
        log.warning("The run in %s will not remember these pictures: %s.", folder, error.strerror)


def inherit_draws(origin: Path, folder: Path) -> None:
    """Copies the draws of the run in `origin`, if it has any, to the new run in `folder`."""
    lines = _read_lines(origin)
    if lines:
        write_text(folder / DRAWS_FILE, "\n".join(lines) + "\n")


def _read_lines(folder: Path) -> list[str]:
    file = folder / DRAWS_FILE
    return file.read_text("utf-8", "replace").splitlines() if file.is_file() else []
