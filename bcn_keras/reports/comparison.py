"""A paired comparison of two runs. Pairing cancels most of the luck of which pictures are used."""

from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np

from bcn_keras.common.spreadsheets import writing_rows
from bcn_keras.dataset.splits import Splits
from bcn_keras.dataset.table import Dataset, picture_weights
from bcn_keras.images.boxes import box_text

CHANGES = "changes.csv"
Z_95 = 1.959964  # Half the width of a normal 95% interval, in standard errors.


class Comparison(NamedTuple):
    """Two runs' answers for the same pictures.

    Attributes:
        other: The other run's folder or archive.
        pictures: The pictures that both have answered.
        before: The name of the class that the other run gives each picture.
        now: The name of the class that this run gives it.
    """

    other: str
    pictures: Dataset
    before: np.ndarray
    now: np.ndarray

    @classmethod
    def of(
        cls, other: str, pictures: Dataset, before: Mapping[str, str], now: Mapping[str, str]
    ) -> Self | None:
        """Pairs two runs' answers by the pictures' keys, or returns `None` if they share none."""
        is_shared = np.array([key in before and key in now for key in pictures.keys], bool)
        shared = pictures.take(is_shared)
        if not len(shared):
            return None
        return cls(
            other,
            shared,
            before=np.array([before[key] for key in shared.keys], object),
            now=np.array([now[key] for key in shared.keys], object),
        )

    @property
    def true_names(self) -> np.ndarray:
        """The name of each picture's true class."""
        return np.array(self.pictures.class_names, object)[self.pictures.labels]

    def figures(self) -> dict[str, object]:
        """Compares the balanced accuracies, for `against` in `metrics.json`.

        A run is wrong on a class that only the other knows.
        """
        was_right = self.before == self.true_names
        is_right = self.now == self.true_names
        weights = picture_weights(self.pictures.labels, balanced=True)
        gains = is_right.astype(float) - was_right
        gain = weights @ gains

        units = Splits.of(self.pictures).units
        unit_residuals = np.bincount(units, weights * (gains - gain))
        unit_weights = np.bincount(units, weights)
        # As if one more unit had changed, so that a few that agree prove no tie.
        margin = Z_95 * np.hypot(np.linalg.norm(unit_residuals), unit_weights @ unit_weights)
        return {
            "run": str(self.other),
            "num_images": len(weights),
            "before": float(weights @ was_right),
            "now": float(weights @ is_right),
            "difference": float(gain),
            "difference_interval": np.clip([gain - margin, gain + margin], -1, 1).tolist(),
            "mended": int(np.sum(gains > 0)),
            "broken": int(np.sum(gains < 0)),
        }

    def write_changes(self, path: Path) -> None:
        """Writes a CSV file of the pictures that the two runs answer differently."""
        true_names = self.true_names
        has_boxes = any(self.pictures.boxes)
        header = ["path", "true_label", "before", "now", "change"]
        if has_boxes:
            header.append("box")
        with writing_rows(path, header) as write:
            for row in np.flatnonzero(self.before != self.now):
                truth, before, now = true_names[row], self.before[row], self.now[row]
                change = _kind_of_change(truth, before, now)
                cells = [self.pictures.paths[row], truth, before, now, change]
                if has_boxes:
                    cells.append(box_text(self.pictures.boxes[row]))
                write(cells)


def _kind_of_change(truth: str, before: str, now: str) -> str:
    if now == truth:
        return "mended"
    if before == truth:
        return "broken"
    return "still wrong"
