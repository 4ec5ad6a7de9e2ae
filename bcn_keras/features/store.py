"""What a frozen backbone makes of pictures: read from the cache, or computed on the way."""

import functools
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from bcn_keras.backbones.joining import members
from bcn_keras.console import log
from bcn_keras.data.dataset import Dataset
from bcn_keras.data.feeds import Feed, View, array_feed, file_keys, picture_feed
from bcn_keras.data.picture_settings import PictureSettings
from bcn_keras.distribute.workers import Workers
from bcn_keras.features.cache import FeatureCache, place_of
from bcn_keras.features.housekeeping import room
from bcn_keras.features.inference import Inference, joined
from bcn_keras.models.acceleration import for_inference
from bcn_keras.models.classifier import chain

MAX_BYTES_IN_MEMORY = 2**29


@dataclass(frozen=True)
class Stream:
    """A feed, and the frozen models that its rows pass through."""

    feed: Feed
    strategy: tf.distribute.Strategy
    frozen: tuple[keras.Model, ...] = ()

    def then(self, *models: keras.Model) -> "Stream":
        return Stream(self.feed, self.strategy, self.frozen + models)

    def batches(
        self, description: str | None = "Scoring", rows: np.ndarray | None = None
    ) -> Iterator[Any]:
        """The outputs of every row, or of `rows`, without augmentation."""
        return self._inference(self.feed if rows is None else self.feed.take(rows), description)

    def as_model(self) -> keras.Model | None:
        return chain(*self.frozen) if self.frozen else None

    @functools.cached_property
    def _inference(self) -> Inference:
        return Inference(self.as_model(), self.strategy)

    def computed_once(self) -> "Stream":
        """Holds the frozen models' outputs in memory if they fit. It ends any augmentation."""
        values = sum(np.prod(output.shape[1:]) for output in self.frozen[-1].outputs)
        if 4 * values * len(self.feed) > MAX_BYTES_IN_MEMORY:
            return self
        return Stream(array_feed(joined(self.batches("Pooling"))), self.strategy)


def vector_name(backbone: keras.Model) -> str:
    """The feature to compare whole pictures by."""
    return "token" if "token" in backbone.output else "mean"


@dataclass(frozen=True)
class FeatureStore:
    """The named features of any pictures, for as long as the backbone's weights do not change.

    Attributes:
        view: Whether they are those of each picture itself, or of it mirrored or turned.
        also: Features that a pass caches beside those asked for, since a later step wants them.
        precision: What a transformer's blocks compute in. The features are always float32.
    """

    backbone: keras.Model
    pictures: PictureSettings
    strategy: tf.distribute.Strategy
    use_cache: bool
    view: View = "plain"
    also: tuple[str, ...] = ()
    precision: str = "float32"

    def has_room(self, dataset: Dataset, names: Collection[str]) -> bool:
        if not self.use_cache:
            return True
        return not Workers(self.strategy).anywhere(self.bytes_needed(dataset, names) > room())

    def bytes_needed(self, dataset: Dataset, names: Collection[str]) -> int:
        return sum(
            cache.bytes_needed(dataset, own.values()) for cache, own in self._by_cache(names)
        )

    def read(self, dataset: Dataset, names: Collection[str]) -> Stream:
        if self.use_cache:
            for kept in ([*names, *self.also], names):
                if self.has_room(dataset, kept):
                    for cache, own in self._by_cache(kept):
                        cache.fill(dataset, own.values())
                    return Stream(self._cached(dataset, names), self.strategy)
            log.warning("The features would not fit on the cache's disk, so they are not kept.")
        with self.strategy.scope():
            folded = for_inference(self.backbone, self.precision)
        feed = picture_feed(dataset.files, self.pictures, self.view)
        return Stream(feed, self.strategy, (folded,))

    def pooled(self, dataset: Dataset, pooling: keras.Model) -> Stream:
        return self.read(dataset, pooling.input).then(pooling)

    def vectors(self, dataset: Dataset, name: str | None = None) -> np.ndarray:
        """One vector for each picture: the named one, or that to compare pictures by."""
        name = name or vector_name(self.backbone)
        return np.concatenate([batch[name] for batch in self.read(dataset, [name]).batches(None)])

    @functools.cached_property
    def _caches(self) -> list[tuple[FeatureCache, dict[str, str]]]:
        """One for each of two joined backbones, so that neither runs twice on a picture."""
        workers = Workers(self.strategy)
        return [
            (FeatureCache(member, self.pictures, self.view, self.precision, workers), names)
            for member, names in members(self.backbone)
        ]

    def _by_cache(self, names: Collection[str]) -> list[tuple[FeatureCache, dict[str, str]]]:
        wanted = [(c, {k: own[k] for k in own if k in names}) for c, own in self._caches]
        return [(cache, own) for cache, own in wanted if own]

    def _cached(self, dataset: Dataset, names: Collection[str]) -> Feed:
        caches = self._by_cache(names)

        def load(place: tf.Tensor, _: tf.Tensor | None) -> dict[str, tf.Tensor]:
            return {name: cache.load(place, own[name]) for cache, own in caches for name in own}

        return Feed(file_keys(map(place_of, dataset.file_digests())), load)
