"""The figures that a run reports, from the most independent pictures that it has."""

from bcn_keras.analysis.metrics import TOP_K, Scored, Vocabulary
from bcn_keras.console import log
from bcn_keras.serving.ranking import rank
from bcn_keras.training.fitting import Fitted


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
    vocabulary = Vocabulary(index.class_names, fitted.counts, fitted.settings.thresholds)
    return Scored(split, part, ranking, vocabulary, fitted.calibration.unsure_below)
