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

ITERATIONS = 40
CURVATURE = 0.02  # A typical p(1 − p) near the optimum. It only preconditions.
LOGITS_AT_ONCE = 2**24

SECONDS_BETWEEN = 300


@dataclasses.dataclass
class Savepoint:
    """Named arrays from which a long fit goes on after a stop. Without a `path` it keeps none."""

    path: Path | None = None
    saved_at: float = dataclasses.field(default_factory=time.monotonic)

    @classmethod
    def of(cls, folder: Path | None, *problem: np.ndarray | str) -> "Savepoint":
        """Named by all that decides the fit, so that no other fit can go on from it."""
        digest = hashlib.sha256()
        for part in problem:
            digest.update(np.asarray(part).tobytes())
        return cls(folder / f"{digest.hexdigest()[:16]}.npz" if folder else None)

    @functools.cached_property
    def found(self) -> dict[str, Any]:
        """What an earlier start of the job saved."""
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
        """Saves the last state, and now and then one before it."""
        if self.path and (is_last or time.monotonic() - self.saved_at >= SECONDS_BETWEEN):
            with atomic(self.path, durable=True) as draft:
                np.savez(draft, **state)
            self.saved_at = time.monotonic()


class Linear(NamedTuple):
    weights: np.ndarray
    bias: np.ndarray

    def __call__(self, design: np.ndarray) -> np.ndarray:
        return design @ self.weights + self.bias


def ridge(
    blocks: Iterable[np.ndarray],
    labels: np.ndarray,
    num_classes: int,
    penalties: Sequence[float],
    savepoint: Savepoint | None = None,
) -> list[Linear]:
    """Class-balanced least squares on one-hot targets, for each L2 penalty.

    It minimises Σ_i w_i ‖x_i W + b − y_i‖² + penalty · ‖W‖², where each class has the same total
    weight and the mean weight is one. Only a columns × columns matrix is kept, whatever the rows.
    The `blocks` begin after the `rows` that the savepoint has found.
    """
    savepoint = savepoint or Savepoint()
    shares = picture_weights(labels, balanced=True)
    roots = np.sqrt(shares).astype(np.float32)
    targets = scipy.sparse.csr_array(
        (roots, (np.arange(len(labels)), labels)), (len(labels), num_classes)
    )
    moment, cross = (savepoint.found.get(name, 0.0) for name in ("moment", "cross"))
    start = int(savepoint.found.get("rows", 0))
    for block in blocks:
        rows = slice(start, start := start + len(block))
        block = block * roots[rows, None]
        moment += block.T @ block
        cross += (targets[rows].T @ block).T
        savepoint.offer(start == len(labels), rows=start, moment=moment, cross=cross)

    mean = cross.sum(axis=1)
    prior = np.bincount(labels, shares, num_classes).astype(np.float32)
    moment -= np.outer(mean, mean)
    cross -= np.outer(mean, prior)
    fits = []
    for penalty in penalties:
        system = moment.astype(np.float64)
        system[np.diag_indices_from(system)] += penalty / len(labels)
        factor = scipy.linalg.cho_factor(system.T, overwrite_a=True, check_finite=False)
        weights = scipy.linalg.cho_solve(factor, cross, check_finite=False).astype(np.float32)
        fits.append(Linear(weights, prior - mean @ weights))
    return fits


def kernel_ridge(
    kernel: np.ndarray, targets: np.ndarray, weights: np.ndarray, penalty: float
) -> Linear:
    """What `ridge` minimises, for any `targets`, and `weights` that sum to one.

    It takes the rows' inner products, and gives a classifier of a row's products with them.
    """
    system = kernel.astype(np.float64)
    system[np.diag_indices_from(system)] += penalty / (len(weights) * weights)
    factor = scipy.linalg.cho_factor(system.T, overwrite_a=True, check_finite=False)
    sides = np.column_stack([targets, np.ones(len(targets))])
    solved = scipy.linalg.cho_solve(factor, sides, check_finite=False)
    ones = solved[:, -1:]  # The bias has no penalty, so the coefficients must sum to zero.
    bias = solved[:, :-1].sum(axis=0) / ones.sum()
    return Linear((solved[:, :-1] - ones * bias).astype(np.float32), bias.astype(np.float32))


class SoftmaxLoss(NamedTuple):
    """Cross-entropy of `logits + offsets`, plus BCN's Σ_c confusion_c · softmax(logits)_c²."""

    offsets: np.ndarray
    confusion: np.ndarray

    def with_gradient(self, logits: np.ndarray, labels: np.ndarray) -> tuple[float, np.ndarray]:
        """The sum over the rows, and its gradient with respect to the logits."""
        true = (np.arange(len(labels)), labels)
        logs = scipy.special.log_softmax(logits + self.offsets, axis=1)
        value, gradient = -logs[true].sum(dtype=float), _exp(logs)
        if self.confusion.any():
            is_adjusted = self.offsets.any()
            p = _exp(scipy.special.log_softmax(logits, axis=1)) if is_adjusted else gradient
            energies = self.confusion * np.square(p)
            energy = energies.sum(axis=1, keepdims=True)
            value = value + energy.sum(dtype=float)
            gradient = gradient + 2 * (energies - p * energy)
        gradient[true] -= 1
        return float(value), gradient


def _exp(logs: np.ndarray) -> np.ndarray:
    """Clipped where float32 turns subnormal, which would slow every later product."""
    return np.exp(np.maximum(logs, -25))


def softmax(
    design: np.ndarray,
    labels: np.ndarray,
    problems: Sequence[tuple[SoftmaxLoss, float]],
    savepoint: Savepoint | None = None,
) -> list[Linear]:
    """Minimises Σ_i loss(x_i W) + penalty / 2 · ‖W‖² by L-BFGS, for each loss and penalty.

    It fits no bias: on centred features a bias would mostly learn the long tail's prior.
    A savepoint is for one problem.
    """
    variances, axes = np.linalg.eigh(design.T @ design)
    rotated = design @ axes
    fits = []
    for loss, penalty in problems:
        stretch = (CURVATURE * np.maximum(variances, 0) + penalty)[:, None] ** -0.5
        weights = axes @ _minimize(
            rotated, labels, loss, penalty, stretch, savepoint or Savepoint()
        )
        fits.append(Linear(weights, np.zeros(weights.shape[1], np.float32)))
    return fits


def _minimize(
    design: np.ndarray,
    labels: np.ndarray,
    loss: SoftmaxLoss,
    penalty: float,
    stretch: np.ndarray,
    savepoint: Savepoint,
) -> np.ndarray:
    shape = (design.shape[1], len(loss.offsets))
    chunk = LOGITS_AT_ONCE // shape[1]

    def weights_at(point: np.ndarray) -> np.ndarray:
        return (stretch * point.reshape(shape)).astype(np.float32)

    def objective(point: np.ndarray) -> tuple[float, np.ndarray]:
        weights = weights_at(point)
        total = penalty / 2 * float(np.vdot(weights, weights))
        gradient = penalty * weights
        for start in range(0, len(design), chunk):
            rows = slice(start, start + chunk)
            value, slopes = loss.with_gradient(design[rows] @ weights, labels[rows])
            total, gradient = total + value, gradient + design[rows].T @ slopes
        return total, (stretch * gradient).ravel().astype(np.float64)

    point = savepoint.found.get("point", np.zeros(shape).ravel())
    if (done := int(savepoint.found.get("iterations", 0))) == ITERATIONS:
        return weights_at(point)
    options = {"maxiter": ITERATIONS - done, "maxcor": 5, "ftol": 1e-5}
    iterations = itertools.count(done + 1)
    title = "Minimising" if savepoint.path else None
    with progress(title, ITERATIONS, "iterations", initial=done) as bar:

        def record(point: np.ndarray) -> None:
            savepoint.offer(point=point, iterations=next(iterations))
            bar.update()

        point = scipy.optimize.minimize(
            objective, point, jac=True, method="L-BFGS-B", options=options, callback=record
        ).x
    savepoint.offer(True, point=point, iterations=ITERATIONS)
    return weights_at(point)
