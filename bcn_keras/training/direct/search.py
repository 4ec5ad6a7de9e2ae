"""Cross-validation of the candidates on the training split, and the final fit of the best."""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from bcn_keras.analysis.calibration import HeldOut, fit_temperature, picture_weights
from bcn_keras.console import progress
from bcn_keras.data.index import rows_by_class
from bcn_keras.ops.class_weights import log_prior
from bcn_keras.training.direct.candidates import fit_all, shares_of
from bcn_keras.training.direct.design import Design, Loaded
from bcn_keras.training.direct.solvers import Linear
from bcn_keras.training.settings import TrainSettings

FOLDS = 5
# Up to this many pictures, all are searched on and fitted through their N × N kernel.
MAX_ROWS = 4000
SAMPLED_PER_CLASS = 20  # Where a search must leave pictures out, it keeps this many of a class.


class Trial(NamedTuple):
    """A candidate's held-out logits: its scores times `sharpness`, less its prior correction."""

    settings: TrainSettings
    sharpness: float
    accuracy: float
    brier_score: float
    held_out: HeldOut


@dataclasses.dataclass
class Search:
    """`labels` and `folds` belong to the rows of `design`."""

    design: Design
    labels: np.ndarray
    folds: np.ndarray
    counts: np.ndarray
    seed: int

    def __post_init__(self) -> None:
        self.rows = _sample(self.labels, np.random.default_rng(self.seed))
        self.loaded = Loaded.of(self.design.load(self.rows, self.design.centres))
        self.is_whole = len(self.rows) == len(self.labels)

    def run(self, candidates: Sequence[TrainSettings], corrections: Sequence[float]) -> list[Trial]:
        """Each candidate at its best prior correction.

        They are judged by the Brier score of their calibrated probabilities. It follows accuracy
        closely, and on a few hundred pictures is much less noisy.
        """
        labels, counts = self.labels[self.rows], self.counts
        if not self.is_whole:  # The classes that the sample leaves out need no columns.
            present, labels = np.unique(labels, return_inverse=True)
            counts = counts[present]
        splits = _splits(labels, self.folds[self.rows])
        if not splits:
            return []
        tested = np.concatenate([test for _, test in splits])
        trials = []
        groups = itertools.groupby(candidates, lambda c: (shares_of(c), c.direct.start))
        with progress("Cross-validating", len(candidates), "candidates") as bar:
            for (shares, _), members in groups:
                group, design = list(members), self.loaded.coordinates(shares)
                by_fold = [
                    [
                        fit(design[test])
                        for fit in fit_all(group, [design[train]], labels[train], len(counts))
                    ]
                    for train, test in splits
                ]
                for candidate, *parts in zip(group, *by_fold, strict=True):
                    scores = _balanced(np.concatenate(parts), labels, tested)
                    trials.append(_judge(candidate, scores, counts, corrections))
                bar.update(len(group))
        return trials

    def confirm(self, trial: Trial) -> Trial:
        """Calibrates a trial from a sample again, with all the classes and nearly all pictures."""
        splits = _splits(self.labels, self.folds)
        if self.is_whole or not splits:
            return trial
        train, test = splits[0]
        test = np.sort(np.random.default_rng(self.seed).permutation(test)[:MAX_ROWS])
        fit = self._fit_streamed(trial.settings, train, [self.design])
        scores = np.concatenate(
            [fit(b) for b in self.design.blocks(test, shares_of(trial.settings))]
        )
        correction = [trial.settings.correction.prior_correction]
        return _judge(trial.settings, _balanced(scores, self.labels, test), self.counts, correction)

    def fit(self, candidate: TrainSettings, other_views: Sequence[Design] = ()) -> Linear:
        """The candidate on every view of every picture, as weights on the design's columns."""
        views, rows = [self.design, *other_views], np.arange(len(self.labels))
        # The penalty weighs against a sum over the rows, so it grows with them.
        candidate = candidate.updated(l2=len(views) * candidate.direct.l2)
        if not self.is_whole:
            return self._fit_streamed(candidate, rows, views)
        shares, loaded = shares_of(candidate), self.loaded
        if other_views:
            parts = [loaded.parts, *(view.load(rows, shares) for view in other_views)]
            loaded = Loaded.of({name: np.concatenate([p[name] for p in parts]) for name in shares})
        design = loaded.coordinates(shares)
        [fit] = fit_all([candidate], [design], np.tile(self.labels, len(views)), len(self.counts))
        return Linear(loaded.design_weights(shares, design, fit.weights), fit.bias)

    def _fit_streamed(
        self, candidate: TrainSettings, rows: np.ndarray, views: Sequence[Design]
    ) -> Linear:
        blocks = (block for view in views for block in view.blocks(rows, shares_of(candidate)))
        labels = np.tile(self.labels[rows], len(views))
        return fit_all([candidate], blocks, labels, len(self.counts))[0]


def _splits(labels: np.ndarray, folds: np.ndarray) -> list[tuple[np.ndarray, np.ndarray]]:
    """The rows to train on and to test. A class that lies wholly in one fold is not tested."""
    splits = []
    for fold in np.unique(folds):
        train = np.flatnonzero(folds != fold)
        test = np.flatnonzero((folds == fold) & np.isin(labels, labels[train]))
        if len(test):
            splits.append((train, test))
    return splits


def _balanced(scores: np.ndarray, labels: np.ndarray, rows: np.ndarray) -> HeldOut:
    return HeldOut(scores, labels[rows], picture_weights(labels[rows], balanced=True), rows)


def _judge(
    candidate: TrainSettings, scores: HeldOut, counts: np.ndarray, corrections: Sequence[float]
) -> Trial:
    # Least squares gives no logits until its scores are scaled.
    sharpness = 1 / fit_temperature(scores) if candidate.direct.start == "ridge" else 1.0
    if candidate.goal == "plain":  # By the counts, since a sample's own frequencies are flatter.
        weights = scores.weights * counts[scores.labels]
        scores = scores._replace(weights=weights / weights.sum())

    trials = []
    for correction in corrections:
        logits = sharpness * scores.logits - correction * log_prior(counts)
        held_out = scores._replace(logits=logits.astype(np.float32))
        brier_score = held_out.brier_score(fit_temperature(held_out))
        settings = candidate.updated(prior_correction=correction)
        trials.append(Trial(settings, sharpness, held_out.accuracy(), brier_score, held_out))
    return min(trials, key=lambda trial: trial.brier_score)


def _sample(labels: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """At most `MAX_ROWS` rows: the largest classes are thinned first, then classes are left out."""
    classes = rows_by_class(labels)
    sizes = np.array([len(rows) for rows in classes])
    if sizes.sum() <= MAX_ROWS:
        return np.arange(len(labels))
    caps = range(SAMPLED_PER_CLASS, MAX_ROWS)
    cap = max((c for c in caps if np.minimum(sizes, c).sum() <= MAX_ROWS), default=caps[0])
    thinned = [rng.permutation(classes[i])[:cap] for i in rng.permutation(len(classes))]
    return np.sort(np.concatenate(thinned)[:MAX_ROWS])
