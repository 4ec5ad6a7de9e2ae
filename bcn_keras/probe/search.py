"""Cross-validation of the candidates on the training split, and the final fit of the best."""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from bcn_keras.console import progress, showing_progress
from bcn_keras.metrics.calibration import HeldOut, fit_temperature, picture_weights
from bcn_keras.probe.candidates import Candidate, fit_all
from bcn_keras.probe.design import Design, Loaded, weighted
from bcn_keras.probe.examples import MAX_ROWS, Examples, splits
from bcn_keras.probe.savepoints import Savepoint
from bcn_keras.probe.solvers import Linear
from bcn_keras.probe.trials import Trial, choose, judge


@dataclasses.dataclass(frozen=True)
class SearchSpec:
    """What to try.

    Attributes:
        candidates: Those with one design matrix and one solver stand together.
        corrections: The multiples of the log prior to try taking from each one's logits.
        is_balanced: Whether all classes count alike, or by their training counts.
        prefers_simple: Whether a simpler head wins where it ties with the best.
        fit_mirrored: Whether the final fit sees each picture's mirror image too.
        rank: What the stored head keeps of each second-order classifier.
    """

    candidates: tuple[Candidate, ...]
    corrections: tuple[float, ...] = (0.0,)
    is_balanced: bool = True
    prefers_simple: bool = True
    fit_mirrored: bool = False
    rank: int = 8
    seed: int = 0


def cross_validate(spec: SearchSpec, examples: Examples, halved: bool = False) -> list[Trial]:
    """A trial for each candidate, or none if no picture can be held out."""
    labels, classes = examples.labels[examples.rows], np.arange(len(examples.counts))
    if not examples.is_whole:  # The classes that the sample leaves out need no columns.
        classes, labels = np.unique(labels, return_inverse=True)
    if not (pairs := splits(labels, examples.folds[examples.rows], halved)):
        return []
    tested = np.concatenate([test for _, test in pairs])
    cosines, counts = examples.cosines(examples.rows[tested], classes), examples.counts[classes]
    trials = []
    with progress("Cross-validating", len(spec.candidates), "candidates") as bar:
        for (shares, _), members in itertools.groupby(
            spec.candidates, lambda c: (c.shares, c.solver)
        ):
            group, design = list(members), examples.loaded.coordinates(shares)
            by_fold = [
                [
                    fit(design[test])
                    for fit in fit_all(group, [design[train]], labels[train], len(classes))
                ]
                for train, test in pairs
            ]
            for candidate, *parts in zip(group, *by_fold, strict=True):
                scores = _balanced(np.concatenate(parts), labels, tested)
                trials.append(
                    judge(candidate, scores, cosines, counts, spec.corrections, spec.is_balanced)
                )
            bar.update(len(group))
    return trials


def confirm(candidate: Candidate, spec: SearchSpec, examples: Examples) -> Trial:
    """Tries a candidate from a sample again, with all the classes and most pictures."""
    train, test = splits(examples.labels, examples.folds)[0]
    test = np.sort(np.random.default_rng(spec.seed).permutation(test)[:MAX_ROWS])
    fit = _fit_streamed(candidate, examples, train, [examples.design])
    fit = examples.design.at_rank(fit, candidate.shares, spec.rank)
    scores = np.concatenate([fit(b) for b in examples.design.blocks(test, candidate.shares)])
    held_out, cosines = _balanced(scores, examples.labels, test), examples.cosines(test)
    return judge(candidate, held_out, cosines, examples.counts, spec.corrections, spec.is_balanced)


def estimate(winner: Trial, spec: SearchSpec, examples: Examples) -> HeldOut:
    """Calibrated logits for the winner's held-out rows, by nested cross-validation.

    The whole search runs again without each fold, and its choice, cut to the stored rank, answers
    that fold. So the luck of the winner plays no part. It is for a set that was searched whole.
    """
    logits, pairs = [], splits(examples.labels, examples.folds)
    for train, test in progress("Estimating the accuracy", len(pairs), "folds", iterable=pairs):
        with showing_progress(False):
            trials = cross_validate(spec, rest := examples.take(train)) or [winner]
        candidate, mix, held_out, _ = trials[choose(trials, spec.prefers_simple)]
        fit = examples.design.at_rank(solve(candidate, rest), candidate.shares, spec.rank)
        scores = fit(weighted(examples.take(test).loaded.parts, candidate.shares))
        logits.append(
            mix.logits(scores, examples.cosines(test), examples.counts) / fit_temperature(held_out)
        )
    return winner.held_out._replace(logits=np.concatenate(logits))


def errors_after_doubling(trial: Trial, spec: SearchSpec, examples: Examples) -> float:
    """The share of its errors that twice the pictures would leave: as much as the last doubling."""
    with showing_progress(False):
        alone = dataclasses.replace(spec, candidates=(trial.candidate,))
        [half] = cross_validate(alone, examples, halved=True)
    # The Brier score falls by about as much as the share of errors does, and far less noisily.
    errors = max(1 - trial.held_out.accuracy(), trial.brier_score / 2, 1e-6)
    return errors / (errors + max(half.brier_score - trial.brier_score, 0))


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
    labels = np.tile(examples.labels[rows], len(views))
    centres = [examples.design.centres[name] for name in candidate.shares]
    savepoint = Savepoint.of(examples.savepoints, repr(candidate), rows, labels, *centres)
    done = int(savepoint.found.get("rows", 0))

    def blocks() -> Iterator[np.ndarray]:
        with progress("Fitting", len(labels), initial=done) as bar:
            for number, view in enumerate(views):
                left = rows[max(done - number * len(rows), 0) :]
                for block in view.blocks(left, candidate.shares):
                    yield block
                    bar.update(len(block))

    return fit_all([candidate], blocks(), labels, len(examples.counts), savepoint)[0]


def _balanced(scores: np.ndarray, labels: np.ndarray, rows: np.ndarray) -> HeldOut:
    return HeldOut(scores, labels[rows], picture_weights(labels[rows], balanced=True), rows)
