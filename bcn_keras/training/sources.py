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
from bcn_keras.models.acceleration import for_inference
from bcn_keras.models.classifier import chain
from bcn_keras.runs.loading import Run
from bcn_keras.serving.inference import Inference, joined
from bcn_keras.training.feature_cache import FeatureCache
from bcn_keras.training.team import Team

MAX_BYTES_IN_MEMORY = 2**29


@dataclass(frozen=True)
class Source:
    """A feed, and the frozen models that its rows pass through."""

    feed: Feed
    strategy: tf.distribute.Strategy
    frozen: tuple[keras.Model, ...] = ()

    def then(self, *models: keras.Model) -> "Source":
        return Source(self.feed, self.strategy, self.frozen + models)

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

    def computed_once(self) -> "Source":
        """Holds the frozen models' outputs in memory if they fit. It ends any augmentation."""
        values = sum(np.prod(output.shape[1:]) for output in self.frozen[-1].outputs)
        if 4 * values * len(self.feed) > MAX_BYTES_IN_MEMORY:
            return self
        return Source(array_feed(joined(self.batches("Pooling"))), self.strategy)


@dataclass(frozen=True)
class FrozenBackbone:
    """Good for as long as the backbone's weights do not change. `origin` is `--init_from`."""

    model: keras.Model
    pictures: PictureSettings
    strategy: tf.distribute.Strategy
    use_cache: bool
    mirrored: bool = False
    origin: Run | None = None

    @functools.cached_property
    def cache(self) -> FeatureCache:
        return FeatureCache(self.model, self.pictures, self.mirrored, Team(self.strategy))

    def features(self, index: Index, names: Collection[str]) -> Source:
        if self.use_cache:
            if self.cache.has_room(index, names):
                return Source(self.cache.feed(index, list(names)), self.strategy)
            log.warning("The features would not fit on the cache's disk, so they are not kept.")
        with self.strategy.scope():
            folded = for_inference(self.model)
        return Source(
            picture_feed(index.files, self.pictures, self.mirrored), self.strategy, (folded,)
        )

    def pooled(self, index: Index, pooling: keras.Model) -> Source:
        return self.features(index, pooling.input).then(pooling)

    def vectors(self, index: Index) -> np.ndarray:
        """One vector for each picture, to compare them by."""
        name = "token" if "token" in self.model.output else "mean"
        return np.concatenate([batch[name] for batch in self.features(index, [name]).batches()])
