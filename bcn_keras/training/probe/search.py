"""Cross-validation of the candidates on the training split, and the final fit of the best.

Arrays in and out. Each fit is a convex problem on a `Design`, cheap enough to try many ways.
"""

import dataclasses
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
from threadpoolctl import threadpool_limits

from bcn_keras.common.console import progress, showing_progress
from bcn_keras.common.hardware import Result, cores, in_parallel
from bcn_keras.common.options import Flags
from bcn_keras.dataset.splits import FOLDS, NO_FOLD
from bcn_keras.dataset.table import picture_weights, random_rows, rows_by_class
from bcn_keras.inference.calibration import HeldOut, fit_temperature
from bcn_keras.models import solvers
from bcn_keras.models.solvers import Linear, Savepoint
from bcn_keras.ops.class_weights import log_prior
from bcn_keras.training.probe.design import Design, Loaded, Parts, weighted
from bcn_keras.training.recipe.grid import prior_corrections
from bcn_keras.training.recipe.objective import Objective
from bcn_keras.training.recipe.recipe import MAX_ROWS, Candidate, Probe, Recipe, Ridge

SAMPLED_PER_CLASS = 10  # Where a search must leave pictures out, it keeps this many of a class.

FoldRows = tuple[np.ndarray, np.ndarray]  # The rows to train on, and to test.


class Names(NamedTuple):
    """Unit vectors of the pictures, (rows, d), and of the classes' names, (classes, d)."""

    pictures: np.ndarray
    classes: np.ndarray


@dataclasses.dataclass(frozen=True)
class Examples:
    """Labelled rows of a design, in folds.

    Attributes:
        counts: Training pictures per class.
        rows: Those that are searched on: all, or a sample of a large set.
        loaded: Their part of the design.
        names: Where the backbone reads text.
        savepoints: A folder for the state of the fits on all the rows of a large set.
        views: How many of the last rows are other views of pictures. They are never tested.
    """

    design: Design
    labels: np.ndarray
    folds: np.ndarray
    counts: np.ndarray
    rows: np.ndarray
    loaded: Loaded
    names: Names | None
    savepoints: Path | None = None
    views: int = 0

    @classmethod
    def load(
        cls,
        design: Design,
        labels: np.ndarray,
        folds: np.ndarray,
        counts: np.ndarray,
        names: Names | None,
        seed: int,
    ) -> Self:
        rows = class_sample(labels, MAX_ROWS, SAMPLED_PER_CLASS, seed)
        loaded = Loaded.of(design.load(rows, design.centres))
        return cls(design, labels, folds, counts, rows, loaded, names)

    @property
    def is_whole(self) -> bool:
        return len(self.rows) == len(self.labels)

    def take(self, rows: np.ndarray) -> "Examples":
        """Of a set that is loaded whole."""
        views = int(np.sum(rows >= len(self.labels) - self.views))
        return self._of(rows, self.loaded.take(rows), views)

    def with_views(self, rows: np.ndarray, parts: Parts) -> "Examples":
        """With `parts` as further rows, each in the fold of the one of `rows` that it shows."""
        own = self.loaded.parts
        loaded = Loaded.of({name: np.concatenate([own[name], parts[name]]) for name in own})
        return self._of(np.concatenate([self.rows, rows]), loaded, views=len(rows))

    def _of(self, rows: np.ndarray, loaded: Loaded, views: int) -> "Examples":
        names = self.names._replace(pictures=self.names.pictures[rows]) if self.names else None
        kept = self.labels[rows], self.folds[rows], self.counts, np.arange(len(rows))
        return Examples(self.design, *kept, loaded, names, views=views)

    def pairs(self, recipe: Recipe, halved: bool = False) -> list[FoldRows]:
        """`fold_pairs` of the rows that are searched on."""
        labels, folds = self.labels[self.rows], self.folds[self.rows]
        pairs = fold_pairs(labels, folds, halved, recipe.relies_on_names)
        return [(train, test[test < len(labels) - self.views]) for train, test in pairs]

    def cosines(
        self, rows: np.ndarray, classes: np.ndarray | slice = slice(None)
    ) -> np.ndarray | float:
        return self.names.pictures[rows] @ self.names.classes[classes].T if self.names else 0.0


class Mix(NamedTuple):
    """logits = logit_scale · scores + names_weight · cosines − correction · log prior."""

    logit_scale: float
    names_weight: float = 0.0
    correction: float = 0.0

    def logits(
        self, scores: np.ndarray, cosines: np.ndarray | float, counts: np.ndarray
    ) -> np.ndarray:
        known = self.names_weight * cosines - self.correction * log_prior(counts)
        return (self.logit_scale * scores + known).astype(np.float32)


class Trial(NamedTuple):
    """A candidate's held-out logits, and each picture's squared error once they are calibrated.

    The mean of those is the Brier score. It follows accuracy closely, and on a few hundred
    pictures is much less noisy.
    """

    candidate: Candidate
    mix: Mix
    held_out: HeldOut
    errors: np.ndarray

    @property
    def brier_score(self) -> float:
        return float(self.held_out.weights @ self.errors)

    @property
    def flags(self) -> dict[str, Any]:
        names = {"names_weight": self.mix.names_weight} if self.mix.names_weight else {}
        return self.candidate.flags | names | {"prior_correction": self.mix.correction}

    def summary(self) -> Flags:
        """For the run's record."""
        figures = {"accuracy": self.held_out.accuracy(), "brier_score": self.brier_score}
        return {"flags": self.flags} | figures


def cross_validate(recipe: Recipe, examples: Examples, halved: bool = False) -> list[Trial]:
    """A trial for each of the recipe's candidates, or none if no picture can be held out."""
    labels, classes = examples.labels[examples.rows], np.arange(len(examples.counts))
    if not examples.is_whole:  # The classes that the sample leaves out need no columns.
        classes, labels = np.unique(labels, return_inverse=True)
    if not (pairs := examples.pairs(recipe, halved)):
        return []
    tested = np.concatenate([test for _, test in pairs])
    cosines = examples.cosines(examples.rows[tested], classes)
    counts = examples.counts[classes]

    trials = []
    alike = itertools.groupby(recipe.candidates, lambda c: (c.shares, type(c.probe)))
    with progress("Trying heads", len(recipe.candidates), "heads") as bar:
        for _, same in alike:
            group = list(same)
            by_fold = for_each_fold(_tester(group, examples.loaded, labels, len(classes)), pairs)
            for candidate, *parts in zip(group, *by_fold, strict=True):
                scores = balanced(np.concatenate(parts), labels, tested)
                trials.append(mixed_trial(recipe, candidate, scores, cosines, counts))
            bar.update(len(group))
    return trials


def _tester(
    alike: Sequence[Candidate], loaded: Loaded, labels: np.ndarray, num_classes: int
) -> Callable[[FoldRows], list[np.ndarray]]:
    """It fits the candidates on a fold's training rows, and gives their scores for its others."""
    shares, probes = alike[0].shares, [each.probe for each in alike]
    is_dual = isinstance(probes[0], Ridge) and loaded.is_wide(shares)  # Then it is the faster.
    rows = loaded.kernel(shares) if is_dual else loaded.coordinates(shares)

    def primal(pair: FoldRows) -> list[np.ndarray]:
        train, test = pair
        return [fit(rows[test]) for fit in _fit(probes, [rows[train]], labels[train], num_classes)]

    def dual(pair: FoldRows) -> list[np.ndarray]:
        train, test = pair
        kernel, products = rows[np.ix_(train, train)], rows[np.ix_(test, train)].astype(np.float32)
        targets = labels[train, None] == np.arange(num_classes)
        weights = picture_weights(labels[train], balanced=True)
        return [solvers.kernel_ridge(kernel, targets, weights, x.l2)(products) for x in probes]

    return dual if is_dual else primal


def for_each_fold(work: Callable[[FoldRows], Result], pairs: Sequence[FoldRows]) -> list[Result]:
    """Side by side. Within one small fit, BLAS's threads would mostly spin."""
    with threadpool_limits(max(cores() // len(pairs), 1), "blas"):
        return list(in_parallel(work, pairs))


def choose(trials: Sequence[Trial]) -> int:
    """The place of the best, or of a simpler head that ties with it."""
    costs = [len(each.candidate.head.maps()) for each in trials]
    return simplest_of_the_best([each.errors for each in trials], costs, trials[0].held_out.weights)


def simplest_of_the_best(
    errors: Sequence[np.ndarray], costs: Sequence[float], weights: np.ndarray
) -> int:
    """The cheapest model that the best does not clearly beat (Breiman's one-standard-error rule).

    Args:
        errors: Each model's loss on each picture.
        costs: Each model's. Among equal costs the lower loss wins.
        weights: Each picture's. They sum to one.
    """
    means = [weights @ each for each in errors]
    best = errors[int(np.argmin(means))]
    tied = [i for i, each in enumerate(errors) if not is_clearly_better(best, each, weights)]
    return min(tied, key=lambda i: (costs[i], means[i]))


def is_clearly_better(
    errors: np.ndarray, rival: np.ndarray, weights: np.ndarray, lead: float = 1.0
) -> bool:
    """Whether the mean of `errors` is below the rival's by more than `lead` standard errors."""
    mean, standard_error = gain(errors, rival, weights)
    return mean > lead * standard_error + 1e-6


def gain(errors: np.ndarray, rival: np.ndarray, weights: np.ndarray) -> tuple[float, float]:
    """How far the mean of `errors` is below the rival's, and the standard error of that."""
    gains = rival - errors
    mean = float(weights @ gains)
    return mean, float(np.linalg.norm(weights * (gains - mean)))


def confirm(candidate: Candidate, recipe: Recipe, examples: Examples) -> Trial:
    """Tries a candidate from a sample again, with all the classes and most pictures."""
    train, test = fold_pairs(examples.labels, examples.folds)[0]
    test = np.sort(np.random.default_rng(recipe.seed).permutation(test)[:MAX_ROWS])
    fit = _fit_streamed(candidate, examples, train, [examples.design])
    fit = examples.design.at_rank(fit, candidate.shares, candidate.rank)
    scores = np.concatenate([fit(b) for b in examples.design.blocks(test, candidate.shares)])
    held_out = balanced(scores, examples.labels, test)
    cosines = examples.cosines(test)
    return mixed_trial(recipe, candidate, held_out, cosines, examples.counts)


def estimate(winner: Trial, recipe: Recipe, examples: Examples) -> HeldOut:
    """Calibrated logits for the winner's held-out rows, by nested cross-validation.

    The whole search runs again without each fold, and its choice, cut to the stored rank, answers
    that fold. So the luck of the winner plays no part. It is for a set that was searched whole.
    """
    logits, pairs = [], examples.pairs(recipe)
    for train, test in progress("Estimating the accuracy", len(pairs), "folds", iterable=pairs):
        with showing_progress(False):
            trials = cross_validate(recipe, rest := examples.take(train)) or [winner]
        candidate, mix, held_out, _ = trials[choose(trials)]
        fit = examples.design.at_rank(solve(candidate, rest), candidate.shares, candidate.rank)
        scores = fit(weighted(examples.take(test).loaded.parts, candidate.shares))
        mixed = mix.logits(scores, examples.cosines(test), examples.counts)
        logits.append(mixed / fit_temperature(held_out))
    return winner.held_out._replace(logits=np.concatenate(logits))


def retested(trial: Trial, recipe: Recipe, examples: Examples) -> HeldOut | None:
    """Gives a trial's logits on other folds, those of `examples`. Nothing is chosen again."""
    candidate, shares = trial.candidate, trial.candidate.shares
    pairs = fold_pairs(examples.labels, examples.folds, tests_all=recipe.relies_on_names)
    logits, tested = [], []
    for train, test in pairs:
        if examples.is_whole:
            fit = solve(candidate, examples.take(train))
            blocks: Iterable[np.ndarray] = [weighted(examples.take(test).loaded.parts, shares)]
        else:
            test = test[random_rows(len(test), MAX_ROWS // FOLDS, recipe.seed)]
            fit = _fit_streamed(candidate, examples, train, [examples.design])
            blocks = examples.design.blocks(test, shares)
        fit = examples.design.at_rank(fit, shares, candidate.rank)
        scores = np.concatenate([fit(block) for block in blocks])
        logits.append(trial.mix.logits(scores, examples.cosines(test), examples.counts))
        tested.append(test)
    if not tested:
        return None
    rows = np.concatenate(tested)
    weights = picture_weights(examples.labels[rows], recipe.is_balanced)
    return HeldOut(np.concatenate(logits), examples.labels[rows], weights, rows)


def errors_after_doubling(trial: Trial, recipe: Recipe, examples: Examples) -> float:
    """The share of its errors that twice the pictures would leave: as much as the last doubling."""
    with showing_progress(False):
        alone = dataclasses.replace(recipe, candidates=(trial.candidate,))
        [half] = cross_validate(alone, examples, halved=True)
    # The Brier score falls by about as much as the share of errors does, and far less noisily.
    errors = max(1 - trial.held_out.accuracy(), trial.brier_score / 2, 1e-6)
    return errors / (errors + max(half.brier_score - trial.brier_score, 0))


def solve(candidate: Candidate, examples: Examples, other_views: Sequence[Design] = ()) -> Linear:
    """The candidate on every view of every picture, as weights on the design's columns."""
    views, rows = [examples.design, *other_views], np.arange(len(examples.labels))
    # The penalty weighs against a sum over the rows, so it grows with them.
    probe = dataclasses.replace(candidate.probe, l2=len(views) * candidate.probe.l2)
    if not examples.is_whole:
        return _fit_streamed(candidate._replace(probe=probe), examples, rows, views)
    shares, loaded = candidate.shares, examples.loaded
    if other_views:
        parts = [loaded.parts, *(view.load(rows, shares) for view in other_views)]
        loaded = Loaded.of({name: np.concatenate([p[name] for p in parts]) for name in shares})
    design = loaded.coordinates(shares)
    labels = np.tile(examples.labels, len(views))
    [fit] = _fit([probe], [design], labels, len(examples.counts))
    return Linear(loaded.design_weights(shares, design, fit.weights), fit.bias)


def fold_pairs(
    labels: np.ndarray, folds: np.ndarray, halved: bool = False, tests_all: bool = False
) -> list[FoldRows]:
    """The rows to train on and to test.

    `halved` trains on half of each class, from as few folds as hold that many. A class that lies
    wholly in one fold is not tested, unless it `tests_all`.
    """
    pairs = []
    for fold in np.unique(folds[folds != NO_FOLD]):
        train = np.flatnonzero(folds != fold)
        if halved and len(train):
            train = train[np.argsort((folds[train] - fold) % FOLDS, kind="stable")]
            halves = [rows[: (len(rows) + 1) // 2] for rows in rows_by_class(labels[train])]
            train = train[np.concatenate(halves)]
        test = np.flatnonzero((folds == fold) & (np.isin(labels, labels[train]) | tests_all))
        if len(test) and len(train):
            pairs.append((train, test))
    return pairs


def class_sample(labels: np.ndarray, limit: int, per_class: int, seed: int) -> np.ndarray:
    """At most `limit` rows. Classes are thinned as far as `per_class`, and then left out."""
    classes, rng = rows_by_class(labels), np.random.default_rng(seed)
    sizes = np.array([len(rows) for rows in classes])
    if sizes.sum() <= limit:
        return np.arange(len(labels))
    caps = (cap for cap in range(per_class, limit) if np.minimum(sizes, cap).sum() <= limit)
    cap = max(caps, default=per_class)
    thinned = [rng.permutation(classes[i])[:cap] for i in rng.permutation(len(classes))]
    return np.sort(np.concatenate(thinned)[:limit])


def mixed_trial(
    recipe: Recipe,
    candidate: Candidate,
    scores: HeldOut,
    cosines: np.ndarray | float,
    counts: np.ndarray,
) -> Trial:
    """The candidate at its best weight of the names, and then at its best prior correction."""
    # Least squares gives no logits until its scores are scaled.
    start = Mix(1 / fit_temperature(scores) if isinstance(candidate.probe, Ridge) else 1.0)
    if not recipe.is_balanced:  # By the counts, since a sample's own frequencies are flatter.
        weights = scores.weights * counts[scores.labels]
        scores = scores._replace(weights=weights / weights.sum())

    def trial(mix: Mix) -> Trial:
        held_out = scores._replace(logits=mix.logits(scores.logits, cosines, counts))
        return Trial(candidate, mix, held_out, held_out.squared_errors())

    first, *others = sorted(prior_corrections(recipe), key=abs)
    named = [
        trial(start._replace(names_weight=w, correction=first)) for w in candidate.names_weights
    ]
    # Names that do not clearly help are left out: they may be codes, or wrong. But where some
    # classes have nothing else, they stay unless they clearly harm.
    costs = [(each.mix.names_weight > 0) != recipe.relies_on_names for each in named]
    best = named[simplest_of_the_best([each.errors for each in named], costs, scores.weights)]
    corrected = [trial(best.mix._replace(correction=correction)) for correction in others]
    return min([best, *corrected], key=lambda each: each.brier_score)


def _fit(
    probes: Sequence[Probe],
    blocks: Iterable[np.ndarray],
    labels: np.ndarray,
    num_classes: int,
    savepoint: Savepoint | None = None,
) -> list[Linear]:
    """Solves probes of one kind on one design matrix, sharing what work they can."""
    if isinstance(probes[0], Ridge):
        return solvers.ridge(blocks, labels, num_classes, [each.l2 for each in probes], savepoint)
    counts = np.bincount(labels, minlength=num_classes)
    problems = [(softmax_loss(each.objective, counts), each.l2) for each in probes]
    return solvers.softmax(np.concatenate(list(blocks)), labels, problems, savepoint)


def softmax_loss(objective: Objective, counts: np.ndarray) -> solvers.SoftmaxLoss:
    """The gradient stages' `BatchLoss` in NumPy. A test holds both to one value and gradient."""
    offsets, bcn = log_prior(counts) * (objective.loss.LOG_PRIOR or 0), objective.bcn
    confusion = bcn.strength * bcn.weights(counts) ** 2 if bcn else np.zeros(len(counts))
    return solvers.SoftmaxLoss(offsets.astype(np.float32), confusion.astype(np.float32))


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

    return _fit([candidate.probe], blocks(), labels, len(examples.counts), savepoint)[0]


def balanced(scores: np.ndarray, labels: np.ndarray, rows: np.ndarray) -> HeldOut:
    return HeldOut(scores, labels[rows], picture_weights(labels[rows], balanced=True), rows)
