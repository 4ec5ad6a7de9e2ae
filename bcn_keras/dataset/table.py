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
    """A row of a `Dataset`: one picture, or one box of it.

    Attributes:
        path: Where it was last seen.
        label: Its class's name. It is empty if it has none, as for a discarded picture.
        split: "train", "val" or "test".
        group: Pictures with the same one belong together, as those of a burst or a site do.
        description: What its class looks like.
        lineage: What its class is a kind of.
        box: The part of the photo that the model is to see. It is empty for all of it.
        columns: The further cells of its row in a table, as (heading, cell).
        digest: Which picture its file holds, once that has been read. Metadata plays no part.
        labelled_by: The `data`, a `review`, or an `old run` that did not keep which it was.
        is_picked: Whether a review has brought it in, so that it is no fair sample.
        seen_by: The deepest part of the model that has learnt from it.
        archive: If it comes from an archive or a TFDS set: that source, and its name in there.
        problem: Why it cannot be used now.
        file_digests: What older runs and corrections know it by, once its file has been read. They
            are not stored.
        people: The boxes of the people that a detector has found in its photo. Pages blur them.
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
    people: tuple[Box, ...] = ()

    @property
    def key(self) -> str:
        """The picture's identity: its digest and box. A path stands in for an unknown digest."""
        return (self.digest or self.path) + box_text(self.box)


def class_name(text: str) -> str:
    """Returns one spelling of a name, however its accents and spaces were typed."""
    return unicodedata.normalize("NFC", text.replace("\N{NO-BREAK SPACE}", " ").strip())


# The array that holds each field of the records. Those of a class are kept once for the class.
ARRAY_OF_FIELD = {
    "path": "paths",
    "group": "groups",
    "box": "boxes",
    "digest": "digests",
    "archive": "archives",
    "problem": "problems",
    "columns": "columns",
    "labelled_by": "labelled_by",
    "seen_by": "seen_by",
    "is_picked": "is_picked",
    "file_digests": "file_digests",
    "people": "people",
}


@dataclasses.dataclass(frozen=True)
class Dataset:
    """A table of `Record`s, stored as columns, with one list of classes for all splits.

    Each array has a row for each picture. Those that are not listed here hold a field of `Record`.

    Attributes:
        class_names: The classes.
        descriptions: One for each class, as are the `lineages`.
        labels: Positions in `class_names`, and -1 for none.
        extents: The `Extent` of each checked picture of more than 8 bits, and `None` for the
            others. They are not stored.
        encodings: The `Encoding` of each checked picture, or else `None`. Nor are these stored.
    """

    class_names: tuple[str, ...]
    descriptions: tuple[str, ...]
    lineages: tuple[Lineage, ...]
    labels: np.ndarray
    splits: np.ndarray
    extents: np.ndarray
    encodings: np.ndarray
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
    people: np.ndarray

    @classmethod
    def from_records(cls, records: Iterable[Record]) -> Self:
        """Builds the table, sorted so that the order in which the records come plays no part.

        Raises:
            UserError: If there are more than `MAX_CLASSES` classes.
        """
        rows = sorted(records)
        names = [class_name(row.label) for row in rows]
        class_names = tuple(sorted(set(names) - {""}))
        if len(class_names) > MAX_CLASSES:
            raise UserError(
                f"The data has {len(class_names):,} classes, and the limit is {MAX_CLASSES:,}. "
                "Check that the labels are class names and not picture names."
            )
        # In reverse, so that the first description of a class wins.
        descriptions = {
            class_name(row.label): row.description for row in reversed(rows) if row.description
        }
        lineages = agreed_lineages(zip(names, (row.lineage for row in rows), strict=True))
        arrays = {
            array: np.fromiter((getattr(row, field) for row in rows), object, len(rows))
            for field, array in ARRAY_OF_FIELD.items()
        }
        return cls(
            class_names=class_names,
            descriptions=tuple(descriptions.get(name, "") for name in class_names),
            lineages=tuple(lineages.get(name, ()) for name in class_names),
            labels=_positions(names, class_names),
            splits=np.array([row.split for row in rows], "U5"),
            extents=np.full(len(rows), None),
            encodings=np.full(len(rows), None),
            **arrays,
        )

    def record(self, row: int) -> Record:
        """Returns one row as a `Record`."""
        fields = {field: getattr(self, array)[row] for field, array in ARRAY_OF_FIELD.items()}
        label = self.labels[row]
        if label >= 0:
            fields["label"] = self.class_names[label]
            fields["description"] = self.descriptions[label]
            fields["lineage"] = self.lineages[label]
        return Record(split=str(self.splits[row]), **fields)

    def records(self) -> list[Record]:
        """Returns every row as a `Record`."""
        return list(map(self.record, range(len(self))))

    def __len__(self) -> int:
        return len(self.paths)

    @property
    def keys(self) -> np.ndarray:
        """The `Record.key` of each row."""
        keys = np.where(self.digests == "", self.paths, self.digests)
        boxed = self.boxes.nonzero()
        keys[boxed] += np.array(list(map(box_text, self.boxes[boxed])), object)
        return keys

    @property
    def is_usable(self) -> np.ndarray:
        """A mask of the pictures that have a label and no problem."""
        return (self.labels >= 0) & (self.problems == "")

    def take(self, rows: np.ndarray | slice) -> Self:
        """Returns the rows that some positions, a mask or a slice select. All the classes stay."""
        columns: dict[str, Any] = {
            name: value[rows] for name, value in vars(self).items() if isinstance(value, np.ndarray)
        }
        return dataclasses.replace(self, **columns)

    def followed_by(self, other: Self) -> Self:
        """Returns the rows of both tables, in order.

        The labels of `other` are not translated, so they need not fit this table's classes.
        """
        columns: dict[str, Any] = {
            name: np.concatenate([value, getattr(other, name)])
            for name, value in vars(self).items()
            if isinstance(value, np.ndarray)
        }
        return dataclasses.replace(self, **columns)

    def usable(self) -> Self:
        """Returns the pictures that have a label and no problem."""
        return self.take(self.is_usable)

    def originals(self) -> np.ndarray:
        """Returns the positions of the rows that are no copy of an earlier one."""
        return np.sort(np.unique(self.keys, return_index=True)[1])

    def value_range(self) -> str | None:
        """Returns `--value_range` for the checked training pictures, if any of them needs one."""
        extents = list(filter(None, self.extents[self.is_usable & (self.splits == "train")]))
        if not extents:
            return None
        black, white = range_for(extents)
        return f"{black:.9g},{white:.9g}"

    def split(self, name: str) -> Self:
        """Returns the pictures of one split: "train", "val" or "test"."""
        return self.take(self.splits == name)

    def reported_split(self) -> str:
        """Returns the name of the split with labelled pictures that is furthest from training."""
        splits = self.splits[self.labels >= 0]
        return next((name for name in ("test", "val") if name in splits), "train")

    def counts(self) -> np.ndarray:
        """Returns the number of usable training pictures in each class."""
        labels = self.labels[self.is_usable & (self.splits == "train")]
        return np.bincount(labels, minlength=len(self.class_names))

    def describe(self) -> str:
        """Returns a sentence with the numbers of classes, and of usable pictures in each split."""
        counts = self.counts()
        parts = [
            f"{counts.sum():,} training pictures in {len(counts):,} classes "
            f"({min(counts, default=0)} to {max(counts, default=0)} each)"
        ]
        splits = self.splits[self.is_usable]
        for name in ("val", "test"):
            count = np.sum(splits == name)
            if count:
                parts.append(f"{count:,} {name}")
        return ", ".join(parts) + "."

    def relabelled(self, class_names: Sequence[str]) -> Self:
        """Returns the same pictures under other `class_names`. A class that they lack gets -1."""
        old_labels = _positions(class_names, self.class_names)
        new_labels = _positions([*self.class_names, ""], class_names)  # -1 takes the last.
        return dataclasses.replace(
            self,
            class_names=tuple(class_names),
            labels=new_labels[self.labels],
            descriptions=tuple(self.descriptions[old] if old >= 0 else "" for old in old_labels),
            lineages=tuple(self.lineages[old] if old >= 0 else () for old in old_labels),
        )

    def fingerprint(self) -> str:
        """Hashes the usable pictures' contents, labels, splits and groups, but not their paths."""
        usable = self.usable()
        groups = sorted({*self.groups[self.labels >= 0]} - {""})
        digest = hashlib.sha256(os.fsencode(repr(self.class_names) + "".join(usable.keys)))
        for column in (usable.labels, usable.splits, _positions(usable.groups.tolist(), groups)):
            digest.update(column.tobytes())
        return digest.hexdigest()

    def decisions_fingerprint(self) -> str:
        """Hashes which pictures a person has corrected, confirmed or discarded."""
        return digest_of(repr(sorted(self.keys[self.labelled_by == "review"])).encode())


def _positions(names: Sequence[str], vocabulary: Sequence[str]) -> np.ndarray:
    """Returns the position of each name in `vocabulary`, or -1 where it is not there."""
    position = {name: i for i, name in enumerate(vocabulary)}
    return np.array([position.get(name, -1) for name in names], np.int32)


def rows_by_class(labels: np.ndarray) -> list[np.ndarray]:
    """Returns the rows of each label that occurs, in rising order of label."""
    order = np.argsort(labels, kind="stable")
    return np.split(order, np.flatnonzero(np.diff(labels[order])) + 1)


def picture_weights(labels: np.ndarray, balanced: bool) -> np.ndarray:
    """Returns weights that sum to one: equal for each class if `balanced`, or else each picture."""
    weights = 1 / np.bincount(labels)[labels] if balanced else np.ones(len(labels))
    return weights / weights.sum()


def random_rows(total: int, limit: int, seed: int) -> np.ndarray:
    """Draws at most `limit` of `total` rows without replacement, and returns them in order."""
    return np.sort(np.random.default_rng(seed).permutation(total)[:limit])
