"""The kinds of fault that `check_data` reports, and the checks that need no backbone."""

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
FINDING_TITLES = {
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
# The kinds that can be found only with a backbone's vector of each picture.
KINDS_FROM_VECTORS = (
    "near_duplicate_across_labels",
    "near_duplicate_across_splits",
    "near_duplicate",
    "likely_wrong_label",
    "outlier",
)

THUMBNAIL = PictureSpec(64, "stretch")
MAX_FLAT_RANGE = 3  # The most that any channel of a flat picture's thumbnail varies, out of 255.


class Finding(NamedTuple):
    """A fault in the data, which is a row of findings.csv.

    Attributes:
        kind: What is wrong, such as `damaged` or `likely_wrong_label`.
        path: The picture. It is empty where the finding is about a whole class.
        label: The picture's label, or the class.
        split: The picture's split.
        other: The second picture or class name, or the label that seems right.
        detail: More about the fault, in words.
    """

    kind: str
    path: str = ""
    label: str = ""
    split: str = ""
    other: str = ""
    detail: str = ""

    @classmethod
    def at(cls, kind: str, dataset: Dataset, row: int, other: str = "", detail: str = "") -> Self:
        """Returns a finding about the picture in one row of a dataset."""
        return cls(
            kind=kind,
            path=dataset.paths[row],
            label=dataset.class_names[dataset.labels[row]],
            split=str(dataset.splits[row]),
            other=other,
            detail=detail,
        )

    @classmethod
    def pair(cls, kind: str, dataset: Dataset, row: int, twin: int) -> Self:
        """Returns a finding that the picture in `row` repeats the one in row `twin`.

        `kind` is `duplicate` or `near_duplicate`. It gets a suffix where the two pictures differ in
        their labels, or else in their splits.
        """
        if dataset.labels[row] != dataset.labels[twin]:
            kind += "_across_labels"
        elif dataset.splits[row] != dataset.splits[twin]:
            kind += "_across_splits"
        twin_label = dataset.class_names[dataset.labels[twin]]
        detail = f"the other is {twin_label} ({dataset.splits[twin]})"
        return cls.at(kind, dataset, row, other=dataset.paths[twin], detail=detail)


def find_damaged_files(dataset: Dataset) -> Iterator[Finding]:
    """Yields each picture that cannot be used, from a dataset whose problems are filled in."""
    for row in np.flatnonzero(~dataset.is_usable).tolist():
        yield Finding.at("damaged", dataset, row, detail=dataset.problems[row])


def find_copies(dataset: Dataset) -> Iterator[Finding]:
    """Yields each later copy of a picture, beside the first."""
    _, first_rows, key_indices = np.unique(dataset.keys, return_index=True, return_inverse=True)
    first_copy_of = first_rows[key_indices]
    for row in np.flatnonzero(first_copy_of != np.arange(len(dataset))).tolist():
        yield Finding.pair("duplicate", dataset, row, first_copy_of[row])


def find_similar_names(dataset: Dataset) -> Iterator[Finding]:
    """Yields each class name that repeats an earlier one but for its case or separators."""
    spellings = defaultdict(list)
    for name in dataset.class_names:
        spellings[re.sub(r"[\s_-]", "", name.casefold())].append(name)
    for first_name, *other_names in spellings.values():
        for name in other_names:
            yield Finding("similar_names", label=name, other=first_name)


def find_untrained_classes(dataset: Dataset) -> Iterator[Finding]:
    """Yields each class that has no training picture."""
    for label in np.flatnonzero(dataset.counts() == 0):
        yield Finding("not_in_training", label=dataset.class_names[label])


def find_flat_pictures(dataset: Dataset) -> Iterator[Finding]:
    """Yields each picture of one colour: a lens cap, a failed export or a wrong range of values."""
    spec = dataclasses.replace(THUMBNAIL, value_range=dataset.value_range())
    thumbnails = glance_at(dataset.records(), spec, lambda picture: framed(picture, spec))
    bar = progress("Looking for flat pictures", len(dataset), iterable=thumbnails)
    for row, pixels in enumerate(bar):
        if pixels is not None and np.ptp(pixels, axis=(0, 1)).max() <= MAX_FLAT_RANGE:
            colour = ", ".join(f"{value:.0f}" for value in pixels.mean(axis=(0, 1)))
            yield Finding.at("flat", dataset, row, detail=f"red, green and blue are {colour}")
