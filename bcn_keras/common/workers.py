"""The devices of a job, and what its workers tell each other.

Each worker must make the same calls in the same order. Only the chief touches the run folder, so
the workers need no shared disk.
"""

import dataclasses
import functools
import itertools
import json
import math
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import keras
import numpy as np
import tensorflow as tf

from bcn_keras.common.batches import each_row, in_batches
from bcn_keras.common.console import log
from bcn_keras.common.errors import UserError, first_line
from bcn_keras.common.hardware import cores
from bcn_keras.common.runtime import has_gpu

T = TypeVar("T")

EXAMPLE = '{"cluster": {"worker": ["a:2222", "b:2222"]}, "task": {"type": "worker", "index": 0}}'
SHARED_AT_ONCE = 64  # Rows that each worker computes between two exchanges.


@dataclasses.dataclass(frozen=True)
class Workers:
    """On one machine there is one worker, and nothing is sent."""

    strategy: tf.distribute.Strategy = dataclasses.field(default_factory=tf.distribute.get_strategy)

    @property
    def is_alone(self) -> bool:
        return self.strategy.num_replicas_in_sync == len(self.own_replicas)

    @property
    def is_chief(self) -> bool:
        return 0 in self.own_replicas

    def total(self, own: np.ndarray) -> np.ndarray:
        """The sum of every worker's array."""
        if self.is_alone:
            return own
        first = self.own_replicas[0]
        parts = self.strategy.experimental_distribute_values_from_function(
            lambda context: tf.constant(own * (context.replica_id_in_sync_group == first))
        )
        return self.strategy.reduce("SUM", parts, axis=None).numpy()

    def wait(self) -> None:
        """Returns when every worker has come this far."""
        self.total(np.zeros(()))

    def anywhere(self, mask: np.ndarray | bool) -> np.ndarray:
        return self.total(np.asarray(mask, np.int64)) > 0

    def on_chief(self, work: Callable[[], T]) -> T:
        """The chief does the work. All get its result, which JSON must hold, or its refusal."""
        if self.is_alone:
            return work()
        message = b""
        if self.is_chief:
            try:
                message = json.dumps({"result": work()}).encode()
            except UserError as error:
                message = json.dumps({"error": str(error)}).encode()
        length = int(self.total(np.asarray(len(message), np.int64)))
        codes = self.total(np.frombuffer(message.ljust(length, b"\0"), np.uint8).astype(np.int64))
        answer = json.loads(codes.astype(np.uint8).tobytes())
        if "error" in answer:
            raise UserError(answer["error"])
        return answer["result"]

    def share(self, variables: Sequence[keras.Variable]) -> None:
        """Gives every replica the values of the chief's first."""
        if self.strategy.num_replicas_in_sync == 1 or not variables:
            return
        # In float64, which holds step counts and seeds exactly too.
        own = np.concatenate([np.ravel(v.numpy()) for v in variables], dtype=np.float64)
        values = self.total(own if self.is_chief else np.zeros_like(own))
        ends = np.cumsum([np.prod(v.shape, dtype=int) for v in variables])
        for variable, value in zip(variables, np.split(values, ends[:-1]), strict=True):
            variable.assign(value.reshape(variable.shape).astype(variable.dtype))

    def in_turns(self, compute: Callable[[np.ndarray], Iterable], rows: np.ndarray) -> Iterator:
        """Each worker computes some of the `rows`, and all get every row's result, in order."""
        if self.is_alone:
            return iter(compute(rows))
        own = len(self.own_replicas)
        count = self.strategy.num_replicas_in_sync // own
        turn = self.own_replicas[0] // own

        def gathered(part: np.ndarray) -> np.ndarray:
            whole = np.zeros((len(part), count, *part.shape[1:]), part.dtype)
            whole[:, turn] = part
            return self.total(whole).reshape(-1, *part.shape[1:])

        turns = np.resize(rows, (math.ceil(len(rows) / count), count))
        batches = in_batches(compute(turns[:, turn]), SHARED_AT_ONCE)
        results = (row for x in batches for row in each_row(tf.nest.map_structure(gathered, x)))
        return itertools.islice(results, len(rows))

    def spread(self, batch: Any) -> Any:
        """Inside a graph, divides this worker's batch evenly among its replicas."""
        first, count = self.own_replicas[0], len(self.own_replicas)

        def share(context: Any) -> Any:
            place = context.replica_id_in_sync_group - first
            return tf.nest.map_structure(lambda x: tf.split(x, count)[place], batch)

        return self.strategy.experimental_distribute_values_from_function(share)

    @functools.cached_property
    def own_replicas(self) -> tuple[int, ...]:
        numbers = self.strategy.experimental_distribute_values_from_function(
            lambda context: context.replica_id_in_sync_group
        )
        return self.strategy.experimental_local_results(numbers)


def device_names() -> str:
    if not has_gpu():
        return f"the CPU, with {cores()} core(s)"
    details = map(tf.config.experimental.get_device_details, tf.config.get_visible_devices("GPU"))
    return ", ".join(each.get("device_name", "a GPU") for each in details)


def make_strategy(kind: str, cpu_replicas: int) -> tf.distribute.Strategy:
    """From the two flags. It must come before TensorFlow's first op, which fixes the devices."""
    if cpu_replicas > 1:
        if kind not in ("auto", "mirrored"):
            raise UserError(f"--cpu_replicas needs --strategy=mirrored or auto, not {kind}.")
        parts = [tf.config.LogicalDeviceConfiguration()] * cpu_replicas
        [cpu] = tf.config.list_physical_devices("CPU")
        try:
            tf.config.set_visible_devices([], "GPU")
            tf.config.set_logical_device_configuration(cpu, parts)
        except RuntimeError:
            raise UserError(
                "--cpu_replicas needs a process in which TensorFlow has not run yet."
            ) from None
    if kind == "multi_worker":
        return _multi_worker()
    devices = tf.config.list_logical_devices("GPU" if has_gpu() else "CPU")
    if kind == "mirrored" or (kind == "auto" and len(devices) > 1):
        return tf.distribute.MirroredStrategy([device.name for device in devices])
    return tf.distribute.get_strategy()


def _multi_worker() -> tf.distribute.Strategy:
    try:
        if not os.environ.get("TF_CONFIG"):
            raise ValueError("it is not set")
        resolver = tf.distribute.cluster_resolver.TFConfigClusterResolver()
        cluster = resolver.cluster_spec()
        address = cluster.task_address(resolver.task_type, resolver.task_id)
    except (AttributeError, TypeError, ValueError) as error:
        raise UserError(
            f"--strategy=multi_worker cannot use TF_CONFIG ({first_line(error)}). Set it on each "
            f"machine, with that machine's index: TF_CONFIG='{EXAMPLE}'."
        ) from None
    log.info("Waiting at %s for the other workers.", address)
    return tf.distribute.MultiWorkerMirroredStrategy(resolver)
