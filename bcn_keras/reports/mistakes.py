"""The mistakes that the report shows: a confusion matrix, confused pairs, and the surest."""

from collections import Counter, defaultdict
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image
from scipy.cluster import hierarchy
from scipy.spatial import distance

from bcn_keras.dataset.pictures import read_pixels
from bcn_keras.images.framing import PictureSpec
from bcn_keras.reports import drawing
from bcn_keras.reports.saliency import Saliency
from bcn_keras.reports.scores import Scored
from bcn_keras.runs.stored_run import StoredRun

MAX_IN_MATRIX = 300
PER_CELL, MAX_THUMBNAILS, SIDE = 8, 600, 192

PAIRS, MISTAKES = 6, 6


class ConfusedPair(NamedTuple):
    """`mistakes` of the `total` pictures of one class were taken for another."""

    label: str
    answer: str
    mistakes: int
    total: int
    mistaken: Image.Image
    other: Image.Image | None


class Mistake(NamedTuple):
    file: str
    label: str
    answer: str
    score: float
    picture: Image.Image
    heat_map: Image.Image


class Mistakes:
    def __init__(self, run: StoredRun, scored: Scored) -> None:
        self.run, self.scored = run, scored
        self._right, self._scores = scored.right, scored.answers.scores[:, 0]
        wrong = np.flatnonzero(~self._right & (scored.labels >= 0))
        self._wrong = wrong[np.argsort(-self._scores[wrong], kind="stable")]
        truths, answers = scored.labels[self._wrong], scored.answers.classes[self._wrong, 0]
        self._confusions = list(zip(truths.tolist(), answers.tolist(), strict=True))

    def pairs(self) -> list[ConfusedPair]:
        labels, names = self.scored.labels, self.scored.record.class_names
        pairs = []
        for (label, answer), count in Counter(self._confusions).most_common(PAIRS):
            mistaken = self._wrong[self._confusions.index((label, answer))]
            # Of the other class, the picture that the model is surest of.
            others = np.flatnonzero(labels == answer).tolist()
            other = max(others, key=lambda row: (self._right[row], self._scores[row]), default=None)
            left = drawing.picture(self._pixels(mistaken))
            right = None if other is None else drawing.picture(self._pixels(other))
            total = np.count_nonzero(labels == label)
            pairs.append(ConfusedPair(names[label], names[answer], count, int(total), left, right))
        return pairs

    def surest(self) -> list[Mistake]:
        """The surest mistake of each kind, or one burst of photos would fill the page."""
        names, mistakes = self.scored.record.class_names, []
        kinds = list(dict.fromkeys(self._confusions))[:MISTAKES]
        saliency = Saliency(self.run.model)
        for label, answer in kinds:
            row = self._wrong[self._confusions.index((label, answer))]
            pixels = self._pixels(row)
            file = Path(self.scored.pictures.paths[row]).name
            heat = saliency.gradcam(pixels, answer)
            shown = drawing.picture(pixels), drawing.heated(pixels, heat)
            mistakes.append(Mistake(file, names[label], names[answer], self._scores[row], *shown))
        return mistakes

    def _pixels(self, row: int) -> np.ndarray:
        return read_pixels(self.scored.pictures.record(row), self.run.pictures).astype(np.float32)


def confusion_matrix(scored: Scored, spec: PictureSpec) -> dict[str, Any]:
    """`names`, their pictures' `totals`, and the `cells` that hold any, with places in `names`."""
    labels, answers, scores = scored.labels, *(part[:, 0] for part in scored.answers[:2])
    classes = _shown_classes(labels[labels >= 0], answers[labels >= 0])
    places = {label: place for place, label in enumerate(classes)}
    cells = defaultdict(list)
    for row in np.argsort(-scores, kind="stable").tolist():
        if labels[row] in places and answers[row] in places:
            cells[places[labels[row]], places[answers[row]]].append(row)

    # Each kind of mistake gets one picture before any gets two. The right answers come after.
    queue = sorted(
        (turn + (label == answer) * 2.5, -len(rows), row)
        for (label, answer), rows in cells.items()
        for turn, row in enumerate(rows[:PER_CELL])
        if label != answer or turn < 2
    )
    drawn = [row for *_, row in queue[:MAX_THUMBNAILS]]
    records = list(map(scored.pictures.record, drawn))
    urls = dict(zip(drawn, drawing.thumbnails(records, spec, SIDE), strict=True))

    def shown(row: int) -> tuple[str, float, str | None]:
        return Path(scored.pictures.paths[row]).name, round(float(scores[row]), 3), urls.get(row)

    return {
        "names": [scored.record.class_names[label] for label in classes],
        "totals": [int(np.sum(labels == label)) for label in classes],
        "cells": [
            (*at, len(rows), [*map(shown, rows[:PER_CELL])]) for at, rows in sorted(cells.items())
        ],
    }


def _shown_classes(labels: np.ndarray, answers: np.ndarray) -> list[int]:
    """Those of the commonest mistakes, in an order that puts look-alikes side by side."""
    pairs, counts = np.unique(np.column_stack([labels, answers]), axis=0, return_counts=True)
    order = np.lexsort((-counts, pairs[:, 0] == pairs[:, 1]))
    classes = np.sort(list(dict.fromkeys(pairs[order].ravel().tolist()))[:MAX_IN_MATRIX])
    if len(classes) < 3:
        return classes.tolist()
    inside = np.isin(pairs, classes).all(axis=1)
    mixed = np.zeros((len(classes), len(classes)))
    mixed[*np.searchsorted(classes, pairs[inside]).T] = counts[inside]
    mixed /= np.maximum(mixed.sum(axis=1, keepdims=True), 1)
    gaps = distance.squareform(2 - mixed - mixed.T, checks=False)
    leaves = hierarchy.leaves_list(hierarchy.linkage(gaps, "average"))
    is_clean = (mixed + mixed.T).sum(axis=1) == 2 * mixed.diagonal()
    return classes[sorted(leaves, key=lambda leaf: is_clean[leaf])].tolist()
