"""Findings from a frozen backbone's vector of each picture."""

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
from bcn_keras.models import solvers

VALUES_AT_ONCE = 2**24
NEIGHBOURS, LINKS, BUILD_WIDTH, SEARCH_WIDTH = 20, 32, 56, 32
PENALTY = 0.5
CALIBRATED_ON = 2000
# A label is doubted where it gets less than the first probability, and one rival over the second.
DOUBTED, RIVAL = 0.05, 0.7


def near_duplicates(dataset: Dataset, vectors: np.ndarray) -> Iterator[Finding]:
    """Each picture beside its nearest earlier one, of all and of another split or label."""
    least = 1 - near_duplicate_radius(vectors, dataset.labels) ** 2 / 2
    # Later copies of a file are reported as such already.
    rows = dataset.originals()
    dataset, vectors = dataset.take(rows), vectors[rows]
    for row, (similarities, others) in enumerate(zip(*nearest(vectors), strict=True)):
        twins = others[(similarities >= least) & (others >= 0) & (others < row)]
        found = [Finding.pair("near_duplicate", dataset, row, twin) for twin in twins]
        yield from {finding.kind: finding for finding in reversed(found)}.values()


def nearest(vectors: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The cosines and rows of each unit vector's nearest, itself among them, or -1 for none.

    A graph of neighbours finds nearly all of them, in far less time than comparing every pair.
    """
    graph = faiss.IndexHNSWFlat(vectors.shape[1], LINKS, faiss.METRIC_INNER_PRODUCT)
    graph.hnsw.efConstruction, graph.hnsw.efSearch = BUILD_WIDTH, SEARCH_WIDTH
    graph.add(vectors)
    return graph.search(vectors, NEIGHBOURS)


def wrong_labels(dataset: Dataset, vectors: np.ndarray) -> list[Finding]:
    """The most doubted first. No picture is judged by a model that saw it or a near-duplicate."""
    labels, num_classes = dataset.labels, len(dataset.class_names)
    train = np.flatnonzero(dataset.splits == "train")
    if len(np.unique(labels[train])) < 2:
        return []
    folds = np.full(len(dataset), NO_FOLD)  # Val and test are judged by a fit on all of train.
    folds[train] = Splits.of(dataset.take(train), vectors[train]).folds(FOLDS, seed=0)

    judged = []
    for fold in np.unique(folds):
        seen = train[folds[train] != fold]
        rows = np.flatnonzero((folds == fold) & np.isin(labels, labels[seen]))
        if len(rows):
            blocks = (vectors[block] for block in _blocks(seen, vectors.shape[1]))
            judged.append((rows, solvers.ridge(blocks, labels[seen], num_classes, [PENALTY])[0]))
    if not judged:
        return []
    temperature = _temperature(judged, vectors, labels)

    doubts = []
    for rows, fit in judged:
        for block in _blocks(rows, num_classes):
            probabilities = scipy.special.softmax(fit(vectors[block]) / temperature, axis=1)
            for i in _doubted(probabilities, labels[block]):
                row, p = block[i], probabilities[i]
                own, rival = p[labels[row]], dataset.class_names[p.argmax()]
                detail = f"{p.max():.0%} for the other label, {own:.1%} for its own"
                doubts.append((own, Finding.at("likely_wrong_label", dataset, row, rival, detail)))
    return [finding for _, finding in sorted(doubts)]


def doubted_labels(train: Dataset, held_out: HeldOut) -> list[dict[str, Any]]:
    """The same from a probe's own folds, for the run's record. A review's word is final."""
    probabilities = scipy.special.softmax(held_out.logits / fit_temperature(held_out), axis=1)
    return [
        {
            "path": train.paths[row],
            "box": list(train.boxes[row]),
            "digest": train.digests[row],
            "label": train.class_names[train.labels[row]],
            "answer": train.class_names[probabilities[i].argmax()],
            "score": float(probabilities[i].max()),
        }
        for i in _doubted(probabilities, held_out.labels)
        for row in [np.asarray(held_out.rows)[i]]
        if train.labelled_by[row] != "review"
    ]


def _doubted(probabilities: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """The rows whose labels are in doubt, the most doubted first."""
    own = probabilities[np.arange(len(labels)), labels]
    rows = np.flatnonzero((own < DOUBTED) & (probabilities.max(axis=1) > RIVAL))
    return rows[np.argsort(own[rows], kind="stable")]


def _temperature(
    judged: list[tuple[np.ndarray, solvers.Linear]], vectors: np.ndarray, labels: np.ndarray
) -> float:
    rng = np.random.default_rng(0)
    samples = [(rng.permutation(rows)[: CALIBRATED_ON // len(judged)], fit) for rows, fit in judged]
    logits = np.concatenate([fit(vectors[rows]) for rows, fit in samples])
    labels = np.concatenate([labels[rows] for rows, _ in samples])
    return fit_temperature(HeldOut(logits, labels, picture_weights(labels, balanced=False)))


def _blocks(rows: np.ndarray, width: int) -> list[np.ndarray]:
    size = max(VALUES_AT_ONCE // width, 1)
    return np.split(rows, range(size, len(rows), size))
