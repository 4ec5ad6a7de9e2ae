"""Fits one candidate on rows of a design matrix, in memory or streamed from the cache."""

import dataclasses
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from bcn_keras.common.console import progress
from bcn_keras.dataset.table import random_rows
from bcn_keras.models import solvers
from bcn_keras.models.cross_validation import row_blocks
from bcn_keras.models.solvers import Linear, Savepoint
from bcn_keras.ops.class_weights import log_prior
from bcn_keras.training.probe.design import Design, LoadedDesign
from bcn_keras.training.probe.examples import Examples
from bcn_keras.training.recipe.objective import Adjusted, Objective
from bcn_keras.training.recipe.recipe import Blend, Candidate, Probe, Ridge

# Of a blend's softmax regression. One value serves all data, since its ridge's is searched.
BLEND_SOFTMAX_L2 = 0.01
ROWS_FOR_SPREAD = 1024  # Enough to compare the scores of a blend's two halves.


def fit_all_rows(
    candidate: Candidate, examples: Examples, other_views: Sequence[Design] = ()
) -> Linear:
    """Fits the candidate on every row, and returns its weights on the design's columns.

    Args:
        candidate: The head and its solver.
        examples: The rows and their labels.
        other_views: Designs that show the same rows in other ways, such as mirrored.
    """
    views = [examples.design, *other_views]
    rows = np.arange(len(examples.labels))
    # The penalty weighs against a sum over the rows, so it grows with them.
    probe = dataclasses.replace(candidate.probe, l2=len(views) * candidate.probe.l2)
    if not examples.is_all_loaded:
        return _fit_streamed(candidate._replace(probe=probe), examples, rows, views)

    shares, loaded = candidate.shares, examples.loaded
    if other_views:
        by_view = [loaded.parts, *(view.load(rows, shares) for view in other_views)]
        joined = {name: np.concatenate([parts[name] for parts in by_view]) for name in shares}
        loaded = LoadedDesign.of(joined)
    coordinates = loaded.coordinates(shares)
    labels = np.tile(examples.labels, len(views))
    [fit] = run_solver([probe], [coordinates], labels, len(examples.counts))
    return Linear(loaded.design_weights(shares, coordinates, fit.weights), fit.bias)


def fit_some_rows(candidate: Candidate, examples: Examples, rows: np.ndarray) -> Linear:
    """Fits the candidate on some rows, and returns its weights on the design's columns."""
    if examples.is_all_loaded:
        return fit_all_rows(candidate, examples.take(rows))
    return _fit_streamed(candidate, examples, rows, [examples.design])


def score_as_stored(
    fit: Linear, candidate: Candidate, examples: Examples, rows: np.ndarray
) -> np.ndarray:
    """Scores some rows with a candidate's fit, cut to the rank at which a run would store it."""
    stored = examples.design.at_rank(fit, candidate.shares, candidate.rank)
    return np.concatenate([stored(block) for block in examples.blocks(rows, candidate.shares)])


def run_solver(
    probes: Sequence[Probe],
    blocks: Iterable[np.ndarray],
    labels: np.ndarray,
    num_classes: int,
    savepoint: Savepoint | None = None,
) -> list[Linear]:
    """Solves probes of one kind on the `blocks` of one design matrix, sharing what work it can."""
    if isinstance(probes[0], Ridge):
        penalties = [probe.l2 for probe in probes]
        return solvers.ridge(blocks, labels, num_classes, penalties, savepoint)
    design = np.concatenate(list(blocks))
    counts = np.bincount(labels, minlength=num_classes)
    if isinstance(probes[0], Blend):
        return _solve_blends(probes, design, labels, counts, savepoint)
    problems = [(softmax_loss(probe.objective, counts), probe.l2) for probe in probes]
    return solvers.softmax(design, labels, problems, savepoint)


def softmax_loss(objective: Objective, counts: np.ndarray) -> solvers.SoftmaxLoss:
    """Returns the gradient stages' `BatchLoss` in NumPy. A test holds the two equal."""
    offsets = log_prior(counts) * (objective.loss.LOG_PRIOR or 0)
    bcn = objective.bcn
    confusion = bcn.strength * bcn.weights(counts) ** 2 if bcn else np.zeros(len(counts))
    return solvers.SoftmaxLoss(offsets.astype(np.float32), confusion.astype(np.float32))


def _solve_blends(
    probes: Sequence[Probe],
    design: np.ndarray,
    labels: np.ndarray,
    counts: np.ndarray,
    savepoint: Savepoint | None,
) -> list[Linear]:
    """Averages each probe's ridge regression with one softmax regression, which they share.

    The savepoint is for the softmax regression, which takes nearly all the time.
    """
    loss = softmax_loss(Objective(loss=Adjusted()), counts)
    [softmax] = solvers.softmax(design, labels, [(loss, BLEND_SOFTMAX_L2)], savepoint)
    blocks = (design[rows] for rows in row_blocks(np.arange(len(design)), design.shape[1]))
    ridges = solvers.ridge(blocks, labels, len(counts), [probe.l2 for probe in probes])
    sample = design[random_rows(len(design), ROWS_FOR_SPREAD, seed=0)]
    return [solvers.average(sample, ridge, softmax) for ridge in ridges]


def _fit_streamed(
    candidate: Candidate, examples: Examples, rows: np.ndarray, views: Sequence[Design]
) -> Linear:
    """Fits on each view of the rows a block at a time, and goes on from any savepoint.

    Its memory does not grow with the rows, except that L-BFGS holds one vector for each.
    """
    labels = np.tile(examples.labels[rows], len(views))
    centres = [examples.design.centres[name] for name in candidate.shares]
    savepoint = Savepoint.of(examples.savepoints, repr(candidate), rows, labels, *centres)
    rows_done = int(savepoint.found.get("rows", 0))

    def remaining_blocks() -> Iterator[np.ndarray]:
        with progress("Fitting", len(labels), initial=rows_done) as bar:
            for number, view in enumerate(views):
                done_in_view = max(rows_done - number * len(rows), 0)
                for block in view.blocks(rows[done_in_view:], candidate.shares):
                    yield block
                    bar.update(len(block))

    [fit] = run_solver(
        [candidate.probe], remaining_blocks(), labels, len(examples.counts), savepoint
    )
    return fit
