"""Self-training: a ridge head also learns from its own pseudo-labels for unlabelled pictures.

In this module's matrices, the unlabelled pictures' rows follow those of the labelled ones.
"""

import dataclasses
from typing import NamedTuple

import numpy as np
import scipy.sparse
import scipy.special

from bcn_keras.common.console import progress
from bcn_keras.dataset.pool import PseudoLabels
from bcn_keras.dataset.splits import FOLDS
from bcn_keras.dataset.table import Dataset, rows_by_class
from bcn_keras.inference.calibration import fit_temperature
from bcn_keras.models import solvers
from bcn_keras.models.cross_validation import Fold, row_blocks, split_into_folds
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
    """Self-trains the ridge candidate of the trial `start`, and tests it on that trial's rows.

    A head is sure of the pseudo-labels that it has learnt, right or wrong, and users will ask
    about these very pictures. So each fold holds out a part of the pool as well, and scores it.
    The final head learns those held-out scores, and no hard pseudo-label.
    """
    labels, counts, shares = examples.labels, examples.counts, start.candidate.shares
    blocks = examples.blocks(np.arange(len(labels)), shares)
    design = np.concatenate([*blocks, design_matrix(pool.parts, shares)])
    labelled = np.arange(len(labels))
    unlabelled = np.arange(len(labels), len(design))
    cosines = np.zeros((len(unlabelled), 1))
    if examples.names:
        cosines = pool.tokens @ examples.names.classes.T
    kernel = design @ design.T if examples.is_all_loaded else None
    learner = _Learner(start, examples, design, kernel, cosines)

    folds = _folds_of(start, recipe, examples)
    unit_order = np.random.default_rng(recipe.seed).permutation(pool.units.max() + 1)
    pool_folds = unit_order[pool.units] % len(folds)
    pool_scores = np.zeros((len(unlabelled), len(counts)), np.float32)
    scores = []
    for number, fold in enumerate(progress("Self-training", len(folds), "folds", iterable=folds)):
        is_held = pool_folds == number
        head = learner.self_train(fold.train, unlabelled[~is_held])
        scores.append(learner.predict(head, fold.test))
        pool_scores[is_held] = learner.predict(head, unlabelled[is_held])

    tested = np.concatenate([fold.test for fold in folds])
    held_out = balanced_scores(np.concatenate(scores), labels, tested)
    trial = best_mix(recipe, start.candidate, held_out, examples.cosines(tested), counts)

    final = learner.fit(labelled, unlabelled, pool_scores)
    logits = trial.mix.logits(pool_scores, cosines, counts) / fit_temperature(trial.held_out)
    pseudo_labels = PseudoLabels(pool.pictures, scipy.special.softmax(logits, axis=1))
    return SelfTrained(trial, final, pseudo_labels)


def _folds_of(start: Trial, recipe: Recipe, examples: Examples) -> list[Fold]:
    """Returns folds that test the same rows as the trial, in the same order.

    A large set's trial has one fold. Its rows are divided, since the pool needs several.
    """
    if examples.is_all_loaded:
        return examples.folds(recipe)
    train = split_into_folds(examples.labels, examples.fold_numbers)[0].train
    return [Fold(train, test) for test in np.array_split(np.asarray(start.held_out.rows), FOLDS)]


def most_confident(logits: np.ndarray, share: float) -> np.ndarray:
    """Selects, among the rows that each class wins, the `share` that it wins by the most."""
    second, first = np.partition(logits, -2, axis=1)[:, -2:].T
    margins = first - second
    selected = []
    for rows in rows_by_class(logits.argmax(axis=1)):
        ranked = rows[np.argsort(-margins[rows])]
        selected.append(ranked[: round(share * len(ranked))])
    return np.concatenate(selected)


@dataclasses.dataclass(frozen=True)
class _Learner:
    """Fits ridge heads on any of the labelled and unlabelled rows.

    Attributes:
        start: The trial that gives the penalty, and the way from scores to logits.
        examples: The labelled rows.
        design: All the rows.
        kernel: Their inner products, which are quicker to fit through, unless the rows are many.
        cosines: The unlabelled pictures' cosines with the classes' names.
    """

    start: Trial
    examples: Examples
    design: np.ndarray
    kernel: np.ndarray | None
    cosines: np.ndarray

    def self_train(self, labelled: np.ndarray, unlabelled: np.ndarray) -> Linear:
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
    ) -> Linear:
        """Fits class-balanced ridge regression on true labels and on `pseudo_targets`."""
        rows = np.concatenate([labelled, pseudo_labelled])
        true_labels = self.examples.labels[labelled]
        classes = np.concatenate([true_labels, pseudo_targets.argmax(axis=1)])
        weights = np.repeat([1, PSEUDO_LABEL_WEIGHT], [len(labelled), len(pseudo_labelled)])
        weights /= np.bincount(classes, weights)[classes]
        weights /= weights.sum()
        true_targets = solvers.one_hot(true_labels, len(self.examples.counts))
        targets = scipy.sparse.vstack([true_targets, scipy.sparse.csr_array(pseudo_targets)], "csr")
        penalty = self.start.candidate.probe.l2
        if self.kernel is None:
            blocks = (self.design[block] for block in row_blocks(rows, self.design.shape[1]))
            return solvers.weighted_ridge(blocks, targets, weights, [penalty])[0]
        kernel = self.kernel[np.ix_(rows, rows)]
        dual = solvers.kernel_ridge(kernel, targets.toarray(), weights, penalty)
        coefficients = np.zeros((len(self.design), targets.shape[1]), np.float32)
        coefficients[rows] = dual.weights
        return Linear(self.design.T @ coefficients, dual.bias)

    def predict(self, head: Linear, rows: np.ndarray) -> np.ndarray:
        """Returns the head's scores for some rows."""
        return head(self.design[rows])

    def _one_hot(self, labels: np.ndarray) -> np.ndarray:
        return solvers.one_hot(labels, len(self.examples.counts)).toarray()
