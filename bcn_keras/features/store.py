"""What a frozen backbone makes of pictures: read from the cache, or computed on the way."""

import functools
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from bcn_keras.console import log
from bcn_keras.data.feeds import Feed, array_feed, picture_feed
from bcn_keras.data.index import Index
from bcn_keras.data.picture_settings import PictureSettings
from bcn_keras.distribute.workers import Workers
from bcn_keras.features.cache import FeatureCache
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
        mirrored: Whether they are those of each picture's mirror image.
        also: Features that a pass caches beside those asked for, since a later step wants them.
    """

    backbone: keras.Model
    pictures: PictureSettings
    strategy: tf.distribute.Strategy
    use_cache: bool
    mirrored: bool = False
    also: tuple[str, ...] = ()

    @functools.cached_property
    def cache(self) -> FeatureCache:
        return FeatureCache(self.backbone, self.pictures, self.mirrored, Workers(self.strategy))

    def has_room(self, index: Index, names: Collection[str]) -> bool:
        return not self.use_cache or self.cache.has_room(index, names)

    def read(self, index: Index, names: Collection[str]) -> Stream:
        if self.use_cache:
            for kept in ([*names, *self.also], names):
                if self.cache.has_room(index, kept):
                    self.cache.fill(index, kept)
                    return Stream(self.cache.feed(index, list(names)), self.strategy)
            log.warning("The features would not fit on the cache's disk, so they are not kept.")
        with self.strategy.scope():
            folded = for_inference(self.backbone)
        feed = picture_feed(index.files, self.pictures, self.mirrored)
        return Stream(feed, self.strategy, (folded,))

    def pooled(self, index: Index, pooling: keras.Model) -> Stream:
        return self.read(index, pooling.input).then(pooling)

    def vectors(self, index: Index) -> np.ndarray:
        """One vector for each picture, to compare them by."""
        name = vector_name(self.backbone)
        return np.concatenate([batch[name] for batch in self.read(index, [name]).batches(None)])
