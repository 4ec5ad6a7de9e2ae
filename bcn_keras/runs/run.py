"""A finished run, and its answers."""

import functools
import html
import itertools
import json
import os
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import keras
import numpy as np

import bcn_keras.layers  # noqa: F401  (registers the layers that a stored model uses)
from bcn_keras.backbones.joining import SECOND_TOKEN
from bcn_keras.console import progress
from bcn_keras.data.checking import check_files
from bcn_keras.data.feeds import picture_feed
from bcn_keras.data.in_memory import Images, as_file, each_picture, name_of
from bcn_keras.data.index import Index
from bcn_keras.data.picture_settings import PictureSettings
from bcn_keras.errors import UserError, first_line
from bcn_keras.features.inference import Inference
from bcn_keras.features.store import vector_name
from bcn_keras.metrics.ranking import rank
from bcn_keras.metrics.scores import TOP_K, Scored, Vocabulary, summarize
from bcn_keras.models.acceleration import for_inference, has_bfloat16
from bcn_keras.runs.folder import METRICS, MODEL
from bcn_keras.runs.record import RunRecord

CHUNK = 256  # Pictures that are checked, and if need be converted, at a time.


@dataclass(frozen=True)
class Prediction:
    """One picture's best classes with their calibrated probabilities, or why it has none."""

    path: str
    labels: tuple[str, ...] = ()
    scores: tuple[float, ...] = ()
    unsure: bool = True
    error: str | None = None

    @property
    def label(self) -> str | None:
        return self.labels[0] if self.labels else None

    @property
    def score(self) -> float | None:
        return self.scores[0] if self.scores else None


class Run:
    """A model with its preprocessing, class names and calibration."""

    def __init__(self, model: keras.Model | None, record: RunRecord, folder: Path = Path()) -> None:
        self.record = record
        self.folder = folder
        if model is not None:
            self.model = model

    @classmethod
    def open(cls, run_folder: str | os.PathLike[str], flag: str = "workdir") -> Self:
        if not os.fspath(run_folder):
            raise UserError("--workdir is missing. Give the folder of a finished run.")
        folder = Path(run_folder).expanduser()
        record = RunRecord.read(folder, flag)
        if not record.finished:
            raise UserError(f"The run in {folder} has not finished. Its command will resume it.")
        return cls(None, record, folder.absolute())

    @functools.cached_property
    def model(self) -> keras.Model:
        """From pixels to logits. It is loaded on first use."""
        try:
            return keras.saving.load_model(self.folder / MODEL, compile=False, safe_mode=True)
        except Exception as error:  # Zip, JSON and HDF5 each fail in ways of their own.
            raise UserError(
                f"{self.folder / MODEL} cannot be loaded: {first_line(error)}."
            ) from None

    @property
    def class_names(self) -> list[str]:
        return self.record.class_names

    @property
    def metrics(self) -> dict[str, Any]:
        return json.loads((self.folder / METRICS).read_text(encoding="utf-8"))

    @property
    def pictures(self) -> PictureSettings:
        return PictureSettings.from_values(self.record.flags)

    def __repr__(self) -> str:
        return f"{self.folder}: {len(self.class_names):,} classes.\n{summarize(self.metrics)}"

    def _repr_html_(self) -> str:
        title, *lines = map(html.escape, repr(self).splitlines())
        return f"<p><b>{title}</b><br>{'<br>'.join(lines)}</p>"

    def answers(self, images: Images, top_k: int) -> Iterator[Prediction]:
        if top_k < 1:
            raise UserError(f"`top_k` must be positive. Received: top_k={top_k}")
        for name, logits, problem in self._outputs(self._logits, images, "Predicting"):
            if problem:
                yield Prediction(name, error=problem)
                continue
            [classes], [scores] = rank([logits[None]], self.record.temperature, top_k)
            labels = tuple(self.class_names[i] for i in classes)
            unsure = bool(scores[0] < self.record.unsure_below)
            yield Prediction(name, labels, tuple(scores.tolist()), unsure)

    def vectors(self, images: Images) -> np.ndarray:
        backbone = self.model.get_layer("backbone")
        names = [name for name in (vector_name(backbone), SECOND_TOKEN) if name in backbone.output]
        vector = backbone.output[names[0]]
        if len(names) > 1:  # Each of length one, so that neither outweighs the other.
            vector = keras.ops.concatenate(
                [keras.layers.UnitNormalization()(backbone.output[n]) for n in names], axis=1
            )
        inference = Inference(for_inference(keras.Model(backbone.input, vector)))
        rows = [np.empty((0, vector.shape[1]), np.float32)]
        for name, row, problem in self._outputs(inference, images, "Embedding"):
            if problem:
                raise UserError(f"{name} cannot be read: {problem}.")
            rows.append(row[None])
        return np.concatenate(rows)

    def score(
        self, split: str, pictures: Index, logits: Iterator[np.ndarray] | None = None
    ) -> Scored:
        """The answers for checked, labelled pictures, from their `logits` if those are at hand."""
        record = self.record
        logits = logits or self._logits(picture_feed(pictures.files, self.pictures))
        vocabulary = Vocabulary(self.class_names, np.array(record.class_counts), record.thresholds)
        ranking = rank(logits, record.temperature, TOP_K)
        return Scored(split, pictures, ranking, vocabulary, record.unsure_below)

    @functools.cached_property
    def _logits(self) -> Inference:
        precision = self.record.precision if has_bfloat16() else "float32"
        return Inference(for_inference(self.model, precision))

    def _outputs(
        self, inference: Inference, images: Images, doing: str
    ) -> Iterator[tuple[str, Any, str]]:
        """Each picture's name, and its output or its problem."""
        pictures = list(each_picture(images))
        with progress(doing, len(pictures)) as bar:
            for start in range(0, len(pictures), CHUNK):
                chunk = pictures[start : start + CHUNK]
                with tempfile.TemporaryDirectory() as copies:  # Seen once, so none is cached.
                    files = [as_file(each, Path(copies, str(i))) for i, each in enumerate(chunk)]
                    checks = list(check_files(files, Path(copies)))
                    feed = picture_feed([c.file for c in checks if not c.problem], self.pictures)
                    rows = itertools.chain.from_iterable(inference(feed, None))
                    for picture, checked in zip(chunk, checks, strict=True):
                        problem = checked.problem
                        yield name_of(picture), None if problem else next(rows), problem
                        bar.update()
