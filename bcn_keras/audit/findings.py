"""A finding, and those that need no look at what the pictures show."""

import re
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple, Self

import numpy as np

from bcn_keras.data.index import Index

# Each kind as the summary words it, the gravest first.
KINDS = {
    "damaged": "Files that cannot be read",
    "flat": "Pictures of one flat colour",
    "listed_twice": "Pictures listed under two labels or splits",
    "duplicate_across_labels": "Copies under different labels",
    "duplicate_across_splits": "Copies in different splits",
    "duplicate": "Copies within a class and split",
    "near_duplicate_across_labels": "Near-duplicates under different labels",
    "near_duplicate_across_splits": "Near-duplicates in different splits",
    "near_duplicate": "Near-duplicates within a class and split",
    "similar_names": "Class names that differ only by case or spaces",
    "not_in_training": "Classes without a training picture",
    "likely_wrong_label": "Labels that are likely wrong",
    "outlier": "Pictures unlike all others of their class",
}


class Finding(NamedTuple):
    """`other` is the second picture or name, or the label that seems right."""

    kind: str
    path: str = ""
    label: str = ""
    split: str = ""
    other: str = ""
    detail: str = ""

    @classmethod
    def at(cls, kind: str, index: Index, row: int, other: str = "", detail: str = "") -> Self:
        label = index.class_names[index.labels[row]]
        return cls(kind, index.paths[row], label, str(index.splits[row]), other, detail)

    @classmethod
    def pair(cls, kind: str, index: Index, row: int, twin: int) -> Self:
        if index.labels[row] != index.labels[twin]:
            kind += "_across_labels"
        elif index.splits[row] != index.splits[twin]:
            kind += "_across_splits"
        detail = f"the other is {index.class_names[index.labels[twin]]} ({index.splits[twin]})"
        return cls.at(kind, index, row, index.paths[twin], detail)


def copies(index: Index) -> Iterator[Finding]:
    """Each later copy of a file, beside the first."""
    _, first, inverse = np.unique(index.digests, return_index=True, return_inverse=True)
    for row in np.flatnonzero(first[inverse] != np.arange(len(index))).tolist():
        yield Finding.pair("duplicate", index, row, first[inverse[row]])


def similar_names(index: Index) -> Iterator[Finding]:
    spellings = defaultdict(list)
    for name in index.class_names:
        spellings[re.sub(r"[\s_-]", "", name.casefold())].append(name)
    for first, *others in spellings.values():
        yield from (Finding("similar_names", label=name, other=first) for name in others)


def untrained_classes(index: Index) -> Iterator[Finding]:
    for label in np.flatnonzero(index.counts() == 0):
        yield Finding("not_in_training", label=index.class_names[label])
