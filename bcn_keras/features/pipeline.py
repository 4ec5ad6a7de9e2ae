"""A row of inputs for each picture, and the frozen models that the rows pass through."""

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
from bcn_keras.features.cache import VanishedError
from bcn_keras.features.engine import DECODED_AHEAD, Engine
from bcn_keras.features.keras_engine import KerasEngine
from bcn_keras.images.decoding import UnreadableError
from bcn_keras.images.framing import VIEWS, Augmentation, PictureSpec, View, augmented
from bcn_keras.models.classifier import chain

Seed = tuple[int, int]

MAX_BYTES_IN_MEMORY = 2**29
MAX_LOST = 100  # Pictures.


@dataclasses.dataclass(frozen=True)
class InputPipeline:
    """It gives the same rows on any number of devices.

    Attributes:
        count: Of its rows.
        load: Gives a row's pixels or features. With a seed, as in training, it may augment them.
        decodes: Whether it starts from pictures. Threads and workers then share the work.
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
        return dataclasses.replace(self, frozen=self.frozen + models)

    def as_model(self) -> keras.Model | None:
        return chain(*self.frozen) if self.frozen else None

    def _map(self, load: Callable[[Item], Any], items: Iterable[Item], ahead: int) -> Iterator[Any]:
        """Calls `load` in order, in threads where that pays."""
        return in_parallel(load, items, ahead) if self.decodes else map(load, items)

    def surviving(self, drawn: Iterable[tuple[int, Seed]], ahead: int) -> Iterator[tuple[Any, int]]:
        """The input and number of each drawn row. One that has gone does not end a long job."""

        def load(each: tuple[int, Seed]) -> tuple[Any, int]:
            try:
                return self.load(*each), each[0]
            except VanishedError as error:
                return error, each[0]

        lost = set[int]()
        for loaded, row in self._map(load, drawn, ahead):
            if not isinstance(loaded, VanishedError):
                yield loaded, row
            elif len(lost) >= min(self.count // 2, MAX_LOST):
                raise loaded
            elif row not in lost:
                lost.add(row)
                log.warning("%s has gone or changed, and is passed over.", loaded.path)

    def outputs(
        self, doing: str | None = None, rows: np.ndarray | None = None, engine: Engine | None = None
    ) -> Iterable[Any]:
        """Those of every row or of `rows`, not augmented. An `engine` replaces the models."""

        def compute(own: np.ndarray) -> Iterator[Any]:
            inputs = self._map(lambda row: self.load(row, None), own, DECODED_AHEAD)
            return (engine or self._engine)(inputs)

        rows = np.arange(self.count) if rows is None else rows
        results = self.workers.in_turns(compute, rows) if self.decodes else compute(rows)
        return progress(doing, len(rows), iterable=results)

    def computed_once(self) -> "InputPipeline":
        """Holds the frozen models' outputs in memory if they fit. It ends any augmentation."""
        values = sum(np.prod(output.shape[1:]) for output in self.frozen[-1].outputs)
        if 4 * values * self.count > MAX_BYTES_IN_MEMORY:
            return self
        rows = list(self.outputs("Pooling"))
        return InputPipeline(self.count, lambda row, _: rows[row], self.workers)

    @functools.cached_property
    def _engine(self) -> Engine:
        return KerasEngine(chain(*self.frozen), self.workers) if self.frozen else iter
