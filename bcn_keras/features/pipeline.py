"""The input of frozen models: a row of pixels or features for each picture.

Training reads cached features through it too. Augmented pictures come from `training/input/`.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Self

import keras
import numpy as np

from bcn_keras.common.console import progress
from bcn_keras.common.workers import Workers
from bcn_keras.dataset.pictures import read_inputs
from bcn_keras.dataset.table import Dataset
from bcn_keras.features.cache import BYTES_PER_VALUE, VanishedError
from bcn_keras.features.keras_engine import KerasEngine
from bcn_keras.images.decoding import UnreadableError
from bcn_keras.images.framing import VIEWS, PictureSpec, View
from bcn_keras.models.classifier import chain

MAX_BYTES_IN_MEMORY = 2**29

RunModel = Callable[[Iterable[Any]], Iterator[Any]]


@dataclasses.dataclass(frozen=True)
class InputPipeline:
    """Loads each picture's pixels or features, and runs frozen models on them.

    It gives the same rows on any number of devices.

    Attributes:
        count: The number of rows.
        load: Yields the pixels or features of the rows with these numbers.
        pictures: The pictures, if it starts from their files. The workers then share the work.
        frozen: The models that each loaded row passes through, in order.
    """

    count: int
    load: Callable[[np.ndarray], Iterable[Any]]
    workers: Workers
    pictures: Dataset | None = None
    frozen: tuple[keras.Model, ...] = ()

    @classmethod
    def of_pictures(
        cls, pictures: Dataset, spec: PictureSpec, workers: Workers, view: View = "plain"
    ) -> Self:
        """Returns a pipeline that decodes the `pictures` and frames them by `spec`."""

        def load(rows: np.ndarray) -> Iterator[np.ndarray]:
            records = pictures.take(rows).records()
            for record, picture in zip(records, read_inputs(records, spec), strict=True):
                if isinstance(picture, UnreadableError):
                    raise VanishedError(record.path, str(picture))
                assert picture.pixels is not None
                yield VIEWS[view](picture.pixels)

        return cls(len(pictures), load, workers, pictures)

    @property
    def decodes(self) -> bool:
        """Whether it starts from picture files."""
        return self.pictures is not None

    def then(self, *models: keras.Model) -> Self:
        """Returns this pipeline with more frozen models at its end."""
        return dataclasses.replace(self, frozen=self.frozen + models)

    def as_model(self) -> keras.Model | None:
        """Returns the frozen models as one, or `None` if there are none."""
        return chain(*self.frozen) if self.frozen else None

    def outputs(
        self,
        title: str | None = None,
        rows: np.ndarray | None = None,
        engine: RunModel | None = None,
    ) -> Iterable[Any]:
        """Yields the frozen models' output for each row.

        Args:
            title: The progress bar's title. Without one, no bar is shown.
            rows: The rows to compute. By default all of them.
            engine: What runs on the loaded rows in place of the frozen models.
        """

        def compute(share: np.ndarray) -> Iterator[Any]:
            return (engine or self._engine)(self.load(share))

        if rows is None:
            rows = np.arange(self.count)
        results = self.workers.map_across_workers(compute, rows) if self.decodes else compute(rows)
        return progress(title, len(rows), iterable=results)

    def computed_once(self) -> "InputPipeline":
        """Returns a pipeline that holds the outputs in memory if they fit, and else this one."""
        values = sum(np.prod(output.shape[1:]) for output in self.frozen[-1].outputs)
        if BYTES_PER_VALUE * values * self.count > MAX_BYTES_IN_MEMORY:
            return self
        outputs = list(self.outputs("Pooling"))
        return InputPipeline(self.count, lambda rows: [outputs[row] for row in rows], self.workers)

    @functools.cached_property
    def _engine(self) -> RunModel:
        return KerasEngine(chain(*self.frozen), self.workers) if self.frozen else iter
