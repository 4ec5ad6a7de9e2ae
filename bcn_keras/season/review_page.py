"""Renders the review's page: one HTML file that holds its pictures."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np

from bcn_keras.common.files import printable
from bcn_keras.dataset.table import Dataset, Record, rows_by_class
from bcn_keras.images.boxes import box_text
from bcn_keras.images.digests import digest_of
from bcn_keras.images.framing import PictureSpec
from bcn_keras.reports import drawing
from bcn_keras.runs.stored_run import StoredRun

CARD_SIDE = 448  # In pixels.
EXAMPLE_SIDE = 160
EXAMPLES_PER_CLASS = 3


class Card(NamedTuple):
    """A picture for a person to decide on.

    Attributes:
        picture: The picture, or one box of it.
        reason: Why it is shown.
        choices: The classes to offer, each with a note such as its score.
        pile: Where it lies in the grid: under a class's name or a cluster's number. `None` keeps it
            out of the grid.
        distance: How far it is from the most typical picture of that pile, which comes first.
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
    """Returns the page's HTML.

    Args:
        run: The run under review.
        cards: The pictures to show, in order. One that has no thumbnail is left out.
        train: The training pictures, from which the examples of each class are taken.
        command: The command to run next, up to the name of the file that the page saves.
        is_audit: Whether the cards are an audit's random sample.
        labels: The labels that an audit has already, by the pictures' keys. An empty one is a
            discard.
    """
    urls = drawing.cached_thumbnails([card.picture for card in cards], run.pictures, CARD_SIDE)
    pictures = [_card_data(card, url) for card, url in zip(cards, urls, strict=True) if url]
    data = {
        # The browser keeps the work under this key, so the same page made again finds it.
        "key": _storage_key([(picture["digest"], picture["box"]) for picture in pictures]),
        "auditKey": _storage_key(run.class_names),
        "classes": run.class_names,
        "pictures": pictures,
        "examples": _class_examples(cards, train, run.pictures),
        "command": command,
        "isAudit": is_audit,
        "given": {key: label or None for key, label in labels.items()},
    }
    template = drawing.templates("bcn_keras.season").get_template("review.html")
    title = f"{'Audit' if is_audit else 'Review'}: {run.name}"
    return printable(template.render(title=title, data=data))


def _card_data(card: Card, thumbnail_url: str) -> dict[str, Any]:
    """Returns a card in the form that the page's script reads."""
    path = os.path.abspath(card.picture.path)
    return {
        "path": path,
        "box": box_text(card.picture.box),
        "digest": card.picture.digest,
        "reason": card.reason,
        "choices": card.choices,
        "pile": card.pile,
        "distance": round(float(card.distance), 4),
        "src": thumbnail_url,
        "original": None if card.picture.box else Path(path).as_uri(),
    }


def _storage_key(contents: object) -> str:
    """Hashes `contents` into a key for the browser's storage."""
    return digest_of(repr(contents).encode())[:16]


def _class_examples(
    cards: Sequence[Card], train: Dataset, spec: PictureSpec
) -> list[tuple[str, str]]:
    """Returns a few examples of each class on offer, as its name and a thumbnail's URL.

    They are spread evenly through the class's training pictures. A picture that is itself on a card
    is no example, since its label is in doubt.
    """
    offered_classes = {name for card in cards for name, _ in card.choices}
    shown_keys = {card.picture.key for card in cards}
    train = train.take(np.array([key not in shown_keys for key in train.keys], bool))

    example_rows: list[int] = []
    for rows in rows_by_class(train.labels):
        if len(rows) and train.class_names[train.labels[rows[0]]] in offered_classes:
            positions = np.linspace(0, len(rows) - 1, EXAMPLES_PER_CLASS).astype(int)
            example_rows.extend(np.unique(rows[positions]))
    urls = drawing.cached_thumbnails(
        [train.record(row) for row in example_rows], spec, EXAMPLE_SIDE
    )
    return [
        (train.class_names[train.labels[row]], url)
        for row, url in zip(example_rows, urls, strict=True)
        if url
    ]
