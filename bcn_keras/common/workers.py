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

from bcn_keras.common.batches import in_batches, unbatched
from bcn_keras.common.console import log
from bcn_keras.common.errors import UserError, first_line
from bcn_keras.common.hardware import cores
from bcn_keras.common.runtime import has_gpu

T = TypeVar("T")

TF_CONFIG_EXAMPLE = (
    '{"cluster": {"worker": ["a:2222", "b:2222"]}, "task": {"type": "worker", "index": 0}}'
)
ROWS_PER_EXCHANGE = 64  # Rows that each worker computes between two exchanges.


@dataclasses.dataclass(frozen=True)
class Workers:
    """The processes that run one job, each with one or more replicas, and their collective calls.

    On one machine there is one worker, and nothing is sent.
    """

    strategy: tf.distribute.Strategy = dataclasses.field(default_factory=tf.distribute.get_strategy)

    @property
    def is_alone(self) -> bool:
        """True if this worker has all the replicas."""
        return self.strategy.num_replicas_in_sync == len(self.local_replicas)

    @property
    def is_chief(self) -> bool:
        """True if this worker has the first replica."""
        return 0 in self.local_replicas

    def total(self, values: np.ndarray) -> np.ndarray:
        """Returns the sum of every worker's array."""
        if self.is_alone:
            return values
        first_replica = self.local_replicas[0]

        def contribution(context: Any) -> tf.Tensor:
            # A worker counts once, however many replicas it has.
            weight = 1 if context.replica_id_in_sync_group == first_replica else 0
            return tf.constant(values * weight)

        parts = self.strategy.experimental_distribute_values_from_function(contribution)
        return self.strategy.reduce("SUM", parts, axis=None).numpy()

    def wait(self) -> None:
        """Returns when every worker has come this far."""
        self.total(np.zeros(()))

    def anywhere(self, mask: np.ndarray | bool) -> np.ndarray:
        """Returns the elementwise OR of every worker's mask."""
        return self.total(np.asarray(mask, np.int64)) > 0

    def on_chief(self, work: Callable[[], T]) -> T:
        """Runs `work` on the chief alone, and gives all workers its result or its `UserError`.

        The result must be something that JSON can hold.
        """
        if self.is_alone:
            return work()
        message = b""
        if self.is_chief:
            try:
                message = json.dumps({"result": work()}).encode()
            except UserError as error:
                message = json.dumps({"error": str(error)}).encode()
        answer = json.loads(self._broadcast(message))
        if "error" in answer:
            raise UserError(answer["error"])
        return answer["result"]

    def _broadcast(self, message: bytes) -> bytes:
        """Returns the one worker's message, where all the others give an empty one."""
        length = int(self.total(np.asarray(len(message), np.int64)))
        codes = np.frombuffer(message.ljust(length, b"\0"), np.uint8).astype(np.int64)
        return self.total(codes).astype(np.uint8).tobytes()

    def share(self, variables: Sequence[keras.Variable]) -> None:
        """Sets the variables on every replica to their values on the chief's first replica."""
        if self.strategy.num_replicas_in_sync == 1 or not variables:
            return
        # In float64, which holds step counts and seeds exactly too.
        flattened = [np.ravel(variable.numpy()) for variable in variables]
        local = np.concatenate(flattened, dtype=np.float64)
        values = self.total(local if self.is_chief else np.zeros_like(local))
        ends = np.cumsum([np.prod(variable.shape, dtype=int) for variable in variables])
        for variable, value in zip(variables, np.split(values, ends[:-1]), strict=True):
            variable.assign(value.reshape(variable.shape).astype(variable.dtype))

    def map_across_workers(
        self, compute: Callable[[np.ndarray], Iterable], rows: np.ndarray
    ) -> Iterator:
        """Divides the `rows` among the workers, and gives all of them every result, in order.

        `compute` takes some of the rows, and yields an array or a dict of arrays for each.
        """
        if self.is_alone:
            return iter(compute(rows))
        replicas_per_worker = len(self.local_replicas)
        worker_count = self.strategy.num_replicas_in_sync // replicas_per_worker
        worker_index = self.local_replicas[0] // replicas_per_worker

        def all_gather(part: np.ndarray) -> np.ndarray:
            whole = np.zeros((len(part), worker_count, *part.shape[1:]), part.dtype)
            whole[:, worker_index] = part
            return self.total(whole).reshape(-1, *part.shape[1:])

        # The last round is filled with repeated rows, so that all workers make the same calls.
        rounds = np.resize(rows, (math.ceil(len(rows) / worker_count), worker_count))
        batches = in_batches(compute(rounds[:, worker_index]), ROWS_PER_EXCHANGE)
        gathered = (tf.nest.map_structure(all_gather, batch) for batch in batches)
        results = (row for batch in gathered for row in unbatched(batch))
        return itertools.islice(results, len(rows))

    def spread(self, batch: Any) -> Any:
        """Divides this worker's batch evenly among its replicas, inside a graph."""
        first_replica = self.local_replicas[0]
        replica_count = len(self.local_replicas)

        def shard(context: Any) -> Any:
            index = context.replica_id_in_sync_group - first_replica
            return tf.nest.map_structure(
                lambda tensor: tf.split(tensor, replica_count)[index], batch
            )

        return self.strategy.experimental_distribute_values_from_function(shard)

    @functools.cached_property
    def local_replicas(self) -> tuple[int, ...]:
        """The numbers of this worker's replicas, among those of all the workers."""
        numbers = self.strategy.experimental_distribute_values_from_function(
            lambda context: context.replica_id_in_sync_group
        )
        return self.strategy.experimental_local_results(numbers)


def device_names() -> str:
    """Describes this worker's GPUs, or else its CPU, for a message."""
    if not has_gpu():
        return f"the CPU, with {cores()} core(s)"
    details = map(tf.config.experimental.get_device_details, tf.config.get_visible_devices("GPU"))
    return ", ".join(gpu.get("device_name", "a GPU") for gpu in details)


def make_strategy(kind: str, cpu_replicas: int) -> tf.distribute.Strategy:
    """Makes the strategy that `--strategy` and `--cpu_replicas` ask for.

    Call it before TensorFlow's first op, which fixes the devices.
    """
    if cpu_replicas > 1:
        if kind not in ("auto", "mirrored"):
            raise UserError(f"--cpu_replicas needs --strategy=mirrored or auto, not {kind}.")
        _split_cpu(cpu_replicas)
    if kind == "multi_worker":
        return _multi_worker_strategy()
    devices = tf.config.list_logical_devices("GPU" if has_gpu() else "CPU")
    if kind == "mirrored" or (kind == "auto" and len(devices) > 1):
        return tf.distribute.MirroredStrategy([device.name for device in devices])
    return tf.distribute.get_strategy()


def _split_cpu(count: int) -> None:
    """Hides any GPUs, and makes `count` logical devices of the CPU."""
    parts = [tf.config.LogicalDeviceConfiguration() for _ in range(count)]
    [cpu] = tf.config.list_physical_devices("CPU")
    try:
        tf.config.set_visible_devices([], "GPU")
        tf.config.set_logical_device_configuration(cpu, parts)
    except RuntimeError:
        raise UserError(
            "--cpu_replicas needs a process in which TensorFlow has not run yet."
        ) from None


def _multi_worker_strategy() -> tf.distribute.Strategy:
    """Joins the cluster that `TF_CONFIG` describes, and waits for its other workers."""
    try:
        if not os.environ.get("TF_CONFIG"):
            raise ValueError("it is not set")
        resolver = tf.distribute.cluster_resolver.TFConfigClusterResolver()
        cluster = resolver.cluster_spec()
        address = cluster.task_address(resolver.task_type, resolver.task_id)
    except (AttributeError, TypeError, ValueError) as error:
        raise UserError(
            f"--strategy=multi_worker cannot use TF_CONFIG ({first_line(error)}). Set it on each "
            f"machine, with that machine's index: TF_CONFIG='{TF_CONFIG_EXAMPLE}'."
        ) from None
    log.info("Waiting at %s for the other workers.", address)
    return tf.distribute.MultiWorkerMirroredStrategy(resolver)
