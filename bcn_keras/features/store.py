"""The features that a frozen backbone gives a job's pictures, cached or computed on the way.

A job's workers share the computing, and each of them caches all the results.
"""

import dataclasses
import functools
from collections.abc import Collection, Iterator
from typing import NamedTuple

import keras
import numpy as np

from bcn_keras.common.batches import Arrays
from bcn_keras.common.cache import available_cache_bytes, make_room
from bcn_keras.common.console import log
from bcn_keras.common.forecast import Pace
from bcn_keras.common.runtime import has_gpu
from bcn_keras.common.workers import Workers
from bcn_keras.dataset.pictures import contrasts
from bcn_keras.dataset.table import Dataset
from bcn_keras.features.cache import BackboneSignature, FeatureCache, joined, renamed
from bcn_keras.features.engine import Engine, answering_dtype, open_engine
from bcn_keras.features.keras_engine import CPU_BATCH, GPU_BATCH
from bcn_keras.features.pipeline import InputPipeline
from bcn_keras.images.framing import PictureSpec, View
from bcn_keras.models.backbones import member_backbones
from bcn_keras.models.classifier import Classifier, vector_model, vector_name
from bcn_keras.models.graphs import for_inference


class _Member(NamedTuple):
    """A backbone with its cache. A store has one, or two that are joined.

    Attributes:
        names: Maps the joined backbone's name of each feature to this member's own name.
    """

    backbone: keras.Model
    cache: FeatureCache
    names: dict[str, str]


@dataclasses.dataclass(frozen=True)
class FeatureStore:
    """Gives the named features of any pictures, for as long as the backbone's weights stay.

    Attributes:
        pictures: How each picture is framed and sized.
        use_cache: Whether features go through the cache. If not, they are computed at each use.
        view: Whether the features are those of each picture itself, or of it mirrored or turned.
        extra_maps: Feature maps to cache beside those asked for, since a later step wants them.
        dtype: What a transformer's blocks compute in. The features are always float32.
        engines: The engines that are open. One takes seconds to open, so stores share them.
    """

    backbone: keras.Model
    pictures: PictureSpec
    workers: Workers = dataclasses.field(default_factory=Workers)
    use_cache: bool = True
    view: View = "plain"
    extra_maps: tuple[str, ...] = ()
    dtype: str = "float32"
    engines: dict[str, Engine] = dataclasses.field(default_factory=dict, compare=False)

    def read(self, dataset: Dataset, names: Collection[str]) -> InputPipeline:
        """Returns a pipeline with at least the named features of each picture.

        Features that the cache lacks are computed and stored first.
        """
        if self.use_cache:
            for to_cache in ([*names, *self.extra_maps], names):
                if self.has_room(dataset, to_cache):
                    for member in self._members_giving(to_cache):
                        self._fill(member, self._missing(member, dataset))
                    return self._from_cache(dataset, names)
            log.warning("The features would not fit on the cache's disk, so they are not kept.")
        with self.workers.strategy.scope():
            backbone = for_inference(self.backbone, self.dtype)
        return self.pixels(dataset).then(backbone)

    def pixels(self, dataset: Dataset) -> InputPipeline:
        """Returns a pipeline of the pictures' framed pixels, which no backbone has seen."""
        return InputPipeline.of_pictures(dataset, self.pictures, self.workers, self.view)

    def through(self, dataset: Dataset, *head: keras.Model) -> InputPipeline:
        """Returns a pipeline that passes the pictures' features through the `head`'s models."""
        return self.read(dataset, head[0].input).then(*head)

    def vectors(self, dataset: Dataset, name: str | None = None) -> np.ndarray:
        """Returns a vector for each picture: the named one, or the one to compare pictures by."""
        name = name or vector_name(self.backbone)
        return np.stack([row[name] for row in self.read(dataset, [name]).outputs()])

    def joined_vectors(self, dataset: Dataset) -> np.ndarray:
        """Returns the vectors that a run judges novelty by, which join those of two backbones."""
        return np.stack(list(self.through(dataset, vector_model(self.backbone)).outputs()))

    def answers(self, dataset: Dataset, classifier: Classifier) -> Iterator[Arrays]:
        """Yields each picture's `logits`, `vector` and `contrast`, as a stored run will."""
        rows = self.as_served().through(dataset, classifier.answering_head()).outputs("Scoring")
        pairs = zip(rows, contrasts(dataset, self.pictures), strict=True)
        return (row | {"contrast": contrast} for row, contrast in pairs)

    def as_served(self) -> "FeatureStore":
        """Returns this store in the dtype in which a stored run will answer."""
        return dataclasses.replace(self, dtype=answering_dtype(self.dtype))

    def in_view(self, view: View) -> "FeatureStore":
        """Returns the store of the same pictures when they are mirrored or turned."""
        return dataclasses.replace(self, view=view)

    def without_extra_maps(self) -> "FeatureStore":
        """Returns a store that caches no feature map unless it is asked for."""
        return dataclasses.replace(self, extra_maps=())

    def has_room(self, dataset: Dataset, names: Collection[str]) -> bool:
        """Returns whether every worker's cache can take the named features that it lacks."""
        if not self.use_cache:
            return True
        return not self.workers.anywhere(
            self.bytes_needed(dataset, names) > available_cache_bytes()
        )

    def bytes_needed(self, dataset: Dataset, names: Collection[str]) -> int:
        """Returns the disk space for those of the named features that the cache lacks."""
        total = 0
        for member in self._members_giving(names):
            per_picture = member.cache.bytes_per_picture(member.names.values())
            total += per_picture * len(self._missing(member, dataset))
        return total

    def seconds_needed(self, dataset: Dataset) -> float:
        """Estimates the time to compute the features that the cache lacks.

        It times two batches of the pictures, whose features are then cached.
        """
        batch = GPU_BATCH if has_gpu() else CPU_BATCH
        seconds = 0.0
        for member in self._members_giving([*vector_model(self.backbone).input, *self.extra_maps]):
            unseen = self._missing(member._replace(names={}), dataset)
            if len(unseen) > 2 * batch:
                pace = Pace(warm_up=batch)
                self._fill(member, unseen.take(slice(2 * batch)), pace)
                seconds += (len(unseen) - 2 * batch) * pace.seconds_per_item
        return seconds

    def close_other_engines(self) -> None:
        """Frees the memory of other backbones' engines."""
        for key in self.engines.keys() - set(map(self._engine_key, self._members)):
            del self.engines[key]

    @functools.cached_property
    def _members(self) -> list[_Member]:
        """The one or two backbones. Each has a cache of its own, which other runs share."""
        found = []
        for backbone, names in member_backbones(self.backbone):
            signature = BackboneSignature.of(backbone)
            cache = FeatureCache(signature, self.pictures, self.view, self.dtype)
            found.append(_Member(backbone, cache, names))
        return found

    def _members_giving(self, wanted: Collection[str]) -> list[_Member]:
        """Lists the members that give any `wanted` feature, each with those names alone."""
        giving = []
        for member in self._members:
            names = {alias: name for alias, name in member.names.items() if alias in wanted}
            if names:
                giving.append(member._replace(names=names))
        return giving

    def _missing(self, member: _Member, dataset: Dataset) -> Dataset:
        """Returns the pictures whose features any worker's cache lacks, without repeats."""
        keys, rows = np.unique(dataset.keys, return_index=True)
        is_missing = self.workers.anywhere(
            member.cache.missing(keys.tolist(), member.names.values())
        )
        return dataset.take(np.sort(rows[is_missing]))

    def _fill(self, member: _Member, missing: Dataset, pace: Pace | None = None) -> None:
        """Computes and caches a member's features of the `missing` pictures."""
        if not len(missing):
            return
        names = member.names.values()
        make_room(len(missing) * member.cache.bytes_per_picture(names))
        engine = functools.partial(self._engine(member), names=member.cache.stored_with(names))
        computed = self.pixels(missing).outputs("Features", engine=engine)
        if pace:
            computed = pace.timing(computed)
        for _ in member.cache.fill(missing.keys, computed, names):
            pass

    def _from_cache(self, dataset: Dataset, names: Collection[str]) -> InputPipeline:
        giving = self._members_giving(names)
        keys = dataset.keys

        def load_from(member: _Member, rows: np.ndarray) -> Iterator[Arrays]:
            return renamed(member.cache.load(keys[rows], member.names.values()), member.names)

        def load(rows: np.ndarray) -> Iterator[Arrays]:
            return joined([load_from(member, rows) for member in giving])

        return InputPipeline(len(dataset), load, self.workers)

    def _engine(self, member: _Member) -> Engine:
        key = self._engine_key(member)
        if key not in self.engines:
            identity = member.cache.signature.identity
            self.engines[key] = open_engine(
                identity, lambda: member.backbone, self.dtype, self.workers
            )
        return self.engines[key]

    def _engine_key(self, member: _Member) -> str:
        return repr((member.cache.signature.identity, self.dtype))
