"""How the search for near-duplicates grows, and how many planted pairs it finds."""

import time

import numpy as np

from bcn_keras.checks.likeness import near_duplicates
from bcn_keras.common.console import table
from bcn_keras.dataset.directions import centred_directions
from bcn_keras.dataset.table import Dataset, Record

ROWS = (20_000, 60_000, 200_000)
WIDTH, PER_CLASS, PAIRS = 384, 50, 1000


def compare() -> str:
    rows = [("Vectors", "Seconds", "Planted pairs found")]
    for count in ROWS:
        seconds, found = _measure(count)
        rows.append((f"{count:,}", f"{seconds:.0f}", f"{found:.1%}"))
    return table(rows)


def _measure(count: int) -> tuple[float, float]:
    """On made-up vectors in classes. Each twin lies at a fifth of a class's usual distance."""
    rng, labels = np.random.default_rng(0), np.arange(count) // PER_CLASS
    vectors = rng.standard_normal((count, WIDTH), np.float32)
    vectors += rng.standard_normal((count // PER_CLASS, WIDTH), np.float32)[labels]
    firsts, twins = rng.permutation(count)[: 2 * PAIRS].reshape(2, -1)
    vectors[twins] = vectors[firsts] + 0.28 * rng.standard_normal((PAIRS, WIDTH), np.float32)
    dataset = Dataset.from_records(Record(f"{i:07d}", str(y)) for i, y in enumerate(labels))
    dataset.digests[:] = dataset.paths

    start = time.perf_counter()
    findings = near_duplicates(dataset, centred_directions(vectors))
    found = {frozenset((int(each.path), int(each.other))) for each in findings}
    planted = set(map(frozenset, zip(firsts.tolist(), twins.tolist(), strict=True)))
    return time.perf_counter() - start, len(found & planted) / PAIRS
