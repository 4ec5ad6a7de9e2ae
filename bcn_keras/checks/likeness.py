"""Finds near-duplicates and likely wrong labels, from a backbone's vector of each picture."""

from collections.abc import Iterator
from typing import Any

import faiss
import numpy as np
import scipy.special

from bcn_keras.checks.findings import Finding
from bcn_keras.dataset.directions import near_duplicate_radius
from bcn_keras.dataset.splits import FOLDS, NO_FOLD, Splits
from bcn_keras.dataset.table import Dataset, picture_weights
from bcn_keras.inference.calibration import HeldOut, fit_temperature
from bcn_keras.models.cross_validation import Fold, cross_validate_ridge, row_blocks
from bcn_keras.models.solvers import Linear

NEIGHBOURS = 20
# The HNSW graph's links for each picture, and the width of its searches while built and used.
LINKS, BUILD_WIDTH, SEARCH_WIDTH = 32, 56, 32
RIDGE_PENALTY = 0.5
CALIBRATION_PICTURES = 2000
# A label is doubted where its own probability is this low, and one other label's this high.
MAX_DOUBTED_PROBABILITY = 0.05
MIN_RIVAL_PROBABILITY = 0.7


def near_duplicates(dataset: Dataset, vectors: np.ndarray) -> Iterator[Finding]:
    """Yields a finding for each picture that nearly duplicates an earlier one.

    A picture gets one finding of each kind, beside its nearest match of that kind. The kinds tell
    a match in another split, or under another label, from a harmless one.
    """
    min_cosine = 1 - near_duplicate_radius(vectors, dataset.labels) ** 2 / 2
    # Later copies of a file are reported as such already.
    originals = dataset.originals()
    dataset = dataset.take(originals)
    cosines, neighbours = nearest(vectors[originals])
    for row, others in enumerate(neighbours):
        is_earlier_match = (cosines[row] >= min_cosine) & (others >= 0) & (others < row)
        nearest_of_kind = {}
        for match in reversed(others[is_earlier_match]):
            finding = Finding.pair("near_duplicate", dataset, row, match)
            nearest_of_kind[finding.kind] = finding
        yield from nearest_of_kind.values()


def nearest(vectors: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns the cosines and the rows of each unit vector's nearest neighbours, nearest first.

    A vector is its own neighbour, and a row of -1 means none. A graph of neighbours finds nearly
    all of them, in far less time than comparing every pair.
    """
    graph = faiss.IndexHNSWFlat(vectors.shape[1], LINKS, faiss.METRIC_INNER_PRODUCT)
    graph.hnsw.efConstruction = BUILD_WIDTH
    graph.hnsw.efSearch = SEARCH_WIDTH
    graph.add(vectors)
    return graph.search(vectors, NEIGHBOURS)


def wrong_labels(dataset: Dataset, vectors: np.ndarray) -> list[Finding]:
    """Finds the labels that a cross-validated classifier doubts, the most doubted first.

    No picture is judged by a classifier that has seen it or a near-duplicate of it.
    """
    labels = dataset.labels
    num_classes = len(dataset.class_names)
    folds = _judging_folds(dataset, vectors)
    if not folds:
        return []
    fits = [
        fit for [fit] in cross_validate_ridge(vectors, labels, folds, num_classes, [RIDGE_PENALTY])
    ]
    temperature = _temperature(folds, fits, vectors, labels)

    doubts = []
    for fold, fit in zip(folds, fits, strict=True):
        for rows in row_blocks(fold.test, num_classes):
            probabilities = scipy.special.softmax(fit(vectors[rows]) / temperature, axis=1)
            for position in _doubted(probabilities, labels[rows]):
                row, scores = rows[position], probabilities[position]
                label_score = scores[labels[row]]
                rival = dataset.class_names[scores.argmax()]
                detail = f"{scores.max():.0%} for the other label, {label_score:.1%} for its own"
                finding = Finding.at("likely_wrong_label", dataset, row, rival, detail)
                doubts.append((label_score, finding))
    return [finding for _, finding in sorted(doubts)]


def doubted_labels(train: Dataset, held_out: HeldOut) -> list[dict[str, Any]]:
    """Lists the labels that a probe's own folds doubt, for the run's record.

    A label that a person has given in the review is never doubted.
    """
    probabilities = scipy.special.softmax(held_out.logits / fit_temperature(held_out), axis=1)
    doubted = []
    for position in _doubted(probabilities, held_out.labels):
        row, scores = np.asarray(held_out.rows)[position], probabilities[position]
        if train.labelled_by[row] != "review":
            doubted.append(
                {
                    "path": train.paths[row],
                    "box": list(train.boxes[row]),
                    "digest": train.digests[row],
                    "label": train.class_names[train.labels[row]],
                    "answer": train.class_names[scores.argmax()],
                    "score": float(scores.max()),
                }
            )
    return doubted


def _judging_folds(dataset: Dataset, vectors: np.ndarray) -> list[Fold]:
    """Cross-validates the train split, and tests the other splits on all of it."""
    labels = dataset.labels
    train = np.flatnonzero(dataset.splits == "train")
    if len(np.unique(labels[train])) < 2:
        return []
    numbers = np.full(len(dataset), NO_FOLD)
    numbers[train] = Splits.of(dataset.take(train), vectors[train]).folds(FOLDS, seed=0)
    folds = []
    for number in np.unique(numbers):
        seen = train[numbers[train] != number]
        judged = np.flatnonzero((numbers == number) & np.isin(labels, labels[seen]))
        if len(judged):
            folds.append(Fold(seen, judged))
    return folds


def _doubted(probabilities: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Returns the rows whose labels are in doubt, the most doubted first."""
    label_scores = probabilities[np.arange(len(labels)), labels]
    has_rival = probabilities.max(axis=1) > MIN_RIVAL_PROBABILITY
    rows = np.flatnonzero((label_scores < MAX_DOUBTED_PROBABILITY) & has_rival)
    return rows[np.argsort(label_scores[rows], kind="stable")]


def _temperature(
    folds: list[Fold], fits: list[Linear], vectors: np.ndarray, labels: np.ndarray
) -> float:
    """Fits the temperature that calibrates the folds' classifiers, on a sample of each fold."""
    rng = np.random.default_rng(0)
    samples = [rng.permutation(fold.test)[: CALIBRATION_PICTURES // len(folds)] for fold in folds]
    logits = np.concatenate([fit(vectors[rows]) for fit, rows in zip(fits, samples, strict=True)])
    sampled_labels = labels[np.concatenate(samples)]
    weights = picture_weights(sampled_labels, balanced=False)
    return fit_temperature(HeldOut(logits, sampled_labels, weights))
