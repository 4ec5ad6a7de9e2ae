"""Estimates each class's count from a model's scores and the labels of a random sample.

The scores are right for the mix of classes that they were calibrated on, and a season has another.
So the sample refits them, by Bayesian logistic regression on the log scores. Each class gets a
shift of its own, beside those that its share of the training pictures and of the season suggest.
A count is the sum of the refitted scores, and its interval comes from draws of the fit.

A *fit* is a vector of the regression's parameters: a coefficient for each feature in
`COEFFICIENT_PRIORS`, and then a shift for each class. The module works on arrays alone.
"""

from collections.abc import Iterator
from typing import NamedTuple, Self

import numpy as np
import scipy.linalg
import scipy.optimize
import scipy.special

UNLABELLED = -1
NUM_DRAWS = 400
INTERVAL_QUANTILES = (0.05, 0.95)
# The fit shifts each class as a whole, which is too simple. So its draws lie too close together.
INTERVAL_STRETCH = 1.15
# Draws with nearly the same coefficient of the log score share their mean one, which saves work.
NUM_DRAW_GROUPS = 10
MAX_SCORES_AT_ONCE = 2**22
MIN_LEFTOVER_SCORE = 0.001  # The classes that the model rules out or lacks share at least this.
# The mean and the standard deviation of the prior for each feature's coefficient.
COEFFICIENT_PRIORS = {
    "log score": (1.1, 0.2),  # The final model is a little better than its folds.
    "log share in training": (0.0, 0.3),
    "log share in the part": (0.5, 0.4),
}
# Candidates for the prior's deviation of a class's shift. The sample says how likely each is.
SHIFT_DEVIATIONS = (0.5, 1.0, 1.5)
PART_SHIFT_DEVIATION = 0.8  # The prior's deviation of a class's further shift in one part.
# A row that the person could not tell may be of any of the model's first so many classes.
NUM_PLAUSIBLE_CLASSES = 3
MIN_CLASS_MASS = 0.01  # A class whose scores over the sample sum to less keeps its prior spread.


class Season(NamedTuple):
    """A season as arrays, with a row for each thing to count.

    Attributes:
        classes: (rows, k): the model's best few classes, from the first down.
        scores: (rows, k): their probabilities.
        labels: Each row's class as a person has given it, or `UNLABELLED`.
        weights: How many rows each row of the sample stands for, and 0 for the others. A row of the
            sample that has no label is one that the person could not tell.
        parts: The index of the site or period that each row is counted in.
        trained_on: The number of each class's training pictures. It lists the classes that only a
            person has named too.
        num_parts: How many parts there are, with any that have no row.
    """

    classes: np.ndarray
    scores: np.ndarray
    labels: np.ndarray
    weights: np.ndarray
    parts: np.ndarray
    trained_on: np.ndarray
    num_parts: int

    @property
    def num_classes(self) -> int:
        """The number of classes, with those that only a person has named."""
        return len(self.trained_on)

    @property
    def is_unlabelled(self) -> np.ndarray:
        """A mask of the rows that have no label from a person."""
        return self.labels == UNLABELLED

    def totals(
        self, rows: np.ndarray, classes: np.ndarray, weights: np.ndarray | float
    ) -> np.ndarray:
        """Sums weights by part and class, into an array of (parts, classes).

        Args:
            rows: The indices of the rows to sum.
            classes: (rows, k): the classes that each of those rows adds to.
            weights: What it adds to each of them, as (rows, k) or as one number for all.
        """
        totals = np.zeros((self.num_parts, self.num_classes))
        np.add.at(totals, (self.parts[rows, None], classes), weights)
        return totals

    def log_scores(self, rows: np.ndarray) -> np.ndarray:
        """Returns the log score of every class for some rows, as (rows, classes).

        The probability that the best few classes leave over is shared evenly among all.
        """
        leftover = (1 - self.scores[rows].sum(axis=1, keepdims=True)).clip(0) + MIN_LEFTOVER_SCORE
        dense = np.zeros((len(rows), self.num_classes))
        np.put_along_axis(dense, self.classes[rows], self.scores[rows], axis=1)
        return np.log(dense + leftover / self.num_classes)

    def log_score_blocks(self, rows: np.ndarray) -> Iterator[np.ndarray]:
        """Yields the `log_scores` of some rows in blocks that are small enough to hold."""
        num_blocks = 1 + len(rows) * self.num_classes // MAX_SCORES_AT_ONCE
        for block in np.array_split(rows, num_blocks):
            yield self.log_scores(block)


class CountEstimates(NamedTuple):
    """Counts as arrays of (parts, classes).

    Attributes:
        predicted: How often the model gave each class as its answer.
        count: The best estimate, which takes a person's labels into account.
        low: The interval's lower end, or `None` without an audit.
        high: Its upper end. About nine in ten true counts lie from `low` to `high`.
    """

    predicted: np.ndarray
    count: np.ndarray  # type: ignore[assignment]
    low: np.ndarray | None = None
    high: np.ndarray | None = None


def tally_counts(season: Season) -> tuple[CountEstimates, CountEstimates]:
    """Counts the model's answers, or a person's label where there is one.

    Returns:
        The counts of the whole season as one part, and the counts by part. Neither has intervals.
    """
    all_rows = np.arange(len(season.parts))
    best_classes = season.classes[:, :1]
    labels = np.where(season.is_unlabelled[:, None], best_classes, season.labels[:, None])
    predicted = season.totals(all_rows, best_classes, 1).astype(int)
    count = season.totals(all_rows, labels, 1).astype(int)
    overall = CountEstimates(predicted.sum(axis=0, keepdims=True), count.sum(axis=0, keepdims=True))
    return overall, CountEstimates(predicted, count)


def estimate_counts(season: Season) -> tuple[CountEstimates, CountEstimates]:
    """Estimates the counts and their intervals from the scores, once the sample has refitted them.

    A labelled row counts under its label.

    Returns:
        The counts of the whole season as one part, and the counts by part.
    """
    rng = np.random.default_rng(0)
    is_unlabelled = season.is_unlabelled
    labelled_rows = np.flatnonzero(~is_unlabelled)
    labelled_counts = season.totals(labelled_rows, season.labels[labelled_rows, None], 1)

    # Refit the scores on the rows of the sample that the person could tell.
    log_shares = _log_shares(season)
    sample_rows = np.flatnonzero(season.weights * ~is_unlabelled)
    sample_parts = season.parts[sample_rows]
    features = np.dstack([season.log_scores(sample_rows), log_shares[sample_parts]])
    sample = _Sample(features, season.labels[sample_rows], season.weights[sample_rows])
    best_fit, drawn_fits = _fit_and_draw(sample, rng)
    score_powers, share_coefficients, class_shifts = np.split(
        drawn_fits, [1, len(COEFFICIENT_PRIORS)], axis=1
    )

    # Count each part under every draw of the fit.
    doubt = _Doubt.from_season(season)
    overall_draws = np.zeros((NUM_DRAWS, 1), int)
    part_counts, part_bounds = [], []
    for part, labelled in enumerate(labelled_counts):
        shifts = class_shifts + share_coefficients @ log_shares[part].T
        if season.num_parts > 1:
            shifts += sample.draw_part_shifts(sample_parts == part, best_fit, rng)
        unlabelled_rows = np.flatnonzero(is_unlabelled & (season.parts == part))
        draws = labelled + _draw_counts(season, unlabelled_rows, score_powers, shifts, rng)
        overall_draws = overall_draws + draws
        part_size = len(unlabelled_rows) + int(labelled.sum())
        count = _round_to_total(draws.mean(axis=0), part_size)
        part_counts.append(count)
        part_bounds.append(_interval(draws, count, labelled, season, unlabelled_rows, doubt))

    overall_count = np.sum(part_counts, axis=0)
    overall_bounds = _interval(
        overall_draws,
        overall_count,
        labelled=labelled_counts.sum(axis=0),
        season=season,
        unlabelled_rows=np.flatnonzero(is_unlabelled),
        doubt=doubt,
    )
    overall_tally, part_tally = tally_counts(season)
    return (
        _as_estimates(overall_tally.predicted, [overall_count], [overall_bounds]),
        _as_estimates(part_tally.predicted, part_counts, part_bounds),
    )


class _Posterior(NamedTuple):
    """The posterior of the fit under one prior.

    Attributes:
        best: The likeliest fit.
        draws: (draws, parameters): fits that are drawn from around it.
        log_evidence: How well the prior has foretold the labels.
    """

    best: np.ndarray
    draws: np.ndarray
    log_evidence: float


class _Sample(NamedTuple):
    """The labelled rows that the regression is fitted on.

    Attributes:
        features: (rows, classes, features): what the fit's coefficients multiply.
        labels: Each row's true class.
        weights: How many of the season's rows each stands for.
    """

    features: np.ndarray
    labels: np.ndarray
    weights: np.ndarray

    def logits(self, fit: np.ndarray) -> np.ndarray:
        """Returns the refitted logits, as (rows, classes)."""
        coefficients, shifts = np.split(fit, [self.features.shape[2]])
        return self.features @ coefficients + shifts

    def posterior(
        self,
        means: np.ndarray,
        deviations: np.ndarray,
        shift_deviation: float,
        rng: np.random.Generator,
    ) -> _Posterior:
        """Approximates the posterior of the fit by a normal distribution, with Laplace's method.

        Args:
            means: The prior's mean for each coefficient.
            deviations: Its standard deviation for each coefficient.
            shift_deviation: Its standard deviation for each class's shift, whose mean is 0.
            rng: The source of the draws.
        """
        num_rows, num_classes, _ = self.features.shape
        rows = np.arange(num_rows)
        prior_mean = np.append(means, np.zeros(num_classes))
        prior_scale = np.append(deviations, np.full(num_classes, shift_deviation))
        # Unequal weights make the sample worth fewer rows. These sum to its effective size.
        row_weights = self.weights * self.weights.sum() / (self.weights @ self.weights or 1)

        def loss_and_gradient(standardised: np.ndarray) -> tuple[float, np.ndarray]:
            """Evaluates the negative log posterior, in units where the prior is standard normal."""
            logits = self.logits(prior_mean + prior_scale * standardised)
            log_scores = scipy.special.log_softmax(logits, axis=1)
            errors = np.exp(log_scores)
            errors[rows, self.labels] -= 1
            errors *= row_weights[:, None]
            gradient = np.append(np.tensordot(errors, self.features), errors.sum(axis=0))
            loss = standardised @ standardised / 2 - row_weights @ log_scores[rows, self.labels]
            return loss, standardised + prior_scale * gradient

        start = np.zeros_like(prior_mean)
        optimum = scipy.optimize.minimize(loss_and_gradient, start, jac=True, method="L-BFGS-B")
        best = prior_mean + prior_scale * optimum.x

        # The parameters that the sample does not bear on keep the prior's spread.
        informed, likelihood_hessian = self._likelihood_hessian(best, row_weights)
        scales = np.outer(prior_scale[informed], prior_scale[informed])
        cholesky = scipy.linalg.cholesky(np.eye(len(informed)) + likelihood_hessian * scales)
        noise = rng.normal(size=(len(prior_mean), NUM_DRAWS))
        noise[informed] = scipy.linalg.solve_triangular(cholesky, noise[informed])
        return _Posterior(
            best=best,
            draws=best + prior_scale * noise.T,
            log_evidence=-optimum.fun - np.log(cholesky.diagonal()).sum(),
        )

    def draw_part_shifts(
        self, is_in_part: np.ndarray, fit: np.ndarray, rng: np.random.Generator
    ) -> np.ndarray:
        """Draws each class's shift in one part from the season's `fit`, as (draws, classes)."""
        # The only feature is the season's logit, whose coefficient the prior holds at 1.
        season_logits = self.logits(fit)[is_in_part, :, None]
        part_sample = _Sample(season_logits, self.labels[is_in_part], self.weights[is_in_part])
        posterior = part_sample.posterior(
            means=np.ones(1), deviations=np.zeros(1), shift_deviation=PART_SHIFT_DEVIATION, rng=rng
        )
        return posterior.draws[:, 1:]

    def _likelihood_hessian(
        self, fit: np.ndarray, row_weights: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Computes the Hessian of the negative log likelihood at `fit`.

        Returns:
            The indices of the parameters that the sample bears on, and the Hessian in those.
        """
        num_features = self.features.shape[2]
        scores = scipy.special.softmax(self.logits(fit), axis=1)
        masses = row_weights[:, None] * scores
        informed_classes = np.flatnonzero(masses.sum(axis=0) > MIN_CLASS_MASS)
        informed_masses = masses[:, informed_classes]
        centred = self.features - np.einsum("rc,rcf->rf", scores, self.features)[:, None]
        weighted = masses[:, :, None] * centred

        coefficient_block = np.tensordot(weighted, centred, ([0, 1], [0, 1]))
        cross_block = weighted.sum(axis=0)[informed_classes]
        shift_block = np.diag(informed_masses.sum(axis=0))
        shift_block -= informed_masses.T @ scores[:, informed_classes]
        indices = np.append(np.arange(num_features), num_features + informed_classes)
        return indices, np.block([[coefficient_block, cross_block.T], [cross_block, shift_block]])


def _log_shares(season: Season) -> np.ndarray:
    """Returns the features that tell how common each class is, as (parts, classes, 2).

    They are the logs of its number of training pictures and of the sum of its scores in the part.
    The softmax ignores a constant, so they serve as log shares.
    """
    summed_scores = season.totals(np.arange(len(season.parts)), season.classes, season.scores)
    return np.log(np.dstack(np.broadcast_arrays(season.trained_on, summed_scores)) + 0.5)


def _fit_and_draw(sample: _Sample, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Fits the sample under each of `SHIFT_DEVIATIONS`, and mixes the fits by their evidence.

    Returns:
        The best fit, and `NUM_DRAWS` drawn fits in rising order of their log score's coefficient.
    """
    means, deviations = np.array(list(COEFFICIENT_PRIORS.values())).T
    posteriors = [
        sample.posterior(means, deviations, shift_deviation, rng)
        for shift_deviation in SHIFT_DEVIATIONS
    ]
    chances = scipy.special.softmax([posterior.log_evidence for posterior in posteriors])
    best_fit = chances @ [posterior.best for posterior in posteriors]
    sizes = rng.multinomial(NUM_DRAWS, chances)
    drawn_fits = np.concatenate(
        [posterior.draws[:size] for posterior, size in zip(posteriors, sizes, strict=True)]
    )
    return best_fit, drawn_fits[drawn_fits[:, 0].argsort()]


def _draw_counts(
    season: Season,
    rows: np.ndarray,
    score_powers: np.ndarray,
    shifts: np.ndarray,
    rng: np.random.Generator,
) -> np.ndarray:
    """Draws how many of the `rows` are of each class under each drawn fit, as (draws, classes).

    Args:
        season: The whole season.
        rows: The indices of the rows to count.
        score_powers: (draws, 1): each draw's coefficient of the log score, in rising order.
        shifts: (draws, classes): what each draw adds to a class's logit.
        rng: The source of the draws.
    """
    odds = scipy.special.softmax(shifts, axis=1)
    # The sums over the rows of each class's refitted probability, and of its square.
    sums, sums_of_squares = np.zeros_like(odds), np.zeros_like(odds)
    for log_scores in season.log_score_blocks(rows):
        for group in np.split(np.arange(NUM_DRAWS), NUM_DRAW_GROUPS):
            scores = np.exp(score_powers[group].mean() * log_scores)
            normalisers = 1 / (odds[group] @ scores.T)
            sums[group] += odds[group] * (normalisers @ scores)
            sums_of_squares[group] += odds[group] ** 2 * (normalisers**2 @ scores**2)
    # A row is of a class or it is not. Draw from the binomial with their sum's mean and variance.
    matching_trials = np.rint(sums**2 / sums_of_squares.clip(1e-30))
    fewest_trials = np.ceil(sums - 1e-9)
    trials = np.maximum(matching_trials, fewest_trials).clip(1)
    return rng.binomial(trials.astype(int), (sums / trials).clip(0, 1))


def _round_to_total(means: np.ndarray, total: int) -> np.ndarray:
    """Scales and rounds `means` to whole numbers that sum to `total`, by largest remainder."""
    exact = means * total / (means.sum() or 1)
    whole = exact.astype(int)
    largest_remainders_first = np.argsort(whole - exact, kind="stable")
    whole[largest_remainders_first[: total - whole.sum()]] += 1
    return whole


class _Doubt(NamedTuple):
    """An allowance for the rows that the person could not tell, and those that they stand for.

    Attributes:
        fewer: For each class, the share of its count that may be such rows, and of another class.
        more: For each class, the share of all unlabelled rows that may be such rows, and of this
            class.
    """

    fewer: np.ndarray
    more: np.ndarray

    @classmethod
    def from_season(cls, season: Season) -> Self:
        """Takes each such row to be of any of the model's first few classes for it."""
        unlabelled_rows = np.flatnonzero(season.is_unlabelled)
        untold_rows = np.flatnonzero(season.weights * season.is_unlabelled)
        classes, scores = season.classes[untold_rows], season.scores[untold_rows]
        weights = season.weights[untold_rows, None]

        untold_mass = season.totals(untold_rows, classes, weights * scores).sum(axis=0)
        unlabelled_mass = season.totals(
            unlabelled_rows, season.classes[unlabelled_rows], season.scores[unlabelled_rows]
        ).sum(axis=0)

        plausible_classes = classes[:, :NUM_PLAUSIBLE_CLASSES]
        uncounted = weights * (1 - scores[:, :NUM_PLAUSIBLE_CLASSES])
        uncounted_mass = season.totals(untold_rows, plausible_classes, uncounted).sum(axis=0)
        return cls(
            fewer=untold_mass / unlabelled_mass.clip(1),
            more=uncounted_mass / max(len(unlabelled_rows), 1),
        )


def _interval(
    draws: np.ndarray,
    count: np.ndarray,
    labelled: np.ndarray,
    season: Season,
    unlabelled_rows: np.ndarray,
    doubt: _Doubt,
) -> np.ndarray:
    """Returns the low and high of each class's count in one part, as (2, classes).

    The draws give an interval. It is then widened for what they miss: the fit's odds are never
    zero, so it never finds a class absent, and it has not seen what the person could not tell.

    Args:
        draws: (draws, classes): the part's counts under each drawn fit.
        count: The best estimate of each class's count.
        labelled: How many of each class a person has seen in the part.
        season: The whole season.
        unlabelled_rows: The part's rows that have no label.
        doubt: The allowance for what the person could not tell.
    """
    low, high = _quantile_bounds(draws)
    num_unlabelled = len(unlabelled_rows)

    # A class that nobody has seen in the part may be absent, however much the model sees of it.
    is_seen = labelled > 0
    low = np.where(is_seen, low, 0)
    # If every such class is absent, the others have its rows. That is plausible where hardly a
    # class was met just once, which is Good and Turing's measure of what a sample has missed.
    if num_unlabelled and np.sum(labelled == 1) <= 1:
        is_present = is_seen if labelled.any() else count == count.max()
        inherited = _expected_counts_among(is_present, season, unlabelled_rows)
        count_of_absent = count @ ~is_present
        high = np.maximum(high, np.minimum(labelled + np.rint(inherited), high + count_of_absent))

    low = np.maximum(np.floor(low - doubt.fewer * count), labelled)
    high = np.minimum(np.ceil(high + doubt.more * num_unlabelled), labelled + num_unlabelled)
    return np.array([low, high], int)


def _quantile_bounds(draws: np.ndarray) -> np.ndarray:
    """Returns the whole numbers that bound the middle of the stretched draws, as (2, classes).

    Plain quantiles of whole numbers would hold far more than was asked. So the draws are jittered
    by up to a half, and a number is inside the interval only if its middle is.
    """
    mean = draws.mean(axis=0)
    stretched = mean + INTERVAL_STRETCH * (draws - mean)
    jitter = np.linspace(-0.5, 0.5, NUM_DRAWS)[np.random.default_rng(0).permutation(NUM_DRAWS)]
    low, high = np.quantile(stretched + jitter[:, None], INTERVAL_QUANTILES, axis=0)
    return np.array([np.ceil(low), np.floor(high)], int)


def _expected_counts_among(is_present: np.ndarray, season: Season, rows: np.ndarray) -> np.ndarray:
    """Returns each class's count among `rows` by the model's scores, if only some are present."""
    counts = np.zeros(season.num_classes)
    for log_scores in season.log_score_blocks(rows):
        scores = scipy.special.softmax(np.where(is_present, log_scores, -np.inf), axis=1)
        counts += scores.sum(axis=0)
    return counts


def _as_estimates(
    predicted: np.ndarray, counts: list[np.ndarray], bounds: list[np.ndarray]
) -> CountEstimates:
    """Stacks the parts' counts and bounds, and makes sure that each interval holds its count."""
    count = np.array(counts)
    low, high = np.stack(bounds, axis=1)
    return CountEstimates(
        predicted, count, low=np.minimum(low, count), high=np.maximum(high, count)
    )
