"""A finished run, and its answers."""

import dataclasses
import functools
import itertools
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from bcn_keras.common.batches import Arrays
from bcn_keras.common.console import progress
from bcn_keras.common.errors import UserError
from bcn_keras.common.hardware import in_parallel
from bcn_keras.common.runtime import Deferred, has_gpu
from bcn_keras.common.stamps import stamp
from bcn_keras.dataset.near_duplicates import NearDuplicateIndex
from bcn_keras.dataset.pictures import Picture, name_of, open_picture, warn_of_notes
from bcn_keras.dataset.table import Dataset
from bcn_keras.features import engine as engines
from bcn_keras.features.engine import DECODED_AHEAD, Engine
from bcn_keras.images.decoding import UnreadableError
from bcn_keras.images.framing import PictureSpec, contrast, framed
from bcn_keras.inference.decision import Decision, Prediction
from bcn_keras.runs.migrate import (
    read_dataset_of,
    read_metrics,
    read_novelty,
    read_record,
    read_trade_off,
    with_thresholds,
)
from bcn_keras.runs.record import MODEL, TWINS, RunRecord, read_arrays

if TYPE_CHECKING:
    import keras

# From a picture to the model's input and any note. It raises `UnreadableError`.
PictureReader = Callable[[Picture], tuple[np.ndarray, str]]

classifiers = Deferred("bcn_keras.models.classifier")


class StoredRun:
    """A model with its framing, class names and `Decision`."""

    def __init__(
        self,
        folder: Path,
        record: RunRecord,
        decision: Decision,
        model: "keras.Model | None" = None,
        twins: NearDuplicateIndex | None = None,
    ) -> None:
        self.folder, self.record, self.decision = folder, record, decision
        if model is not None:
            self.model, self.twins = model, twins

    @classmethod
    def open(cls, run_folder: str | os.PathLike[str], flag: str = "workdir") -> Self:
        if not os.fspath(run_folder):
            raise UserError("--workdir is missing. Give the folder of a finished run.")
        folder = Path(run_folder).expanduser()
        record = read_record(folder, flag)
        if not record.finished:
            raise UserError(f"The run in {folder} has not finished. Its command will resume it.")
        novelty = read_novelty(folder) if record.knows_novel else None
        trade_off = read_trade_off(folder)
        record = with_thresholds(record, trade_off)
        return cls(folder.absolute(), record, record.decision(novelty, trade_off))

    @functools.cached_property
    def model(self) -> "keras.Model":
        """From pixels to logits. It is loaded on first use, and TensorFlow with it."""
        return classifiers.load_model(self.folder / MODEL)

    @functools.cached_property
    def twins(self) -> NearDuplicateIndex | None:
        """They are large, and only scoring needs them."""
        return (
            read_arrays(file, NearDuplicateIndex)
            if (file := self.folder / TWINS).exists()
            else None
        )

    @property
    def class_names(self) -> list[str]:
        return self.record.class_names

    @property
    def metrics(self) -> dict[str, Any]:
        return read_metrics(self.folder)

    @functools.cached_property
    def pictures(self) -> PictureSpec:
        return PictureSpec.of(self.record.flags)

    def dataset(self, *hints: str | None) -> Dataset:
        """Its table. `hints` are the user's flags that may say where its pictures are now."""
        return read_dataset_of(self.folder, hints)

    def answering_model(self) -> "keras.Model":
        return classifiers.Classifier.from_model(self.model).answering_model()

    @functools.cached_property
    def engine(self) -> Engine:
        """One for all its answers, however many pictures are waiting."""
        precision = engines.answering_dtype(self.record.precision)
        return engines.open_engine(self.identity, self.answering_model, precision)

    def awaits_conversion(self) -> bool:
        """Whether `convert` would spare `engine` the loading of TensorFlow."""
        return not (has_gpu() or engines.is_converted(self.identity, self._is_int8))

    def convert(self) -> None:
        engines.convert(self.identity, self.answering_model(), self._is_int8)

    @property
    def identity(self) -> bytes:
        """Names its model in the cache."""
        return stamp(str(self.folder / MODEL))

    @property
    def _is_int8(self) -> bool:
        return engines.answering_dtype(self.record.precision) == "int8"

    def answers(
        self,
        groups: Sequence[Sequence[Picture]],
        top_k: int,
        precision: float | None = None,
        doing: str | None = "Predicting",
        read: PictureReader | None = None,
    ) -> Iterator[Prediction]:
        """One answer for each group of pictures, with the path and box of its first.

        Args:
            groups: Each is one picture, or several of one subject.
            top_k: How many labels and scores each answer has.
            precision: That wanted of sure answers. By default the run's.
            doing: The progress bar's title. Without one, nothing is shown or warned of.
            read: What decodes the pictures, if not this process.
        """
        if top_k < 1:
            raise UserError(f"`top_k` must be positive. Received: top_k={top_k}")
        decision = self.decision.at_precision(precision)
        outputs = self.outputs([picture for group in groups for picture in group], doing, read)
        return answered(groups, outputs, decision, top_k)

    def outputs(
        self,
        pictures: Sequence[Picture],
        doing: str | None = None,
        read: PictureReader | None = None,
    ) -> Iterator[Arrays | UnreadableError]:
        """Each picture's `logits`, `vector`, `contrast` and `note`, or its problem."""
        results, inputs = itertools.tee(self.inputs(pictures, read))
        rows, notes = self.engine(each[0] for each in inputs if isinstance(each, tuple)), []
        bar = progress(doing, len(pictures), iterable=results)
        for each, picture in zip(bar, pictures, strict=True):
            if isinstance(each, tuple):
                notes += [(name_of(picture), each[1])] * bool(each[1] and doing)
                yield next(rows) | {"contrast": contrast(each[0][None])[0], "note": each[1]}
            else:
                yield each
        warn_of_notes(notes)

    def inputs(
        self, pictures: Sequence[Picture], read: PictureReader | None = None
    ) -> Iterator[tuple[np.ndarray, str] | UnreadableError]:
        """Each picture's framed pixels and note, or its problem."""

        def attempt(picture: Picture) -> tuple[np.ndarray, str] | UnreadableError:
            try:
                return (read or self._read)(picture)
            except UnreadableError as error:
                return UnreadableError(str(error))  # Without the frames, which hold the file.

        return in_parallel(attempt, pictures, DECODED_AHEAD)

    def _read(self, picture: Picture) -> tuple[np.ndarray, str]:
        decoded = open_picture(picture, self.pictures)
        return framed(decoded.picture, self.pictures), decoded.note


def answered(
    groups: Sequence[Sequence[Picture]],
    outputs: Iterator[Arrays | UnreadableError],
    decision: Decision,
    top_k: int,
) -> Iterator[Prediction]:
    """One answer for each group, from the `outputs` for all their pictures in order."""
    for group in groups:
        first, results = group[0], list(itertools.islice(outputs, len(group)))
        if good := [each for each in results if isinstance(each, dict)]:
            answer = decision.prediction(name_of(first), good, top_k)
        else:
            answer = Prediction(name_of(first), error=str(results[0]))
        note = next((each["note"] for each in good if each["note"]), None)
        yield dataclasses.replace(answer, box=getattr(first, "box", ()), note=note)
    next(outputs, None)  # Ends its progress bar, and lets it give its warnings.


def all_of(
    pictures: Sequence[Picture], outputs: Iterator[Arrays | UnreadableError]
) -> Iterator[Arrays]:
    """The `outputs` for the pictures. One that cannot be read raises `UserError`."""
    for each, picture in zip(outputs, pictures, strict=True):
        if isinstance(each, UnreadableError):
            raise UserError(f"{name_of(picture)} cannot be read: {each}.")
        yield each
