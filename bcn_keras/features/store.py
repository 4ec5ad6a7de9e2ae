"""What a frozen backbone makes of pictures: read from the cache, or computed on the way.

In the cache each feature of each picture is a file of float32, named by the picture's key, in an
entry that is named by the weights, the framing and the precision. So a backbone sees a picture once
in all runs, and a kill loses one batch at most. Workers share the computing, and each keeps all.
"""

import dataclasses
import functools
import math
import zlib
from collections.abc import Collection, Iterator
from pathlib import Path

import keras
import numpy as np

from bcn_keras.batches import Arrays
from bcn_keras.cache.entries import (
    CHECKSUM,
    cache_entry,
    make_room,
    read_checked,
    room,
    write_checked,
)
from bcn_keras.console import log
from bcn_keras.dataset.pictures import contrasts
from bcn_keras.dataset.table import Dataset
from bcn_keras.errors import first_line
from bcn_keras.features.engine import answering_precision, open_engine
from bcn_keras.features.stream import Stream, VanishedError
from bcn_keras.hardware import in_parallel
from bcn_keras.images.framing import Augmentation, PictureSpec, View
from bcn_keras.models.backbones import members
from bcn_keras.models.classifier import Classifier, vector_name
from bcn_keras.models.graphs import for_inference
from bcn_keras.workers import Workers

VERSION = 2  # Rises when the same pictures and weights would give other features.
DISK_BLOCK = 4096
WRITTEN_BEHIND = 128  # Pictures that may wait for the disk before the pass does.


@dataclasses.dataclass(frozen=True)
class FeatureStore:
    """The named features of any pictures, for as long as the backbone's weights do not change.

    Attributes:
        view: Whether they are those of each picture itself, or of it mirrored or turned.
        also: Features that a pass caches beside those asked for, since a later step wants them.
        precision: What a transformer's blocks compute in. The features are always float32.
    """

    backbone: keras.Model
    pictures: PictureSpec
    workers: Workers = dataclasses.field(default_factory=Workers)
    use_cache: bool = True
    view: View = "plain"
    also: tuple[str, ...] = ()
    precision: str = "float32"

    def has_room(self, dataset: Dataset, names: Collection[str]) -> bool:
        if not self.use_cache:
            return True
        return not self.workers.anywhere(self.bytes_needed(dataset, names) > room())

    def bytes_needed(self, dataset: Dataset, names: Collection[str]) -> int:
        return sum(x.bytes_needed(dataset, own.values()) for x, own in self._by_entry(names))

    def read(
        self, dataset: Dataset, names: Collection[str], augmentation: Augmentation = "none"
    ) -> Stream:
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

    def pixels(self, dataset: Dataset, augmentation: Augmentation = "none") -> Stream:
        return Stream.of_pictures(dataset, self.pictures, self.workers, self.view, augmentation)

    def through(self, dataset: Dataset, *head: keras.Model) -> Stream:
        """The outputs of models that follow the backbone."""
        return self.read(dataset, head[0].input).then(*head)

    def vectors(self, dataset: Dataset, name: str | None = None) -> np.ndarray:
        """One vector for each picture: the named one, or that to compare pictures by."""
        name = name or vector_name(self.backbone)
        return np.stack([row[name] for row in self.read(dataset, [name]).outputs()])

    def answers(self, dataset: Dataset, classifier: Classifier) -> Iterator[Arrays]:
        """Each picture's `logits`, `vector` and `contrast`, as a stored run will give them."""
        store = dataclasses.replace(self, precision=answering_precision(self.precision))
        rows = store.through(dataset, classifier.answering_head()).outputs("Scoring")
        pairs = zip(rows, contrasts(dataset, self.pictures), strict=True)
        return (row | {"contrast": contrast} for row, contrast in pairs)

    @functools.cached_property
    def _entries(self) -> list[tuple["_Entry", dict[str, str]]]:
        """One for each of two joined backbones, so that neither runs twice on a picture."""
        return [(_Entry(self, member), names) for member, names in members(self.backbone)]

    def _by_entry(self, names: Collection[str]) -> list[tuple["_Entry", dict[str, str]]]:
        wanted = [(x, {k: own[k] for k in own if k in names}) for x, own in self._entries]
        return [(entry, own) for entry, own in wanted if own]

    def _cached(self, dataset: Dataset, names: Collection[str]) -> Stream:
        entries, keys = self._by_entry(names), dataset.keys

        def load(row: int, _: object) -> Arrays:
            return {name: x.load(keys[row], own[name]) for x, own in entries for name in own}

        return Stream(len(dataset), load, self.workers)


class _Entry:
    """One backbone's features in the cache, for its weights as they are now."""

    def __init__(self, store: FeatureStore, backbone: keras.Model) -> None:
        self.store, self.backbone = store, backbone
        self.shapes = {name: tuple(output.shape[1:]) for name, output in backbone.output.items()}
        normalize = backbone.get_layer("normalize")
        graph = sorted(self.shapes.items()), str(normalize.scale), str(normalize.offset)
        # A checksum of each of hundreds of weights names them as well as a slow hash of all.
        weights = [zlib.crc32(each.numpy().tobytes()) for each in backbone.weights]
        self.model = store.pictures.image_size, graph, weights
        seen = store.pictures, store.view, store.precision
        self.folder = cache_entry("features", VERSION, self.model, *seen)
        self._verified: set[str] = set()

    def bytes_needed(self, dataset: Dataset, names: Collection[str]) -> int:
        names = self._stored_with(names)
        blocks = sum(math.ceil((self._bytes(name) + CHECKSUM) / DISK_BLOCK) for name in names)
        return len(self._missing(dataset, names)) * blocks * DISK_BLOCK

    def fill(self, dataset: Dataset, names: Collection[str]) -> None:
        names, store = self._stored_with(names), self.store
        if not len(missing := self._missing(dataset, names)):
            return
        make_room(self.bytes_needed(missing, names))

        def write(picture: tuple[Arrays, str]) -> None:
            features, key = picture
            for name in names:
                write_checked(Path(self._path(key, name)), features[name].tobytes())

        engine = open_engine(self.model, lambda: self.backbone, store.precision, store.workers)
        rows = store.pixels(missing).outputs("Features", engine=engine)
        list(in_parallel(write, zip(rows, missing.keys, strict=True), WRITTEN_BEHIND))

    def load(self, key: str, name: str) -> np.ndarray:
        """Once `fill` has put it on disk."""
        try:
            return np.fromfile(self._path(key, name), np.float32)[:-1].reshape(self.shapes[name])
        except (OSError, ValueError) as error:
            raise VanishedError(self._path(key, name), first_line(error)) from None

    def _stored_with(self, names: Collection[str]) -> list[str]:
        """The vectors are small, so they are always kept."""
        return [name for name, shape in self.shapes.items() if name in names or len(shape) == 1]

    def _bytes(self, name: str) -> int:
        return 4 * math.prod(self.shapes[name])

    def _path(self, key: str, name: str) -> str:
        return f"{self.folder}/{key[:2]}/{key}.{name}"

    def _is_whole(self, key: str, name: str) -> bool:
        path = self._path(key, name)
        if path not in self._verified and len(read_checked(Path(path)) or b"") == self._bytes(name):
            self._verified.add(path)
        return path in self._verified

    def _missing(self, dataset: Dataset, names: Collection[str]) -> Dataset:
        keys, rows = np.unique(dataset.keys, return_index=True)
        lacking = np.array([not all(self._is_whole(key, x) for x in names) for key in keys], bool)
        return dataset.take(np.sort(rows[self.store.workers.anywhere(lacking)]))
