"""The workers of a job, and what they tell each other.

Each worker must make the same calls in the same order. Only the chief touches the run folder, so
the workers need no shared disk.
"""

import contextlib
import dataclasses
import functools
import itertools
import json
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import keras
import numpy as np
import tensorflow as tf

from bcn_keras.common.batches import in_batches, unbatched
from bcn_keras.common.errors import UserError, first_line

T = TypeVar("T")

ROWS_PER_EXCHANGE = 64  # Rows that each worker computes between two exchanges.
LOST_WORKER = (
    tf.errors.AbortedError,
    tf.errors.CancelledError,
    tf.errors.DeadlineExceededError,
    tf.errors.UnavailableError,
)


@dataclasses.dataclass(frozen=True)
class Workers:
    """The processes that run one job, each with one or more replicas, and their collective calls.

    On one machine there is one worker, and nothing is sent.
    """

    strategy: tf.distribute.Strategy = dataclasses.field(default_factory=tf.distribute.get_strategy)

    @property
    def count(self) -> int:
        """The number of workers."""
        return self.strategy.num_replicas_in_sync // len(self.local_replicas)

    @property
    def index(self) -> int:
        """This worker's place among them."""
        return self.local_replicas[0] // len(self.local_replicas)

    @property
    def is_alone(self) -> bool:
        """True if this worker has all the replicas."""
        return self.count == 1

    @property
    def is_chief(self) -> bool:
        """True if this worker has the first replica."""
        return self.index == 0

    @contextlib.contextmanager
    def explaining_lost_worker(self, advice: str) -> Iterator[None]:
        """Turns the failure of a collective call into a `UserError` that ends in the `advice`."""
        try:
            yield
        except LOST_WORKER as error:
            if self.is_alone:
                raise
            raise UserError(
                f"Another worker has stopped ({first_line(error)}). Start them all again. {advice}"
            ) from None

    def total(self, values: np.ndarray) -> np.ndarray:
        """Returns the sum of every worker's array."""
        if self.is_alone:
            return values
        first_replica = self.local_replicas[0]

        def contribution(context: Any) -> tf.Tensor:
            # A worker counts once, however many replicas it has.
            is_first = context.replica_id_in_sync_group == first_replica
            return tf.constant(values if is_first else np.zeros_like(values))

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
        message: dict[str, Any] = {}
        if self.is_chief:
            try:
                message = {"result": work()}
            except UserError as error:
                message = {"error": str(error)}
        answer = self.gather(message)[0]
        if "error" in answer:
            raise UserError(answer["error"])
        return answer["result"]

    def gather(self, message: Any) -> list[Any]:
        """Returns every worker's message, in the workers' order. JSON must be able to hold it."""
        text = json.dumps(message).encode()
        words = np.frombuffer(text + b" " * (-len(text) % 8), np.int64)
        lengths = self.total(len(words) * np.eye(self.count, dtype=np.int64)[self.index])
        parts = [np.zeros(length, np.int64) for length in lengths]
        parts[self.index] = words
        gathered = np.split(self.total(np.concatenate(parts)), np.cumsum(lengths)[:-1])
        return [json.loads(part.tobytes()) for part in gathered]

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

        def all_gather(part: np.ndarray) -> np.ndarray:
            whole = np.zeros((len(part), self.count, *part.shape[1:]), part.dtype)
            whole[:, self.index] = part
            return self.total(whole).reshape(-1, *part.shape[1:])

        # The last round is filled with repeated rows, so that all workers make the same calls.
        rounds = np.resize(rows, (math.ceil(len(rows) / self.count), self.count))
        batches = in_batches(compute(rounds[:, self.index]), ROWS_PER_EXCHANGE)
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
