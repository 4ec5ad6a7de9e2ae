"""The files of a run folder, and the record in `run.json` that describes the run."""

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
from bcn_keras.common.files import atomic, write_json
from bcn_keras.common.options import whole_numbers
from bcn_keras.dataset.near_duplicates import NearDuplicateIndex
from bcn_keras.dataset.renaming import Vocabulary
from bcn_keras.dataset.table import Dataset, Record
from bcn_keras.inference.decision import Decision
from bcn_keras.inference.hierarchy import Hierarchy
from bcn_keras.inference.novelty import Novelty
from bcn_keras.inference.recall import ClassScores, RecallLimit
from bcn_keras.inference.trade_off import NEVER, Thresholds, TradeOff

FORMAT_VERSION = 4

# The files and folders in a run folder.
RECORD = "run.json"
RUN_FLAGS = "run.flags"
MODEL = "model.keras"
REPORT = "report.html"
METRICS = "metrics.json"
PICTURES = "pictures.jsonl"
PREDICTIONS = "predictions.csv"
NOVELTY = "novelty.npz"
TRADE_OFF = "trade_off.npz"
CLASS_SCORES = "class_scores.npz"
NEAR_DUPLICATES = "twins.npz"  # The near-duplicate index.
CHECKPOINTS = "checkpoints"
SAVEPOINTS = "fits"
IN_TRAINING = "in_training"  # What `evaluate` needs beside a checkpoint.
LOGS = "tensorboard"

# A run records the version of each of these that is installed.
LIBRARIES = ("keras", "keras-hub", "tensorflow", "tensorflow-cpu", "numpy")

StoredArrays = TypeVar("StoredArrays", Novelty, TradeOff, ClassScores, NearDuplicateIndex)


def _installed_versions() -> dict[str, str]:
    """Returns the versions of this package, of Python and of the `LIBRARIES`."""
    versions = {"bcn_keras": bcn_keras.__version__, "python": platform.python_version()}
    for library in LIBRARIES:
        for distribution in importlib.metadata.distributions(name=library):
            versions[distribution.name] = distribution.version
    return versions


@dataclasses.dataclass(frozen=True)
class RunRecord:
    """The contents of `run.json`: how a run was made, and what its model needs to answer.

    docs/run-folder.md describes each field. The fields are a stored format, so one that is added
    needs a default.
    """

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
    recall_limits: list[dict[str, Any]] = field(default_factory=list)
    trained_on_boxes: bool = False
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
    versions: dict[str, str] = field(default_factory=_installed_versions)
    format_version: int = FORMAT_VERSION

    @property
    def group_thresholds(self) -> list[int]:
        """The training counts from which a class is common, and frequent."""
        return sorted(whole_numbers("group_thresholds", self.flags["group_thresholds"]))

    @property
    def is_adopted(self) -> bool:
        """True if the run holds a model that the user trained elsewhere."""
        return self.model_fingerprint is not None

    def vocabulary(self, others: Collection[str] = ()) -> Vocabulary:
        """Returns the run's class names with their renames, and any `others` that it is to have."""
        return Vocabulary({*self.class_names, *others}, self.renames)

    def write(self, folder: Path) -> None:
        """Writes the record as the folder's `run.json`."""
        write_json(folder / RECORD, dataclasses.asdict(self))

    def decision(
        self,
        novelty: Novelty | None,
        trade_off: TradeOff | None,
        class_scores: ClassScores | None = None,
    ) -> Decision:
        """Returns the rule that turns the run's logits into answers."""
        thresholds = Thresholds(self.unsure_below, self.parent_from, self.novel_parent_from)
        no_lineages = [()] * len(self.class_names)
        return Decision(
            class_names=self.class_names,
            temperature=self.temperature,
            thresholds=thresholds,
            hierarchy=Hierarchy(self.class_lineages or no_lineages),
            novelty=novelty,
            trade_off=trade_off,
            class_scores=class_scores,
            recall_limits=[RecallLimit(**limit) for limit in self.recall_limits],
        )


def write_pictures(folder: Path, pictures: Dataset) -> None:
    """Writes a run's table as `pictures.jsonl`, with a line for each picture."""
    with (
        atomic(folder / PICTURES, durable=True) as draft,
        draft.open("w", encoding="utf-8") as file,
    ):
        for row in range(len(pictures)):  # One by one, since there may be millions.
            fields = pictures.record(row)._asdict()
            del fields["file_digests"]
            file.write(json.dumps(fields) + "\n")


def read_pictures(folder: Path) -> list[Record]:
    """Reads a run's `pictures.jsonl` as it stands, whatever the run's format.

    Raises:
        UserError: If the file is missing or damaged.
    """
    file = folder / PICTURES
    try:
        return [_parse_picture(line) for line in file.read_bytes().splitlines()]
    except (OSError, AttributeError, TypeError, ValueError) as error:
        raise UserError(
            f"{file} cannot be read: {first_line(error)}. Copy the whole run folder again."
        ) from None


def _parse_picture(line: bytes) -> Record:
    """Returns the record on one line of `pictures.jsonl`."""
    fields = json.loads(line)
    return Record(**{name: _lists_as_tuples(value) for name, value in fields.items()})


def _lists_as_tuples(value: Any) -> Any:
    """Returns a JSON value with its lists, nested ones too, as the tuples that a record holds."""
    return tuple(map(_lists_as_tuples, value)) if isinstance(value, list) else value


def write_arrays(file: Path, arrays: StoredArrays | None) -> None:
    """Writes a named tuple of arrays as an `.npz` file. For `None` it writes nothing."""
    if arrays:
        with atomic(file, durable=True) as draft:
            np.savez(draft, allow_pickle=False, **arrays._asdict())


def read_arrays(
    file: Path, kind: type[StoredArrays], completed: Callable[[Arrays], Arrays] = dict
) -> StoredArrays:
    """Reads a file that `write_arrays` wrote.

    Args:
        file: The `.npz` file.
        kind: The named tuple to return, whose fields name the arrays.
        completed: Takes the file's arrays, and returns them with any that an older format lacks.

    Raises:
        UserError: If the file is missing or damaged.
    """
    try:
        with np.load(file) as stored:
            arrays = completed(dict(stored))
            return kind(*(arrays[name] for name in kind._fields))
    except (OSError, EOFError, KeyError, ValueError, zipfile.BadZipFile) as error:
        raise UserError(
            f"{file} cannot be loaded: {first_line(error)}. Copy the whole run folder again."
        ) from None
