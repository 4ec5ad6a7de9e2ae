"""Measures how the search for near-duplicates scales, and how many planted pairs it finds."""

import time

import numpy as np

from bcn_keras.checks.likeness import near_duplicates
from bcn_keras.common.console import table
from bcn_keras.dataset.directions import centred_directions
from bcn_keras.dataset.table import Dataset, Record

VECTOR_COUNTS = (20_000, 60_000, 200_000)
VECTOR_WIDTH = 384
VECTORS_PER_CLASS = 50
NUM_PLANTED_PAIRS = 1000
COPY_NOISE = 0.28  # It puts a near-duplicate at a fifth of the usual distance within a class.


def compare() -> str:
    """Returns the table of the search's time and recall for each number of vectors."""
    rows = [("Vectors", "Seconds", "Planted pairs found")]
    for count in VECTOR_COUNTS:
        seconds, recall = _time_search(count)
        rows.append((f"{count:,}", f"{seconds:.0f}", f"{recall:.1%}"))
    return table(rows)


def _time_search(count: int) -> tuple[float, float]:
    """Searches `count` made-up vectors in classes, among which near-duplicates are planted.

    Returns:
        The seconds that it took, and the share of the planted pairs that it found.
    """
    rng = np.random.default_rng(0)
    labels = np.arange(count) // VECTORS_PER_CLASS
    vectors = rng.standard_normal((count, VECTOR_WIDTH), np.float32)
    class_means = rng.standard_normal((count // VECTORS_PER_CLASS, VECTOR_WIDTH), np.float32)
    vectors += class_means[labels]
    originals, copies = rng.permutation(count)[: 2 * NUM_PLANTED_PAIRS].reshape(2, -1)
    noise = rng.standard_normal((NUM_PLANTED_PAIRS, VECTOR_WIDTH), np.float32)
    vectors[copies] = vectors[originals] + COPY_NOISE * noise

    # A picture's path is its row's number, and serves as its digest too.
    records = (Record(f"{row:07d}", str(label)) for row, label in enumerate(labels))
    dataset = Dataset.from_records(records)
    dataset.digests[:] = dataset.paths

    start = time.perf_counter()
    findings = near_duplicates(dataset, centred_directions(vectors))
    found = {frozenset((int(finding.path), int(finding.other))) for finding in findings}
    planted = set(map(frozenset, zip(originals.tolist(), copies.tolist(), strict=True)))
    return time.perf_counter() - start, len(found & planted) / NUM_PLANTED_PAIRS
