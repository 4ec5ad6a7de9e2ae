"""Fills the review's template."""

import hashlib
import os
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from bcn_keras.data.boxes import box_text
from bcn_keras.data.dataset import Dataset, Record, rows_by_class
from bcn_keras.data.identity import identified
from bcn_keras.files import printable
from bcn_keras.reports import offline

SIDE, EXAMPLE_SIDE, EXAMPLES = 448, 160, 3


class Card(NamedTuple):
    """A picture to decide on, why, and the classes to offer, each with a note such as its score."""

    picture: Record
    reason: str
    choices: Sequence[tuple[str, str]]


def render(title: str, class_names: Sequence[str], cards: Sequence[Card], train: Dataset) -> str:
    urls = offline.thumbnails([card.picture for card in cards], SIDE)
    pictures = [
        {
            "path": os.path.abspath(picture.path),
            "box": box_text(picture.box),
            "digest": picture.digest,
            "reason": reason,
            "choices": choices,
            "src": url,
        }
        for (picture, reason, choices), url in zip(cards, urls, strict=True)
        if url
    ]
    # The browser keeps the work under this, so the same page made again finds it.
    key = hashlib.sha256(repr([(x["digest"], x["box"]) for x in pictures]).encode()).hexdigest()[
        :16
    ]
    data = {
        "key": key,
        "classes": class_names,
        "pictures": pictures,
        "examples": _examples(cards, train),
    }
    return printable(offline.templates().get_template("review.html").render(title=title, data=data))


def _examples(cards: Sequence[Card], train: Dataset) -> list[tuple[str, str]]:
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
    urls = offline.thumbnails(identified([train.record(row) for row in rows]), EXAMPLE_SIDE)
    return [
        (train.class_names[train.labels[row]], url)
        for row, url in zip(rows, urls, strict=True)
        if url
    ]
