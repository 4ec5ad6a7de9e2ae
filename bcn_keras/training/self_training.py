"""A ridge head that also learns from its own surest guesses for unlabelled pictures.

In its matrices the rows of the pool follow those of the labelled pictures.
"""

import dataclasses
from typing import NamedTuple

import numpy as np
import scipy.special

from bcn_keras.console import progress
from bcn_keras.dataset.pool import Guesses
from bcn_keras.dataset.table import Dataset, rows_by_class
from bcn_keras.inference.calibration import fit_temperature
from bcn_keras.models import solvers
from bcn_keras.models.solvers import Linear
from bcn_keras.training import search
from bcn_keras.training.design import Parts, weighted
from bcn_keras.training.recipe import Recipe
from bcn_keras.training.search import Examples, Trial

# Of each class's guesses, round by round. Going by shares leaves the pool its own mix of classes.
TRUSTED = (0.3, 0.6, 0.9)
GUESS_WEIGHT = 0.3  # Against a label. At more, wrong guesses prop each other up.


class Pool(NamedTuple):
    """Unlabelled `pictures`, their rows of the design, and where names count their unit tokens."""

    pictures: Dataset
    parts: Parts
    tokens: np.ndarray | None


class SelfTrained(NamedTuple):
    """A head's answers on the folds, its fit to all the pictures, and that fit's guesses."""

    trial: Trial
    fit: Linear
    guesses: Guesses


def self_train(start: Trial, recipe: Recipe, examples: Examples, pool: Pool) -> SelfTrained:
    """From a ridge candidate's trial on `examples` that are loaded whole.

    Each fold is answered by a head whose guesses owe nothing to that fold's labels.
    """
    labels, names, both = examples.labels, examples.names, (examples.loaded.parts, pool.parts)
    design = np.concatenate([weighted(parts, start.candidate.shares) for parts in both])
    cosines = pool.tokens @ names.classes.T if names else 0.0
    rounds = _Rounds(start, examples, design @ design.T, cosines)
    pairs = examples.pairs(recipe)
    folds = progress("Learning from the unlabelled", len(pairs), "folds", iterable=pairs)
    scores = np.concatenate([rounds.scores(rounds.run(train), test) for train, test in folds])
    tested = np.concatenate([test for _, test in pairs])
    held_out = search.balanced(scores, labels, tested)
    trial = search.mixed_trial(
        recipe, start.candidate, held_out, examples.cosines(tested), examples.counts
    )
    whole = rounds.run(np.arange(len(labels)))
    logits = trial.mix.logits(whole.for_pool, cosines, examples.counts)
    fit = Linear(design[whole.rows].T @ whole.dual.weights, whole.dual.bias)
    probabilities = scipy.special.softmax(logits / fit_temperature(trial.held_out), axis=1)
    return SelfTrained(trial, fit, Guesses(pool.pictures, probabilities))


class _Head(NamedTuple):
    """Ridge regression on some `rows` of the kernel, and its scores `for_pool`.

    A head is sure of the guesses that it has learnt, right or wrong. So each of those scores is
    the one that it would give without that picture.
    """

    rows: np.ndarray
    dual: Linear
    for_pool: np.ndarray


@dataclasses.dataclass(frozen=True)
class _Rounds:
    start: Trial
    examples: Examples
    kernel: np.ndarray
    cosines: np.ndarray | float

    def run(self, labelled: np.ndarray) -> _Head:
        counts = self.examples.counts
        head = self._fit(labelled, np.zeros(0, int), np.zeros((0, len(counts))))
        for share in TRUSTED:
            logits = self.start.mix.logits(head.for_pool, self.cosines, counts)
            taken = surest(logits, share)
            head = self._fit(labelled, taken, self._one_hot(logits[taken].argmax(axis=1)))
        # Users will ask about these very pictures, so the last head learns scores and no guesses.
        return self._fit(labelled, np.arange(len(head.for_pool)), head.for_pool)

    def scores(self, head: _Head, rows: np.ndarray) -> np.ndarray:
        return head.dual(self.kernel[np.ix_(rows, head.rows)])

    def _fit(self, labelled: np.ndarray, taken: np.ndarray, guessed: np.ndarray) -> _Head:
        first = len(self.examples.labels)
        rows = np.concatenate([labelled, first + taken])
        targets = np.concatenate([self._one_hot(self.examples.labels[labelled]), guessed])
        classes, weights = targets.argmax(axis=1), np.where(rows < first, 1, GUESS_WEIGHT)
        weights /= np.bincount(classes, weights)[classes]
        dual, left_out = solvers.kernel_ridge(
            self.kernel[np.ix_(rows, rows)],
            targets,
            weights / weights.sum(),
            self.start.candidate.probe.l2,
        )
        for_pool = dual(self.kernel[first:, rows])
        for_pool[taken] = left_out[len(labelled) :]
        return _Head(rows, dual, for_pool)

    def _one_hot(self, labels: np.ndarray) -> np.ndarray:
        return (labels[:, None] == np.arange(len(self.examples.counts))).astype(np.float32)


def surest(logits: np.ndarray, share: float) -> np.ndarray:
    """Of the rows that each class wins, the share that it wins by the most."""
    second, first = np.partition(logits, -2, axis=1)[:, -2:].T
    classes = rows_by_class(logits.argmax(axis=1))
    ranked = (rows[np.argsort((second - first)[rows])] for rows in classes)
    return np.concatenate([rows[: round(share * len(rows))] for rows in ranked])
