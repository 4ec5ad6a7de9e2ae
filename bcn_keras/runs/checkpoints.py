"""Checkpoints: plain arrays in a zip file, whose checksums show any damage."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import keras
import numpy as np

from bcn_keras.console import log
from bcn_keras.errors import UserError, first_line
from bcn_keras.files import atomic

KEPT = 2  # So that one is left if the newest is damaged.
PARTS = ("weights", "optimizer")


class Checkpoint(NamedTuple):
    """A job after `step` steps of its stage number `stage`.

    `epoch_so_far` is the sum of the unfinished epoch's losses, of its accuracies, and its steps.
    """

    stage: int
    step: int
    history: list[dict[str, Any]]
    epoch_so_far: np.ndarray
    weights: list[np.ndarray]
    optimizer: list[np.ndarray]


def assign(variables: Sequence[keras.Variable], arrays: Sequence[np.ndarray]) -> None:
    if [tuple(v.shape) for v in variables] != [array.shape for array in arrays]:
        raise UserError("The checkpoint belongs to another model. Give a new --workdir.")
    for variable, array in zip(variables, arrays, strict=True):
        variable.assign(array)


def save(folder: Path, checkpoint: Checkpoint) -> None:
    newest = folder / f"{checkpoint.stage}-{checkpoint.step:09d}.npz"
    arrays: dict[str, Any] = {
        f"{part}/{i}": array for part in PARTS for i, array in enumerate(getattr(checkpoint, part))
    }
    with atomic(newest, durable=True) as draft:
        history = json.dumps(checkpoint.history)
        np.savez(draft, history=history, epoch_so_far=checkpoint.epoch_so_far, **arrays)
    # Later ones are damaged, or the job would have gone on from them.
    kept = [path for path in _stored(folder) if path <= newest][-KEPT:]
    for path in set(_stored(folder)) - set(kept):
        path.unlink()


def latest(folder: Path) -> Checkpoint | None:
    for path in reversed(_stored(folder)):
        try:
            with path.open("rb") as file, np.load(file, allow_pickle=False) as stored:
                arrays = [[stored[key] for key in stored if key.startswith(p)] for p in PARTS]
                stage, step = map(int, path.stem.split("-"))
                history = json.loads(str(stored["history"]))
                return Checkpoint(stage, step, history, stored["epoch_so_far"], *arrays)
        except (
            Exception
        ) as error:  # Zip and NumPy fail in a way of their own for each damaged byte.
            log.warning("%s is damaged (%s), so the work in it is redone.", path, first_line(error))
    return None


def _stored(folder: Path) -> list[Path]:
    return sorted(folder.glob("[0-9]-*.npz"))
