"""Opening a finished run."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import keras

import bcn_keras.layers  # noqa: F401  (registers the layers that a stored model uses)
from bcn_keras.data.picture_settings import PictureSettings
from bcn_keras.errors import UserError, first_line
from bcn_keras.runs.folder import MODEL
from bcn_keras.runs.record import RunRecord


@dataclass(frozen=True)
class Run:
    model: keras.Model
    record: RunRecord

    @classmethod
    def open(cls, run_folder: str | os.PathLike[str]) -> Self:
        if not os.fspath(run_folder):
            raise UserError("--workdir is missing. Give the folder of a finished run.")
        folder = Path(run_folder).expanduser()
        record = RunRecord.read(folder)
        if not record.finished:
            raise UserError(f"The run in {folder} has not finished. Its command will resume it.")
        try:
            model = keras.saving.load_model(folder / MODEL, compile=False, safe_mode=True)
        except Exception as error:  # Zip, JSON and HDF5 each fail in ways of their own.
            raise UserError(f"{folder / MODEL} cannot be loaded: {first_line(error)}.") from None
        return cls(model, record)

    @property
    def pictures(self) -> PictureSettings:
        return PictureSettings.from_values(self.record.flags)


def load_model(run_folder: str | os.PathLike[str]) -> keras.Model:
    """The run's model, from RGB pixels (0 to 255) to logits.

    It has the attributes `image_size`, `class_names` and `temperature`. Calibrated probabilities
    are `softmax(logits / temperature)`.
    """
    run = Run.open(run_folder)
    run.model.image_size = run.pictures.image_size
    run.model.temperature = run.record.temperature
    # Past Keras's tracking, which would wrap the list in a class of its own.
    object.__setattr__(run.model, "class_names", run.record.class_names)
    return run.model
