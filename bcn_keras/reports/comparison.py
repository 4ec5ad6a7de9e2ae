"""Two runs on the same pictures. The pairs cancel most of the luck of which pictures those are."""

from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np

from bcn_keras.common.spreadsheets import writing_rows
from bcn_keras.dataset.splits import Splits
from bcn_keras.dataset.table import Dataset, picture_weights
from bcn_keras.images.boxes import box_text

CHANGES = "changes.csv"
Z_95 = 1.959964


class Comparison(NamedTuple):
    """Each picture's answer by the `other` run, `before`, and by this one, `now`."""

    other: Path
    pictures: Dataset
    before: np.ndarray
    now: np.ndarray

    @classmethod
    def of(
        cls, other: Path, pictures: Dataset, before: Mapping[str, str], now: Mapping[str, str]
    ) -> Self | None:
        """From the answers by the pictures' keys. It takes the pictures that both have."""
        both = pictures.take(np.array([x in before and x in now for x in pictures.keys], bool))
        answers = (np.array([own[key] for key in both.keys], object) for own in (before, now))
        return cls(other, both, *answers) if len(both) else None

    @property
    def truths(self) -> np.ndarray:
        return np.array(self.pictures.class_names, object)[self.pictures.labels]

    def figures(self) -> dict[str, object]:
        """Of the balanced accuracy. A run is wrong on a class that only the other knows."""
        was_right, is_right = self.before == self.truths, self.now == self.truths
        weights = picture_weights(self.pictures.labels, balanced=True)
        gain = weights @ (gains := is_right.astype(float) - was_right)
        units = Splits.of(self.pictures).units
        errors, sizes = (np.bincount(units, weights * each) for each in (gains - gain, 1))
        # As if one more unit had changed, so that a few that agree prove no tie.
        reach = Z_95 * np.hypot(np.linalg.norm(errors), sizes @ sizes)
        return {
            "run": str(self.other),
            "num_images": len(weights),
            "before": float(weights @ was_right),
            "now": float(weights @ is_right),
            "difference": float(gain),
            "difference_interval": np.clip([gain - reach, gain + reach], -1, 1).tolist(),
            "mended": int(np.sum(gains > 0)),
            "broken": int(np.sum(gains < 0)),
        }

    def write_changes(self, path: Path) -> None:
        truths, has_boxes = self.truths, any(self.pictures.boxes)
        header = ["path", "true_label", "before", "now", "change", *["box"] * has_boxes]
        with writing_rows(path, header) as write:
            for row in np.flatnonzero(self.before != self.now):
                truth, before, now = truths[row], self.before[row], self.now[row]
                change = {now: "mended", before: "broken"}.get(truth, "still wrong")
                box = [box_text(self.pictures.boxes[row])] * has_boxes
                write([self.pictures.paths[row], truth, before, now, change, *box])
