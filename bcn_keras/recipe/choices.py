"""A job's flags while a recipe completes them, and the facts that it goes by."""

import dataclasses
import functools
from typing import Any

import numpy as np

from bcn_keras.data.dataset import Dataset
from bcn_keras.data.sizes import sample_sizes
from bcn_keras.recipe.settings import TrainSettings
from bcn_keras.runs.run import Run

Flags = dict[str, Any]


@dataclasses.dataclass(frozen=True)
class Situation:
    """All that a recipe knows beside the flags.

    Attributes:
        counts: Training pictures per class.
        splits: The splits that the data has.
        sizes: The (width, height) of a few training pictures.
        has_bfloat16: Whether a frozen transformer would be faster in it.
        origin: The run of `--init_from` or `--add_to`.
        format_1: The request of a format 1 job in the run folder, which goes on by its own rules.
        batch_so_far: That of the job in the run folder, which may have begun on other devices.
    """

    counts: np.ndarray = dataclasses.field(default_factory=lambda: np.zeros(0, int))
    splits: frozenset[str] = frozenset({"train"})
    sizes: tuple[tuple[int, int], ...] = ()
    on_gpu: bool = False
    has_bfloat16: bool = False
    replicas: int = 1
    origin: Run | None = None
    format_1: Flags | None = None
    batch_so_far: int = 0

    def with_data(self, dataset: Dataset) -> "Situation":
        splits, sizes = frozenset(np.unique(dataset.splits)), sample_sizes(dataset)
        return dataclasses.replace(self, counts=dataset.counts(), splits=splits, sizes=sizes)

    @property
    def typical_side(self) -> float:
        return float(np.median([min(size) for size in self.sizes] or [0]))


@dataclasses.dataclass(frozen=True)
class Choices:
    """The flags that the user gave, and those that the recipe has filled in so far."""

    given: Flags
    filled: Flags = dataclasses.field(default_factory=dict)

    @functools.cached_property
    def settings(self) -> TrainSettings:
        return TrainSettings.from_values(self.filled | self.given)

    @property
    def is_automatic(self) -> bool:
        return self.settings.recipe != "none"

    def fill(self, **values: Any) -> "Choices":
        """What is set already stays."""
        return self.trying(values | self.filled)

    def trying(self, values: Flags) -> "Choices":
        """With `values` in place of the recipe's, but never of the user's."""
        filled = self.filled | values
        return Choices(self.given, {k: v for k, v in filled.items() if k not in self.given})
