"""The feature cache, which training and every command that answers pictures share.

Each feature of each picture is a file of float32, named by the picture's key, in an entry that is
named by the weights, the framing and the dtype. So a backbone sees a picture once in all runs and
commands, and a kill loses one batch at most. This module needs no TensorFlow.
"""

import math
import zlib
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, Self

import numpy as np

from bcn_keras.common.batches import Arrays
from bcn_keras.common.cache import CHECKSUM_BYTES, cache_entry, read_checked, write_checked
from bcn_keras.common.errors import UserError, first_line
from bcn_keras.common.hardware import in_parallel
from bcn_keras.images.framing import PictureSpec, View

if TYPE_CHECKING:
    import keras

VERSION = 2  # Rises when the same pictures and weights would give other features.
DISK_BLOCK = 4096
BYTES_PER_VALUE = 4


class BackboneSignature(NamedTuple):
    """A backbone's name in the cache, in plain values, so that it need not be loaded.

    Attributes:
        identity: Its input's size, its graph and checksums of its weights.
        shapes: The shape of each of its features, for one picture.
    """

    identity: tuple[object, ...]
    shapes: dict[str, tuple[int, ...]]

    @classmethod
    def of(cls, backbone: "keras.Model") -> Self:
        """Returns the signature of a backbone with the weights that it has at this moment."""
        shapes = {name: tuple(output.shape[1:]) for name, output in backbone.output.items()}
        normalize = backbone.get_layer("normalize")
        graph = sorted(shapes.items()), str(normalize.scale), str(normalize.offset)
        # A checksum of each of hundreds of weights names them as well as a slow hash of all.
        checksums = [zlib.crc32(weight.numpy().tobytes()) for weight in backbone.weights]
        return cls((backbone.input.shape[1], graph, checksums), shapes)


class FeatureCache:
    """The cached features of one backbone, for one framing and view of the pictures.

    Whichever feature maps are asked for, all the vectors are stored too, since they are small.
    """

    def __init__(
        self, signature: BackboneSignature, pictures: PictureSpec, view: View, dtype: str
    ) -> None:
        self.signature = signature
        self._folder = cache_entry("features", VERSION, signature.identity, pictures, view, dtype)
        self._verified: set[str] = set()

    def missing(self, keys: Iterable[str], names: Collection[str]) -> np.ndarray:
        """Returns a mask of the pictures for which any named feature is absent or damaged."""
        stored = self._stored_with(names)
        is_cached = [all(self._is_intact(key, name) for name in stored) for key in keys]
        return ~np.array(is_cached, bool)

    def bytes_per_picture(self, names: Collection[str]) -> int:
        """Returns the disk space that storing the named features of one picture takes."""
        sizes = (self._bytes(name) + CHECKSUM_BYTES for name in self._stored_with(names))
        return DISK_BLOCK * sum(math.ceil(size / DISK_BLOCK) for size in sizes)

    def fill(
        self,
        keys: Iterable[str],
        computed: Iterable[Arrays],
        names: Collection[str],
        backlog: int = 0,
    ) -> Iterator[str]:
        """Stores the named features of pictures as they are `computed`, and yields each key.

        A key is yielded once its picture can be loaded. With a `backlog`, threads do the
        writing, and the computing may get that many pictures ahead of them.
        """

        def store(picture: tuple[str, Arrays]) -> str:
            key, features = picture
            for name in self._stored_with(names):
                # What is cached already stays, since another batch would round differently.
                if not self._is_intact(key, name):
                    write_checked(Path(self._path(key, name)), features[name].tobytes())
            return key

        pictures = zip(keys, computed, strict=True)
        return in_parallel(store, pictures, backlog) if backlog else map(store, pictures)

    def load(self, key: str, names: Mapping[str, str]) -> Arrays:
        """Reads the features of a picture that is cached.

        Args:
            key: The picture's key.
            names: Maps the name that each feature gets in the result to this backbone's name.

        Raises:
            VanishedError: If a file has been deleted or changed since it was checked.
        """
        return {alias: self._load_one(key, name) for alias, name in names.items()}

    def _load_one(self, key: str, name: str) -> np.ndarray:
        path = self._path(key, name)
        try:
            values = np.fromfile(path, np.float32)[:-1]  # The last four bytes are the checksum.
            return values.reshape(self.signature.shapes[name])
        except (OSError, ValueError) as error:
            raise VanishedError(path, first_line(error)) from None

    def _stored_with(self, names: Collection[str]) -> list[str]:
        """Lists the named features and all the vectors."""
        shapes = self.signature.shapes
        return [name for name, shape in shapes.items() if name in names or len(shape) == 1]

    def _bytes(self, name: str) -> int:
        return BYTES_PER_VALUE * math.prod(self.signature.shapes[name])

    def _path(self, key: str, name: str) -> str:
        return f"{self._folder}/{key[:2]}/{key}.{name}"

    def _is_intact(self, key: str, name: str) -> bool:
        """Returns whether a feature's file passes its checksum. A good file is read only once."""
        path = self._path(key, name)
        if path not in self._verified:
            contents = read_checked(Path(path)) or b""
            if len(contents) == self._bytes(name):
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
