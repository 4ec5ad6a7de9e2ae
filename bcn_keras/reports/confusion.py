"""The report's confusion matrix, with the pictures behind each cell."""

from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np
from scipy.cluster import hierarchy
from scipy.spatial import distance

from bcn_keras.metrics.scores import Scored
from bcn_keras.reports.offline import thumbnails

MAX_CLASSES = 300
PER_CELL, MAX_THUMBNAILS, SIDE = 8, 600, 128


def matrix(scored: Scored) -> dict[str, Any]:
    """`names`, their pictures' `totals`, and the `cells` that hold any, with places in `names`."""
    labels, answers, scores = scored.labels, *(part[:, 0] for part in scored.ranking)
    classes = _shown_classes(labels[labels >= 0], answers[labels >= 0])
    places, cells = {label: place for place, label in enumerate(classes)}, defaultdict(list)
    for row in np.argsort(-scores, kind="stable").tolist():
        if labels[row] in places and answers[row] in places:
            cells[places[labels[row]], places[answers[row]]].append(row)

    # Each kind of mistake gets one picture before any gets two. The right answers come after.
    queue = sorted(
        (turn + (label == answer) * 2.5, -len(rows), row)
        for (label, answer), rows in cells.items()
        for turn, row in enumerate(rows[:PER_CELL])
        if label != answer or turn < 2
    )
    drawn = [row for *_, row in queue[:MAX_THUMBNAILS]]
    urls = dict(zip(drawn, thumbnails(scored.pictures.files[drawn].tolist(), SIDE), strict=True))

    def shown(row: int) -> tuple[str, float, str | None]:
        return Path(scored.pictures.paths[row]).name, round(float(scores[row]), 3), urls.get(row)

    return {
        "names": [scored.vocabulary.names[label] for label in classes],
        "totals": [int(np.sum(labels == label)) for label in classes],
        "cells": [
            (*at, len(rows), [*map(shown, rows[:PER_CELL])]) for at, rows in sorted(cells.items())
        ],
    }


def _shown_classes(labels: np.ndarray, answers: np.ndarray) -> list[int]:
    """Those of the commonest mistakes, in an order that puts look-alikes side by side."""
    pairs, counts = np.unique(np.column_stack([labels, answers]), axis=0, return_counts=True)
    order = np.lexsort((-counts, pairs[:, 0] == pairs[:, 1]))
    classes = np.sort(list(dict.fromkeys(pairs[order].ravel().tolist()))[:MAX_CLASSES])
    if len(classes) < 3:
        return classes.tolist()
    inside = np.isin(pairs, classes).all(axis=1)
    mixed = np.zeros((len(classes), len(classes)))
    mixed[*np.searchsorted(classes, pairs[inside]).T] = counts[inside]
    mixed /= np.maximum(mixed.sum(axis=1, keepdims=True), 1)
    gaps = distance.squareform(2 - mixed - mixed.T, checks=False)
    leaves = hierarchy.leaves_list(hierarchy.linkage(gaps, "average"))
    is_clean = (mixed + mixed.T).sum(axis=1) == 2 * mixed.diagonal()
    return classes[sorted(leaves, key=lambda leaf: is_clean[leaf])].tolist()
