"""The files of a run folder, and `run.json`: what a run is, and what its model needs to answer."""

import dataclasses
import importlib.metadata
import json
import platform
import zipfile
from collections.abc import Callable, Collection
from dataclasses import field
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

import bcn_keras
from bcn_keras.common.batches import Arrays
from bcn_keras.common.errors import UserError, first_line
from bcn_keras.common.files import atomic, write_json, write_text
from bcn_keras.common.options import whole_numbers
from bcn_keras.dataset.near_duplicates import NearDuplicateIndex
from bcn_keras.dataset.renaming import Vocabulary
from bcn_keras.dataset.table import Dataset, Record
from bcn_keras.inference.decision import Decision
from bcn_keras.inference.hierarchy import Hierarchy
from bcn_keras.inference.novelty import Novelty
from bcn_keras.inference.trade_off import NEVER, Thresholds, TradeOff

FORMAT_VERSION = 4
RECORD = "run.json"
MODEL = "model.keras"
METRICS = "metrics.json"
PICTURES = "pictures.jsonl"
PREDICTIONS = "predictions.csv"
NOVELTY, TRADE_OFF, TWINS = "novelty.npz", "trade_off.npz", "twins.npz"

LIBRARIES = ("keras", "keras-hub", "tensorflow", "tensorflow-cpu", "numpy")


Stored = TypeVar("Stored", Novelty, TradeOff, NearDuplicateIndex)


def _versions() -> dict[str, str]:
    installed = {
        d.name: d.version for n in LIBRARIES for d in importlib.metadata.distributions(name=n)
    }
    return {"bcn_keras": bcn_keras.__version__, "python": platform.python_version(), **installed}


@dataclasses.dataclass(frozen=True)
class RunRecord:
    """docs/run-folder.md describes each field. A field that is added needs a default."""

    request: dict[str, Any]
    flags: dict[str, Any]
    data_fingerprint: str
    class_names: list[str]
    class_counts: list[int]
    decisions_fingerprint: str | None = None
    given: list[str] = field(default_factory=list)
    named_classes: list[str] = field(default_factory=list)
    renames: list[dict[str, str]] = field(default_factory=list)
    model_fingerprint: str | None = None
    pool_fingerprint: str | None = None
    teacher: str | None = None
    unlabelled_used: int = 0
    finished: bool = False
    temperature: float = 1.0
    unsure_below: float = NEVER
    calibrated_on: str | None = None
    parent_from: float = 0.95
    novel_parent_from: float = 0.95
    knows_novel: bool = False
    place_column: str | None = None
    holds_out_places: bool = False
    place_accuracies: dict[str, float] = field(default_factory=dict)
    one_place_classes: list[str] = field(default_factory=list)
    novel_caught: float | None = None
    near_duplicate_radius: float = 0.25
    precision: str = "float32"
    class_lineages: list[list[str]] = field(default_factory=list)
    class_norms: list[float] = field(default_factory=list)
    history: list[dict[str, Any]] = field(default_factory=list)
    race: list[dict[str, Any]] = field(default_factory=list)
    search: list[dict[str, Any]] = field(default_factory=list)
    labels_checked: int = 0
    doubted_labels: list[dict[str, Any]] = field(default_factory=list)
    errors_after_doubling: float | None = None
    versions: dict[str, str] = field(default_factory=_versions)
    format_version: int = FORMAT_VERSION

    @property
    def group_thresholds(self) -> list[int]:
        """The training counts from which a class is common, and frequent."""
        return sorted(whole_numbers("group_thresholds", self.flags["group_thresholds"]))

    @property
    def is_adopted(self) -> bool:
        return self.model_fingerprint is not None

    def vocabulary(self, others: Collection[str] = ()) -> Vocabulary:
        """Gives the run's class names with their past, and any `others` that it is to have."""
        return Vocabulary({*self.class_names, *others}, self.renames)

    def write(self, folder: Path) -> None:
        write_json(folder / RECORD, dataclasses.asdict(self))

    def decision(self, novelty: Novelty | None, trade_off: TradeOff | None) -> Decision:
        thresholds = Thresholds(self.unsure_below, self.parent_from, self.novel_parent_from)
        hierarchy = Hierarchy(self.class_lineages or [()] * len(self.class_names))
        return Decision(
            self.class_names, self.temperature, thresholds, hierarchy, novelty, trade_off
        )


def write_pictures(folder: Path, pictures: Dataset) -> None:
    lines = []
    for record in pictures.records():
        fields = record._asdict()
        del fields["file_digests"]
        lines.append(json.dumps(fields) + "\n")
    write_text(folder / PICTURES, "".join(lines))


def read_pictures(folder: Path) -> list[Record]:
    file = folder / PICTURES
    try:
        lines = map(json.loads, file.read_bytes().splitlines())
        return [Record(**{name: _frozen(x) for name, x in line.items()}) for line in lines]
    except (OSError, AttributeError, TypeError, ValueError) as error:
        raise UserError(
            f"{file} cannot be read: {first_line(error)}. Copy the whole run folder again."
        ) from None


def _frozen(value: Any) -> Any:
    return tuple(map(_frozen, value)) if isinstance(value, list) else value


def write_arrays(file: Path, arrays: Stored | None) -> None:
    if arrays:
        with atomic(file, durable=True) as draft:
            np.savez(draft, allow_pickle=False, **arrays._asdict())


def read_arrays(
    file: Path, kind: type[Stored], completed: Callable[[Arrays], Arrays] = dict
) -> Stored:
    """`completed` adds any arrays that the file may lack."""
    try:
        with np.load(file) as stored:
            arrays = completed(dict(stored))
            return kind(*(arrays[name] for name in kind._fields))
    except (OSError, EOFError, KeyError, ValueError, zipfile.BadZipFile) as error:
        raise UserError(
            f"{file} cannot be loaded: {first_line(error)}. Copy the whole run folder again."
        ) from None


RUN_FLAGS = "run.flags"


CHECKPOINTS = "checkpoints"


SAVEPOINTS = "fits"


LOGS = "tensorboard"
