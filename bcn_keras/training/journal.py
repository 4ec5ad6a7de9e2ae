"""What a job keeps of its progress: checkpoints, its history and TensorBoard's logs."""

import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import keras
import tensorflow as tf

from bcn_keras.console import log
from bcn_keras.runs import checkpoints
from bcn_keras.runs.checkpoints import Checkpoint
from bcn_keras.runs.folder import CHECKPOINTS, LOGS


class Journal:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.weights: Sequence[keras.Variable] = ()
        self.resumed = checkpoints.latest(folder / CHECKPOINTS)
        self.history: list[dict[str, Any]] = self.resumed.history if self.resumed else []

    def track(self, weights: Sequence[keras.Variable]) -> None:
        """Names what every checkpoint holds, and loads it if there is one to go on from."""
        self.weights = weights
        if self.resumed:
            checkpoints.assign(weights, self.resumed.weights)

    def is_past(self, stage: int) -> bool:
        """Whether the checkpoint to go on from belongs to a later stage."""
        return self.resumed is not None and self.resumed.stage > stage

    def enter(self, stage: int, optimizer: keras.optimizers.Optimizer) -> int:
        """Loads the checkpoint if it belongs to this stage. Gives the steps that are done."""
        if self.resumed is None or self.resumed.stage != stage:
            return 0
        checkpoint, self.resumed = self.resumed, None
        checkpoints.assign(self.weights, checkpoint.weights)  # Again: a stage may reset some.
        checkpoints.assign(optimizer.variables, checkpoint.optimizer)
        log.info("Going on from the checkpoint at step %d.", checkpoint.step)
        return checkpoint.step

    def save(self, stage: int, step: int, optimizer: keras.optimizers.Optimizer) -> None:
        arrays = ([v.numpy() for v in part] for part in (self.weights, optimizer.variables))
        checkpoints.save(self.folder / CHECKPOINTS, Checkpoint(stage, step, self.history, *arrays))

    def record_epoch(self, stage: str, epoch: int, figures: dict[str, float]) -> None:
        self.history.append({"stage": stage, "epoch": epoch, **figures})
        self.plot(stage, epoch, figures)

    def plot(self, group: str, step: int, figures: dict[str, Any]) -> None:
        with self._writer.as_default(step):
            for name, value in figures.items():
                if isinstance(value, float):
                    tf.summary.scalar(f"{group}/{name}", value)
        self._writer.flush()

    @functools.cached_property
    def _writer(self) -> tf.summary.SummaryWriter:
        return tf.summary.create_file_writer(str(self.folder / LOGS))
