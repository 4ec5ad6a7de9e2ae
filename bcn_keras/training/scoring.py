"""The figures that a run reports, from the most independent pictures that it has."""

from typing import Any, NamedTuple

from bcn_keras.analysis.metrics import compute_metrics
from bcn_keras.console import log
from bcn_keras.data.index import Index
from bcn_keras.serving.ranking import Ranking, rank
from bcn_keras.training.fitting import Fitted

TOP_K = 5


class Scored(NamedTuple):
    pictures: Index
    ranking: Ranking
    metrics: dict[str, Any]


def score(fitted: Fitted) -> Scored:
    """Scores the test split; failing that val, then the folds, then the training pictures."""
    index, folds = fitted.index, fitted.folds
    split = index.reported_split()
    part = index.split(split)
    if split == "train" and folds and folds.rows is not None:
        split, part, logits = "folds", part.take(folds.rows), iter([folds.logits])
    else:
        logits = fitted.logits(part).batches()
    if split == "train":
        log.warning("No picture could be held out: the figures are those of the training pictures.")
    ranking = rank(logits, fitted.calibration.temperature, TOP_K)
    metrics = compute_metrics(part.labels, ranking, fitted.counts, fitted.settings.thresholds)
    return Scored(part, ranking, {"split": split, **metrics})
