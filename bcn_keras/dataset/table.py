"""The one table of pictures, which every source gives and every run stores."""

import dataclasses
import hashlib
import os
import unicodedata
from collections.abc import Iterable, Sequence
from typing import Any, Literal, NamedTuple, Self

import numpy as np

from bcn_keras.common.errors import UserError
from bcn_keras.dataset.lineages import Lineage, agreed_lineages
from bcn_keras.images.boxes import Box, box_text
from bcn_keras.images.depth import range_for
from bcn_keras.images.digests import digest_of

MAX_CLASSES = 100_000
SPLIT_NAMES = {
    **dict.fromkeys(("train", "training", "trainval"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "dev"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}


class Record(NamedTuple):
    """One picture, or one box of it: a row of a `Dataset`.

    Attributes:
        path: Where it was last seen.
        label: Empty if it has none, as a discarded picture does.
        group: Pictures with the same one belong together, as those of a burst or a site do.
        description: What its class looks like.
        lineage: What its class is a kind of.
        columns: The further cells of its row in a table, as (heading, cell).
        digest: Which picture its file holds, once that has been read. Metadata plays no part.
        labelled_by: The `data`, a `review`, or an `old run` that did not keep which it was.
        is_picked: Whether a review has brought it in, so that it is no fair sample.
        seen_by: The deepest part of the model that has learnt from it.
        archive: If its file is only a copy in the cache: the archive, and its name in there.
        problem: Why it cannot be used now.
        file_digests: What older runs and corrections know it by, once its file has been read. They
            are not stored.
    """

    path: str
    label: str = ""
    split: str = "train"
    group: str = ""
    description: str = ""
    lineage: Lineage = ()
    box: Box = ()
    columns: tuple[tuple[str, str], ...] = ()
    digest: str = ""
    labelled_by: Literal["data", "review", "old run"] = "data"
    seen_by: Literal["", "head", "backbone"] = ""
    archive: tuple[str, ...] = ()
    problem: str = ""
    is_picked: bool = False
    file_digests: tuple[str, ...] = ()

    @property
    def key(self) -> str:
        """Which picture it is: its contents and its box. A path stands in for unread contents."""
        return (self.digest or self.path) + box_text(self.box)


def class_name(text: str) -> str:
    """One spelling of a name, however its accents and spaces were typed."""
    return unicodedata.normalize("NFC", text.replace("\N{NO-BREAK SPACE}", " ").strip())


# The array that holds each field of the records. Those of a class are kept once for the class.
ARRAYS = {
    "path": "paths",
    "group": "groups",
    "box": "boxes",
    "digest": "digests",
    "archive": "archives",
    "problem": "problems",
    **{name: name for name in ("columns", "labelled_by", "seen_by", "is_picked", "file_digests")},
}


@dataclasses.dataclass(frozen=True)
class Dataset:
    """`Record`s as columns, with one vocabulary for all splits.

    Attributes:
        descriptions: One for each class, as are the `lineages`.
        labels: Positions in `class_names`, and -1 for none.
        extents: Of the deep pictures' samples, once they are checked. They are not stored.
    """

    class_names: tuple[str, ...]
    descriptions: tuple[str, ...]
    lineages: tuple[Lineage, ...]
    labels: np.ndarray
    splits: np.ndarray
    extents: np.ndarray
    paths: np.ndarray
    groups: np.ndarray
    boxes: np.ndarray
    columns: np.ndarray
    digests: np.ndarray
    labelled_by: np.ndarray
    seen_by: np.ndarray
    archives: np.ndarray
    problems: np.ndarray
    is_picked: np.ndarray
    file_digests: np.ndarray

    @classmethod
    def from_records(cls, records: Iterable[Record]) -> Self:
        """Sorts the pictures, so that the order in which a source lists them changes nothing."""
        rows = sorted(records)
        names = [class_name(row.label) for row in rows]
        class_names = tuple(sorted(set(names) - {""}))
        if len(class_names) > MAX_CLASSES:
            raise UserError(
                f"The data has {len(class_names):,} classes, and the limit is {MAX_CLASSES:,}. "
                "Check that the labels are class names and not picture names."
            )
        described = {class_name(r.label): r.description for r in reversed(rows) if r.description}
        lineages = agreed_lineages(zip(names, (row.lineage for row in rows), strict=True))
        arrays = {
            array: np.fromiter((getattr(row, field) for row in rows), object, len(rows))
            for field, array in ARRAYS.items()
        }
        return cls(
            class_names=class_names,
            descriptions=tuple(described.get(name, "") for name in class_names),
            lineages=tuple(lineages.get(name, ()) for name in class_names),
            labels=_positions(names, class_names),
            splits=np.array([row.split for row in rows], "U5"),
            extents=np.full(len(rows), None),
            **arrays,
        )

    def record(self, row: int) -> Record:
        own = {field: getattr(self, array)[row] for field, array in ARRAYS.items()}
        if (label := self.labels[row]) >= 0:
            own["label"] = self.class_names[label]
            own["description"], own["lineage"] = self.descriptions[label], self.lineages[label]
        return Record(split=str(self.splits[row]), **own)

    def records(self) -> list[Record]:
        return list(map(self.record, range(len(self))))

    def __len__(self) -> int:
        return len(self.paths)

    @property
    def keys(self) -> np.ndarray:
        """Each record's `key`."""
        keys = np.where(self.digests == "", self.paths, self.digests)
        boxed = self.boxes.nonzero()
        keys[boxed] += np.array(list(map(box_text, self.boxes[boxed])), object)
        return keys

    @property
    def is_usable(self) -> np.ndarray:
        return (self.labels >= 0) & (self.problems == "")

    def take(self, rows: np.ndarray | slice) -> Self:
        columns: dict[str, Any] = {
            name: value[rows] for name, value in vars(self).items() if isinstance(value, np.ndarray)
        }
        return dataclasses.replace(self, **columns)

    def followed_by(self, other: Self) -> Self:
        """The rows of both, in order. The labels of `other` do not fit this vocabulary."""
        columns: dict[str, Any] = {
            name: np.concatenate([value, getattr(other, name)])
            for name, value in vars(self).items()
            if isinstance(value, np.ndarray)
        }
        return dataclasses.replace(self, **columns)

    def usable(self) -> Self:
        return self.take(self.is_usable)

    def originals(self) -> np.ndarray:
        """The rows that are no copy of an earlier one."""
        return np.sort(np.unique(self.keys, return_index=True)[1])

    def value_range(self) -> str | None:
        """`--value_range` for the checked training pictures, if any of them needs one."""
        extents = list(filter(None, self.extents[self.is_usable & (self.splits == "train")]))
        return "{:.9g},{:.9g}".format(*range_for(extents)) if extents else None

    def split(self, name: str) -> Self:
        return self.take(self.splits == name)

    def reported_split(self) -> str:
        """The split that is furthest from training."""
        splits = self.splits[self.labels >= 0]
        return next((name for name in ("test", "val") if name in splits), "train")

    def counts(self) -> np.ndarray:
        """The usable training pictures of each class."""
        labels = self.labels[self.is_usable & (self.splits == "train")]
        return np.bincount(labels, minlength=len(self.class_names))

    def describe(self) -> str:
        counts, splits = self.counts(), self.splits[self.is_usable]
        others = (f", {n:,} {s}" for s in ("val", "test") if (n := np.sum(splits == s)))
        return (
            f"{counts.sum():,} training pictures in {len(counts):,} classes "
            f"({min(counts, default=0)} to {max(counts, default=0)} each){''.join(others)}."
        )

    def relabelled(self, class_names: Sequence[str]) -> Self:
        """The same pictures in another vocabulary. Classes that it lacks get the label -1."""
        own = _positions(class_names, self.class_names)
        return dataclasses.replace(
            self,
            class_names=tuple(class_names),
            labels=_positions([*self.class_names, ""], class_names)[self.labels],
            descriptions=tuple(self.descriptions[i] if i >= 0 else "" for i in own),
            lineages=tuple(self.lineages[i] if i >= 0 else () for i in own),
        )

    def fingerprint(self) -> str:
        """Changes with any usable picture's contents, label, split or group, but not its place."""
        usable = self.usable()
        groups = sorted({*self.groups[self.labels >= 0]} - {""})
        digest = hashlib.sha256(os.fsencode(repr(self.class_names) + "".join(usable.keys)))
        for column in (usable.labels, usable.splits, _positions(usable.groups.tolist(), groups)):
            digest.update(column.tobytes())
        return digest.hexdigest()

    def decisions_fingerprint(self) -> str:
        """Changes with which pictures a person has corrected, confirmed or discarded."""
        return digest_of(repr(sorted(self.keys[self.labelled_by == "review"])).encode())


def _positions(names: Sequence[str], vocabulary: Sequence[str]) -> np.ndarray:
    position = {name: i for i, name in enumerate(vocabulary)}
    return np.array([position.get(name, -1) for name in names], np.int32)


def rows_by_class(labels: np.ndarray) -> list[np.ndarray]:
    """The rows of each label that occurs, in rising order of label."""
    order = np.argsort(labels, kind="stable")
    return np.split(order, np.flatnonzero(np.diff(labels[order])) + 1)


def picture_weights(labels: np.ndarray, balanced: bool) -> np.ndarray:
    """Weights that sum to one: equal for each class, or else for each picture."""
    weights = 1 / np.bincount(labels)[labels] if balanced else np.ones(len(labels))
    return weights / weights.sum()


def random_rows(total: int, limit: int, seed: int) -> np.ndarray:
    """At most `limit` of so many rows, in order."""
    return np.sort(np.random.default_rng(seed).permutation(total)[:limit])
