"""A finished run, and its answers."""

import dataclasses
import functools
import html
import itertools
import json
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from bcn_keras.console import progress
from bcn_keras.data.dataset import Dataset, Record
from bcn_keras.data.depth import warn_of_guesses
from bcn_keras.data.in_memory import Images, Picture, decoded, each_picture, name_of
from bcn_keras.data.known_good import stamp
from bcn_keras.data.picture_settings import PictureSettings
from bcn_keras.data.pixels import UnreadableError, framed
from bcn_keras.data.twins import Twins
from bcn_keras.errors import UserError, first_line
from bcn_keras.features import engines
from bcn_keras.features.engines import Engine, Outputs
from bcn_keras.hardware import in_parallel, nvidia_gpus
from bcn_keras.metrics.novelty import contrast
from bcn_keras.metrics.scores import summarize
from bcn_keras.runs.judge import Judge, Prediction
from bcn_keras.runs.record import METRICS, MODEL, RunRecord
from bcn_keras.runs.trust import TWINS, Trust, read_arrays
from bcn_keras.runtime import load_tensorflow

if TYPE_CHECKING:
    import keras

WORTH_BFLOAT16 = 200  # Pictures. For fewer, it saves less than TensorFlow takes to load.
DECODED_AHEAD = 64  # A GPU's batch.


class Run:
    """A model with its preprocessing, class names and calibration."""

    def __init__(
        self,
        model: "keras.Model | None",
        record: RunRecord,
        folder: Path = Path(),
        trust: Trust | None = None,
        twins: Twins | None = None,
    ) -> None:
        self.record = record
        self.judge = Judge(record, trust or Trust())
        self.folder = folder
        self._engines: dict[str, Engine] = {}
        if model is not None:
            self.model, self.twins = model, twins

    @classmethod
    def open(cls, run_folder: str | os.PathLike[str], flag: str = "workdir") -> Self:
        if not os.fspath(run_folder):
            raise UserError("--workdir is missing. Give the folder of a finished run.")
        folder = Path(run_folder).expanduser()
        record = RunRecord.read(folder, flag)
        if not record.finished:
            raise UserError(f"The run in {folder} has not finished. Its command will resume it.")
        return cls(None, record, folder.absolute(), Trust.read(folder, record))

    @functools.cached_property
    def model(self) -> "keras.Model":
        """From pixels to logits. It is loaded on first use, and TensorFlow with it."""
        return _load(self.folder / MODEL)

    @functools.cached_property
    def twins(self) -> Twins | None:
        """A run before format 3 has none. They are large, and only scoring needs them."""
        return read_arrays(self.folder / TWINS, Twins) if (self.folder / TWINS).exists() else None

    @property
    def class_names(self) -> list[str]:
        return self.record.class_names

    @property
    def metrics(self) -> dict[str, Any]:
        return json.loads((self.folder / METRICS).read_text(encoding="utf-8"))

    @functools.cached_property
    def pictures(self) -> PictureSettings:
        return PictureSettings.from_values(self.record.flags)

    def __repr__(self) -> str:
        return f"{self.folder}: {len(self.class_names):,} classes.\n{summarize(self.metrics)}"

    def _repr_html_(self) -> str:
        title, *lines = map(html.escape, repr(self).splitlines())
        return f"<p><b>{title}</b><br>{'<br>'.join(lines)}</p>"

    def answers(
        self, images: Images, top_k: int, precision: float | None = None
    ) -> Iterator[Prediction]:
        return self.joint_answers([[each] for each in each_picture(images)], top_k, precision)

    def joint_answers(
        self, groups: Sequence[Sequence[Picture]], top_k: int, precision: float | None = None
    ) -> Iterator[Prediction]:
        """One for the pictures of each group, under the name of its first."""
        if top_k < 1:
            raise UserError(f"`top_k` must be positive. Received: top_k={top_k}")
        judge = self.judge.at_precision(precision)
        outputs = self.outputs([picture for group in groups for picture in group], "Predicting")
        for group in groups:
            first, views = group[0], list(itertools.islice(outputs, len(group)))
            answer = judge.answer(name_of(first), views, top_k)
            yield (
                dataclasses.replace(answer, box=first.box) if isinstance(first, Record) else answer
            )
        next(outputs, None)  # Ends its progress bar, and lets it give its warnings.

    def vectors(self, images: Images) -> np.ndarray:
        pictures = list(each_picture(images))
        if not pictures:
            return np.empty((0, _with_vector(self.model).output["vector"].shape[1]), np.float32)
        return np.stack([each["vector"] for each in self._all(pictures, "Embedding", "float32")])

    def outputs_of(self, pictures: Dataset) -> Iterator[Outputs]:
        """Those of checked pictures."""
        return self._all(list(pictures.files), "Scoring")

    def outputs(
        self, pictures: Sequence[Picture], doing: str | None = None, precision: str | None = None
    ) -> Iterator[Outputs | UnreadableError]:
        """Each picture's `logits`, `vector` and `contrast`, or its problem. Decoding runs ahead."""
        precision, guessed = precision or self.record.precision, []
        if precision == "bfloat16" and len(pictures) < WORTH_BFLOAT16:
            precision = "float32"

        def decode(picture: Picture) -> np.ndarray | UnreadableError:
            try:
                shown, is_guess = decoded(picture, self.pictures)
            except UnreadableError as error:
                return UnreadableError(str(error))  # Without the frames, which hold the file.
            guessed.extend([name_of(picture)] * is_guess)
            return framed(shown, self.pictures)

        engine = self.engine(precision)
        results, inputs = itertools.tee(in_parallel(decode, pictures, DECODED_AHEAD))
        rows = engine(each for each in inputs if isinstance(each, np.ndarray))
        for each in progress(doing, len(pictures), iterable=results):
            yield (
                next(rows) | {"contrast": contrast(each[None])[0]}
                if isinstance(each, np.ndarray)
                else each
            )
        warn_of_guesses(guessed if doing else [])

    def engine(self, precision: str) -> Engine:
        """The fastest here. Any precision but the run's own and float32 is unchecked."""
        if precision not in self._engines:
            self._engines[precision] = self._new_engine(precision)
        return self._engines[precision]

    def _new_engine(self, precision: str) -> Engine:
        file, int8 = self.folder / MODEL, precision == "int8"
        is_large = file.is_file() and file.stat().st_size > 4 * engines.WORTH_CONVERTING
        if (is_large or int8) and not _prefers_tensorflow(precision):
            # Loaded afresh: the copy is kept under the file's name, and `model` may have changed.
            name = stamp(str(file))
            if engine := engines.converted(name, lambda: _with_vector(_load(file)), int8):
                return engine
        model = _with_vector(self.model)
        from bcn_keras.features.inference import KerasEngine

        return KerasEngine(model, precision)

    def _all(
        self, pictures: Sequence[Picture], doing: str, precision: str | None = None
    ) -> Iterator[Outputs]:
        for picture, each in zip(pictures, self.outputs(pictures, doing, precision), strict=True):
            if isinstance(each, UnreadableError):
                raise UserError(f"{name_of(picture)} cannot be read: {each}.")
            yield each


def _load(file: Path) -> "keras.Model":
    load_tensorflow()
    import keras

    import bcn_keras.layers  # noqa: F401  (registers the layers that a stored model uses)

    try:
        return keras.saving.load_model(file, compile=False, safe_mode=True)
    except Exception as error:  # Zip, JSON and HDF5 each fail in ways of their own.
        raise UserError(f"{file} cannot be loaded: {first_line(error)}.") from None


def _with_vector(model: "keras.Model") -> "keras.Model":
    from bcn_keras.runs.answering import with_vector

    return with_vector(model)


def _prefers_tensorflow(precision: str) -> bool:
    if not (precision == "bfloat16" or nvidia_gpus()):
        return False
    load_tensorflow()
    from bcn_keras.features.inference import prefers_tensorflow

    return prefers_tensorflow(precision)
