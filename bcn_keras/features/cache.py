"""A frozen backbone's features on disk, so that it sees each picture once in all runs.

Each feature of each picture is one file of float32 and a checksum, named by the picture's
contents, in a folder named by the weights, the preprocessing and the precision. Files appear by
rename, so a kill loses one batch at most, and jobs can share the cache. Workers share the
computing, and each keeps every result.
"""

import hashlib
import itertools
import math
import os
from collections.abc import Collection, Iterator
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf

from bcn_keras.console import some
from bcn_keras.data.dataset import Dataset, digest_of
from bcn_keras.data.feeds import Feed, View, picture_feed
from bcn_keras.data.picture_settings import PictureSettings
from bcn_keras.distribute.workers import Workers
from bcn_keras.errors import UserError
from bcn_keras.features import engines, housekeeping
from bcn_keras.features.engines import Outputs
from bcn_keras.features.inference import Inference, each_row, prefers_tensorflow
from bcn_keras.files import CHECKSUM, atomic, cache_folder, read_checked, with_checksum
from bcn_keras.hardware import in_parallel
from bcn_keras.models.acceleration import for_inference

VERSION = 1  # Rises when the same pictures and weights would give other features.
DISK_BLOCK = 4096
WRITTEN_BEHIND = 128  # Pictures that may wait for the disk before the pass does.


def place_of(digest: str) -> str:
    return f"/{digest[:2]}/{digest}"


class FeatureCache:
    """Holds for the backbone's weights as they are when the cache is made."""

    def __init__(
        self,
        backbone: keras.Model,
        pictures: PictureSettings,
        view: View,
        precision: str,
        workers: Workers,
    ) -> None:
        self.workers = workers
        self.backbone = backbone
        self.pictures = pictures
        self.view = view
        self.precision = precision
        self.shapes = {name: tuple(output.shape[1:]) for name, output in backbone.output.items()}
        seen = {"plain": False, "mirrored": True}.get(view, view)
        framed = (seen, pictures.image_size, pictures.crop_fraction, pictures.framing)
        self.folder = cache_folder("features") / self._key(framed)
        self._verified: set[str] = set()

    def bytes_needed(self, dataset: Dataset, names: Collection[str]) -> int:
        names = self._stored_with(names)
        blocks = sum(math.ceil((self._bytes(name) + CHECKSUM) / DISK_BLOCK) for name in names)
        return len(self._missing(dataset, names)) * blocks * DISK_BLOCK

    def fill(self, dataset: Dataset, names: Collection[str]) -> None:
        stored = self._stored_with(names)
        housekeeping.mark_used(self.folder)
        if len(missing := self._missing(dataset, stored)):
            housekeeping.make_room(self.bytes_needed(missing, stored))
            self._compute(missing, stored)

    def load(self, place: tf.Tensor, name: str) -> tf.Tensor:
        """A feature of the picture at `place_of` its digest, once `fill` has put it on disk."""
        contents = tf.io.read_file(tf.strings.join([os.fsencode(self.folder), place, f".{name}"]))
        return tf.reshape(tf.io.decode_raw(contents, tf.float32)[:-1], self.shapes[name])

    def _key(self, framed: tuple[object, ...]) -> str:
        normalize, shapes = self.backbone.get_layer("normalize"), sorted(self.shapes.items())
        how = (VERSION, *framed, self.precision, shapes)
        digest = hashlib.sha256(repr((how, str(normalize.scale), str(normalize.offset))).encode())
        for weight in self.backbone.weights:
            digest.update(weight.numpy().tobytes())
        return digest.hexdigest()[:16]

    def _stored_with(self, names: Collection[str]) -> list[str]:
        """The vectors are small, so they are always kept."""
        return [name for name, shape in self.shapes.items() if name in names or len(shape) == 1]

    def _bytes(self, name: str) -> int:
        return 4 * math.prod(self.shapes[name])

    def _stem(self, digest: str) -> str:
        return f"{self.folder}{place_of(digest)}"

    def _is_whole(self, path: str, name: str) -> bool:
        if path not in self._verified and len(read_checked(Path(path)) or b"") == self._bytes(name):
            self._verified.add(path)
        return path in self._verified

    def _missing(self, dataset: Dataset, names: Collection[str]) -> Dataset:
        digests, rows = np.unique(dataset.file_digests(), return_index=True)
        stems = map(self._stem, digests)
        lacking = [not all(self._is_whole(f"{stem}.{n}", n) for n in names) for stem in stems]
        return dataset.take(np.sort(rows[self.workers.anywhere(np.array(lacking, bool))]))

    def _compute(self, dataset: Dataset, names: Collection[str]) -> None:
        def store(picture: tuple[str, str, Outputs]) -> str | None:
            """Gives the file if it is no longer the one that was checked."""
            file, digest, features = picture
            if digest_of(Path(file).read_bytes()) != digest:
                return file
            for name in names:
                with atomic(Path(f"{self._stem(digest)}.{name}")) as draft:
                    draft.write_bytes(with_checksum(features[name].tobytes()))
            return None

        features = self._features(picture_feed(dataset.files, self.pictures, self.view))
        pictures = zip(dataset.files, dataset.file_digests(), features, strict=True)
        changed = list(filter(None, in_parallel(store, pictures, WRITTEN_BEHIND)))
        if self.workers.anywhere(bool(changed)):
            raise UserError(
                f"Pictures changed while the job read them: {some(changed) or 'on another worker'}."
                " Run the same command again. The other pictures' features are kept."
            )

    def _features(self, feed: Feed) -> Iterator[Outputs]:
        strategy = self.workers.strategy
        if strategy.num_replicas_in_sync == 1 and not prefers_tensorflow(self.precision):
            name, int8 = self._key((self.pictures.image_size,)), self.precision == "int8"
            if engine := engines.converted(name, lambda: self.backbone, int8):
                return engine(itertools.chain.from_iterable(Inference(None)(feed, "Features")))
        with strategy.scope():
            inference = Inference(for_inference(self.backbone, self.precision), strategy)
        return each_row(inference(feed, "Features"))
