"""Which pictures each training step sees: a pure function of the seed and the step."""

import dataclasses
import itertools
import math
from collections.abc import Iterator

import numpy as np

# A class is drawn in proportion to this power of its size.
COUNT_POWERS = {"class_balanced": 0.0, "sqrt": 0.5}


@dataclasses.dataclass(frozen=True)
class Sampler:
    """Draws full batches of rows. Its cost does not depend on the number of classes.

    `instance` shuffles all pictures each epoch. `class_balanced` and `sqrt` draw a class and then
    one of its pictures. `distinct` draws classes by size, but none twice in a batch.
    """

    labels: np.ndarray
    batch_size: int
    kind: str = "instance"
    seed: int = 0

    @property
    def steps_per_epoch(self) -> int:
        return math.ceil(len(self.labels) / self.batch_size)

    def batches(self, first_step: int = 0) -> Iterator[np.ndarray]:
        """The rows of every step from `first_step` on, without end."""
        first_epoch, done = divmod(first_step, self.steps_per_epoch)
        epochs = map(self.epoch, itertools.count(first_epoch))
        return itertools.islice(itertools.chain.from_iterable(epochs), done, None)

    def epoch(self, number: int) -> np.ndarray:
        """One epoch's rows, (steps, batch size)."""
        rng = np.random.default_rng([self.seed, number])
        shape = (self.steps_per_epoch, self.batch_size)
        if self.kind == "instance":  # The last batch is filled up from the first.
            return np.resize(rng.permutation(len(self.labels)), shape)

        _, counts = np.unique(self.labels, return_counts=True)
        if self.kind == "distinct":
            shares = counts / counts.sum()
            classes = np.array(
                [rng.choice(len(counts), shape[1], False, shares) for _ in range(shape[0])]
            )
        else:
            weights = counts ** COUNT_POWERS[self.kind]
            classes = rng.choice(len(counts), shape, p=weights / weights.sum())
        starts = np.cumsum(counts) - counts
        by_class = np.argsort(self.labels, kind="stable")
        return by_class[starts[classes] + rng.integers(counts[classes])]
