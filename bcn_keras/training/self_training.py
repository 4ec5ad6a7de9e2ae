"""A ridge head that also learns from its own surest guesses for unlabelled pictures.

In its matrices the rows of the pool follow those of the labelled pictures.
"""

import dataclasses
from typing import NamedTuple, Self

import numpy as np
import scipy.special

from bcn_keras.console import log, progress
from bcn_keras.dataset.pool import Guesses, apart_from
from bcn_keras.dataset.table import Dataset, picture_weights, rows_by_class
from bcn_keras.features.engine import answering_precision
from bcn_keras.features.store import FeatureStore
from bcn_keras.inference.calibration import fit_temperature
from bcn_keras.inference.novelty import LabelledVectors, are_unlike
from bcn_keras.models import solvers
from bcn_keras.models.classifier import vector_model
from bcn_keras.models.solvers import Linear
from bcn_keras.training import search
from bcn_keras.training.design import Parts, weighted
from bcn_keras.training.recipe import Recipe
from bcn_keras.training.search import Examples, Trial

# Of each class's guesses, round by round. Going by shares leaves the pool its own mix of classes.
TRUSTED = (0.3, 0.6, 0.9)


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


def usable_part(pool: Dataset, dataset: Dataset, folds: np.ndarray, store: FeatureStore) -> Dataset:
    """Less what shares a unit with a val or test picture, and what belongs to no class."""
    train, tests = dataset.split("train"), dataset.take(dataset.splits != "train")
    # As they will be scored, so that they pass through the backbone once.
    answering = dataclasses.replace(store, precision=answering_precision(store.precision))
    if not len(pool := apart_from(pool, tests, store.vectors, answering.vectors)):
        return pool
    compared = vector_model(store.backbone)
    known, new = (np.stack(list(store.through(x, compared).outputs())) for x in (train, pool))
    is_foreign = store.workers.anywhere(
        are_unlike(LabelledVectors(known, train.labels, folds), new)
    )
    if is_foreign.any():
        log.info("%d unlabelled pictures are left out, as unlike every class.", is_foreign.sum())
    return pool.take(~is_foreign)


def self_train(start: Trial, recipe: Recipe, examples: Examples, pool: Pool) -> SelfTrained:
    """From a ridge candidate's trial on `examples` that are loaded whole.

    Each fold is answered by a head whose guesses owe nothing to that fold's labels.
    """
    labels, names, both = examples.labels, examples.names, (examples.loaded.parts, pool.parts)
    design = np.concatenate([weighted(parts, start.candidate.shares) for parts in both])
    cosines = pool.tokens @ names.classes.T if names else 0.0
    rounds = _Rounds(start, examples, design @ design.T, cosines)
    pairs = search.fold_pairs(labels, examples.folds, False, recipe.relies_on_names)
    folds = progress("Learning from the unlabelled", len(pairs), "folds", iterable=pairs)
    scores = np.concatenate([rounds.run(train).scores(test) for train, test in folds])
    tested = np.concatenate([test for _, test in pairs])
    held_out = search.balanced(scores, labels, tested)
    trial = search.mixed_trial(
        recipe, start.candidate, held_out, examples.cosines(tested), examples.counts
    )
    whole = rounds.run(np.arange(len(labels)))
    logits = trial.mix.logits(whole.scores(rounds.pool), cosines, examples.counts)
    fit = Linear(design[whole.rows].T @ whole.dual.weights, whole.dual.bias)
    probabilities = scipy.special.softmax(logits / fit_temperature(trial.held_out), axis=1)
    return SelfTrained(trial, fit, Guesses(pool.pictures, probabilities))


class _Head(NamedTuple):
    """Ridge regression on some `rows` of a kernel, with each one's scores if it were left out."""

    kernel: np.ndarray
    rows: np.ndarray
    dual: Linear
    left_out: np.ndarray

    @classmethod
    def fit(cls, kernel: np.ndarray, rows: np.ndarray, targets: np.ndarray, l2: float) -> Self:
        weights = picture_weights(targets.argmax(axis=1), balanced=True)
        own = kernel[np.ix_(rows, rows)]
        return cls(kernel, rows, *solvers.kernel_ridge(own, targets, weights, l2))

    def scores(self, rows: np.ndarray) -> np.ndarray:
        return self.dual(self.kernel[np.ix_(rows, self.rows)])


@dataclasses.dataclass(frozen=True)
class _Rounds:
    start: Trial
    examples: Examples
    kernel: np.ndarray
    cosines: np.ndarray | float

    @property
    def pool(self) -> np.ndarray:
        return np.arange(len(self.examples.labels), len(self.kernel))

    def run(self, labelled: np.ndarray) -> _Head:
        pool, counts = self.pool, self.examples.counts
        one_hot, l2 = np.eye(len(counts), dtype=np.float32), self.start.candidate.probe.l2
        known = one_hot[self.examples.labels[labelled]]

        def fit(taken: np.ndarray, targets: np.ndarray) -> _Head:
            rows = np.concatenate([labelled, pool[taken]])
            return _Head.fit(self.kernel, rows, np.concatenate([known, targets]), l2)

        head = _Head.fit(self.kernel, labelled, known, l2)
        for share in TRUSTED:
            logits = self.start.mix.logits(head.scores(pool), self.cosines, counts)
            taken = surest(logits, share)
            head = fit(taken, one_hot[logits[taken].argmax(axis=1)])
        # This head is sure of its own guesses, right or wrong, and users will ask it about these
        # very pictures. So the last one learns what it would say of each without that guess.
        scores = head.scores(pool)
        scores[taken] = head.left_out[len(labelled) :]
        return fit(np.arange(len(pool)), scores)


def surest(logits: np.ndarray, share: float) -> np.ndarray:
    """Of the rows that each class wins, the share that it wins by the most."""
    second, first = np.partition(logits, -2, axis=1)[:, -2:].T
    classes = rows_by_class(logits.argmax(axis=1))
    ranked = (rows[np.argsort((second - first)[rows])] for rows in classes)
    return np.concatenate([rows[: round(share * len(rows))] for rows in ranked])
