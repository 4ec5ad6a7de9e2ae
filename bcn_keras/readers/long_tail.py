"""`--imbalance_ratio`: cuts a data set's training split to a long tail."""

import numpy as np

from bcn_keras.dataset.table import Dataset, class_name, rows_by_class
from bcn_keras.readers.layouts import tfds
from bcn_keras.readers.options import DataOptions


def cut_long_tail(dataset: Dataset, options: DataOptions) -> Dataset:
    """Thins the training split, and leaves the other splits whole.

    Class i of C keeps at most N_max · ratio^(-i / (C - 1)) pictures, and at least one. The classes
    are ranked by size, ties at random. In the published cut (Cao et al. 2019) they are ranked by
    their labels' order instead, and the limits are rounded down.
    """
    rng = np.random.default_rng(options.imbalance_seed)
    train = np.flatnonzero(dataset.splits == "train")
    classes = [train[rows] for rows in rows_by_class(dataset.labels[train])]
    largest, ratio = max(map(len, classes)), options.imbalance_ratio
    if options.imbalance_order == "published":
        ranks = _ranks_of_labels(dataset, options.data)
        ranked = sorted(classes, key=lambda rows: ranks[dataset.labels[rows[0]]])
        last = max(len(ranked) - 1, 1)
        limits = [int(largest * (1 / ratio) ** (rank / last)) for rank in range(len(ranked))]
    else:
        ranked = sorted((classes[i] for i in rng.permutation(len(classes))), key=len, reverse=True)
        limits = [round(limit) for limit in largest * ratio ** -np.linspace(0, 1, len(ranked))]
    kept = dataset.splits != "train"
    for rows, limit in zip(ranked, limits, strict=True):
        kept[rng.permutation(rows)[: max(1, limit)]] = True
    return dataset.take(kept)


def _ranks_of_labels(dataset: Dataset, data: str) -> list[int]:
    """Returns each class's number in a TFDS set, or else its place among the sorted names."""
    if not data.startswith(tfds.PREFIX):
        return list(range(len(dataset.class_names)))
    names = tfds.class_order(data.removeprefix(tfds.PREFIX))
    numbers = {class_name(name): number for number, name in enumerate(names)}
    return [numbers[name] for name in dataset.class_names]
