"""The training loop. Unlike Keras's `fit`, it can go on from the middle of an epoch."""

import contextlib
import math
import signal
import threading
import time
from collections.abc import Callable, Iterator

import numpy as np
import tensorflow as tf

from bcn_keras.common.console import log, progress
from bcn_keras.common.errors import UserError
from bcn_keras.common.forecast import Forecast
from bcn_keras.training.tuning.checkpoints import Checkpointer
from bcn_keras.training.tuning.memory import in_more_passes, within_main_memory
from bcn_keras.training.tuning.step import Stage, make_step

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)


def run_stage(
    stage: Stage, checkpointer: Checkpointer, validate: Callable[[], dict[str, float]]
) -> None:
    """Takes a stage's steps, or those that its checkpoint leaves.

    Args:
        stage: The model, its optimiser and its batches.
        checkpointer: Stores the checkpoints, and each epoch's figures.
        validate: Returns the figures of the val split, after each epoch.

    Raises:
        KeyboardInterrupt: After Ctrl-C or SIGTERM, once a checkpoint is saved.
        DivergedError: If the loss or a weight is no longer finite.
    """
    name, steps_per_epoch = stage.spec.NAME, stage.sampler.steps_per_epoch
    done = checkpointer.enter(stage.spec.NUMBER, stage.state)
    if done == stage.steps:
        return
    take_step = _Stepper(within_main_memory(stage), done)
    saved_at = time.monotonic()
    bar = progress(name.capitalize(), stage.steps, "steps", initial=done, delay=0)
    forecast = Forecast(f"The rest of the {name} stage", stage.steps - done)

    with bar, _deferred_stop() as stop:
        while done < stage.steps:
            loss, accuracy, votes_to_stop = take_step(done, stop.is_set())
            done += 1
            if not math.isfinite(loss):
                raise DivergedError(stage, done)
            checkpointer.record_step(loss, accuracy)
            bar.set_postfix(epoch=math.ceil(done / steps_per_epoch), loss=loss, refresh=False)
            bar.update()
            forecast.tick()

            if done % steps_per_epoch == 0:
                figures = {"learning_rate": float(stage.optimizer.learning_rate), **validate()}
                checkpointer.record_epoch(name, done // steps_per_epoch, figures)

            # Workers must stop at one step, so they go by the votes, which come a step later.
            is_stopping = votes_to_stop > 0 or (stop.is_set() and checkpointer.workers.is_alone)
            is_save_due = time.monotonic() - saved_at >= 60 * stage.spec.checkpoint_minutes
            if is_stopping or is_save_due or done == stage.steps:
                _save_if_finite(stage, done, checkpointer)
                saved_at = time.monotonic()
            if is_stopping:
                bar.close()
                log.info("Saved at step %d of the %s stage.", done, name)
                checkpointer.workers.wait()
                raise KeyboardInterrupt
    if stop.is_set():
        raise KeyboardInterrupt


def _save_if_finite(stage: Stage, done: int, checkpointer: Checkpointer) -> None:
    """Saves a checkpoint, but never replaces a good one with weights that have diverged."""
    if not all(np.isfinite(variable.numpy()).all() for variable in stage.trained):
        raise DivergedError(stage, done)
    checkpointer.save(stage.spec.NUMBER, done, stage.state)


class _Stepper:
    """Takes a stage's steps. One that fills the device's memory is taken again in more passes."""

    def __init__(self, stage: Stage, done: int) -> None:
        self._start(stage, done)

    def __call__(self, done: int, wants_to_stop: bool) -> np.ndarray:
        """Takes the next step. Returns its loss, its accuracy and the workers' votes to stop."""
        iterations = self._stage.optimizer.iterations
        before = iterations.numpy()
        vote = tf.constant(1.0 if wants_to_stop else 0.0)
        while True:
            try:
                return self._step(self._batches, vote).numpy()
            except tf.errors.ResourceExhaustedError:
                if not self._stage.workers.is_alone:  # The others wait inside the step.
                    raise
            iterations.assign(before)
            self._start(in_more_passes(self._stage), done)

    def _start(self, stage: Stage, done: int) -> None:
        self._stage = stage
        self._step = make_step(stage)
        self._batches = stage.batches(done)


@contextlib.contextmanager
def _deferred_stop() -> Iterator[threading.Event]:
    """Turns Ctrl-C and SIGTERM into an event, so that the step can end. A second Ctrl-C acts."""
    stop = threading.Event()

    def handle(number: int, _: object) -> None:
        if stop.is_set() and number == signal.SIGINT:
            raise KeyboardInterrupt
        stop.set()

    before = {}
    if threading.current_thread() is threading.main_thread():  # No other may handle signals.
        before = {number: signal.signal(number, handle) for number in STOP_SIGNALS}
    try:
        yield stop
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


class DivergedError(UserError):
    """The loss or the weights have turned NaN or infinite."""

    def __init__(self, stage: Stage, step: int) -> None:
        super().__init__(
            f"The loss turned NaN or infinite at step {step} of the {stage.spec.NAME} stage. Lower "
            "--learning_rate (or --head_learning_rate), or add --warmup_epochs."
        )
