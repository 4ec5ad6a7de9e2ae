"""The feature cache, which training and every command that answers pictures share.

Each feature of each picture is a row of float32 under the picture's key, in a table that is
named by the weights, the framing and the dtype. So a backbone sees a picture once in all runs and
commands, and a kill loses one batch at most. This module needs no TensorFlow.
"""

import itertools
import math
import os
import zlib
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple, Self

import numpy as np

from bcn_keras.common.batches import Arrays
from bcn_keras.common.cache import cache_entry
from bcn_keras.common.cache_table import CacheTable
from bcn_keras.common.errors import UserError
from bcn_keras.common.parallel import MAX_SECONDS_TO_GATHER, in_lists, in_parallel
from bcn_keras.images.framing import PictureSpec, View

if TYPE_CHECKING:
    import keras

VERSION = 3  # Rises when the same pictures and weights would give other features.
BYTES_PER_VALUE = 4
BYTES_PER_ROW = 1024  # What a table spends on a row beside its value, at most on average.
PICTURES_AT_ONCE = 64  # In one transaction.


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
        entry = cache_entry("features", VERSION, signature.identity, pictures, view, dtype)
        self._table = CacheTable(entry)
        self._verified: set[bytes] = set()

    def missing(self, keys: Sequence[str], names: Collection[str]) -> np.ndarray:
        """Returns a mask of the pictures for which any named feature is absent or damaged.

        A feature that has passed its checksum is not read again.
        """
        stored = self.stored_with(names)
        is_missing = []
        for some_keys in in_lists(keys, PICTURES_AT_ONCE):
            by_picture = [{_row_key(key, name) for name in stored} for key in some_keys]
            self._verify(set().union(*by_picture))
            is_missing += [not row_keys <= self._verified for row_keys in by_picture]
        return np.array(is_missing, bool)

    def bytes_per_picture(self, names: Collection[str]) -> int:
        """Returns the disk space that storing the named features of one picture takes."""
        shapes = [self.signature.shapes[name] for name in self.stored_with(names)]
        return sum(BYTES_PER_VALUE * math.prod(shape) + BYTES_PER_ROW for shape in shapes)

    def stored_with(self, names: Collection[str]) -> list[str]:
        """Lists the features that are stored when the named ones are: those and all the vectors."""
        shapes = self.signature.shapes
        return [name for name, shape in shapes.items() if name in names or len(shape) == 1]

    def fill(
        self, keys: Iterable[str], computed: Iterable[Arrays], names: Collection[str]
    ) -> Iterator[Arrays]:
        """Stores the named features of pictures as they are `computed`, and yields them as stored.

        What is cached already stays, since another batch would round differently.
        """
        stored = self.stored_with(names)

        def store(pictures: list[tuple[str, Arrays]]) -> list[Arrays]:
            new = {
                _row_key(key, name): features[name].tobytes()
                for key, features in pictures
                for name in stored
            }
            old = self._table.get(list(new))
            self._table.put({row_key: new[row_key] for row_key in new.keys() - old.keys()})
            values = new | old
            return [self._features(values, key, names) for key, _ in pictures]

        pictures = zip(keys, computed, strict=True)
        batches = in_lists(pictures, PICTURES_AT_ONCE, MAX_SECONDS_TO_GATHER)
        return itertools.chain.from_iterable(in_parallel(store, batches, threads=1))

    def load(self, keys: Iterable[str], names: Collection[str]) -> Iterator[Arrays]:
        """Yields the named features of pictures that are cached.

        Raises:
            VanishedError: If a feature has been deleted or damaged since it was checked.
        """
        for some_keys in in_lists(keys, PICTURES_AT_ONCE):
            row_keys = {_row_key(key, name) for key in some_keys for name in names}
            values = self._table.get(list(row_keys))
            if len(values) < len(row_keys):
                raise VanishedError(str(self._table.file), "some features are gone")
            for key in some_keys:
                yield self._features(values, key, names)

    def _features(self, values: dict[bytes, bytes], key: str, names: Collection[str]) -> Arrays:
        """Returns a picture's named features, from the `values` of the table's rows."""
        shapes = self.signature.shapes
        return {
            name: np.frombuffer(values[_row_key(key, name)], np.float32).reshape(shapes[name])
            for name in names
        }

    def _verify(self, row_keys: set[bytes]) -> None:
        self._verified.update(self._table.get(list(row_keys - self._verified)))


def renamed(features: Iterable[Arrays], names: Mapping[str, str]) -> Iterator[Arrays]:
    """Yields some of each picture's features. `names` maps each one's new name to its old one."""
    return ({alias: row[name] for alias, name in names.items()} for row in features)


def joined(by_backbone: Sequence[Iterable[Arrays]]) -> Iterator[Arrays]:
    """Yields each picture's features from all the backbones, as one dict."""
    for parts in zip(*by_backbone, strict=True):
        yield {name: array for part in parts for name, array in part.items()}


def _row_key(key: str, name: str) -> bytes:
    return os.fsencode(f"{key}.{name}")


class VanishedError(UserError):
    """A file is no longer what it was when the job checked it."""

    def __init__(self, path: str, problem: str) -> None:
        super().__init__(
            f"{path} has changed while the job ran: {problem}. Run the same command again. What "
            "has been computed is kept."
        )
        self.path = path
