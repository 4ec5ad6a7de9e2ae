"""The pictures that the report shows: confused pairs of classes, and confident mistakes."""

from collections import Counter
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from bcn_keras.data.in_memory import read_pixels
from bcn_keras.metrics.scores import Scored
from bcn_keras.reports import drawing
from bcn_keras.reports.saliency import Saliency
from bcn_keras.runs.run import Run

PAIRS, MISTAKES = 6, 6


class Pair(NamedTuple):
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


class Examples:
    def __init__(self, run: Run, scored: Scored) -> None:
        self.run, self.scored = run, scored
        self._right, self._scores = scored.right, scored.ranking.scores[:, 0]
        wrong = np.flatnonzero(~self._right & (scored.labels >= 0))
        self._wrong = wrong[np.argsort(-self._scores[wrong], kind="stable")]
        truths, answers = scored.labels[self._wrong], scored.ranking.classes[self._wrong, 0]
        self._confusions = list(zip(truths.tolist(), answers.tolist(), strict=True))

    def pairs(self) -> list[Pair]:
        labels, names = self.scored.labels, self.scored.vocabulary.names
        pairs = []
        for (label, answer), count in Counter(self._confusions).most_common(PAIRS):
            mistaken = self._wrong[self._confusions.index((label, answer))]
            # Of the other class, the picture that the model is surest of.
            others = np.flatnonzero(labels == answer).tolist()
            other = max(others, key=lambda row: (self._right[row], self._scores[row]), default=None)
            left = drawing.picture(self._pixels(mistaken))
            right = None if other is None else drawing.picture(self._pixels(other))
            total = np.count_nonzero(labels == label)
            pairs.append(Pair(names[label], names[answer], count, int(total), left, right))
        return pairs

    def mistakes(self) -> list[Mistake]:
        """The surest mistake of each kind, or one burst of photos would fill the page."""
        names, mistakes = self.scored.vocabulary.names, []
        kinds = list(dict.fromkeys(self._confusions))[:MISTAKES]
        saliency = Saliency(self.run.model)
        for label, answer in kinds:
            row = self._wrong[self._confusions.index((label, answer))]
            pixels, file = self._pixels(row), Path(self.scored.pictures.paths[row]).name
            shown = (
                drawing.picture(pixels),
                drawing.heated(pixels, saliency.gradcam(pixels, answer)),
            )
            mistakes.append(Mistake(file, names[label], names[answer], self._scores[row], *shown))
        return mistakes

    def _pixels(self, row: int) -> np.ndarray:
        return read_pixels(self.scored.pictures.files[row], self.run.pictures)
