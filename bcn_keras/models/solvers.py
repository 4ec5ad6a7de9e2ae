"""Linear classifiers on a design matrix, in NumPy."""

import dataclasses
import functools
import hashlib
import itertools
import time
import zipfile
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import scipy.linalg
import scipy.optimize
import scipy.sparse
import scipy.special

from bcn_keras.common.console import log, progress
from bcn_keras.common.files import atomic
from bcn_keras.dataset.table import picture_weights

MAX_ITERATIONS = 40
CURVATURE = 0.02  # A typical p(1 − p) near the optimum. It only preconditions.
MAX_LOGITS_AT_ONCE = 2**24

SECONDS_BETWEEN_SAVES = 300  # The least time from one save of a fit's state to the next.


@dataclasses.dataclass
class Savepoint:
    """The saved state of a long fit, as named arrays, from which it resumes after a stop.

    Attributes:
        path: The file that holds the state. Without one, nothing is saved.
        saved_at: The monotonic time of the last save, or else of the start.
    """

    path: Path | None = None
    saved_at: float = dataclasses.field(default_factory=time.monotonic)

    @classmethod
    def of(cls, folder: Path | None, *problem: np.ndarray | str) -> "Savepoint":
        """Returns the savepoint in `folder` for one problem.

        The file is named by a hash of `problem`, which must be all that decides the fit, so that no
        other fit can resume from it.
        """
        digest = hashlib.sha256()
        for part in problem:
            digest.update(np.asarray(part).tobytes())
        return cls(folder / f"{digest.hexdigest()[:16]}.npz" if folder else None)

    @functools.cached_property
    def found(self) -> dict[str, Any]:
        """The state that an earlier start of the job saved. It is empty if there is none."""
        if not (self.path and self.path.exists()):
            return {}
        try:
            with self.path.open("rb") as file, np.load(file) as stored:
                state = dict(stored)
        except (zipfile.BadZipFile, ValueError, EOFError):
            log.warning("%s is damaged, so the work in it is redone.", self.path)
            return {}
        log.info("Going on with the fit that was stopped.")
        return state

    def offer(self, is_last: bool = False, **state: Any) -> None:
        """Saves `state` if it is the fit's last, or if the previous save is old enough."""
        if self.path and (is_last or time.monotonic() - self.saved_at >= SECONDS_BETWEEN_SAVES):
            with atomic(self.path, durable=True) as draft:
                np.savez(draft, **state)
            self.saved_at = time.monotonic()


class Linear(NamedTuple):
    """A linear classifier: `weights`, (columns, classes), and a `bias`, (classes,)."""

    weights: np.ndarray
    bias: np.ndarray

    def __call__(self, design: np.ndarray) -> np.ndarray:
        """Returns the scores of each row of `design`."""
        return design @ self.weights + self.bias


def ridge(
    blocks: Iterable[np.ndarray],
    labels: np.ndarray,
    num_classes: int,
    penalties: Sequence[float],
    savepoint: Savepoint | None = None,
) -> list[Linear]:
    """Fits class-balanced least squares on one-hot targets, for each L2 penalty.

    It minimises Σ_i w_i ‖x_i W + b − y_i‖² + penalty · ‖W‖², where each class has the same total
    weight and the mean weight is one. Only a columns × columns matrix is kept, whatever the rows.

    Args:
        blocks: The design matrix in blocks of rows. They begin after the `rows` that the savepoint
            has found.
        labels: The class of every row, those that the savepoint covers included.
        num_classes: The number of classes.
        penalties: The L2 penalties, for each of which one classifier is returned.
        savepoint: Where the sums so far are kept.
    """
    weights = picture_weights(labels, balanced=True)
    return weighted_ridge(blocks, one_hot(labels, num_classes), weights, penalties, savepoint)


def one_hot(labels: np.ndarray, num_classes: int) -> scipy.sparse.csr_array:
    """Returns a sparse row of targets for each label."""
    ones = np.ones(len(labels), np.float32)
    return scipy.sparse.csr_array(
        (ones, (np.arange(len(labels)), labels)), (len(labels), num_classes)
    )


def weighted_ridge(
    blocks: Iterable[np.ndarray],
    targets: scipy.sparse.csr_array,
    shares: np.ndarray,
    penalties: Sequence[float],
    savepoint: Savepoint | None = None,
) -> list[Linear]:
    """Does the work of `ridge`, for any `targets` and any `shares` of the rows.

    Each row of targets sums to one, and so do the shares.
    """
    savepoint = savepoint or Savepoint()
    num_rows = len(shares)
    prior = (shares @ targets).astype(np.float32)
    roots = np.sqrt(shares).astype(np.float32)
    targets = targets.multiply(roots[:, None]).tocsr()
    moment = savepoint.found.get("moment", 0.0)  # Σ w x xᵀ
    cross = savepoint.found.get("cross", 0.0)  # Σ w x yᵀ
    rows_done = int(savepoint.found.get("rows", 0))
    for block in blocks:
        rows = slice(rows_done, rows_done + len(block))
        rows_done = rows.stop
        block = block * roots[rows, None]
        moment += block.T @ block
        cross += (targets[rows].T @ block).T
        savepoint.offer(rows_done == num_rows, rows=rows_done, moment=moment, cross=cross)

    # Centring both sums leaves the bias out of the penalty.
    mean = cross.sum(axis=1)
    moment -= np.outer(mean, mean)
    cross -= np.outer(mean, prior)
    fits = []
    for penalty in penalties:
        system = moment.astype(np.float64)
        system[np.diag_indices_from(system)] += penalty / num_rows
        factor = scipy.linalg.cho_factor(system.T, overwrite_a=True, check_finite=False)
        weights = scipy.linalg.cho_solve(factor, cross, check_finite=False).astype(np.float32)
        fits.append(Linear(weights, prior - mean @ weights))
    return fits


def kernel_ridge(
    kernel: np.ndarray, targets: np.ndarray, weights: np.ndarray, penalty: float
) -> Linear:
    """Minimises what `ridge` does, in the dual form and for any targets.

    Args:
        kernel: The inner products of the training rows, (rows, rows).
        targets: A row of targets for each of them.
        weights: The weight of each row. They sum to one.
        penalty: The L2 penalty.

    Returns:
        A classifier whose input is a row's inner products with the training rows.
    """
    system = kernel.astype(np.float64)
    system[np.diag_indices_from(system)] += penalty / (len(weights) * weights)
    factor = scipy.linalg.cho_factor(system.T, overwrite_a=True, check_finite=False)
    right_sides = np.column_stack([targets, np.ones(len(targets))])
    solved = scipy.linalg.cho_solve(factor, right_sides, check_finite=False)
    for_targets, for_ones = solved[:, :-1], solved[:, -1:]
    # The bias has no penalty, so the coefficients must sum to zero.
    bias = for_targets.sum(axis=0) / for_ones.sum()
    coefficients = for_targets - for_ones * bias
    return Linear(coefficients.astype(np.float32), bias.astype(np.float32))


class SoftmaxLoss(NamedTuple):
    """Cross-entropy of `logits + offsets`, plus BCN's Σ_c confusion_c · softmax(logits)_c².

    BCN's matrix A stays fixed here, since at η = 1 it is the optimum of the learned Â.
    """

    offsets: np.ndarray
    confusion: np.ndarray

    def with_gradient(self, logits: np.ndarray, labels: np.ndarray) -> tuple[float, np.ndarray]:
        """Returns the loss summed over the rows, and its gradient with respect to the logits."""
        at_labels = (np.arange(len(labels)), labels)
        log_probabilities = scipy.special.log_softmax(logits + self.offsets, axis=1)
        value = -log_probabilities[at_labels].sum(dtype=float)
        probabilities = _clipped_exp(log_probabilities)
        gradient = probabilities
        if self.confusion.any():
            if self.offsets.any():  # BCN takes the softmax without them.
                probabilities = _clipped_exp(scipy.special.log_softmax(logits, axis=1))
            energies = self.confusion * np.square(probabilities)
            energy = energies.sum(axis=1, keepdims=True)
            value = value + energy.sum(dtype=float)
            gradient = gradient + 2 * (energies - probabilities * energy)
        gradient[at_labels] -= 1
        return float(value), gradient


def _clipped_exp(logs: np.ndarray) -> np.ndarray:
    """Returns the exponential, clipped so that no subnormal float32 slows every later product."""
    return np.exp(np.maximum(logs, -25))


def softmax(
    design: np.ndarray,
    labels: np.ndarray,
    problems: Sequence[tuple[SoftmaxLoss, float]],
    savepoint: Savepoint | None = None,
) -> list[Linear]:
    """Minimises Σ_i loss(x_i W) + penalty / 2 · ‖W‖² by L-BFGS, for each loss and penalty.

    It fits no bias: on centred features a bias would mostly learn the long tail's prior.
    A savepoint holds the state of one fit, so give one only with a single problem.
    """
    variances, axes = np.linalg.eigh(design.T @ design)
    rotated = design @ axes
    fits = []
    for loss, penalty in problems:
        stretch = (CURVATURE * np.maximum(variances, 0) + penalty)[:, None] ** -0.5
        solution = _minimize(rotated, labels, loss, penalty, stretch, savepoint or Savepoint())
        weights = axes @ solution
        fits.append(Linear(weights, np.zeros(weights.shape[1], np.float32)))
    return fits


def average(design: np.ndarray, first: Linear, second: Linear) -> Linear:
    """Returns the mean of two classifiers, once the second's scores spread as the first's do.

    The spread is measured on the rows of `design`, around each row's mean score.
    """
    first_spread, second_spread = (fit(design).std(axis=1).mean() for fit in (first, second))
    scale = first_spread / second_spread if second_spread else 0
    return Linear(
        (first.weights + scale * second.weights) / 2, (first.bias + scale * second.bias) / 2
    )


def _minimize(
    design: np.ndarray,
    labels: np.ndarray,
    loss: SoftmaxLoss,
    penalty: float,
    stretch: np.ndarray,
    savepoint: Savepoint,
) -> np.ndarray:
    """Returns the weights that L-BFGS finds for one loss and penalty.

    It searches over points that give the weights when multiplied by `stretch`, which has a factor
    for each column of `design`. That evens out the curvature, so that few iterations are needed.
    """
    shape = (design.shape[1], len(loss.offsets))
    rows_at_once = MAX_LOGITS_AT_ONCE // shape[1]

    def weights_at(point: np.ndarray) -> np.ndarray:
        return (stretch * point.reshape(shape)).astype(np.float32)

    def objective(point: np.ndarray) -> tuple[float, np.ndarray]:
        weights = weights_at(point)
        total = penalty / 2 * float(np.vdot(weights, weights))
        gradient = penalty * weights
        for start in range(0, len(design), rows_at_once):
            rows = slice(start, start + rows_at_once)
            value, slopes = loss.with_gradient(design[rows] @ weights, labels[rows])
            total += value
            gradient = gradient + design[rows].T @ slopes
        return total, (stretch * gradient).ravel().astype(np.float64)

    point = savepoint.found.get("point", np.zeros(shape).ravel())
    done = int(savepoint.found.get("iterations", 0))
    if done == MAX_ITERATIONS:
        return weights_at(point)
    options = {"maxiter": MAX_ITERATIONS - done, "maxcor": 5, "ftol": 1e-5}
    iterations = itertools.count(done + 1)
    title = "Minimising" if savepoint.path else None
    with progress(title, MAX_ITERATIONS, "iterations", initial=done) as bar:

        def record(point: np.ndarray) -> None:
            savepoint.offer(point=point, iterations=next(iterations))
            bar.update()

        point = scipy.optimize.minimize(
            objective, point, jac=True, method="L-BFGS-B", options=options, callback=record
        ).x
    savepoint.offer(is_last=True, point=point, iterations=MAX_ITERATIONS)
    return weights_at(point)
