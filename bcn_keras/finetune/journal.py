"""What a job keeps of its progress: checkpoints, its history and TensorBoard's logs."""

import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from bcn_keras.console import log
from bcn_keras.distribute.workers import Workers
from bcn_keras.runs import checkpoints
from bcn_keras.runs.checkpoints import Checkpoint
from bcn_keras.runs.folder import CHECKPOINTS, LOGS

Variables = Sequence[keras.Variable]


class Journal:
    """Every worker has one. Only the chief's reads and writes, and it tells the others."""

    def __init__(self, folder: Path, workers: Workers) -> None:
        self.folder = folder
        self.workers = workers
        self.weights: Variables = ()
        self._resumed = checkpoints.latest(folder / CHECKPOINTS) if workers.is_chief else None
        self._stage, self._step = workers.on_chief(lambda: (self._resumed or (-1, 0))[:2])
        self.history: list[dict[str, Any]] = self._resumed.history if self._resumed else []
        self._epoch_so_far = self._resumed.epoch_so_far if self._resumed else np.zeros(3)

    def track(self, weights: Variables) -> None:
        """Names what every checkpoint holds, and loads it if there is one to go on from."""
        self.weights = weights
        if self._resumed:
            checkpoints.assign(weights, self._resumed.weights)
        self.workers.share(weights)

    def is_past(self, stage: int) -> bool:
        """Whether the checkpoint to go on from belongs to a later stage."""
        return self._stage > stage

    def enter(self, stage: int, state: Variables) -> int:
        """Loads the checkpoint if it belongs to this stage. Gives the steps that are done."""
        if self._stage != stage:
            return 0
        if self._resumed:
            checkpoints.assign(state, self._resumed.optimizer)
        self.workers.share(state)
        self.track(self.weights)  # Again: a stage may reset some.
        self._resumed = None
        log.info("Going on from the checkpoint at step %d.", self._step)
        return self._step

    def save(self, stage: int, step: int, state: Variables) -> None:
        if self.workers.is_chief:
            weights, optimizer = ([v.numpy() for v in part] for part in (self.weights, state))
            checkpoints.save(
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
