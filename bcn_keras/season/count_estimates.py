"""From a model's scores and a random sample's labels to each class's count. Arrays in and out.

The scores are right for the mix of classes that they were calibrated on, and a season has another.
So the sample refits them, by Bayesian logistic regression on the log scores. Each class gets a
shift of its own, beside those that its share of the training pictures and of the season suggest.
A count is the sum of the refitted scores, and its interval comes from draws of the fit.
"""

from typing import NamedTuple, Self

import numpy as np
import scipy.linalg
import scipy.optimize
import scipy.special

UNLABELLED = -1
DRAWS, QUANTILES = 400, (0.05, 0.95)
# The fit shifts each class as a whole, which is too simple. So its draws lie too close together.
STRETCH = 1.15
POWERS = 10  # Draws with nearly the same weights of the log scores share them, which saves work.
SCORES_AT_ONCE = 2**22
LEAST_SCORE = 0.001  # In all, for the classes that the model rules out or lacks.
# The prior's mean and deviation for each weight.
PRIOR = {
    "log score": (1.1, 0.2),  # The final model is a little better than its folds.
    "log share in training": (0.0, 0.3),
    "log share in the part": (0.5, 0.4),
}
# The deviations of a class's own shifts. The sample says how likely each of the first is.
SHIFTS, SHIFT_IN_PART = (0.5, 1.0, 1.5), 0.8
PLAUSIBLE = 3  # Of the model's classes, for a row that the person could not tell.
TOUCHED = 0.01  # A class that the sample's scores give less in all keeps its prior.


class Season(NamedTuple):
    """A row for each thing to count.

    Attributes:
        classes: The model's best few, from the first down.
        scores: Their probabilities.
        labels: A person's, or `UNLABELLED`.
        weights: How many rows each one of the sample stands for, and 0 for the others. One of the
            sample that has no label is one that the person could not tell.
        parts: The number of the site or period that it is counted in.
        trained_on: Each class's training pictures. It lists those that only a person has named too.
        num_parts: How many parts there are, with any that have no row.
    """

    classes: np.ndarray
    scores: np.ndarray
    labels: np.ndarray
    weights: np.ndarray
    parts: np.ndarray
    trained_on: np.ndarray
    num_parts: int

    def totals(
        self, rows: np.ndarray, classes: np.ndarray, weights: np.ndarray | float
    ) -> np.ndarray:
        """(parts, classes): the sum of the `weights` of those rows, under their `classes`."""
        totals = np.zeros((self.num_parts, len(self.trained_on)))
        np.add.at(totals, (self.parts[rows, None], classes), weights)
        return totals

    def log_scores(self, rows: np.ndarray) -> np.ndarray:
        """For every class. Those past the best few share what is left."""
        left = (1 - self.scores[rows].sum(axis=1, keepdims=True)).clip(0) + LEAST_SCORE
        dense = np.zeros((len(rows), len(self.trained_on)))
        np.put_along_axis(dense, self.classes[rows], self.scores[rows], axis=1)
        return np.log(dense + left / dense.shape[1])


class CountEstimates(NamedTuple):
    """Each is (parts, classes). About nine in ten true counts lie from `low` to `high`."""

    predicted: np.ndarray
    count: np.ndarray  # type: ignore[assignment]
    low: np.ndarray | None = None
    high: np.ndarray | None = None


def tallied(season: Season) -> tuple[CountEstimates, CountEstimates]:
    """Counts the model's answers, or a person's where there is one. In all, and by part."""
    every, firsts = np.arange(len(season.parts)), season.classes[:, :1]
    labels = np.where(season.labels[:, None] == UNLABELLED, firsts, season.labels[:, None])
    predicted, count = (season.totals(every, x, 1).astype(int) for x in (firsts, labels))
    in_all = CountEstimates(predicted.sum(axis=0, keepdims=True), count.sum(axis=0, keepdims=True))
    return in_all, CountEstimates(predicted, count)


def estimated(season: Season) -> tuple[CountEstimates, CountEstimates]:
    """In all, and by part. A labelled row counts under its label."""
    rng, is_open = np.random.default_rng(0), season.labels == UNLABELLED
    known = season.totals(np.flatnonzero(~is_open), season.labels[~is_open, None], 1)
    shares = _log_shares(season)
    rows = np.flatnonzero(season.weights * ~is_open)
    features = np.dstack([season.log_scores(rows), shares[season.parts[rows]]])
    sample = _Sample(features, season.labels[rows], season.weights[rows])
    means, deviations = np.array([*PRIOR.values()]).T
    fits = [sample.posterior(means, deviations, shift, rng) for shift in SHIFTS]
    chances = scipy.special.softmax([each.log_evidence for each in fits])
    best, sizes = chances @ [each.best for each in fits], rng.multinomial(DRAWS, chances)
    drawn = np.concatenate([each.draws[:size] for each, size in zip(fits, sizes, strict=True)])
    drawn = drawn[drawn[:, 0].argsort()]

    total, counts, bounds = np.zeros((DRAWS, 1), int), [], []
    doubt = _Doubt.of(season)
    for part, labelled in enumerate(known):
        powers, weights, shifts = np.split(drawn, [1, len(PRIOR)], axis=1)
        shifts = shifts + weights @ shares[part].T
        if len(known) > 1:
            shifts += sample.shifts_of(season.parts[rows] == part, best, rng)
        own = np.flatnonzero(is_open & (season.parts == part))
        draws = labelled + _drawn_counts(season, own, powers, shifts, rng)
        total = total + draws
        counts.append(_rounded(draws.mean(axis=0), len(own) + int(labelled.sum())))
        bounds.append(_widened(_bounds(draws), counts[-1], labelled, season, own, doubt))
    in_all, by_part = tallied(season)
    count, open_rows = np.sum(counts, axis=0), np.flatnonzero(is_open)
    of_all = _widened(_bounds(total), count, known.sum(axis=0), season, open_rows, doubt)[:, None]
    return (
        _counts(in_all.predicted, count[None], of_all),
        _counts(by_part.predicted, np.array(counts), np.stack(bounds, axis=1)),
    )


class _Doubt(NamedTuple):
    """What the rows that the person could not tell, and those that they stand for, may be.

    Attributes:
        fewer: For each class, the share of its count that may be such rows, and of another class.
        more: For each class, the share of all open rows that may be such rows, and of this class.
    """

    fewer: np.ndarray
    more: np.ndarray

    @classmethod
    def of(cls, season: Season) -> Self:
        """Takes each such row to be of any of the model's first few classes for it."""
        is_open = season.labels == UNLABELLED
        rows, open_rows = np.flatnonzero(season.weights * is_open), np.flatnonzero(is_open)
        classes, scores, weights = season.classes[rows], season.scores[rows], season.weights[rows]
        expected = season.totals(rows, classes, weights[:, None] * scores).sum(axis=0)
        whole = season.totals(open_rows, season.classes[open_rows], season.scores[open_rows])
        unexpected = weights[:, None] * (1 - scores[:, :PLAUSIBLE])
        possible = season.totals(rows, classes[:, :PLAUSIBLE], unexpected).sum(axis=0)
        return cls(expected / whole.sum(axis=0).clip(1), possible / max(len(open_rows), 1))


def _widened(
    bounds: np.ndarray,
    count: np.ndarray,
    labelled: np.ndarray,
    season: Season,
    rows: np.ndarray,
    doubt: _Doubt,
) -> np.ndarray:
    """Widens a part's bounds for what the fit cannot rule out, since its odds are never zero.

    Args:
        bounds: (2, classes): the fit's.
        count: Of each class, by the fit.
        labelled: How many of each class a person has seen in the part.
        season: The whole season.
        rows: Those of the part that have no label.
        doubt: What the person could not tell.
    """
    low, high = bounds
    # A class that nobody has seen there may be absent, however much the model sees of it.
    low = np.where(labelled > 0, low, 0)
    # If every such class is, the others have its rows. Good and Turing's estimate of what a sample
    # has missed is the share of the classes that it met once.
    if len(rows) and np.sum(labelled == 1) <= 1:
        is_present = labelled > 0 if labelled.any() else count == count.max()
        blocks = np.array_split(rows, 1 + len(rows) * len(count) // SCORES_AT_ONCE)
        logs = (np.where(is_present, season.log_scores(block), -np.inf) for block in blocks)
        inherited = sum(scipy.special.softmax(block, axis=1).sum(axis=0) for block in logs)
        high = np.maximum(
            high, np.minimum(labelled + np.rint(inherited), high + count @ ~is_present)
        )
    low = np.maximum(np.floor(low - doubt.fewer * count), labelled)
    high = np.minimum(np.ceil(high + doubt.more * len(rows)), labelled + len(rows))
    return np.array([low, high], int)


class _Posterior(NamedTuple):
    """The likeliest fit, draws from around it, and how well the prior has foretold the labels."""

    best: np.ndarray
    draws: np.ndarray
    log_evidence: float


class _Sample(NamedTuple):
    """`features` are (rows, classes, weights). A fit is the weights, then each class's shift."""

    features: np.ndarray
    labels: np.ndarray
    weights: np.ndarray

    def logits(self, fit: np.ndarray) -> np.ndarray:
        weights, shifts = np.split(fit, [self.features.shape[2]])
        return self.features @ weights + shifts

    def posterior(
        self, means: np.ndarray, deviations: np.ndarray, shift: float, rng: np.random.Generator
    ) -> _Posterior:
        """As a normal distribution, by Laplace's approximation."""
        rows, classes, _ = self.features.shape
        centre = np.append(means, np.zeros(classes))
        spread = np.append(deviations, np.full(classes, shift))
        # Unequal weights make the sample worth fewer rows.
        worth = self.weights * self.weights.sum() / (self.weights @ self.weights or 1)

        def loss(standard: np.ndarray) -> tuple[float, np.ndarray]:
            logs = scipy.special.log_softmax(self.logits(centre + spread * standard), axis=1)
            errors = np.exp(logs)
            errors[np.arange(rows), self.labels] -= 1
            errors *= worth[:, None]
            slope = np.append(np.tensordot(errors, self.features), errors.sum(axis=0))
            value = standard @ standard / 2 - worth @ logs[np.arange(rows), self.labels]
            return value, standard + spread * slope

        found = scipy.optimize.minimize(loss, 0 * centre, jac=True, method="L-BFGS-B")
        best, noise = centre + spread * found.x, rng.normal(size=(len(centre), DRAWS))
        touched, curvature = self._curvature(best, worth)
        precision = np.eye(len(touched)) + curvature * np.outer(spread[touched], spread[touched])
        root = scipy.linalg.cholesky(precision)
        noise[touched] = scipy.linalg.solve_triangular(root, noise[touched])
        return _Posterior(best, best + spread * noise.T, -found.fun - np.log(root.diagonal()).sum())

    def shifts_of(self, rows: np.ndarray, fit: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Draws of how one part departs from the `fit` of all."""
        own = _Sample(self.logits(fit)[rows, :, None], self.labels[rows], self.weights[rows])
        return own.posterior(np.ones(1), np.zeros(1), SHIFT_IN_PART, rng).draws[:, 1:]

    def _curvature(self, fit: np.ndarray, worth: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The places of the `fit` that the sample bears on, and the loss's Hessian in those."""
        scores = scipy.special.softmax(self.logits(fit), axis=1)
        masses, width = worth[:, None] * scores, self.features.shape[2]
        touched = np.flatnonzero(masses.sum(axis=0) > TOUCHED)
        centred = self.features - np.einsum("rc,rcw->rw", scores, self.features)[:, None]
        weighted = masses[:, :, None] * centred
        mixed, masses = weighted.sum(axis=0)[touched], masses[:, touched]
        of_shifts = np.diag(masses.sum(axis=0)) - masses.T @ scores[:, touched]
        of_weights = np.tensordot(weighted, centred, ([0, 1], [0, 1]))
        places = np.append(np.arange(width), width + touched)
        return places, np.block([[of_weights, mixed.T], [mixed, of_shifts]])


def _log_shares(season: Season) -> np.ndarray:
    """(parts, classes, 2): of the training pictures, and of the part's scores."""
    scores = season.totals(np.arange(len(season.parts)), season.classes, season.scores)
    return np.log(np.dstack(np.broadcast_arrays(season.trained_on, scores)) + 0.5)


def _drawn_counts(
    season: Season,
    rows: np.ndarray,
    powers: np.ndarray,
    shifts: np.ndarray,
    rng: np.random.Generator,
) -> np.ndarray:
    """(draws, classes): how many of the `rows` are of each class, under each draw of the fit."""
    odds = scipy.special.softmax(shifts, axis=1)
    means, squares = np.zeros_like(odds), np.zeros_like(odds)
    for block in np.array_split(rows, 1 + len(rows) * odds.shape[1] // SCORES_AT_ONCE):
        logs = season.log_scores(block)
        for draws in np.split(np.arange(DRAWS), POWERS):
            scores = np.exp(powers[draws].mean() * logs)
            scales = 1 / (odds[draws] @ scores.T)
            means[draws] += odds[draws] * (scales @ scores)
            squares[draws] += odds[draws] ** 2 * (scales**2 @ scores**2)
    # Each row is one class or another: a binomial with the mean and the variance of their sum.
    trials = np.maximum(np.rint(means**2 / squares.clip(1e-30)), np.ceil(means - 1e-9)).clip(1)
    return rng.binomial(trials.astype(int), (means / trials).clip(0, 1))


def _bounds(draws: np.ndarray) -> np.ndarray:
    """A whole number is inside if its middle is. Plain quantiles would hold far more than asked."""
    mean = draws.mean(axis=0)
    draws = mean + STRETCH * (draws - mean)
    spread = (
        draws + np.linspace(-0.5, 0.5, DRAWS)[np.random.default_rng(0).permutation(DRAWS), None]
    )
    low, high = np.quantile(spread, QUANTILES, axis=0)
    return np.array([np.ceil(low), np.floor(high)], int)


def _counts(predicted: np.ndarray, count: np.ndarray, bounds: np.ndarray) -> CountEstimates:
    low, high = bounds
    return CountEstimates(predicted, count, np.minimum(low, count), np.maximum(high, count))


def _rounded(means: np.ndarray, total: int) -> np.ndarray:
    """Whole numbers with that sum. The largest remainders go up."""
    exact = means * total / (means.sum() or 1)
    whole = exact.astype(int)
    whole[np.argsort(whole - exact, kind="stable")[: total - whole.sum()]] += 1
    return whole
