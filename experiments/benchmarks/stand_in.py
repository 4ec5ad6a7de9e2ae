"""Runs the real `train` command of `inat.flags` on a stand-in device, and says how busy it is.

The device's step takes its batch and the handles of all the variables, and then only waits for as
long as an H200's does, scaled to this machine's cores. Unlike a GPU it holds the host up
meanwhile, so all of the host's work between two steps counts as idle time.
"""

import json
import os
import runpy
import sys
import tempfile
import time
from collections.abc import Callable
from typing import Any
from unittest import mock

from bcn_keras.common.hardware import cores
from bcn_keras.common.runtime import loading_tensorflow
from experiments.benchmarks.scale import INAT_FLAGFILE
from experiments.benchmarks.timing import run_workload

with loading_tensorflow():
    import numpy as np
    import tensorflow as tf

    from bcn_keras.training.tuning import step

# What `gpu_step` measures on an H200 in bfloat16, by the pictures in a replica's batch.
PICTURES_PER_SECOND = {64: 4615, 128: 5805, 256: 6407, 512: 6899}
CORES_PER_GPU = 8  # Few of the machines that are for rent have fewer.
WARM_UP_STEPS = 8  # They use up the batches that were made while the step was traced.
STEPS_TIMED = 32


class StandInDevice:
    """Notes when each step begins and ends. After the last, it prints its figures and exits."""

    def __init__(self) -> None:
        self._spans: list[tuple[float, float]] = []
        self._calls: list[tuple[float, float]] = []

    def make_step(self, stage: step.Stage) -> Callable[..., tf.Tensor]:
        """Returns the stage's step, and notes when the loop calls it and gets its result."""
        take_step = step.make_step(stage)

        def timed(*arguments: Any) -> tf.Tensor:
            began = time.perf_counter()
            result = take_step(*arguments)
            self._calls.append((began, time.perf_counter()))
            return result

        return timed

    def compute_gradients(
        self, stage: step.Stage, _: Any, pixels: tf.Tensor, labels: tf.Tensor
    ) -> Any:
        """Stands in for a replica's pass."""
        variables = [*stage.model.variables, *stage.optimizer.variables]
        handles = [variable.value.handle for variable in variables]
        arrived = tf.raw_ops.IdentityN(input=[pixels, labels, *handles])
        return step.PassResult([], tf.cast(arrived[0][0, 0, 0, :2], tf.float32))

    def apply_gradients(self, stage: step.Stage, total: step.PassResult, vote: tf.Tensor) -> Any:
        """Stands in for the update, and waits for the whole step's time."""
        batch_size, replicas = stage.spec.batch_size, stage.workers.strategy.num_replicas_in_sync
        seconds = batch_size * CORES_PER_GPU / cores() / PICTURES_PER_SECOND[batch_size // replicas]
        figures = stage.workers.strategy.reduce("SUM", total.figures, axis=None)
        waited = tf.numpy_function(self._wait, [seconds, figures], tf.float32)
        return tf.concat([waited, [vote]], axis=0)

    def _wait(self, seconds: float, figures: np.ndarray) -> np.ndarray:
        began = time.perf_counter()
        time.sleep(float(seconds))
        self._spans.append((began, time.perf_counter()))
        if len(self._spans) == WARM_UP_STEPS + STEPS_TIMED + 1:
            print(json.dumps(self._figures()), flush=True)
            os._exit(0)
        return figures

    def _figures(self) -> dict[str, float]:
        """Returns the busy share, and the median gaps between two calls and between two waits."""
        starts, ends = np.transpose(self._spans[WARM_UP_STEPS:])
        called, returned = np.transpose(self._calls[WARM_UP_STEPS:])
        idle = starts[1:] - ends[:-1]
        return {
            "busy": 1 - idle.sum() / (starts[-1] - starts[0]),
            "between_calls_ms": 1000 * np.median(called[1:] - returned[:-1]),
            "idle_ms": 1000 * np.median(idle),
        }


def train(photos: str, replicas: str, *more_flags: str) -> None:
    """Trains on the photos with so many logical replicas, until the device has its figures."""
    device = StandInDevice()
    with (
        tempfile.TemporaryDirectory() as workdir,
        mock.patch.object(step, "_compute_gradients", device.compute_gradients),
        mock.patch.object(step, "_apply_gradients", device.apply_gradients),
        mock.patch("bcn_keras.training.tuning.loop.make_step", device.make_step),
        # The device's memory is not this machine's, whose forecast would split the batch.
        mock.patch("bcn_keras.training.tuning.memory.memory_bytes", return_value=10**15),
    ):
        flags = [f"--flagfile={INAT_FLAGFILE}", f"--data={photos}", f"--workdir={workdir}/run"]
        flags += [f"--cpu_replicas={replicas}", "--epochs=20", *more_flags]
        sys.argv = ["train", *flags]
        runpy.run_module("bcn_keras.train", run_name="__main__")


if __name__ == "__main__":
    run_workload(train)
