"""One backbone's features in the cache. This module needs no TensorFlow.

Each feature of each picture is a file of float32, named by the picture's key, in an entry that is
named by the weights, the framing and the precision. So a backbone sees a picture once in all runs
and commands, and a kill loses one batch at most.
"""

import math
import zlib
from collections.abc import Collection
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, Self

import numpy as np

from bcn_keras.common.batches import Arrays
from bcn_keras.common.cache import CHECKSUM, cache_entry, read_checked, write_checked
from bcn_keras.common.errors import UserError, first_line
from bcn_keras.images.framing import PictureSpec, View

if TYPE_CHECKING:
    import keras

VERSION = 2  # Rises when the same pictures and weights would give other features.
DISK_BLOCK = 4096


class BackboneSignature(NamedTuple):
    """What the cache knows a backbone by, in plain values, and its features' shapes."""

    identity: tuple[object, ...]
    shapes: dict[str, tuple[int, ...]]

    @classmethod
    def of(cls, backbone: "keras.Model") -> Self:
        shapes = {name: tuple(output.shape[1:]) for name, output in backbone.output.items()}
        normalize = backbone.get_layer("normalize")
        graph = sorted(shapes.items()), str(normalize.scale), str(normalize.offset)
        # A checksum of each of hundreds of weights names them as well as a slow hash of all.
        weights = [zlib.crc32(each.numpy().tobytes()) for each in backbone.weights]
        return cls((backbone.input.shape[1], graph, weights), shapes)


class FeatureCache:
    """Whichever features are asked for, the vectors are kept too, since they are small."""

    def __init__(
        self, maker: BackboneSignature, pictures: PictureSpec, view: View, precision: str
    ) -> None:
        self.maker = maker
        self.folder = cache_entry("features", VERSION, maker.identity, pictures, view, precision)
        self._verified: set[str] = set()

    def bytes_of_each(self, names: Collection[str]) -> int:
        sizes = (self._bytes(name) + CHECKSUM for name in self._stored_with(names))
        return DISK_BLOCK * sum(math.ceil(size / DISK_BLOCK) for size in sizes)

    def has(self, key: str, names: Collection[str]) -> bool:
        return all(self._is_whole(key, name) for name in self._stored_with(names))

    def put(self, key: str, features: Arrays, names: Collection[str]) -> None:
        """What it has stays, since another batch would round differently."""
        for name in self._stored_with(names):
            if not self._is_whole(key, name):
                write_checked(Path(self._path(key, name)), features[name].tobytes())

    def load(self, key: str, name: str) -> np.ndarray:
        """Of a picture that it has."""
        path = self._path(key, name)
        try:
            return np.fromfile(path, np.float32)[:-1].reshape(self.maker.shapes[name])
        except (OSError, ValueError) as error:
            raise VanishedError(path, first_line(error)) from None

    def _stored_with(self, names: Collection[str]) -> list[str]:
        return [x for x, shape in self.maker.shapes.items() if x in names or len(shape) == 1]

    def _bytes(self, name: str) -> int:
        return 4 * math.prod(self.maker.shapes[name])

    def _path(self, key: str, name: str) -> str:
        return f"{self.folder}/{key[:2]}/{key}.{name}"

    def _is_whole(self, key: str, name: str) -> bool:
        path = self._path(key, name)
        if path not in self._verified and len(read_checked(Path(path)) or b"") == self._bytes(name):
            self._verified.add(path)
        return path in self._verified


class VanishedError(UserError):
    """A file is no longer what it was when the job checked it."""

    def __init__(self, path: str, problem: str) -> None:
        super().__init__(
            f"{path} has changed while the job ran: {problem}. Run the same command again. What "
            "has been computed is kept."
        )
        self.path = path
