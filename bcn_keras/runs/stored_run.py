"""A finished run, and its answers for pictures."""

import copy
import dataclasses
import functools
import logging
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from bcn_keras.common.batches import Arrays
from bcn_keras.common.cache import cache_entry
from bcn_keras.common.console import caveat, log, progress
from bcn_keras.common.errors import UserError
from bcn_keras.common.runtime import Deferred, has_gpu
from bcn_keras.common.stamps import stamp
from bcn_keras.dataset.near_duplicates import NearDuplicateIndex
from bcn_keras.dataset.pictures import (
    ModelInput,
    Picture,
    name_of,
    read_inputs,
    warn_of_notes,
)
from bcn_keras.dataset.table import Dataset, Record
from bcn_keras.features import engine as engines
from bcn_keras.features.engine import Engine
from bcn_keras.images.decoding import UnreadableError
from bcn_keras.images.framing import PictureSpec
from bcn_keras.inference.decision import Decision, Prediction
from bcn_keras.inference.recall import NO_LIMITS, ClassScores, wanted_recalls
from bcn_keras.runs import archive
from bcn_keras.runs.cached_model import CachedModel, can_write_to_cache
from bcn_keras.runs.deciding import PictureGroup, decide
from bcn_keras.runs.migrate import (
    read_dataset_of,
    read_metrics,
    read_novelty,
    read_record,
    read_trade_off,
    with_thresholds,
)
from bcn_keras.runs.model_inputs import PictureOutput, PictureReader, apply_model
from bcn_keras.runs.record import CLASS_SCORES, MODEL, NEAR_DUPLICATES, RunRecord, read_arrays

if TYPE_CHECKING:
    import keras

    from bcn_keras.common.workers import Workers

classifiers = Deferred("bcn_keras.models.classifier")
devices = Deferred("bcn_keras.common.devices")

TRAINED_ON_BOXES = (
    "The model was trained on boxes, and does far worse on photos that are not cut out."
)


class StoredRun:
    """A trained model with its framing, its class names and its `Decision`.

    A job that has just trained a run gives its `model` and `near_duplicates`. Otherwise they are
    read from the folder when they are first used.

    Attributes:
        folder: Holds its files. That of an archive lies in the cache.
        source: What names it on a command line: its folder, its archive, or a handle on the hub.
    """

    def __init__(
        self,
        folder: Path,
        record: RunRecord,
        decision: Decision,
        model: "keras.Model | None" = None,
        near_duplicates: NearDuplicateIndex | None = None,
    ) -> None:
        self.folder = folder
        self.source = str(folder)
        self.record = record
        self.decision = decision
        if model is not None:
            self.model = model
            self.near_duplicates = near_duplicates

    @classmethod
    def open(cls, run_folder: str | os.PathLike[str], flag: str = "workdir") -> Self:
        """Opens a finished run of any format. `flag` names its flag in error messages."""
        source = os.fspath(run_folder)
        if not source:
            raise UserError("--workdir is missing. Give the folder of a finished run.")
        is_archive = archive.is_archive(source)
        folder = archive.unpack(source, flag) if is_archive else Path(source).expanduser()
        record = read_record(folder, flag)
        if not record.finished:
            raise UserError(f"The run in {folder} has not finished. Its command will resume it.")
        novelty = read_novelty(folder) if record.knows_novel else None
        trade_off = read_trade_off(folder)
        scores_file = folder / CLASS_SCORES
        class_scores = read_arrays(scores_file, ClassScores) if scores_file.exists() else None
        record = with_thresholds(record, trade_off)
        run = cls(folder.absolute(), record, record.decision(novelty, trade_off, class_scores))
        if is_archive:
            run.source = archive.absolute(source)
        return run

    def with_min_recall(self, flag: str | None) -> Self:
        """Returns the run under another `--min_recall`. With `None` it keeps its own."""
        if flag is None:
            return self
        run = copy.copy(self)
        run.decision = self.decision.at_recall(wanted_recalls(flag, self.record.vocabulary()))
        run.record = dataclasses.replace(
            self.record,
            flags=self.record.flags | {"min_recall": flag},
            recall_limits=[limit._asdict() for limit in run.decision.recall_limits],
        )
        for limit in run.decision.recall_limits:
            level = logging.INFO if limit.proven >= limit.wanted else logging.WARNING
            log.log(level, "%s", limit.describe())
        return run

    def without_min_recall(self) -> Self:
        """Returns the run with each picture's best class as its label, which counts must go by."""
        return self.with_min_recall(NO_LIMITS)

    @property
    def is_archive(self) -> bool:
        """Whether it comes from `export --format=run`, and so has none of its pictures."""
        return self.source != str(self.folder)

    @property
    def name(self) -> str:
        """The name of its folder, its archive or its repository."""
        if self.is_archive:
            return Path(self.source).name.removesuffix(archive.SUFFIX)
        return self.folder.resolve().name

    @property
    def output_folder(self) -> Path:
        """Where a command writes by default: its folder, or for an archive the working one."""
        return Path() if self.is_archive else self.folder

    @property
    def notes_folder(self) -> Path:
        """Where it remembers what its reviews have shown. An archive is never written to."""
        return cache_entry("unpacked", "notes", self.source) if self.is_archive else self.folder

    @functools.cached_property
    def model(self) -> "keras.Model":
        """The Keras model from pixels to logits. Its first use loads it, and TensorFlow with it."""
        return classifiers.load_model(self.folder / MODEL)

    @functools.cached_property
    def near_duplicates(self) -> NearDuplicateIndex | None:
        """The index that finds near-duplicates of the training pictures, if the run has one."""
        file = self.folder / NEAR_DUPLICATES
        return read_arrays(file, NearDuplicateIndex) if file.exists() else None

    @property
    def class_names(self) -> list[str]:
        """The classes, in the order of the model's outputs."""
        return self.record.class_names

    @property
    def metrics(self) -> dict[str, Any]:
        """The contents of `metrics.json`."""
        return read_metrics(self.folder)

    @functools.cached_property
    def pictures(self) -> PictureSpec:
        """The framing and the size of the model's input."""
        return PictureSpec.of(self.record.flags)

    def dataset(self, *hints: str | None) -> Dataset:
        """Returns the run's table of pictures. `hints` are paths where they may have moved to."""
        return read_dataset_of(self.folder, hints)

    def answers(
        self,
        subjects: Sequence[PictureGroup],
        top_k: int,
        decision: Decision | None = None,
        title: str | None = "Predicting",
        read: PictureReader | None = None,
    ) -> Iterator[Prediction]:
        """Yields one answer for each subject, with the path and box of its first picture.

        Args:
            subjects: Each is one picture, or several that belong together.
            top_k: How many labels and scores each answer has.
            decision: The rule to go by, if it has other thresholds than the run's.
            title: As for `outputs`.
            read: As for `outputs`.
        """
        if top_k < 1:
            raise UserError(f"`top_k` must be positive. Received: top_k={top_k}")
        pictures = [picture for subject in subjects for picture in subject]
        outputs = self.outputs(pictures, title, read)
        return decide(subjects, outputs, decision or self.decision, top_k)

    def outputs(
        self,
        pictures: Sequence[Picture],
        title: str | None = None,
        read: PictureReader | None = None,
    ) -> Iterator[PictureOutput]:
        """Yields each picture's `logits`, `vector`, `contrast` and `note`, or its error.

        If all the pictures are files, their features go through the cache.

        Args:
            pictures: Records, paths, files' bytes, PIL pictures or arrays.
            title: The progress bar's title. Without one, nothing is shown or warned of.
            read: What decodes the pictures in place of `read_inputs`. With it, every picture is
                decoded and computed, and the cache is not used.
        """
        if not pictures:
            return
        if title:
            self.warn_of_whole_photos(pictures)
        files = _as_records(pictures)
        if files and read is None and self._can_cache():
            outputs = self._cached_model.outputs(files)
        else:
            outputs = apply_model(self._run_whole, (read or self.read_inputs)(pictures))
        notes = []
        bar = progress(title, len(pictures), iterable=outputs)
        for output, picture in zip(bar, pictures, strict=True):
            if title and isinstance(output, dict) and output["note"]:
                notes.append((name_of(picture), str(output["note"])))
            yield output
        warn_of_notes(notes)

    def calibrated_logits(
        self, pictures: Sequence[Picture], title: str | None = None
    ) -> np.ndarray:
        """Returns the logits over the run's temperature. An unreadable picture is a `UserError`."""
        outputs = require_readable(pictures, self.outputs(pictures, title))
        return np.stack([output["logits"] for output in outputs]) / self.record.temperature

    def warn_of_whole_photos(self, pictures: Sequence[Picture]) -> None:
        """Warns if the model has learnt from boxes, and none of the pictures is one."""
        has_boxes = any(isinstance(picture, Record) and picture.box for picture in pictures)
        if self.record.trained_on_boxes and not has_boxes:
            caveat(f"{TRAINED_ON_BOXES} Give a detector's boxes as --detections.")

    def read_inputs(self, pictures: Sequence[Picture]) -> Iterator[ModelInput | UnreadableError]:
        """Decodes and frames pictures for the model, and yields each one's input or its error."""
        return read_inputs(pictures, self.pictures)

    def answering_model(self) -> "keras.Model":
        """Returns the Keras model from pixels to the `logits` and the `vector` of each picture."""
        return classifiers.Classifier.from_model(self.model).answering_model()

    def on_devices(self, workers: "Workers") -> Self:
        """Returns the run with engines of its own, on the replicas of one machine's `workers`."""
        run = type(self)(self.folder, self.record, self.decision)
        run.source = self.source
        run._workers = workers
        return run

    @functools.cached_property
    def engine(self) -> Engine:
        """The engine that runs `answering_model`, for pictures that do not go through the cache."""

        def load_model() -> "keras.Model":
            return classifiers.Classifier.from_model(self._replicated_model).answering_model()

        return engines.open_engine(self._identity, load_model, self._dtype, self._workers)

    def awaits_conversion(self) -> bool:
        """Returns whether `convert` would spare `engine` the loading of TensorFlow."""
        return not (has_gpu() or engines.is_converted(self._identity, self._dtype == "int8"))

    def convert(self) -> None:
        """Caches an ONNX copy of the whole model, for `engine`."""
        engines.convert(self._identity, self.answering_model(), self._dtype == "int8")

    def convert_head(self) -> None:
        """Caches an ONNX copy of the head, so that the next command need not load the model."""
        is_large = self.model.count_params() >= engines.MIN_WEIGHTS_TO_CONVERT
        if is_large and self._can_cache() and not has_gpu():
            self._cached_model  # noqa: B018  (opening it converts the head)

    def _run_whole(self, inputs: Iterator[ModelInput]) -> Iterator[Arrays]:
        return self.engine(picture.pixels for picture in inputs)

    def _can_cache(self) -> bool:
        """Returns whether features can be cached. An adopted model has no separate backbone."""
        return not self.record.is_adopted and can_write_to_cache()

    @functools.cached_property
    def _cached_model(self) -> CachedModel:
        return CachedModel(
            self._identity,
            lambda: self._replicated_model,
            self.pictures,
            self._dtype,
            self._workers,
        )

    @functools.cached_property
    def _workers(self) -> "Workers | None":
        """The devices that answer: all this machine's GPUs, or `None` for its CPU."""
        return devices.all_local_devices() if has_gpu() else None

    @functools.cached_property
    def _replicated_model(self) -> "keras.Model":
        """The Keras model, with a copy of its weights on each of the devices that answer."""
        if not self._workers or len(self._workers.local_replicas) == 1:
            return self.model
        with self._workers.strategy.scope():
            return classifiers.load_model(self.folder / MODEL)

    @property
    def _identity(self) -> bytes:
        """The name of its model in the cache."""
        return stamp(str(self.folder / MODEL))

    @property
    def _dtype(self) -> str:
        return engines.answering_dtype(self.record.precision)


def _as_records(pictures: Sequence[Picture]) -> list[Record] | None:
    """Returns a record of each picture, or `None` if any of them is not a file."""
    records = []
    for picture in pictures:
        if isinstance(picture, Record):
            records.append(picture)
        elif isinstance(picture, str):
            records.append(Record(picture))
        else:
            return None
    return records


def require_readable(
    pictures: Sequence[Picture], outputs: Iterator[PictureOutput]
) -> Iterator[Arrays]:
    """Yields the pictures' `outputs`, and raises `UserError` at one that cannot be read."""
    for output, picture in zip(outputs, pictures, strict=True):
        if isinstance(output, UnreadableError):
            raise UserError(f"{name_of(picture)} cannot be read: {output}.")
        yield output
