"""A ridge head that also learns from its own surest guesses for unlabelled pictures.

In its matrices the rows of the pool follow those of the labelled pictures.
"""

import dataclasses
from typing import NamedTuple

import numpy as np
import scipy.special

from bcn_keras.common.console import progress
from bcn_keras.dataset.pool import PseudoLabels
from bcn_keras.dataset.table import Dataset, rows_by_class
from bcn_keras.inference.calibration import fit_temperature
from bcn_keras.models import solvers
from bcn_keras.models.solvers import Linear
from bcn_keras.training.probe import search
from bcn_keras.training.probe.design import Parts, weighted
from bcn_keras.training.probe.search import Examples, Trial
from bcn_keras.training.recipe.recipe import Recipe

# Of each class's guesses, round by round. Going by shares leaves the pool its own mix of classes.
TRUSTED = (0.3, 0.6, 0.9)
GUESS_WEIGHT = 0.3  # Against a label. At more, wrong guesses prop each other up.


class UnlabelledExamples(NamedTuple):
    """Unlabelled `pictures`, with their `units`, design rows, and where names count, `tokens`."""

    pictures: Dataset
    units: np.ndarray
    parts: Parts
    tokens: np.ndarray | None


class SelfTrained(NamedTuple):
    """A head's answers on the folds, its fit to all the pictures, and that fit's guesses."""

    trial: Trial
    fit: Linear
    guesses: PseudoLabels


def self_train(
    start: Trial, recipe: Recipe, examples: Examples, pool: UnlabelledExamples
) -> SelfTrained:
    """From a ridge candidate's trial on `examples` that are loaded whole.

    A head is sure of the guesses that it has learnt, right or wrong, and users will ask about these
    very pictures. So each fold holds out a part of the pool as well, and scores it. The final head
    learns those scores, and no guess.
    """
    labels, names, both = examples.labels, examples.names, (examples.loaded.parts, pool.parts)
    design = np.concatenate([weighted(parts, start.candidate.shares) for parts in both])
    unlabelled = np.arange(len(labels), len(design))
    cosines = pool.tokens @ names.classes.T if names else np.zeros((len(unlabelled), 1))
    rounds = _Rounds(start, examples, design @ design.T, cosines)
    pairs = examples.pairs(recipe)
    order = np.random.default_rng(recipe.seed).permutation(pool.units.max() + 1)
    parts = order[pool.units] % len(pairs)
    scores = np.zeros((len(design), len(examples.counts)), np.float32)
    for fold in progress("Self-training", len(pairs), "folds", iterable=range(len(pairs))):
        train, test = pairs[fold]
        held = np.concatenate([test, unlabelled[parts == fold]])
        scores[held] = rounds.run(train, unlabelled[parts != fold], held)

    tested = np.concatenate([test for _, test in pairs])
    held_out, counts = search.balanced(scores[tested], labels, tested), examples.counts
    trial = search.mixed_trial(recipe, start.candidate, held_out, examples.cosines(tested), counts)
    dual = rounds.fit(np.arange(len(labels)), unlabelled, scores[unlabelled])
    logits = trial.mix.logits(scores[unlabelled], cosines, counts) / fit_temperature(trial.held_out)
    guesses = PseudoLabels(pool.pictures, scipy.special.softmax(logits, axis=1))
    return SelfTrained(trial, Linear(design.T @ dual.weights, dual.bias), guesses)


@dataclasses.dataclass(frozen=True)
class _Rounds:
    """`kernel` has the inner products of all the rows, and `cosines` the pool's with the names."""

    start: Trial
    examples: Examples
    kernel: np.ndarray
    cosines: np.ndarray

    def run(self, labelled: np.ndarray, pool: np.ndarray, asked: np.ndarray) -> np.ndarray:
        """The scores of the rows that are `asked`, after the last round."""
        cosines = self.cosines[pool - len(self.examples.labels)]
        taken, guessed = pool[:0], self._one_hot(pool[:0])
        for share in TRUSTED if len(pool) else ():
            scores = self._scores(labelled, taken, guessed, pool)
            logits = self.start.mix.logits(scores, cosines, self.examples.counts)
            places = surest(logits, share)
            taken, guessed = pool[places], self._one_hot(logits[places].argmax(axis=1))
        return self._scores(labelled, taken, guessed, asked)

    def fit(self, labelled: np.ndarray, taken: np.ndarray, guessed: np.ndarray) -> Linear:
        """Class-balanced, on the labels and on the targets that are `guessed` for those `taken`."""
        rows = np.concatenate([labelled, taken])
        targets = np.concatenate([self._one_hot(self.examples.labels[labelled]), guessed])
        weights = np.repeat([1, GUESS_WEIGHT], [len(labelled), len(taken)])
        classes = targets.argmax(axis=1)
        weights /= np.bincount(classes, weights)[classes]
        kernel, penalty = self.kernel[np.ix_(rows, rows)], self.start.candidate.probe.l2
        return solvers.kernel_ridge(kernel, targets, weights / weights.sum(), penalty)

    def _scores(
        self, labelled: np.ndarray, taken: np.ndarray, guessed: np.ndarray, asked: np.ndarray
    ) -> np.ndarray:
        products = self.kernel[np.ix_(asked, np.concatenate([labelled, taken]))]
        return self.fit(labelled, taken, guessed)(products)

    def _one_hot(self, labels: np.ndarray) -> np.ndarray:
        return (labels[:, None] == np.arange(len(self.examples.counts))).astype(np.float32)


def surest(logits: np.ndarray, share: float) -> np.ndarray:
    """Of the rows that each class wins, the share that it wins by the most."""
    second, first = np.partition(logits, -2, axis=1)[:, -2:].T
    classes = rows_by_class(logits.argmax(axis=1))
    ranked = (rows[np.argsort((second - first)[rows])] for rows in classes)
    return np.concatenate([rows[: round(share * len(rows))] for rows in ranked])
