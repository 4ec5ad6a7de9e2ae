"""Labels for picture files."""

import os
from collections.abc import Iterable
from dataclasses import dataclass

from bcn_keras.data.checking import check_files
from bcn_keras.data.feeds import picture_feed
from bcn_keras.models.acceleration import for_inference
from bcn_keras.runs.loading import Run
from bcn_keras.serving.inference import Inference
from bcn_keras.serving.ranking import rank

PathLike = str | os.PathLike[str]


@dataclass(frozen=True)
class Prediction:
    """One picture's best classes with their calibrated probabilities, or why it has none."""

    path: str
    labels: tuple[str, ...] = ()
    scores: tuple[float, ...] = ()
    unsure: bool = True
    error: str | None = None

    @property
    def label(self) -> str | None:
        return self.labels[0] if self.labels else None

    @property
    def score(self) -> float | None:
        return self.scores[0] if self.scores else None


def predict_files(
    run_folder: PathLike, paths: PathLike | Iterable[PathLike], top_k: int = 5
) -> list[Prediction]:
    """A prediction for each path, in order. A picture that cannot be read gets an `error`."""
    if top_k < 1:
        raise ValueError(f"`top_k` must be positive. Received: top_k={top_k}")
    run = Run.open(run_folder)
    names = [os.fspath(p) for p in ([paths] if isinstance(paths, str | os.PathLike) else paths)]
    checked = list(check_files(names))
    predictions = [Prediction(n, error=c.problem) for n, c in zip(names, checked, strict=True)]
    good = [row for row, picture in enumerate(checked) if not picture.problem]
    if good:
        feed = picture_feed([checked[row].file for row in good], run.pictures)
        ranking = rank(Inference(for_inference(run.model))(feed), run.record.temperature, top_k)
        for row, classes, scores in zip(good, *ranking, strict=True):
            labels = tuple(run.record.class_names[i] for i in classes)
            unsure = bool(scores[0] < run.record.unsure_below)
            predictions[row] = Prediction(names[row], labels, tuple(scores.tolist()), unsure)
    return predictions
