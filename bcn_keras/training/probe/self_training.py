"""Self-training: a ridge head also learns from its own pseudo-labels for unlabelled pictures.

In this module's matrices, the unlabelled pictures' rows follow those of the labelled ones.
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
from bcn_keras.training.probe.design import Parts, design_matrix
from bcn_keras.training.probe.examples import Examples
from bcn_keras.training.probe.trials import Trial, balanced_scores, best_mix
from bcn_keras.training.recipe.recipe import Recipe

# The share of each class's predictions that become pseudo-labels, round by round. Going by shares
# leaves the unlabelled pictures their own mix of classes.
SELECTED_SHARES = (0.3, 0.6, 0.9)
PSEUDO_LABEL_WEIGHT = 0.3  # Against a true label. At more, wrong ones prop each other up.


class UnlabelledExamples(NamedTuple):
    """Unlabelled pictures, ready for one head.

    Attributes:
        units: Numbers that near-duplicates and the pictures of a group share.
        parts: Their rows of the design matrix.
        tokens: Their vectors to compare with the classes' names, if the head uses those.
    """

    pictures: Dataset
    units: np.ndarray
    parts: Parts
    tokens: np.ndarray | None


class SelfTrained(NamedTuple):
    """A self-trained head.

    Attributes:
        trial: Its cross-validation on the labelled pictures.
        fit: Its weights, from all the labelled and unlabelled pictures.
        pseudo_labels: Its calibrated probabilities for the unlabelled pictures.
    """

    trial: Trial
    fit: Linear
    pseudo_labels: PseudoLabels


def self_train(
    start: Trial, recipe: Recipe, examples: Examples, pool: UnlabelledExamples
) -> SelfTrained:
    """Self-trains the ridge candidate of the trial `start`. All the `examples` must be loaded.

    A head is sure of the pseudo-labels that it has learnt, right or wrong, and users will ask
    about these very pictures. So each fold holds out a part of the pool as well, and scores it.
    The final head learns those held-out scores, and no hard pseudo-label.
    """
    labels, counts, shares = examples.labels, examples.counts, start.candidate.shares
    design = np.concatenate(
        [design_matrix(examples.loaded.parts, shares), design_matrix(pool.parts, shares)]
    )
    labelled = np.arange(len(labels))
    unlabelled = np.arange(len(labels), len(design))
    cosines = np.zeros((len(unlabelled), 1))
    if examples.names:
        cosines = pool.tokens @ examples.names.classes.T
    learner = _Learner(start, examples, design @ design.T, cosines)

    folds = examples.folds(recipe)
    unit_order = np.random.default_rng(recipe.seed).permutation(pool.units.max() + 1)
    pool_folds = unit_order[pool.units] % len(folds)
    scores = np.zeros((len(design), len(counts)), np.float32)
    for number, fold in enumerate(progress("Self-training", len(folds), "folds", iterable=folds)):
        head = learner.self_train(fold.train, unlabelled[pool_folds != number])
        held = np.concatenate([fold.test, unlabelled[pool_folds == number]])
        scores[held] = learner.predict(head, held)

    tested = np.concatenate([fold.test for fold in folds])
    held_out = balanced_scores(scores[tested], labels, tested)
    trial = best_mix(recipe, start.candidate, held_out, examples.cosines(tested), counts)

    final = learner.fit(labelled, unlabelled, scores[unlabelled]).coefficients
    logits = trial.mix.logits(scores[unlabelled], cosines, counts) / fit_temperature(trial.held_out)
    pseudo_labels = PseudoLabels(pool.pictures, scipy.special.softmax(logits, axis=1))
    return SelfTrained(trial, Linear(design.T @ final.weights, final.bias), pseudo_labels)


def most_confident(logits: np.ndarray, share: float) -> np.ndarray:
    """Selects, among the rows that each class wins, the `share` that it wins by the most."""
    second, first = np.partition(logits, -2, axis=1)[:, -2:].T
    margins = first - second
    selected = []
    for rows in rows_by_class(logits.argmax(axis=1)):
        ranked = rows[np.argsort(-margins[rows])]
        selected.append(ranked[: round(share * len(ranked))])
    return np.concatenate(selected)


class _KernelHead(NamedTuple):
    """A ridge head, as `coefficients` on a picture's inner products with the training `rows`."""

    rows: np.ndarray
    coefficients: Linear


@dataclasses.dataclass(frozen=True)
class _Learner:
    """Fits ridge heads on any of the labelled and unlabelled rows.

    Attributes:
        start: The trial that gives the penalty, and the way from scores to logits.
        examples: The labelled rows.
        kernel: The inner products of all the rows.
        cosines: The unlabelled pictures' cosines with the classes' names.
    """

    start: Trial
    examples: Examples
    kernel: np.ndarray
    cosines: np.ndarray

    def self_train(self, labelled: np.ndarray, unlabelled: np.ndarray) -> _KernelHead:
        """Returns the head after all rounds of predicting, selecting pseudo-labels and fitting."""
        no_rows = unlabelled[:0]
        head = self.fit(labelled, no_rows, self._one_hot(no_rows))
        if not len(unlabelled):
            return head
        cosines = self.cosines[unlabelled - len(self.examples.labels)]
        for share in SELECTED_SHARES:
            scores = self.predict(head, unlabelled)
            logits = self.start.mix.logits(scores, cosines, self.examples.counts)
            selected = most_confident(logits, share)
            pseudo_labels = logits[selected].argmax(axis=1)
            head = self.fit(labelled, unlabelled[selected], self._one_hot(pseudo_labels))
        return head

    def fit(
        self, labelled: np.ndarray, pseudo_labelled: np.ndarray, pseudo_targets: np.ndarray
    ) -> _KernelHead:
        """Fits class-balanced ridge regression on true labels and on `pseudo_targets`."""
        rows = np.concatenate([labelled, pseudo_labelled])
        targets = np.concatenate([self._one_hot(self.examples.labels[labelled]), pseudo_targets])
        weights = np.repeat([1, PSEUDO_LABEL_WEIGHT], [len(labelled), len(pseudo_labelled)])
        classes = targets.argmax(axis=1)
        weights /= np.bincount(classes, weights)[classes]
        kernel = self.kernel[np.ix_(rows, rows)]
        penalty = self.start.candidate.probe.l2
        coefficients = solvers.kernel_ridge(kernel, targets, weights / weights.sum(), penalty)
        return _KernelHead(rows, coefficients)

    def predict(self, head: _KernelHead, rows: np.ndarray) -> np.ndarray:
        """Returns the head's scores for some rows."""
        return head.coefficients(self.kernel[np.ix_(rows, head.rows)])

    def _one_hot(self, labels: np.ndarray) -> np.ndarray:
        return (labels[:, None] == np.arange(len(self.examples.counts))).astype(np.float32)
