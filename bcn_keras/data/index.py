"""The one form that every source of pictures takes."""

import dataclasses
import hashlib
import os
import unicodedata
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from bcn_keras.data.boxes import Box
from bcn_keras.data.lineages import Lineage, agreed_lineages
from bcn_keras.errors import UserError

MAX_CLASSES = 100_000
NO_GROUP = -1
SPLIT_NAMES = {
    **dict.fromkeys(("train", "training", "trainval"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "dev"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}


class Record(NamedTuple):
    """One picture as a source lists it. Pictures of one `group` are never held out apart."""

    path: str
    label: str
    split: str = "train"
    group: str = ""
    description: str = ""  # Of its class.
    lineage: Lineage = ()  # Of its class.
    box: Box = ()


@dataclasses.dataclass(frozen=True)
class Listed:
    """A picture to answer for, as a list names it. One with a `problem` gets no answer."""

    path: str
    box: Box = ()
    group: str = ""
    problem: str = ""


def class_name(text: str) -> str:
    """One spelling of a name, however its accents and spaces were typed."""
    return unicodedata.normalize("NFC", text.replace("\N{NO-BREAK SPACE}", " ").strip())


def digest_of(contents: bytes) -> str:
    return hashlib.sha256(contents).hexdigest()[:32]


@dataclasses.dataclass(frozen=True)
class Index:
    """Pictures in rows, with one vocabulary for all splits.

    `paths` are the user's files. `files` are what to decode: the same, or plain copies of unusual
    ones and of `boxes`. `digests` identify the contents of `paths` and their boxes, once
    `checking.check_pictures` has read them. `descriptions` say what each class looks like, and
    `lineages` what it is a kind of. Both are empty where the source does not.
    """

    class_names: tuple[str, ...]
    paths: np.ndarray
    labels: np.ndarray
    splits: np.ndarray
    groups: np.ndarray
    files: np.ndarray
    digests: np.ndarray
    boxes: np.ndarray
    descriptions: tuple[str, ...]
    lineages: tuple[Lineage, ...]

    @classmethod
    def from_records(cls, records: Iterable[Record]) -> Self:
        """Sorts the pictures, so that the order in which a source lists them changes nothing."""
        rows = sorted(records)
        names = [class_name(row.label) for row in rows]
        class_names = tuple(sorted(set(names)))
        if len(class_names) > MAX_CLASSES:
            raise UserError(
                f"The data has {len(class_names):,} classes, and the limit is {MAX_CLASSES:,}. "
                "Check that the labels are class names and not picture names."
            )
        paths = np.array([row.path for row in rows], object)
        groups = sorted({row.group for row in rows} - {""})
        described = {class_name(r.label): r.description for r in reversed(rows) if r.description}
        lineages = agreed_lineages(zip(names, (row.lineage for row in rows), strict=True))
        return cls(
            class_names=class_names,
            paths=paths,
            labels=_positions(names, class_names),
            splits=np.array([row.split for row in rows], "U5"),
            groups=_positions([row.group for row in rows], groups),
            files=paths,
            digests=np.full(len(rows), "", object),
            boxes=np.fromiter((row.box for row in rows), object, len(rows)),
            descriptions=tuple(described.get(name, "") for name in class_names),
            lineages=tuple(lineages.get(name, ()) for name in class_names),
        )

    def records(self) -> list[Record]:
        """What `from_records` takes, with numbers for the groups' names."""
        rows = zip(
            self.paths, self.labels, self.splits.tolist(), self.groups, self.boxes, strict=True
        )
        return [
            Record(
                *(path, self.class_names[label], split, "" if group == NO_GROUP else str(group)),
                *(self.descriptions[label], self.lineages[label], box),
            )
            for path, label, split, group, box in rows
        ]

    def listed(self, row: int) -> Listed:
        return Listed(self.paths[row], self.boxes[row])

    def __len__(self) -> int:
        return len(self.paths)

    def take(self, rows: np.ndarray | slice) -> Self:
        columns: dict[str, Any] = {
            name: value[rows] for name, value in vars(self).items() if isinstance(value, np.ndarray)
        }
        return dataclasses.replace(self, **columns)

    def originals(self) -> np.ndarray:
        """The rows of checked pictures that are no copy of an earlier one."""
        return np.sort(np.unique(self.digests, return_index=True)[1])

    def file_digests(self) -> np.ndarray:
        """Those of `files`. A converted copy has its own as its name."""
        digests, copies = self.digests.copy(), np.flatnonzero(self.files != self.paths)
        digests[copies] = [os.path.basename(file).partition(".")[0] for file in self.files[copies]]
        return digests

    def split(self, name: str) -> Self:
        return self.take(self.splits == name)

    def reported_split(self) -> str:
        """The split that is furthest from training."""
        return next((name for name in ("test", "val") if name in self.splits), "train")

    def counts(self) -> np.ndarray:
        """The training split's pictures per class."""
        return np.bincount(self.labels[self.splits == "train"], minlength=len(self.class_names))

    def describe(self) -> str:
        counts = self.counts()
        others = (f", {n:,} {s}" for s in ("val", "test") if (n := np.sum(self.splits == s)))
        return (
            f"{counts.sum():,} training pictures in {len(counts):,} classes "
            f"({counts.min()} to {counts.max()} each){''.join(others)}."
        )

    def relabelled(self, class_names: Sequence[str]) -> Self:
        """The same pictures in another vocabulary. Classes that it lacks get the label -1."""
        own = _positions(class_names, self.class_names)
        return dataclasses.replace(
            self,
            class_names=tuple(class_names),
            labels=_positions(self.class_names, class_names)[self.labels],
            descriptions=tuple(self.descriptions[i] if i >= 0 else "" for i in own),
            lineages=tuple(self.lineages[i] if i >= 0 else () for i in own),
        )

    def fingerprint(self) -> str:
        """Changes with any picture's contents, label, split or group, but not with its place."""
        digest = hashlib.sha256(repr(self.class_names).encode() + "".join(self.digests).encode())
        for column in (self.labels, self.splits, self.groups):
            digest.update(column.tobytes())
        return digest.hexdigest()


def _positions(names: Sequence[str], vocabulary: Sequence[str]) -> np.ndarray:
    position = {name: i for i, name in enumerate(vocabulary)}
    return np.array([position.get(name, -1) for name in names], np.int32)


def rows_by_class(labels: np.ndarray) -> list[np.ndarray]:
    """The rows of each label that occurs, in rising order of label."""
    order = np.argsort(labels, kind="stable")
    return np.split(order, np.flatnonzero(np.diff(labels[order])) + 1)
