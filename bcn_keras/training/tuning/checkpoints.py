"""What a job keeps of its progress: checkpoints, its history and TensorBoard's logs.

A checkpoint is plain arrays in a zip file, whose checksums show any damage.
"""

import functools
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from bcn_keras.common.console import log
from bcn_keras.common.errors import UserError, first_line
from bcn_keras.common.files import atomic
from bcn_keras.common.workers import Workers
from bcn_keras.runs.record import CHECKPOINTS, LOGS, SAVEPOINTS

KEPT = 2  # So that one is left if the newest is damaged.
PARTS = ("weights", "optimizer")

Variables = Sequence[keras.Variable]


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


class Checkpointer:
    """Every worker has one. Only the chief's reads and writes, and it tells the others."""

    def __init__(self, folder: Path, workers: Workers) -> None:
        self.folder = folder
        self.workers = workers
        self._model: Variables = ()
        self._objective: Variables = ()
        self._resumed = _latest(folder / CHECKPOINTS) if workers.is_chief else None
        self._stage, self._step = workers.on_chief(lambda: (self._resumed or (-1, 0))[:2])
        shapes = [each.shape for each in self._resumed.weights] if self._resumed else []
        self._shapes = list(map(tuple, workers.on_chief(lambda: shapes)))
        self.history: list[dict[str, Any]] = self._resumed.history if self._resumed else []
        self._epoch_so_far = self._resumed.epoch_so_far if self._resumed else np.zeros(3)

    @property
    def has_begun(self) -> bool:
        return self._stage >= 0

    @property
    def savepoints(self) -> Path | None:
        """Among several workers, the chief would only wait for the others to redo their fits."""
        return self.folder / SAVEPOINTS if self.workers.is_alone else None

    @property
    def weights(self) -> Variables:
        return [*self._model, *self._objective]

    def fits(self, model: keras.Model) -> bool:
        """Whether any checkpoint to go on from begins with the weights of such a model."""
        shapes = [tuple(each.shape) for each in model.variables]
        return not self.has_begun or self._shapes[: len(shapes)] == shapes

    def track(self, model: Variables, objective: Variables) -> None:
        """Names what every checkpoint holds, and loads it if there is one to go on from."""
        self._model, self._objective = model, objective
        if self._resumed:
            if not _assign(model, self._resumed.weights[: len(model)]):
                raise UserError("The checkpoint belongs to another model. Give a new --workdir.")
            _assign(objective, self._resumed.weights[len(model) :])
        self.workers.share(self.weights)

    def is_past(self, stage: int) -> bool:
        """Whether the checkpoint to go on from belongs to a later stage."""
        return self._stage > stage

    def enter(self, stage: int, state: Variables) -> int:
        """Loads the checkpoint if it belongs to this stage. Gives the steps that are done."""
        if self._stage != stage:
            return 0
        if self._resumed and not _assign(state, self._resumed.optimizer):
            log.warning("Only the model's weights in the checkpoint fit. The rest starts afresh.")
            state[0].assign(self._step)  # So the rate goes on from where it was.
        self.workers.share(state)
        self.track(self._model, self._objective)  # Again: a stage may reset some.
        self._resumed = None
        log.info("Going on from the checkpoint at step %d.", self._step)
        return self._step

    def save(self, stage: int, step: int, state: Variables) -> None:
        if self.workers.is_chief:
            weights, optimizer = ([v.numpy() for v in part] for part in (self.weights, state))
            _save(
                self.folder / CHECKPOINTS,
                Checkpoint(stage, step, self.history, self._epoch_so_far, weights, optimizer),
            )

    def record_step(self, loss: float, accuracy: float) -> None:
        self._epoch_so_far += (loss, accuracy, 1)

    def record_epoch(self, stage: str, epoch: int, others: dict[str, float]) -> None:
        loss, accuracy, steps = self._epoch_so_far.tolist()
        figures = {"loss": loss / steps, "accuracy": accuracy / steps, **others}
        self._epoch_so_far = np.zeros(3)
        self.history.append({"stage": stage, "epoch": epoch, **figures})
        self.plot(stage, epoch, figures)

    def plot(self, group: str, step: int, figures: dict[str, Any]) -> None:
        if not self.workers.is_chief:
            return
        try:
            with self._writer.as_default(step):
                for name, value in figures.items():
                    if isinstance(value, float):
                        tf.summary.scalar(f"{group}/{name}", value)
            self._writer.flush()
        except tf.errors.OpError:
            log.warning("TensorBoard's log in %s cannot be written.", self.folder / LOGS)

    @functools.cached_property
    def _writer(self) -> tf.summary.SummaryWriter:
        return tf.summary.create_file_writer(str(self.folder / LOGS))


def _assign(variables: Variables, arrays: Sequence[np.ndarray]) -> bool:
    """Gives whether the arrays fit. If not, nothing changes."""
    if fit := [tuple(v.shape) for v in variables] == [array.shape for array in arrays]:
        for variable, array in zip(variables, arrays, strict=True):
            variable.assign(array)
    return fit


def _save(folder: Path, checkpoint: Checkpoint) -> None:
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


def _latest(folder: Path) -> Checkpoint | None:
    for path in reversed(_stored(folder)):
        try:
            with path.open("rb") as file, np.load(file, allow_pickle=False) as stored:
                arrays = [[stored[key] for key in stored if key.startswith(p)] for p in PARTS]
                stage, step = map(int, path.stem.split("-"))
                history = json.loads(str(stored["history"]))
                return Checkpoint(stage, step, history, stored["epoch_so_far"], *arrays)
        except Exception as error:  # Zip and NumPy fail in a new way for each damaged byte.
            log.warning("%s is damaged (%s), so the work in it is redone.", path, first_line(error))
    return None


def _stored(folder: Path) -> list[Path]:
    return sorted(folder.glob("[0-9]-*.npz"))
