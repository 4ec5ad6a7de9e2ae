"""A job's record of its progress: checkpoints, the history of its epochs, and TensorBoard's logs.

A checkpoint is plain arrays in a zip file, whose checksums show any damage. The arrays are matched
to variables by position, so the order of the variables is a stored format.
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

CHECKPOINTS_KEPT = 2  # So that one is left if the newest is damaged.
NO_STAGE = -1  # Stands for the checkpoint's stage where there is no checkpoint.

Variables = Sequence[keras.Variable]


class Checkpoint(NamedTuple):
    """The state of a job after `step` steps of its stage number `stage`.

    Attributes:
        history: The figures of each finished epoch.
        epoch_so_far: The unfinished epoch's sum of losses, sum of accuracies, and number of steps.
        weights: The values of the model's variables, and then those of the loss's.
        optimizer: The values of the stage's state, which begins with the optimiser's variables.
    """

    stage: int
    step: int
    history: list[dict[str, Any]]
    epoch_so_far: np.ndarray
    weights: list[np.ndarray]
    optimizer: list[np.ndarray]


class Checkpointer:
    """Saves a job's checkpoints and history, and resumes the job from the newest checkpoint.

    Every worker has one. Only the chief's reads and writes files, and it tells the others.

    Attributes:
        folder: The run folder.
        history: The figures of each finished epoch, including those from before a restart.
    """

    def __init__(self, folder: Path, workers: Workers) -> None:
        self.folder = folder
        self.workers = workers
        self._model_variables: Variables = ()
        self._loss_variables: Variables = ()

        # Only the chief holds the checkpoint, and only until its stage has been entered.
        self._checkpoint = read_newest(folder / CHECKPOINTS) if workers.is_chief else None
        self.history: list[dict[str, Any]] = []
        self._epoch_so_far = np.zeros(3)
        position = (NO_STAGE, 0)
        shapes = []
        if self._checkpoint:
            self.history = self._checkpoint.history
            self._epoch_so_far = self._checkpoint.epoch_so_far
            position = (self._checkpoint.stage, self._checkpoint.step)
            shapes = [array.shape for array in self._checkpoint.weights]
        self._resumed_stage, self._resumed_step = workers.on_chief(lambda: position)
        self._resumed_shapes = [tuple(shape) for shape in workers.on_chief(lambda: shapes)]

    @property
    def has_begun(self) -> bool:
        """True if the job had a checkpoint to resume from when it started."""
        return self._resumed_stage != NO_STAGE

    @property
    def savepoints(self) -> Path | None:
        """The folder for the state of long fits of a head, or `None` among several workers.

        There the chief would only wait for the others to redo their fits.
        """
        return self.folder / SAVEPOINTS if self.workers.is_alone else None

    @property
    def weights(self) -> Variables:
        """The variables that every checkpoint holds: the model's, and then the loss's."""
        return [*self._model_variables, *self._loss_variables]

    def fits(self, model: keras.Model) -> bool:
        """Returns whether the checkpoint, if any, begins with weights of this model's shapes."""
        shapes = [tuple(variable.shape) for variable in model.variables]
        return not self.has_begun or self._resumed_shapes[: len(shapes)] == shapes

    def track(self, model: Variables, objective: Variables) -> None:
        """Sets the variables that every checkpoint holds, and restores them from any checkpoint.

        Args:
            model: The variables of the whole classifier.
            objective: The variables of the loss, such as BCN's Â.

        Raises:
            UserError: If the checkpoint's weights do not fit the model.
        """
        self._model_variables = model
        self._loss_variables = objective
        self._restore_weights()

    def is_past(self, stage: int) -> bool:
        """Returns whether the checkpoint to resume from belongs to a later stage than this one."""
        return self._resumed_stage > stage

    def enter(self, stage: int, state: Variables) -> int:
        """Restores the checkpoint if it belongs to this stage, and returns how many steps are done.

        Args:
            stage: The stage's number.
            state: The stage's variables beside the weights. The first counts the optimiser's steps.
        """
        if self._resumed_stage != stage:
            return 0
        if self._checkpoint and not assign_if_shapes_match(state, self._checkpoint.optimizer):
            log.warning("Only the model's weights in the checkpoint fit. The rest starts afresh.")
            state[0].assign(self._resumed_step)  # So the learning rate goes on from where it was.
        self.workers.share(state)
        self._restore_weights()  # Again, since the stage's setup may have reset some.
        self._checkpoint = None
        log.info("Going on from the checkpoint at step %d.", self._resumed_step)
        return self._resumed_step

    def save(self, stage: int, step: int, state: Variables) -> None:
        """Writes a checkpoint of the tracked weights and the stage's `state` at this step."""
        if not self.workers.is_chief:
            return
        checkpoint = Checkpoint(
            stage=stage,
            step=step,
            history=self.history,
            epoch_so_far=self._epoch_so_far,
            weights=[variable.numpy() for variable in self.weights],
            optimizer=[variable.numpy() for variable in state],
        )
        newest = _write(self.folder / CHECKPOINTS, checkpoint)
        _prune(newest)

    def record_steps(self, figures: np.ndarray) -> None:
        """Adds some steps' (loss, accuracy) to those of the current epoch."""
        for loss, accuracy in figures:
            self._epoch_so_far += (loss, accuracy, 1)

    def record_epoch(self, stage: str, epoch: int, others: dict[str, float]) -> None:
        """Ends an epoch, and logs its mean loss and accuracy with the `others` of its figures."""
        loss_sum, accuracy_sum, steps = self._epoch_so_far.tolist()
        # An overflow of float16 may have skipped them all.
        means = {"loss": loss_sum / steps, "accuracy": accuracy_sum / steps} if steps else {}
        self._epoch_so_far = np.zeros(3)
        self.history.append({"stage": stage, "epoch": epoch, **means, **others})
        self.log_to_tensorboard(stage, epoch, means | others)

    def log_to_tensorboard(self, group: str, step: int, figures: dict[str, Any]) -> None:
        """Writes the `figures` that are floats to TensorBoard's log. A failure only warns."""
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

    def _restore_weights(self) -> None:
        """Loads any checkpoint into the tracked variables, and gives all workers the chief's."""
        if self._checkpoint:
            arrays = self._checkpoint.weights
            model_end = len(self._model_variables)
            if not assign_if_shapes_match(self._model_variables, arrays[:model_end]):
                raise UserError("The checkpoint belongs to another model. Give a new --workdir.")
            assign_if_shapes_match(self._loss_variables, arrays[model_end:])
        self.workers.share(self.weights)

    @functools.cached_property
    def _writer(self) -> tf.summary.SummaryWriter:
        return tf.summary.create_file_writer(str(self.folder / LOGS))


def assign_if_shapes_match(variables: Variables, arrays: Sequence[np.ndarray]) -> bool:
    """Assigns the arrays to the variables if all the shapes match, and returns whether they do."""
    if [tuple(variable.shape) for variable in variables] != [array.shape for array in arrays]:
        return False
    for variable, array in zip(variables, arrays, strict=True):
        variable.assign(array)
    return True


def _write(folder: Path, checkpoint: Checkpoint) -> Path:
    """Writes a checkpoint into `folder`, and returns its file."""
    file = folder / f"{checkpoint.stage}-{checkpoint.step:09d}.npz"
    arrays: dict[str, Any] = {}
    for part, values in (("weights", checkpoint.weights), ("optimizer", checkpoint.optimizer)):
        for position, array in enumerate(values):
            arrays[f"{part}/{position}"] = array
    with atomic(file, durable=True) as draft:
        history = json.dumps(checkpoint.history)
        np.savez(draft, history=history, epoch_so_far=checkpoint.epoch_so_far, **arrays)
    return file


def _prune(newest: Path) -> None:
    """Deletes all the checkpoints in its folder but the last few up to `newest`."""
    files = _checkpoint_files(newest.parent)
    # Any after `newest` are damaged, or the job would have resumed from them.
    kept = [file for file in files if file <= newest][-CHECKPOINTS_KEPT:]
    for file in files:
        if file not in kept:
            file.unlink()


def read_newest(folder: Path) -> Checkpoint | None:
    """Returns the newest checkpoint that can be read, and warns of any newer one that cannot."""
    for file in reversed(_checkpoint_files(folder)):
        try:
            return _read(file)
        except Exception as error:  # Zip and NumPy fail in a new way for each damaged byte.
            log.warning("%s is damaged (%s), so the work in it is redone.", file, first_line(error))
    return None


def _read(file: Path) -> Checkpoint:
    """Reads one checkpoint. Its stage and step are in the file's name."""
    with file.open("rb") as opened, np.load(opened, allow_pickle=False) as stored:
        weights = [stored[key] for key in stored if key.startswith("weights")]
        optimizer = [stored[key] for key in stored if key.startswith("optimizer")]
        stage, step = map(int, file.stem.split("-"))
        return Checkpoint(
            stage=stage,
            step=step,
            history=json.loads(str(stored["history"])),
            epoch_so_far=stored["epoch_so_far"],
            weights=weights,
            optimizer=optimizer,
        )


def _checkpoint_files(folder: Path) -> list[Path]:
    """Returns the folder's checkpoints, from the oldest on."""
    return sorted(folder.glob("[0-9]-*.npz"))
