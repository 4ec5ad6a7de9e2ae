"""`run.json`: what a run is, and all that its model needs beside its weights."""

import dataclasses
import importlib.metadata
import json
import platform
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import bcn_keras
from bcn_keras.errors import UserError, first_line
from bcn_keras.files import write_json
from bcn_keras.options import whole_numbers

FORMAT_VERSION = 3
RECORD = "run.json"
MODEL = "model.keras"
METRICS = "metrics.json"
PICTURES = "pictures.jsonl"
PREDICTIONS = "predictions.csv"
LIBRARIES = ("keras", "keras-hub", "tensorflow", "tensorflow-cpu", "numpy")


def _versions() -> dict[str, str]:
    installed = {
        d.name: d.version for n in LIBRARIES for d in importlib.metadata.distributions(name=n)
    }
    return {"bcn_keras": bcn_keras.__version__, "python": platform.python_version(), **installed}


@dataclass(frozen=True)
class RunRecord:
    """docs/run-folder.md describes each field. A field that is added needs a default."""

    request: dict[str, Any]
    flags: dict[str, Any]
    data_fingerprint: str
    class_names: list[str]
    class_counts: list[int]
    decisions_fingerprint: str | None = None
    finished: bool = False
    temperature: float = 1.0
    unsure_below: float = 0.5
    calibrated_on: str | None = None
    parent_from: float = 0.95
    novel_parent_from: float = 0.95
    knows_novel: bool = False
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
    def thresholds(self) -> list[int]:
        """The training counts from which a class is common, and frequent."""
        return sorted(whole_numbers("group_thresholds", self.flags["group_thresholds"]))

    def write(self, folder: Path) -> None:
        write_json(folder / RECORD, dataclasses.asdict(self))

    @classmethod
    def read(cls, folder: Path, flag: str = "workdir") -> Self:
        if not (folder / RECORD).is_file():
            raise UserError(f"{folder} is not a run folder: it has no {RECORD}. Check --{flag}.")
        try:
            contents = json.loads((folder / RECORD).read_text(encoding="utf-8"))
            version = int(contents["format_version"])
            if version <= FORMAT_VERSION:
                known = [f.name for f in dataclasses.fields(cls) if f.name in contents]
                return cls(**{name: contents[name] for name in known})
        except (KeyError, TypeError, ValueError) as error:
            raise UserError(f"{folder / RECORD} is damaged: {first_line(error)}.") from None
        raise UserError(
            f"{folder} has run-folder format {version}, and this bcn_keras reads up to "
            f"{FORMAT_VERSION}. Upgrade to a newer bcn_keras."
        )
