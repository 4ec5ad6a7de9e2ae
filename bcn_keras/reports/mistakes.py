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

MAX_PAIRS_SHOWN = 6
MAX_MISTAKES_SHOWN = 6

MAX_CLASSES_IN_MATRIX = 300
MAX_PICTURES_PER_CELL = 8
MAX_THUMBNAILS = 600
MAX_THUMBNAILS_PER_RIGHT_CELL = 2
RIGHT_ANSWER_DELAY = 2.5  # A right answer's first thumbnail comes after each mistake's third.
THUMBNAIL_SIDE = 192

# The rows of the pictures in each cell, by the positions of its true class and of its answer.
Cells = dict[tuple[int, int], list[int]]


class ConfusedPair(NamedTuple):
    """A class that is taken for another, with a picture of each.

    Attributes:
        label: The true class's name.
        answer: The name of the class that it is taken for.
        mistakes: How many of its pictures are.
        total: How many pictures it has.
        mistaken: The picture that the model is surest of among those mistakes.
        other: A picture that is truly of `answer`, if any was scored.
    """

    label: str
    answer: str
    mistakes: int
    total: int
    mistaken: Image.Image
    other: Image.Image | None


class Mistake(NamedTuple):
    """One wrongly answered picture, with a heat map of where the model found that answer."""

    file: str
    label: str
    answer: str
    score: float
    picture: Image.Image
    heat_map: Image.Image


class MistakeGallery:
    """Chooses and draws the examples of a run's mistakes."""

    def __init__(self, run: StoredRun, scored: Scored) -> None:
        self.run = run
        self.scored = scored
        self._is_right = scored.right
        self._scores = scored.answers.scores[:, 0]
        # Both lists are in order of score, the surest mistake first.
        wrong_rows = np.flatnonzero(~self._is_right & (scored.labels >= 0))
        self._wrong_rows = wrong_rows[np.argsort(-self._scores[wrong_rows], kind="stable")]
        labels = scored.labels[self._wrong_rows].tolist()
        answers = scored.answers.classes[self._wrong_rows, 0].tolist()
        self._confusions = list(zip(labels, answers, strict=True))

    def confused_pairs(self) -> list[ConfusedPair]:
        """Returns the commonest confusions of one class for another."""
        names = self.scored.record.class_names
        return [
            ConfusedPair(
                label=names[label],
                answer=names[answer],
                mistakes=count,
                total=int(np.count_nonzero(self.scored.labels == label)),
                mistaken=drawing.to_image(self._pixels(self._surest_row(label, answer))),
                other=self._best_example(answer),
            )
            for (label, answer), count in Counter(self._confusions).most_common(MAX_PAIRS_SHOWN)
        ]

    def surest_mistakes(self) -> list[Mistake]:
        """Returns the wrong answers that have the highest scores."""
        names = self.scored.record.class_names
        saliency = Saliency(self.run.model)
        mistakes = []
        for row, (label, answer) in zip(
            self._wrong_rows[:MAX_MISTAKES_SHOWN], self._confusions, strict=False
        ):
            pixels = self._pixels(row)
            model_input = read_pixels(self.scored.pictures.record(row), self.run.pictures)
            heat = saliency.gradcam(model_input.astype(np.float32), answer)
            mistake = Mistake(
                file=Path(self.scored.pictures.paths[row]).name,
                label=names[label],
                answer=names[answer],
                score=self._scores[row],
                picture=drawing.to_image(pixels),
                heat_map=drawing.overlay_heat(pixels, heat),
            )
            mistakes.append(mistake)
        return mistakes

    def _surest_row(self, label: int, answer: int) -> int:
        """Returns the row of the picture of `label` that is taken for `answer` most surely."""
        return self._wrong_rows[self._confusions.index((label, answer))]

    def _best_example(self, label: int) -> Image.Image | None:
        """Returns the class's picture with the surest answer, and a right one if there is any."""
        rows = np.flatnonzero(self.scored.labels == label).tolist()
        if not rows:
            return None
        best = max(rows, key=lambda row: (self._is_right[row], self._scores[row]))
        return drawing.to_image(self._pixels(best))

    def _pixels(self, row: int) -> np.ndarray:
        return drawing.shown_pixels(self.scored.pictures.record(row), self.run.pictures)


def confusion_matrix(scored: Scored, spec: PictureSpec) -> dict[str, Any]:
    """Returns the data from which `confusion.html` draws the confusion matrix.

    Returns:
        The `names` of the classes that are shown, the `totals` of their pictures, and the `cells`
        that hold any. A cell is the position in `names` of its true class and of its answer, its
        count, and its surest pictures. Each of those is a file name and a score, and for some also
        the URLs of a thumbnail and of the photo itself.
    """
    labels = scored.labels
    answers = scored.answers.classes[:, 0]
    scores = scored.answers.scores[:, 0]
    is_known = labels >= 0
    classes = _classes_to_show(labels[is_known], answers[is_known])
    positions = {label: position for position, label in enumerate(classes)}
    cells: Cells = defaultdict(list)
    for row in np.argsort(-scores, kind="stable").tolist():
        if labels[row] in positions and answers[row] in positions:
            cells[positions[labels[row]], positions[answers[row]]].append(row)

    drawn_rows = _rows_for_thumbnails(cells)
    records = [scored.pictures.record(row) for row in drawn_rows]
    urls = dict(zip(drawn_rows, drawing.thumbnails(records, spec, THUMBNAIL_SIDE), strict=True))

    def describe(row: int) -> list[object]:
        picture = scored.pictures.record(row)
        path = Path(picture.path).absolute()
        about = [path.name, round(float(scores[row]), 3)]
        if not urls.get(row):
            return about
        return [*about, urls[row], None if picture.box else path.as_uri()]

    return {
        "names": [scored.record.class_names[label] for label in classes],
        "totals": [int(np.sum(labels == label)) for label in classes],
        "cells": [
            (truth, answer, len(rows), [describe(row) for row in rows[:MAX_PICTURES_PER_CELL]])
            for (truth, answer), rows in sorted(cells.items())
        ],
    }


def _rows_for_thumbnails(cells: Cells) -> list[int]:
    """Chooses the pictures that get a thumbnail.

    Each kind of mistake gets one before any gets two, the commonest kind first. The right answers
    come after.
    """
    priorities = {}
    for (truth, answer), rows in cells.items():
        is_right = truth == answer
        limit = MAX_THUMBNAILS_PER_RIGHT_CELL if is_right else MAX_PICTURES_PER_CELL
        delay = RIGHT_ANSWER_DELAY if is_right else 0
        for turn, row in enumerate(rows[:limit]):
            priorities[row] = turn + delay, -len(rows)
    return sorted(priorities, key=lambda row: (priorities[row], row))[:MAX_THUMBNAILS]


def _classes_to_show(labels: np.ndarray, answers: np.ndarray) -> list[int]:
    """Returns the classes of the commonest mistakes, with look-alikes side by side."""
    pairs, counts = np.unique(np.column_stack([labels, answers]), axis=0, return_counts=True)
    is_right = pairs[:, 0] == pairs[:, 1]
    mistakes_first = pairs[np.lexsort((-counts, is_right))]
    by_importance = list(dict.fromkeys(mistakes_first.ravel().tolist()))
    classes = np.sort(by_importance[:MAX_CLASSES_IN_MATRIX])
    if len(classes) < 3:
        return classes.tolist()

    is_shown = np.isin(pairs, classes).all(axis=1)
    rows, columns = np.searchsorted(classes, pairs[is_shown]).T
    matrix = np.zeros((len(classes), len(classes)))
    matrix[rows, columns] = counts[is_shown]
    return classes[_cluster_order(matrix)].tolist()


def _cluster_order(matrix: np.ndarray) -> list[int]:
    """Orders a confusion matrix's classes by clustering. Those that are never confused go last."""
    shares = matrix / np.maximum(matrix.sum(axis=1, keepdims=True), 1)
    distances = distance.squareform(2 - shares - shares.T, checks=False)
    leaves = hierarchy.leaves_list(hierarchy.linkage(distances, "average"))
    is_never_confused = (shares + shares.T).sum(axis=1) == 2 * shares.diagonal()
    return sorted(leaves, key=lambda leaf: is_never_confused[leaf])
