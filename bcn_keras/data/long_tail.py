"""A long-tailed cut of any dataset."""

import numpy as np

from bcn_keras.data.dataset import Dataset, rows_by_class


def cut_long_tail(dataset: Dataset, ratio: float, seed: int) -> Dataset:
    """Thins the training split, and leaves the other splits whole.

    Classes are ranked by size, ties at random. Rank i of C keeps at most
    N_max · ratio^(-i / (C - 1)) pictures, and at least one.
    """
    rng = np.random.default_rng(seed)
    train = np.flatnonzero(dataset.splits == "train")
    classes = rows_by_class(dataset.labels[train])
    ranked = sorted((classes[i] for i in rng.permutation(len(classes))), key=len, reverse=True)
    limits = len(ranked[0]) * ratio ** -np.linspace(0, 1, len(ranked))
    kept = dataset.splits != "train"
    for rows, limit in zip(ranked, limits, strict=True):
        kept[train[rng.permutation(rows)[: max(1, round(limit))]]] = True
    return dataset.take(kept)
