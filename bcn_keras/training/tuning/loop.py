"""The loop over a stage's steps. Unlike `fit`, it can go on from the middle of an epoch."""

import contextlib
import math
import signal
import threading
import time
from collections.abc import Callable, Iterator

import numpy as np
import tensorflow as tf

from bcn_keras.common.console import in_words, interject, log, progress
from bcn_keras.common.errors import UserError
from bcn_keras.training.tuning.checkpoints import Checkpointer
from bcn_keras.training.tuning.memory import in_more_passes, within_main_memory
from bcn_keras.training.tuning.step import Stage, make_step

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)
SECONDS_TIMED, WORTH_SAYING = 30, 120  # Of a stage's steps, and of what is left of it then.


def run_stage(
    stage: Stage, checkpointer: Checkpointer, validate: Callable[[], dict[str, float]]
) -> None:
    """Trains the stage, or what the journal's checkpoint leaves of it."""
    done = checkpointer.enter(stage.spec.NUMBER, stage.state)
    if done == stage.steps:
        return
    step = _Stepper(within_main_memory(stage), done)
    per_epoch, saved_at = stage.sampler.steps_per_epoch, time.monotonic()
    bar = progress(stage.spec.NAME.capitalize(), stage.steps, "steps", initial=done, delay=0)
    forecast = _Forecast(stage.spec.NAME)

    with bar, _deferred_stop() as stop:
        while done < stage.steps:
            loss, accuracy, votes = step(done, stop.is_set())
            done += 1
            if not math.isfinite(loss):
                raise DivergedError(stage, done)
            checkpointer.record_step(loss, accuracy)
            bar.set_postfix(epoch=math.ceil(done / per_epoch), loss=loss, refresh=False)
            bar.update()
            forecast.note(stage.steps - done)

            if done % per_epoch == 0:
                figures = {"learning_rate": float(stage.optimizer.learning_rate), **validate()}
                checkpointer.record_epoch(stage.spec.NAME, done // per_epoch, figures)
            # Workers must stop at one step, so they go by the votes, which come a step later.
            stopping = votes > 0 or (stop.is_set() and checkpointer.workers.is_alone)
            is_due = time.monotonic() - saved_at >= 60 * stage.spec.checkpoint_minutes
            if stopping or is_due or done == stage.steps:
                if not all(np.isfinite(variable.numpy()).all() for variable in stage.trained):
                    raise DivergedError(stage, done)
                checkpointer.save(stage.spec.NUMBER, done, stage.state)
                saved_at = time.monotonic()
            if stopping:
                bar.close()
                log.info("Saved at step %d of the %s stage.", done, stage.spec.NAME)
                checkpointer.workers.wait()
                raise KeyboardInterrupt
    if stop.is_set():
        raise KeyboardInterrupt


class _Forecast:
    """Says once how long a stage will take, by its own pace."""

    def __init__(self, name: str) -> None:
        self.name, self.is_open = name, True
        self.start: tuple[int, float] | None = None

    def note(self, steps_left: int) -> None:
        """After each step. The first is not timed, since it also builds the graph."""
        self.start = steps, began = self.start or (steps_left, time.perf_counter())
        if self.is_open and (seconds := time.perf_counter() - began) >= SECONDS_TIMED:
            self.is_open = False
            if (left := steps_left * seconds / max(steps - steps_left, 1)) >= WORTH_SAYING:
                interject("The rest of the %s stage should take %s.", self.name, in_words(left))


class _Stepper:
    """Takes a stage's steps. One that fills the device's memory is taken again in more passes."""

    def __init__(self, stage: Stage, done: int) -> None:
        self.stage, self._step, self._batches = stage, make_step(stage), stage.batches(done)

    def __call__(self, done: int, wants_to_stop: bool) -> np.ndarray:
        """The loss, the accuracy, and the workers' votes to stop."""
        iterations = self.stage.optimizer.iterations
        before = iterations.numpy()
        while True:
            try:
                return self._step(self._batches, tf.constant(float(wants_to_stop))).numpy()
            except tf.errors.ResourceExhaustedError:
                if not self.stage.stream.workers.is_alone:  # The others wait inside the step.
                    raise
            iterations.assign(before)
            self.stage = in_more_passes(self.stage)
            self._step, self._batches = make_step(self.stage), self.stage.batches(done)


@contextlib.contextmanager
def _deferred_stop() -> Iterator[threading.Event]:
    """Ctrl-C and SIGTERM only set the event, so that the step can end. A second Ctrl-C acts."""
    stop = threading.Event()

    def handle(number: int, _: object) -> None:
        if stop.is_set() and number == signal.SIGINT:
            raise KeyboardInterrupt
        stop.set()

    is_main = threading.current_thread() is threading.main_thread()
    before = {number: signal.signal(number, handle) for number in STOP_SIGNALS if is_main}
    try:
        yield stop
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


class DivergedError(UserError):
    def __init__(self, stage: Stage, step: int) -> None:
        super().__init__(
            f"The loss turned NaN or infinite at step {step} of the {stage.spec.NAME} stage. Lower "
            "--learning_rate (or --head_learning_rate), or add --warmup_epochs."
        )
