"""The figures that are shown after each epoch. They choose nothing: the last epoch is kept."""

import dataclasses
from collections.abc import Callable

import numpy as np

from bcn_keras.common.console import log, some
from bcn_keras.common.workers import Workers
from bcn_keras.dataset.identity import vanished
from bcn_keras.dataset.table import Dataset
from bcn_keras.features.cache import VanishedError
from bcn_keras.features.pipeline import InputPipeline
from bcn_keras.reports.scores import recall_by_size_group


def watched_pictures(dataset: Dataset) -> Dataset:
    """Returns the val split, or the test split where there is no other, as in a benchmark."""
    return dataset.split("val" if "val" in dataset.splits else "test")


@dataclasses.dataclass
class Validator:
    """Scores a model on the `watched_pictures`.

    Attributes:
        pictures: Those pictures. There may be none.
        logits_of: Returns the pipeline of the model's logits for some pictures.
        class_counts: The training pictures of each class.
        group_thresholds: The counts from which a class is common, and frequent.
    """

    pictures: Dataset
    logits_of: Callable[[Dataset], InputPipeline]
    class_counts: np.ndarray
    group_thresholds: list[int]
    _pipeline: InputPipeline | None = None

    def score(self) -> dict[str, float]:
        """Returns top-1, the balanced accuracy and each size group's recall, named by the split."""
        predictions = self._predict()
        if not len(predictions):
            return {}
        labels, num_classes = self.pictures.labels, len(self.class_counts)
        sizes = np.bincount(labels, minlength=num_classes)
        hits = np.bincount(labels[predictions == labels], minlength=num_classes)
        is_scored = sizes > 0
        recalls = hits[is_scored] / sizes[is_scored]
        by_group = recall_by_size_group(
            recalls, self.class_counts[is_scored], self.group_thresholds
        )
        figures = {"top1": hits.sum() / len(labels), "balanced_accuracy": recalls.mean()}
        figures |= {group: recall for group, recall in by_group.items() if recall is not None}
        return {f"{self._split}_{name}": float(value) for name, value in figures.items()}

    def in_words(self, scores: dict[str, float]) -> str:
        """Returns the result of `score` as a sentence."""
        figures = {name.removeprefix(f"{self._split}_"): value for name, value in scores.items()}
        top1 = figures.pop("top1")
        del figures["balanced_accuracy"]
        recalls = ", ".join(f"{group} {recall:.1%}" for group, recall in figures.items())
        return f"top-1 {top1:.1%} on the {self._split} split. Recall: {recalls}."

    @property
    def _split(self) -> str:
        return str(self.pictures.splits[0])

    def _predict(self) -> np.ndarray:
        """Returns each picture's best class, or none at all if a picture vanishes meanwhile."""
        if len(self.pictures) and not self._pipeline:
            self._pipeline = self.logits_of(self.pictures)
        if self._pipeline and self._pipeline.decodes:
            self._leave_out_vanished(self._pipeline.workers)
        if self._pipeline:
            try:
                return np.array([logits.argmax() for logits in self._pipeline.outputs()])
            except VanishedError:
                if not self._pipeline.workers.is_alone:  # The others wait for this one's share.
                    raise
        return np.zeros(0, int)

    def _leave_out_vanished(self, workers: Workers) -> None:
        has_vanished = workers.anywhere(vanished(self.pictures))
        if has_vanished.any():
            paths = some(self.pictures.paths[has_vanished].tolist())
            log.warning("These have gone or changed, and are passed over: %s.", paths)
            self.pictures = self.pictures.take(~has_vanished)
            self._pipeline = self.logits_of(self.pictures) if len(self.pictures) else None
