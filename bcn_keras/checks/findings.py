"""A finding, and those that need no backbone."""

import dataclasses
import re
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple, Self

import numpy as np

from bcn_keras.common.console import progress
from bcn_keras.dataset.pictures import glance_at
from bcn_keras.dataset.table import Dataset
from bcn_keras.images.framing import PictureSpec, framed

# Each kind as the summary words it, the gravest first.
FINDINGS = {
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

THUMBNAIL = PictureSpec(64, "stretch")
FLAT = 3  # Of 255: the most that any channel of the thumbnail may vary.


class Finding(NamedTuple):
    """`other` is the second picture or name, or the label that seems right."""

    kind: str
    path: str = ""
    label: str = ""
    split: str = ""
    other: str = ""
    detail: str = ""

    @classmethod
    def at(cls, kind: str, dataset: Dataset, row: int, other: str = "", detail: str = "") -> Self:
        label = dataset.class_names[dataset.labels[row]]
        return cls(kind, dataset.paths[row], label, str(dataset.splits[row]), other, detail)

    @classmethod
    def pair(cls, kind: str, dataset: Dataset, row: int, twin: int) -> Self:
        if dataset.labels[row] != dataset.labels[twin]:
            kind += "_across_labels"
        elif dataset.splits[row] != dataset.splits[twin]:
            kind += "_across_splits"
        detail = (
            f"the other is {dataset.class_names[dataset.labels[twin]]} ({dataset.splits[twin]})"
        )
        return cls.at(kind, dataset, row, dataset.paths[twin], detail)


def copies(dataset: Dataset) -> Iterator[Finding]:
    """Each later copy of a file, beside the first."""
    _, first, inverse = np.unique(dataset.keys, return_index=True, return_inverse=True)
    for row in np.flatnonzero(first[inverse] != np.arange(len(dataset))).tolist():
        yield Finding.pair("duplicate", dataset, row, first[inverse[row]])


def similar_names(dataset: Dataset) -> Iterator[Finding]:
    spellings = defaultdict(list)
    for name in dataset.class_names:
        spellings[re.sub(r"[\s_-]", "", name.casefold())].append(name)
    for first, *others in spellings.values():
        yield from (Finding("similar_names", label=name, other=first) for name in others)


def untrained_classes(dataset: Dataset) -> Iterator[Finding]:
    for label in np.flatnonzero(dataset.counts() == 0):
        yield Finding("not_in_training", label=dataset.class_names[label])


def flat_pictures(dataset: Dataset) -> Iterator[Finding]:
    """Those that show nothing: a lens cap, a failed export, or a wrong range of values."""
    spec = dataclasses.replace(THUMBNAIL, value_range=dataset.value_range())
    seen = glance_at(dataset.records(), spec, lambda picture: framed(picture, spec))
    bar = progress("Looking for flat pictures", len(dataset), iterable=seen)
    for row, pixels in enumerate(bar):
        if pixels is not None and np.ptp(pixels, axis=(0, 1)).max() <= FLAT:
            colour = ", ".join(f"{value:.0f}" for value in pixels.mean(axis=(0, 1)))
            yield Finding.at("flat", dataset, row, detail=f"red, green and blue are {colour}")
