"""The choice of each training step's pictures, as a pure function of the seed and the step."""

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

    Attributes:
        labels: The class of each row.
        kind: `instance` shuffles all the pictures each epoch. `class_balanced` and `sqrt` draw a
            class and then one of its pictures. `distinct` draws classes by size, but none twice
            in a batch.
    """

    labels: np.ndarray
    batch_size: int
    kind: str = "instance"
    seed: int = 0

    @property
    def steps_per_epoch(self) -> int:
        """The number of batches that it takes to hold every row once."""
        return math.ceil(len(self.labels) / self.batch_size)

    def batches(self, first_step: int = 0) -> Iterator[np.ndarray]:
        """Returns the rows of every step from `first_step` on, without end."""
        first_epoch, steps_done = divmod(first_step, self.steps_per_epoch)
        epochs = map(self.epoch, itertools.count(first_epoch))
        return itertools.islice(itertools.chain.from_iterable(epochs), steps_done, None)

    def epoch(self, number: int) -> np.ndarray:
        """Returns the rows of one epoch, (steps, batch size)."""
        rng = np.random.default_rng([self.seed, number])
        if self.kind == "instance":
            # The last batch is filled up from the first.
            shuffled = rng.permutation(len(self.labels))
            return np.resize(shuffled, (self.steps_per_epoch, self.batch_size))

        _, counts = np.unique(self.labels, return_counts=True)
        classes = self._draw_classes(counts, rng)
        rows_by_class = np.argsort(self.labels, kind="stable")
        class_starts = np.cumsum(counts) - counts
        places_in_class = rng.integers(counts[classes])
        return rows_by_class[class_starts[classes] + places_in_class]

    def _draw_classes(self, counts: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Draws the classes of an epoch, (steps, batch size), as positions in `counts`."""
        if self.kind == "distinct":
            shares = counts / counts.sum()
            batches = [
                rng.choice(len(counts), self.batch_size, replace=False, p=shares)
                for _ in range(self.steps_per_epoch)
            ]
            return np.array(batches)
        weights = counts ** COUNT_POWERS[self.kind]
        shape = (self.steps_per_epoch, self.batch_size)
        return rng.choice(len(counts), shape, p=weights / weights.sum())
