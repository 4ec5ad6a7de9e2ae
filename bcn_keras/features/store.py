"""What a frozen backbone makes of pictures: read from the cache, or computed on the way.

Workers share the computing, and each keeps all.
"""

import dataclasses
import functools
import time
from collections.abc import Collection, Iterable, Iterator

import keras
import numpy as np

from bcn_keras.common.batches import Arrays
from bcn_keras.common.cache import (
    make_room,
    room,
)
from bcn_keras.common.console import log
from bcn_keras.common.hardware import in_parallel
from bcn_keras.common.runtime import has_gpu
from bcn_keras.common.workers import Workers
from bcn_keras.dataset.pictures import contrasts
from bcn_keras.dataset.table import Dataset
from bcn_keras.features.cache import BackboneSignature, FeatureCache
from bcn_keras.features.engine import Engine, answering_dtype, open_engine
from bcn_keras.features.keras_engine import CPU_BATCH, GPU_BATCH
from bcn_keras.features.pipeline import InputPipeline
from bcn_keras.images.framing import Augmentation, PictureSpec, View
from bcn_keras.models.backbones import members
from bcn_keras.models.classifier import Classifier, vector_model, vector_name
from bcn_keras.models.graphs import for_inference

WRITTEN_BEHIND = 128  # Pictures that may wait for the disk before the pass does.


class TimedEngine:
    """One backbone's engine in one precision, and the `seconds` that it took for each picture."""

    def __init__(self, engine: Engine) -> None:
        self.engine, self.seconds = engine, 0.0

    def __call__(self, pictures: Iterable[np.ndarray]) -> Iterator[Arrays]:
        times = []
        for features in self.engine(pictures):
            times.append(time.perf_counter())
            yield features
        if half := len(times) // 2:  # The first pictures wait for the graph.
            self.seconds = (times[-1] - times[-half - 1]) / half


@dataclasses.dataclass(frozen=True)
class FeatureStore:
    """The named features of any pictures, for as long as the backbone's weights do not change.

    Attributes:
        view: Whether they are those of each picture itself, or of it mirrored or turned.
        also: Features that a pass caches beside those asked for, since a later step wants them.
        precision: What a transformer's blocks compute in. The features are always float32.
        passes: Those made so far. An engine takes seconds to open, so stores share them.
    """

    backbone: keras.Model
    pictures: PictureSpec
    workers: Workers = dataclasses.field(default_factory=Workers)
    use_cache: bool = True
    view: View = "plain"
    also: tuple[str, ...] = ()
    precision: str = "float32"
    passes: dict[str, TimedEngine] = dataclasses.field(default_factory=dict, compare=False)

    def seconds_needed(self, dataset: Dataset) -> float:
        """For the pictures that the cache lacks. It times the first few, which it caches."""
        entries = self._by_entry([*vector_model(self.backbone).input, *self.also])
        return sum(entry.seconds_needed(dataset, own.values()) for entry, own in entries)

    def close_other_passes(self) -> None:
        """Frees the memory of other backbones' engines."""
        for key in self.passes.keys() - {entry.key for entry, _ in self._entries}:
            del self.passes[key]

    def has_room(self, dataset: Dataset, names: Collection[str]) -> bool:
        if not self.use_cache:
            return True
        return not self.workers.anywhere(self.bytes_needed(dataset, names) > room())

    def bytes_needed(self, dataset: Dataset, names: Collection[str]) -> int:
        return sum(x.bytes_needed(dataset, own.values()) for x, own in self._by_entry(names))

    def read(
        self, dataset: Dataset, names: Collection[str], augmentation: Augmentation = "none"
    ) -> InputPipeline:
        """Rows with at least these features. Cached ones are never augmented."""
        if self.use_cache:
            for kept in ([*names, *self.also], names):
                if self.has_room(dataset, kept):
                    for entry, own in self._by_entry(kept):
                        entry.fill(dataset, own.values())
                    return self._cached(dataset, names)
            log.warning("The features would not fit on the cache's disk, so they are not kept.")
        with self.workers.strategy.scope():
            backbone = for_inference(self.backbone, self.precision)
        return self.pixels(dataset, augmentation).then(backbone)

    def pixels(self, dataset: Dataset, augmentation: Augmentation = "none") -> InputPipeline:
        return InputPipeline.of_pictures(
            dataset, self.pictures, self.workers, self.view, augmentation
        )

    def through(self, dataset: Dataset, *head: keras.Model) -> InputPipeline:
        """The outputs of models that follow the backbone."""
        return self.read(dataset, head[0].input).then(*head)

    def vectors(self, dataset: Dataset, name: str | None = None) -> np.ndarray:
        """One vector for each picture: the named one, or that to compare pictures by."""
        name = name or vector_name(self.backbone)
        return np.stack([row[name] for row in self.read(dataset, [name]).outputs()])

    def answers(self, dataset: Dataset, classifier: Classifier) -> Iterator[Arrays]:
        """Each picture's `logits`, `vector` and `contrast`, as a stored run will give them."""
        store = dataclasses.replace(self, precision=answering_dtype(self.precision))
        rows = store.through(dataset, classifier.answering_head()).outputs("Scoring")
        pairs = zip(rows, contrasts(dataset, self.pictures), strict=True)
        return (row | {"contrast": contrast} for row, contrast in pairs)

    @functools.cached_property
    def _entries(self) -> list[tuple["_CachedBackbone", dict[str, str]]]:
        """One for each of two joined backbones, so that neither runs twice on a picture."""
        return [(_CachedBackbone(self, member), names) for member, names in members(self.backbone)]

    def _by_entry(self, names: Collection[str]) -> list[tuple["_CachedBackbone", dict[str, str]]]:
        wanted = [(x, {k: own[k] for k in own if k in names}) for x, own in self._entries]
        return [(entry, own) for entry, own in wanted if own]

    def _cached(self, dataset: Dataset, names: Collection[str]) -> InputPipeline:
        entries, keys = self._by_entry(names), dataset.keys

        def load(row: int, _: object) -> Arrays:
            return {name: x.shelf.load(keys[row], own[name]) for x, own in entries for name in own}

        return InputPipeline(len(dataset), load, self.workers)


class _CachedBackbone:
    """Fills one backbone's shelf, for its weights as they are now."""

    def __init__(self, store: FeatureStore, backbone: keras.Model) -> None:
        self.store, self.backbone = store, backbone
        self.shelf = FeatureCache(
            BackboneSignature.of(backbone), store.pictures, store.view, store.precision
        )
        self.key = repr((self.shelf.maker.identity, store.precision))

    def bytes_needed(self, dataset: Dataset, names: Collection[str]) -> int:
        return len(self._missing(dataset, names)) * self.shelf.bytes_of_each(names)

    def fill(self, dataset: Dataset, names: Collection[str]) -> None:
        if not len(missing := self._missing(dataset, names)):
            return
        make_room(self.bytes_needed(missing, names))
        rows = self.store.pixels(missing).outputs("Features", engine=self._pass())
        pairs = zip(missing.keys, rows, strict=True)
        list(in_parallel(lambda pair: self.shelf.put(*pair, names), pairs, WRITTEN_BEHIND))

    def seconds_needed(self, dataset: Dataset, names: Collection[str]) -> float:
        missing, timed = self._missing(dataset, ()), 2 * (GPU_BATCH if has_gpu() else CPU_BATCH)
        if len(missing) <= timed:
            return 0.0
        self.fill(missing.take(slice(timed)), names)
        return (len(missing) - timed) * self._pass().seconds

    def _pass(self) -> TimedEngine:
        store, identity = self.store, self.shelf.maker.identity
        if self.key not in store.passes:
            engine = open_engine(identity, lambda: self.backbone, store.precision, store.workers)
            store.passes[self.key] = TimedEngine(engine)
        return store.passes[self.key]

    def _missing(self, dataset: Dataset, names: Collection[str]) -> Dataset:
        keys, rows = np.unique(dataset.keys, return_index=True)
        lacking = np.array([not self.shelf.has(key, names) for key in keys], bool)
        return dataset.take(np.sort(rows[self.store.workers.anywhere(lacking)]))
