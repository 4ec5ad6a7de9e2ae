"""Labels for picture files."""

import os
import tempfile
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from bcn_keras.console import log, progress
from bcn_keras.data.checking import check_files
from bcn_keras.data.feeds import picture_feed
from bcn_keras.data.sources.images import list_images
from bcn_keras.models.acceleration import for_inference
from bcn_keras.runs.loading import Run
from bcn_keras.serving.inference import Inference
from bcn_keras.serving.ranking import rank, ranked_cells, ranked_columns
from bcn_keras.serving.settings import PredictSettings
from bcn_keras.spreadsheets import require_replaceable, writing_rows

PathLike = str | os.PathLike[str]

CHUNK = 256  # Pictures that are checked, and if need be converted, at a time.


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
    names = [os.fspath(p) for p in ([paths] if isinstance(paths, str | os.PathLike) else paths)]
    return list(_predictions(Run.open(run_folder), names, top_k))


def predict(settings: PredictSettings) -> None:
    """The `predict` command's job. Each row reaches the file as soon as it is known."""
    output, paths = Path(settings.output).expanduser(), list_images(settings.source)
    require_replaceable(output, ["path", *ranked_columns(1)])
    run = Run.open(settings.workdir)
    top_k = min(settings.top_k, len(run.record.class_names))
    answers = progress("Predicting", len(paths), iterable=_predictions(run, paths, top_k))
    tally: Counter[str] = Counter()
    with writing_rows(output, ["path", *ranked_columns(top_k), "unsure", "error"]) as write:
        for each in answers:
            cells = ranked_cells(each.labels, each.scores) or [None] * 2 * top_k
            write([each.path, *cells, each.unsure, each.error])
            tally["error" if each.error else "unsure" if each.unsure else "sure"] += 1
    log.info(
        "Wrote %s: %d sure answers, %d unsure, and %d pictures that cannot be read.",
        *(output, tally["sure"], tally["unsure"], tally["error"]),
    )


def _predictions(run: Run, paths: Sequence[str], top_k: int) -> Iterator[Prediction]:
    inference, record = Inference(for_inference(run.model)), run.record
    for start in range(0, len(paths), CHUNK):
        chunk = paths[start : start + CHUNK]
        with tempfile.TemporaryDirectory() as copies:  # They are seen once, so none is cached.
            checked = list(check_files(chunk, Path(copies)))
            feed = picture_feed([c.file for c in checked if not c.problem], run.pictures)
            rankings = (rank([x], record.temperature, top_k) for x in inference(feed, None))
            answers = (answer for ranking in rankings for answer in zip(*ranking, strict=True))
            for path, picture in zip(chunk, checked, strict=True):
                if picture.problem:
                    yield Prediction(path, error=picture.problem)
                    continue
                classes, scores = next(answers)
                labels = tuple(record.class_names[i] for i in classes)
                unsure = bool(scores[0] < record.unsure_below)
                yield Prediction(path, labels, tuple(scores.tolist()), unsure)
