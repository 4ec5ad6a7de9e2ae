"""The training loop. Unlike Keras's `fit`, it can go on from the middle of an epoch."""

import contextlib
import math
import signal
import threading
import time
from collections.abc import Iterator

import numpy as np
import tensorflow as tf

from bcn_keras.common.console import interject, log, progress
from bcn_keras.common.devices import is_out_of_memory
from bcn_keras.common.errors import UserError
from bcn_keras.common.forecast import Forecast
from bcn_keras.training.tuning.checkpoints import Checkpointer
from bcn_keras.training.tuning.feed import Feed
from bcn_keras.training.tuning.input_meter import InputMeter
from bcn_keras.training.tuning.memory import in_more_passes, within_main_memory
from bcn_keras.training.tuning.step import Pass, Stage, make_step
from bcn_keras.training.tuning.validation import Validator

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)
# The loop runs ahead of the device, and waits for the steps' results only so often. Several workers
# must do so at the same step, so they go by the count.
SECONDS_BETWEEN_REVIEWS = 1.0
STEPS_BETWEEN_REVIEWS = 20
MAX_OVERFLOWS_IN_A_ROW = 50


def run_stage(stage: Stage, checkpointer: Checkpointer, validator: Validator) -> None:
    """Takes a stage's steps, or those that its checkpoint leaves.

    Args:
        stage: The model, its optimiser and its batches.
        checkpointer: Stores the checkpoints, and each epoch's figures.
        validator: Scores the model after each epoch.

    Raises:
        KeyboardInterrupt: After Ctrl-C or SIGTERM, once a checkpoint is saved.
        DivergedError: If the loss or a weight is no longer finite.
    """
    name, steps_per_epoch = stage.spec.NAME, stage.sampler.steps_per_epoch
    done = checkpointer.enter(stage.spec.NUMBER, stage.state)
    if done == stage.steps:
        return
    stage = within_main_memory(stage)
    is_alone = stage.workers.is_alone

    with (
        Feed(stage, done) as feed,
        progress(name.capitalize(), stage.steps, "steps", initial=done, delay=0) as bar,
        _deferred_stop() as stop,
    ):
        stepper = _Stepper(stage, feed, done)
        forecast = Forecast(f"The rest of the {name} stage", stage.steps - done)
        saved_at = time.monotonic()
        while done < stage.steps:
            stepper.take_step(wants_to_stop=stop.is_set())
            done += 1
            bar.update()
            forecast.tick()

            ends_epoch = done % steps_per_epoch == 0
            is_save_due = time.monotonic() - saved_at >= 60 * stage.spec.checkpoint_minutes
            is_urgent = is_alone and (is_save_due or stop.is_set())
            if not (ends_epoch or is_urgent or stepper.is_review_due):
                continue
            figures, votes_to_stop = stepper.review()
            checkpointer.record_steps(figures)
            bar.set_postfix(
                epoch=math.ceil(done / steps_per_epoch), loss=stepper.loss, refresh=False
            )
            if ends_epoch:
                _end_epoch(stage, done // steps_per_epoch, checkpointer, validator, stepper.meter)

            # Workers must stop at one step, so they go by the votes.
            is_stopping = votes_to_stop > 0 or (is_alone and stop.is_set())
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


def _end_epoch(
    stage: Stage, epoch: int, checkpointer: Checkpointer, validator: Validator, meter: InputMeter
) -> None:
    """Scores the model if that is due, and logs the epoch's figures and its speed."""
    name = stage.spec.NAME
    checkpointer.log_to_tensorboard(name, epoch, meter.figures())
    is_due = epoch % stage.spec.score_every == 0 or epoch == stage.spec.num_epochs
    scores = validator.score() if is_due else {}
    rate = float(stage.optimizer.learning_rate)
    checkpointer.record_epoch(name, epoch, {"learning_rate": rate, **scores})
    if scores:
        interject("Epoch %d of %d: %s", epoch, stage.spec.num_epochs, validator.in_words(scores))
    meter.restart()


def _save_if_finite(stage: Stage, done: int, checkpointer: Checkpointer) -> None:
    """Saves a checkpoint, but never replaces a good one with weights that have diverged."""
    if not all(np.isfinite(variable.numpy()).all() for variable in stage.trained):
        raise DivergedError(stage, done)
    checkpointer.save(stage.spec.NUMBER, done, stage.state)


class _Stepper:
    """Sends a stage's steps to the device, and reads their results when it is asked to.

    Attributes:
        meter: Measures how long the device waits for its input.
        loss: The last finite loss that has been read.
    """

    def __init__(self, stage: Stage, feed: Feed, done: int) -> None:
        self._stage = stage
        self._feed = feed
        self._step = make_step(stage)
        self._first_step = done + 1
        self._done = done
        self._unread: list[tf.Tensor] = []
        self._reviewed_at = time.monotonic()
        self._overflows_in_a_row = 0
        self._votes = {False: tf.constant(0.0), True: tf.constant(1.0)}
        self.meter = InputMeter(stage)
        self.loss = math.nan

    def take_step(self, wants_to_stop: bool) -> None:
        """Starts the next step. If it fills the device's memory, it is taken in more passes."""
        while True:
            passes = self._next_passes()
            try:
                self._unread.append(self._step(passes, self._votes[wants_to_stop]))
                break
            except tf.errors.OpError as error:
                # Other workers would wait inside the step.
                if not (is_out_of_memory(error) and self._stage.workers.is_alone):
                    raise
            iterations = self._stage.optimizer.iterations  # The failed step may have counted.
            iterations.assign(min(iterations.numpy(), self._done))
            self._stage = in_more_passes(self._stage)
            self._step = make_step(self._stage)
            self._feed.restart(self._stage, self._done)
        self._done += 1
        self.meter.count_step()

    @property
    def is_review_due(self) -> bool:
        """Whether the results should be read now. Those of the first step always are."""
        if self._done == self._first_step:
            return True
        if self._stage.workers.is_alone:
            return time.monotonic() - self._reviewed_at >= SECONDS_BETWEEN_REVIEWS
        return self._done % STEPS_BETWEEN_REVIEWS == 0

    def review(self) -> tuple[np.ndarray, float]:
        """Waits for the steps since the last review.

        Returns:
            The loss and the accuracy of each that was not skipped, and the votes to stop.

        Raises:
            DivergedError: If a loss is not finite, unless it is one of a few overflows of float16.
        """
        results = np.array([result.numpy() for result in self._unread])
        self._unread.clear()
        self._reviewed_at = time.monotonic()
        stage = self._stage
        allowed = min(MAX_OVERFLOWS_IN_A_ROW, stage.steps - 1) if stage.loss_scale else 0
        losses = results[:, 0]
        for step, loss in enumerate(losses.tolist(), start=self._done - len(losses) + 1):
            if math.isfinite(loss):
                self.loss, self._overflows_in_a_row = loss, 0
                continue
            self._overflows_in_a_row += 1
            if self._overflows_in_a_row > allowed:
                raise DivergedError(stage, step)
        if self._done == self._first_step:  # It has traced and compiled the graph.
            self.meter.restart()
        self.meter.warn_if_starved()
        return results[np.isfinite(losses), :2], results[:, 2].sum()

    def _next_passes(self) -> list[Pass]:
        """Returns the next batch. To wait for it counts only once the device has nothing to do."""
        if self._feed.is_ready:
            return self._feed.take()
        if self._unread:
            self._unread[-1].numpy()
        with self.meter.waiting():
            return self._feed.take()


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
        advice = "Lower --learning_rate (or --head_learning_rate), or add --warmup_epochs."
        if stage.loss_scale:
            advice += " If float16 is too narrow for this model, give another --precision."
        super().__init__(
            f"The loss turned NaN or infinite at step {step} of the {stage.spec.NAME} stage. "
            + advice
        )
