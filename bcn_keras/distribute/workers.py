"""What the workers of one job tell each other. Each must make the same calls in the same order.

Only the chief touches the run folder, so the workers need no shared disk.
"""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeVar

import keras
import numpy as np
import tensorflow as tf

from bcn_keras.errors import UserError

T = TypeVar("T")


@dataclass(frozen=True)
class Workers:
    """On one machine there is one worker, and nothing is sent."""

    strategy: tf.distribute.Strategy

    @property
    def is_alone(self) -> bool:
        return self.strategy.num_replicas_in_sync == len(self._own_replicas)

    @property
    def is_chief(self) -> bool:
        return 0 in self._own_replicas

    def total(self, own: np.ndarray) -> np.ndarray:
        """The sum of every worker's array."""
        if self.is_alone:
            return own
        first = self._own_replicas[0]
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

    @property
    def _own_replicas(self) -> tuple[int, ...]:
        numbers = self.strategy.experimental_distribute_values_from_function(
            lambda context: context.replica_id_in_sync_group
        )
        return self.strategy.experimental_local_results(numbers)
