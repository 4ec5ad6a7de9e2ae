"""The input pipeline: a row of inputs for each picture, and the frozen models that it passes."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Self

import keras
import numpy as np

from bcn_keras.common.console import log, progress
from bcn_keras.common.hardware import Item, in_parallel
from bcn_keras.common.workers import Workers
from bcn_keras.dataset.pictures import open_picture, read_pixels
from bcn_keras.dataset.table import Dataset
from bcn_keras.features.cache import BYTES_PER_VALUE, VanishedError
from bcn_keras.features.engine import DECODED_AHEAD, Engine
from bcn_keras.features.keras_engine import KerasEngine
from bcn_keras.images.decoding import UnreadableError
from bcn_keras.images.framing import VIEWS, Augmentation, PictureSpec, View, augmented
from bcn_keras.models.classifier import chain

Seed = tuple[int, int]

MAX_BYTES_IN_MEMORY = 2**29
MAX_VANISHED_PICTURES = 100


@dataclasses.dataclass(frozen=True)
class InputPipeline:
    """Loads each picture's pixels or features, and runs frozen models on them.

    It gives the same rows on any number of devices.

    Attributes:
        count: The number of rows.
        load: Returns a row's pixels or features. With a seed, as in training, it may augment them.
        decodes: Whether it starts from picture files. Threads and workers then share the work.
        frozen: The models that each loaded row passes through, in order.
    """

    count: int
    load: Callable[[int, Seed | None], Any]
    workers: Workers
    decodes: bool = False
    frozen: tuple[keras.Model, ...] = ()

    @classmethod
    def of_pictures(
        cls,
        pictures: Dataset,
        spec: PictureSpec,
        workers: Workers,
        view: View = "plain",
        augmentation: Augmentation = "none",
    ) -> Self:
        """Returns a pipeline that decodes the `pictures` and frames them by `spec`."""

        def load(row: int, seed: Seed | None) -> np.ndarray:
            record = pictures.record(row)
            try:
                if seed is None or augmentation == "none":
                    return VIEWS[view](read_pixels(record, spec))
                picture = open_picture(record, spec, min_side=2 * spec.image_size).picture
            except UnreadableError as error:
                raise VanishedError(record.path, str(error)) from None
            return augmented(picture, spec, augmentation, np.random.default_rng(seed))

        return cls(len(pictures), load, workers, decodes=True)

    def then(self, *models: keras.Model) -> Self:
        """Returns this pipeline with more frozen models at its end."""
        return dataclasses.replace(self, frozen=self.frozen + models)

    def as_model(self) -> keras.Model | None:
        """Returns the frozen models as one, or `None` if there are none."""
        return chain(*self.frozen) if self.frozen else None

    def surviving(self, drawn: Iterable[tuple[int, Seed]], ahead: int) -> Iterator[tuple[Any, int]]:
        """Yields the input and the number of each drawn row, but skips pictures that have vanished.

        A deleted picture should not end a long job.

        Args:
            drawn: The number of each row to load, with the seed of its augmentation.
            ahead: How many rows may be loaded before they are asked for.

        Raises:
            VanishedError: If half of the pictures have gone, or `MAX_VANISHED_PICTURES` of them.
        """

        def try_to_load(draw: tuple[int, Seed]) -> tuple[Any, int]:
            row, seed = draw
            try:
                return self.load(row, seed), row
            except VanishedError as error:
                return error, row

        vanished = set[int]()
        for loaded, row in self._map(try_to_load, drawn, ahead):
            if not isinstance(loaded, VanishedError):
                yield loaded, row
            elif len(vanished) >= min(self.count // 2, MAX_VANISHED_PICTURES):
                raise loaded
            elif row not in vanished:
                vanished.add(row)
                log.warning("%s has gone or changed, and is passed over.", loaded.path)

    def outputs(
        self, title: str | None = None, rows: np.ndarray | None = None, engine: Engine | None = None
    ) -> Iterable[Any]:
        """Yields the frozen models' output for each row, with no augmentation.

        Args:
            title: The progress bar's title. Without one, no bar is shown.
            rows: The rows to compute. By default all of them.
            engine: What runs on the loaded rows in place of the frozen models.
        """

        def compute(share: np.ndarray) -> Iterator[Any]:
            inputs = self._map(lambda row: self.load(row, None), share, DECODED_AHEAD)
            return (engine or self._engine)(inputs)

        if rows is None:
            rows = np.arange(self.count)
        results = self.workers.map_across_workers(compute, rows) if self.decodes else compute(rows)
        return progress(title, len(rows), iterable=results)

    def computed_once(self) -> "InputPipeline":
        """Returns a pipeline that holds the outputs in memory if they fit, and else this one.

        Rows in memory are never augmented.
        """
        values = sum(np.prod(output.shape[1:]) for output in self.frozen[-1].outputs)
        if BYTES_PER_VALUE * values * self.count > MAX_BYTES_IN_MEMORY:
            return self
        rows = list(self.outputs("Pooling"))
        return InputPipeline(self.count, lambda row, _: rows[row], self.workers)

    def _map(self, load: Callable[[Item], Any], items: Iterable[Item], ahead: int) -> Iterator[Any]:
        """Calls `load` on the items in order, in threads where that pays."""
        return in_parallel(load, items, ahead) if self.decodes else map(load, items)

    @functools.cached_property
    def _engine(self) -> Engine:
        return KerasEngine(chain(*self.frozen), self.workers) if self.frozen else iter
