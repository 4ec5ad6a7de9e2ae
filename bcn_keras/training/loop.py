"""The loop over a stage's steps. Unlike `fit`, it can go on from the middle of an epoch."""

import math
import time
from collections.abc import Callable

import numpy as np
import tensorflow as tf

from bcn_keras.console import progress
from bcn_keras.errors import UserError
from bcn_keras.training.journal import Journal
from bcn_keras.training.step import Stage, make_step


def run_stage(
    stage: Stage,
    number: int,
    journal: Journal,
    checkpoint_minutes: float,
    validate: Callable[[], dict[str, float]],
) -> None:
    """Trains the stage, or what the journal's checkpoint leaves of it."""
    done = journal.enter(number, stage.optimizer)
    if done == stage.steps:
        return
    step, batches = make_step(stage), stage.batches(done)
    per_epoch = stage.sampler.steps_per_epoch
    seen: list[np.ndarray] = []
    saved_at = time.monotonic()

    with progress(stage.name.capitalize(), stage.steps, "steps", initial=done, delay=0) as bar:
        while done < stage.steps:
            try:
                seen.append(step(batches).numpy())
            except tf.errors.OutOfRangeError:
                raise UserError(
                    "The training files have gone. Put them back and run again."
                ) from None
            done += 1
            if not math.isfinite(seen[-1][0]):
                raise _diverged(stage, done)
            bar.set_postfix(epoch=math.ceil(done / per_epoch), loss=seen[-1][0], refresh=False)
            bar.update()

            if done % per_epoch == 0:
                loss, accuracy = np.mean(seen, axis=0).tolist()
                rate = float(stage.optimizer.learning_rate)
                figures = {"loss": loss, "accuracy": accuracy, "learning_rate": rate}
                journal.record_epoch(stage.name, done // per_epoch, figures | validate())
                seen.clear()
            if done == stage.steps or time.monotonic() - saved_at >= 60 * checkpoint_minutes:
                if not all(np.isfinite(variable.numpy()).all() for variable in stage.trained):
                    raise _diverged(stage, done)
                journal.save(number, done, stage.optimizer)
                saved_at = time.monotonic()


def _diverged(stage: Stage, step: int) -> UserError:
    return UserError(
        f"The loss turned NaN or infinite at step {step} of the {stage.name} stage. Lower "
        "--learning_rate (or --head_learning_rate), or add --warmup_epochs."
    )
