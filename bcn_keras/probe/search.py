"""Cross-validation of the candidates on the training split, and the final fit of the best."""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from bcn_keras.console import progress
from bcn_keras.data.index import rows_by_class
from bcn_keras.metrics.calibration import HeldOut, fit_temperature, picture_weights
from bcn_keras.ops.class_weights import log_prior
from bcn_keras.probe.candidates import Candidate, fit_all
from bcn_keras.probe.design import Design, Loaded
from bcn_keras.probe.solvers import Linear

FOLDS = 5
# Up to this many pictures, all are searched on and fitted through their N × N kernel.
MAX_ROWS = 4000
SAMPLED_PER_CLASS = 20  # Where a search must leave pictures out, it keeps this many of a class.


@dataclasses.dataclass(frozen=True)
class SearchSpec:
    """What to try.

    Attributes:
        candidates: Those with one design matrix and one solver stand together.
        corrections: The multiples of the log prior to try taking from each one's logits.
        is_balanced: Whether all classes count alike, or by their training counts.
        fit_mirrored: Whether the final fit sees each picture's mirror image too.
    """

    candidates: tuple[Candidate, ...]
    corrections: tuple[float, ...] = (0.0,)
    is_balanced: bool = True
    fit_mirrored: bool = False
    seed: int = 0


@dataclasses.dataclass(frozen=True)
class Examples:
    """The training pictures as a search sees them.

    Attributes:
        labels: Of each row of `design`.
        folds: Likewise.
        counts: Training pictures per class.
        rows: Those that are searched on: all, or a sample of a large set.
        loaded: Their part of the design.
    """

    design: Design
    labels: np.ndarray
    folds: np.ndarray
    counts: np.ndarray
    rows: np.ndarray
    loaded: Loaded

    @classmethod
    def load(
        cls, design: Design, labels: np.ndarray, folds: np.ndarray, counts: np.ndarray, seed: int
    ) -> Self:
        rows = _sample(labels, np.random.default_rng(seed))
        return cls(
            design, labels, folds, counts, rows, Loaded.of(design.load(rows, design.centres))
        )

    @property
    def is_whole(self) -> bool:
        return len(self.rows) == len(self.labels)


class Trial(NamedTuple):
    """A candidate's held-out logits: its scores times `logit_scale`, less its prior correction."""

    candidate: Candidate
    correction: float
    logit_scale: float
    accuracy: float
    brier_score: float
    held_out: HeldOut

    @property
    def flags(self) -> dict[str, Any]:
        return self.candidate.flags | {"prior_correction": self.correction}


def cross_validate(spec: SearchSpec, examples: Examples) -> list[Trial]:
    """Each candidate at its best prior correction, or none if no picture can be held out.

    They are judged by the Brier score of their calibrated probabilities. It follows accuracy
    closely, and on a few hundred pictures is much less noisy.
    """
    labels, counts = examples.labels[examples.rows], examples.counts
    if not examples.is_whole:  # The classes that the sample leaves out need no columns.
        present, labels = np.unique(labels, return_inverse=True)
        counts = counts[present]
    splits = _splits(labels, examples.folds[examples.rows])
    if not splits:
        return []
    tested = np.concatenate([test for _, test in splits])
    trials = []
    with progress("Cross-validating", len(spec.candidates), "candidates") as bar:
        for (shares, _), members in itertools.groupby(
            spec.candidates, lambda c: (c.shares, c.solver)
        ):
            group, design = list(members), examples.loaded.coordinates(shares)
            by_fold = [
                [
                    fit(design[test])
                    for fit in fit_all(group, [design[train]], labels[train], len(counts))
                ]
                for train, test in splits
            ]
            for candidate, *parts in zip(group, *by_fold, strict=True):
                scores = _balanced(np.concatenate(parts), labels, tested)
                trials.append(_judge(candidate, scores, counts, spec))
            bar.update(len(group))
    return trials


def confirm(trial: Trial, spec: SearchSpec, examples: Examples) -> Trial:
    """Calibrates a trial from a sample again, with all the classes and nearly all pictures."""
    splits, candidate = _splits(examples.labels, examples.folds), trial.candidate
    if examples.is_whole or not splits:
        return trial
    train, test = splits[0]
    test = np.sort(np.random.default_rng(spec.seed).permutation(test)[:MAX_ROWS])
    fit = _fit_streamed(candidate, examples, train, [examples.design])
    scores = np.concatenate([fit(b) for b in examples.design.blocks(test, candidate.shares)])
    spec = dataclasses.replace(spec, corrections=(trial.correction,))
    return _judge(candidate, _balanced(scores, examples.labels, test), examples.counts, spec)


def solve(candidate: Candidate, examples: Examples, other_views: Sequence[Design] = ()) -> Linear:
    """The candidate on every view of every picture, as weights on the design's columns."""
    views, rows = [examples.design, *other_views], np.arange(len(examples.labels))
    # The penalty weighs against a sum over the rows, so it grows with them.
    candidate = candidate._replace(l2=len(views) * candidate.l2)
    if not examples.is_whole:
        return _fit_streamed(candidate, examples, rows, views)
    shares, loaded = candidate.shares, examples.loaded
    if other_views:
        parts = [loaded.parts, *(view.load(rows, shares) for view in other_views)]
        loaded = Loaded.of({name: np.concatenate([p[name] for p in parts]) for name in shares})
    design, labels = loaded.coordinates(shares), np.tile(examples.labels, len(views))
    [fit] = fit_all([candidate], [design], labels, len(examples.counts))
    return Linear(loaded.design_weights(shares, design, fit.weights), fit.bias)


def _fit_streamed(
    candidate: Candidate, examples: Examples, rows: np.ndarray, views: Sequence[Design]
) -> Linear:
    blocks = (block for view in views for block in view.blocks(rows, candidate.shares))
    labels = np.tile(examples.labels[rows], len(views))
    return fit_all([candidate], blocks, labels, len(examples.counts))[0]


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


def _judge(candidate: Candidate, scores: HeldOut, counts: np.ndarray, spec: SearchSpec) -> Trial:
    # Least squares gives no logits until its scores are scaled.
    logit_scale = 1 / fit_temperature(scores) if candidate.solver == "ridge" else 1.0
    if not spec.is_balanced:  # By the counts, since a sample's own frequencies are flatter.
        weights = scores.weights * counts[scores.labels]
        scores = scores._replace(weights=weights / weights.sum())

    trials = []
    for correction in spec.corrections:
        logits = logit_scale * scores.logits - correction * log_prior(counts)
        held_out = scores._replace(logits=logits.astype(np.float32))
        figures = held_out.accuracy(), held_out.brier_score(fit_temperature(held_out))
        trials.append(Trial(candidate, correction, logit_scale, *figures, held_out))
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
