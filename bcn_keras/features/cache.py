"""A frozen backbone's features on disk, so that it sees each picture once in all runs.

Each feature of each picture is one file of float32, named by the picture's contents, in a folder
named by the weights and the preprocessing. Files appear by rename, so a kill loses one batch at
most, and jobs can share the cache. Workers share the computing, and each keeps every result.
"""

import hashlib
import math
import os
import shutil
from collections.abc import Collection
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf

from bcn_keras.data.feeds import View, picture_feed
from bcn_keras.data.index import Index
from bcn_keras.data.picture_settings import PictureSettings
from bcn_keras.distribute.workers import Workers
from bcn_keras.features.inference import Inference
from bcn_keras.files import atomic, cache_folder
from bcn_keras.models.acceleration import for_inference

VERSION = 1  # Rises when the same pictures and weights would give other features.
SHARE_OF_FREE_SPACE = 0.5
DISK_BLOCK = 4096


def place_of(digest: str) -> str:
    return f"/{digest[:2]}/{digest}"


def room() -> float:
    """The bytes that new features may take."""
    return SHARE_OF_FREE_SPACE * shutil.disk_usage(cache_folder("features")).free


class FeatureCache:
    """Holds for the backbone's weights as they are when the cache is made."""

    def __init__(
        self, backbone: keras.Model, pictures: PictureSettings, view: View, workers: Workers
    ) -> None:
        self.workers = workers
        self.backbone = backbone
        self.pictures = pictures
        self.view = view
        self.shapes = {name: tuple(output.shape[1:]) for name, output in backbone.output.items()}
        self.folder = cache_folder("features") / self._key()

    def bytes_needed(self, index: Index, names: Collection[str]) -> int:
        names = self._stored_with(names)
        blocks = sum(math.ceil(self._bytes(name) / DISK_BLOCK) for name in names)
        return len(self._missing(index, names)) * blocks * DISK_BLOCK

    def fill(self, index: Index, names: Collection[str]) -> None:
        stored = self._stored_with(names)
        if len(missing := self._missing(index, stored)):
            self._compute(missing, stored)

    def load(self, place: tf.Tensor, name: str) -> tf.Tensor:
        """A feature of the picture at `place_of` its digest, once `fill` has put it on disk."""
        contents = tf.io.read_file(tf.strings.join([os.fsencode(self.folder), place, f".{name}"]))
        return tf.reshape(tf.io.decode_raw(contents, tf.float32), self.shapes[name])

    def _key(self) -> str:
        normalize, pictures = self.backbone.get_layer("normalize"), self.pictures
        how = (
            VERSION,
            {"plain": False, "mirrored": True}.get(self.view, self.view),
            pictures.image_size,
            pictures.crop_fraction,
            pictures.framing,
            sorted(self.shapes.items()),
        )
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

    def _missing(self, index: Index, names: Collection[str]) -> Index:
        def is_whole(digest: str, name: str) -> bool:
            try:
                return os.path.getsize(f"{self._stem(digest)}.{name}") == self._bytes(name)
            except FileNotFoundError:
                return False

        rows = np.sort(np.unique(index.digests, return_index=True)[1])
        lacking = [
            not all(is_whole(digest, name) for name in names) for digest in index.digests[rows]
        ]
        return index.take(rows[self.workers.anywhere(np.array(lacking, bool))])

    def _compute(self, index: Index, names: Collection[str]) -> None:
        with self.workers.strategy.scope():
            inference = Inference(for_inference(self.backbone), self.workers.strategy)
        stems = map(self._stem, index.digests)
        for batch in inference(picture_feed(index.files, self.pictures, self.view), "Features"):
            for features in zip(*(batch[name] for name in names), strict=True):
                stem = next(stems)
                for name, feature in zip(names, features, strict=True):
                    with atomic(Path(f"{stem}.{name}")) as draft:
                        draft.write_bytes(feature.tobytes())
