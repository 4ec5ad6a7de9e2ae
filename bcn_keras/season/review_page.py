"""The review's page: one file that holds its pictures."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from types import MappingProxyType
from typing import NamedTuple

import numpy as np

from bcn_keras.common.files import printable
from bcn_keras.dataset.table import Dataset, Record, rows_by_class
from bcn_keras.images.boxes import box_text
from bcn_keras.images.digests import digest_of
from bcn_keras.images.framing import PictureSpec
from bcn_keras.reports import drawing
from bcn_keras.runs.stored_run import StoredRun

SIDE, EXAMPLE_SIDE, EXAMPLES = 448, 160, 3


class Card(NamedTuple):
    """A picture to decide on.

    Attributes:
        reason: Why it is shown.
        choices: The classes to offer, each with a note such as its score.
        pile: Where it lies in the grid, if it does: under a class's name or a cluster's number.
        distance: From the most typical of that pile, which comes first.
    """

    picture: Record
    reason: str
    choices: Sequence[tuple[str, str]]
    pile: str | int | None = None
    distance: float = 0.0


def render(
    run: StoredRun,
    cards: Sequence[Card],
    train: Dataset,
    command: str,
    is_audit: bool,
    labels: Mapping[str, str] = MappingProxyType({}),
) -> str:
    """Gives the page's HTML.

    `command` is the one to run next, up to the name of the file that the page saves. `labels` are
    those that an audit has already, by the pictures' keys, and an empty one is a discard.
    """
    urls = drawing.kept_thumbnails([card.picture for card in cards], run.pictures, SIDE)
    pictures = [
        {
            "path": (path := os.path.abspath(picture.path)),
            "box": box_text(picture.box),
            "digest": picture.digest,
            "reason": reason,
            "choices": choices,
            "pile": pile,
            "distance": round(float(distance), 4),
            "src": url,
            "original": None if picture.box else Path(path).as_uri(),
        }
        for (picture, reason, choices, pile, distance), url in zip(cards, urls, strict=True)
        if url
    ]
    # The browser keeps the work under this, so the same page made again finds it.
    key = digest_of(repr([(x["digest"], x["box"]) for x in pictures]).encode())[:16]
    data = {
        "key": key,
        "auditKey": digest_of(repr(run.class_names).encode())[:16],
        "classes": run.class_names,
        "pictures": pictures,
        "examples": _examples(cards, train, run.pictures),
        "command": command,
        "isAudit": is_audit,
        "given": {key: label or None for key, label in labels.items()},
    }
    template = drawing.templates("bcn_keras.season").get_template("review.html")
    title = f"{'Audit' if is_audit else 'Review'}: {run.folder.name}"
    return printable(template.render(title=title, data=data))


def _examples(cards: Sequence[Card], train: Dataset, spec: PictureSpec) -> list[tuple[str, str]]:
    """A few of each class on offer, from all through its pictures, and none that is in doubt."""
    offered = {name for card in cards for name, _ in card.choices}
    shown = {card.picture.key for card in cards}
    train = train.take(np.array([key not in shown for key in train.keys], bool))
    rows = [
        row
        for own in rows_by_class(train.labels)
        if len(own) and train.class_names[train.labels[own[0]]] in offered
        for row in np.unique(own[np.linspace(0, len(own) - 1, EXAMPLES).astype(int)])
    ]
    urls = drawing.kept_thumbnails(list(map(train.record, rows)), spec, EXAMPLE_SIDE)
    return [
        (train.class_names[train.labels[row]], url)
        for row, url in zip(rows, urls, strict=True)
        if url
    ]
