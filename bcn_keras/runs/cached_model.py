"""Answers picture files through the feature cache.

The backbone runs only on pictures whose features the cache lacks, and the head runs on all. So a
later command on the same pictures takes seconds, under any run that has the same backbone.
"""

import ast
import collections
import contextlib
import functools
import itertools
import json
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar, NamedTuple

from bcn_keras.common.batches import Arrays
from bcn_keras.common.cache import (
    available_cache_bytes,
    cache_entry,
    cache_folder,
    make_room,
    read_checked,
    write_checked,
)
from bcn_keras.common.console import showing_progress
from bcn_keras.common.hardware import ONE_BLAS_THREAD
from bcn_keras.common.runtime import Deferred
from bcn_keras.dataset.identity import with_digests
from bcn_keras.dataset.table import Record
from bcn_keras.features.cache import DISK_BLOCK, VERSION, BackboneSignature, FeatureCache
from bcn_keras.features.engine import Engine, open_engine
from bcn_keras.images.decoding import UnreadableError
from bcn_keras.images.framing import PictureSpec
from bcn_keras.runs.model_inputs import (
    ModelInput,
    PictureOutput,
    PictureReader,
    apply_model,
    read_inputs,
)

if TYPE_CHECKING:
    import keras

CHUNK = 512  # Pictures that are identified and looked up in the cache together.
SHARE_OF_ROOM = 0.25  # The most of the cache's room that one command fills.
MIN_ROOM_MADE = 10**8  # Bytes.

backbones = Deferred("bcn_keras.models.backbones")
classifiers = Deferred("bcn_keras.models.classifier")
graphs = Deferred("bcn_keras.models.graphs")


class _ModelOutline(NamedTuple):
    """The facts of a model by which its cached features can be used without loading it.

    Attributes:
        signatures: Each backbone's `BackboneSignature`, as a plain tuple.
        names: For each backbone, maps the head's name of each feature to the backbone's name.
        num_weights: The size of the whole model.
    """

    signatures: list[tuple]
    names: list[dict[str, str]]
    num_weights: int


class _Lookup(NamedTuple):
    """The result of looking a chunk of pictures up in one backbone's cache.

    Attributes:
        backbone: The backbone's number: 0, or 1 for the second of two.
        names: Maps the head's name of each feature to the backbone's name.
        missing: The keys of the pictures whose features the cache lacks.
    """

    backbone: int
    cache: FeatureCache
    names: dict[str, str]
    missing: set[str]


class _DiskBudget:
    """The disk space that one command may fill with the features of its pictures."""

    # Making room walks the whole cache, so the small calls of a process share the room of one walk.
    _room_made: ClassVar[int] = 0

    def __init__(self, bytes_of_all_pictures: int) -> None:
        self._limit = int(SHARE_OF_ROOM * available_cache_bytes())
        self._bytes_left = min(bytes_of_all_pictures, self._limit)

    def take(self, needed: int) -> bool:
        """Reserves `needed` bytes, and returns whether the budget still had them."""
        if needed > self._bytes_left:
            return False
        if needed > _DiskBudget._room_made:
            _DiskBudget._room_made = max(self._bytes_left, min(MIN_ROOM_MADE, self._limit))
            make_room(_DiskBudget._room_made)
        _DiskBudget._room_made -= needed
        self._bytes_left -= needed
        return True


def can_write_to_cache() -> bool:
    """Returns whether this process may write to all that answering stores in the cache.

    In a shared cache, some entries may be another user's.
    """
    with contextlib.suppress(OSError):
        folders = [cache_folder(kind) for kind in ("features", "pictures", "engines")]
        entries = [entry for folder in folders for entry in folder.iterdir()]
        return all(os.access(path, os.W_OK) for path in folders + entries)
    return False


class CachedModel:
    """A stored model that runs as two parts, with the feature cache between backbone and head.

    Args:
        identity: Names the model in the cache.
        load_model: Returns the Keras model. It is called only if a part is not converted yet.
        pictures: How the model's pictures are framed.
        dtype: What a transformer's blocks compute in.
    """

    def __init__(
        self,
        identity: bytes,
        load_model: Callable[[], "keras.Model"],
        pictures: PictureSpec,
        dtype: str,
    ) -> None:
        self._identity = identity
        self._load_model = load_model
        self._pictures = pictures
        self._dtype = dtype
        self._outline = self._read_outline()
        self._backbone_engine = functools.cache(self._open_backbone)
        self._head_engine = open_engine(
            (identity, "head"), self._head_model, num_weights=self._outline.num_weights
        )

    def outputs(self, pictures: Sequence[Record], read: PictureReader) -> Iterator[PictureOutput]:
        """Yields each picture's outputs or its error. `read` decodes those that are not cached."""
        bytes_per_picture = DISK_BLOCK  # For its contrast and note.
        for cache, names in self._open_caches():
            bytes_per_picture += cache.bytes_per_picture(names.values())
        budget = _DiskBudget(len(pictures) * bytes_per_picture)
        # Between the small products of one answer and the next, NumPy's threads would spin.
        with ONE_BLAS_THREAD:
            for start in range(0, len(pictures), CHUNK):
                with showing_progress(False):
                    chunk = with_digests(pictures[start : start + CHUNK])
                yield from self._answer_chunk(chunk, read, budget)

    def _answer_chunk(
        self, pictures: list[Record], read: PictureReader, budget: _DiskBudget
    ) -> Iterator[PictureOutput]:
        """Yields the outputs of identified pictures. Copies of one picture are computed once."""
        distinct: dict[str, Record] = {}
        for picture in pictures:
            if not picture.problem:
                distinct.setdefault(picture.key, picture)
        computed = self._answer_distinct(distinct, read, budget)
        outputs: dict[str, PictureOutput] = {}
        for picture in pictures:
            if picture.problem:
                yield UnreadableError(picture.problem)
                continue
            if picture.key not in outputs:
                outputs[picture.key] = next(computed)
            yield outputs[picture.key]

    def _answer_distinct(
        self, pictures: dict[str, Record], read: PictureReader, budget: _DiskBudget
    ) -> Iterator[PictureOutput]:
        """Looks the pictures up, decodes those that are not wholly cached, and runs the model."""
        lookups = self._look_up(list(pictures))
        facts = _PixelFacts(self._pictures)
        cached = {}
        for key in pictures:
            if not any(key in lookup.missing for lookup in lookups):
                cached[key] = facts.load(key)
        to_decode = [key for key in pictures if not cached.get(key)]
        keep = budget.take(_bytes_to_store(lookups, len(to_decode)))
        decoded = read_inputs((pictures[key] for key in to_decode), read)

        def input_of(key: str) -> ModelInput | UnreadableError:
            picture = cached.get(key) or next(decoded)
            if isinstance(picture, UnreadableError):
                return picture
            if keep and picture.pixels is not None:
                facts.store(key, picture)
            return picture._replace(key=key)

        def model(inputs: Iterator[ModelInput]) -> Iterator[Arrays]:
            copies = itertools.tee(inputs, len(lookups))
            by_backbone = [
                self._features(lookup, copy, keep)
                for lookup, copy in zip(lookups, copies, strict=True)
            ]
            joined = (
                dict(collections.ChainMap(*parts)) for parts in zip(*by_backbone, strict=True)
            )
            return self._head_engine(joined)

        return apply_model(model, map(input_of, pictures))

    def _features(
        self, lookup: _Lookup, inputs: Iterator[ModelInput], keep: bool
    ) -> Iterator[Arrays]:
        """Yields one backbone's features of each input: from the cache, or else computed.

        Computed features are cached if `keep` is set.
        """
        if not lookup.missing:  # So no engine needs to be opened.
            for picture in inputs:
                yield lookup.cache.load(picture.key, lookup.names)
            return
        in_order, ahead = itertools.tee(inputs)
        new = (picture for picture in ahead if picture.key in lookup.missing)
        computed = self._compute(lookup, new, keep)
        for picture in in_order:
            if picture.key in lookup.missing:
                yield next(computed)
            else:
                yield lookup.cache.load(picture.key, lookup.names)

    def _compute(self, lookup: _Lookup, new: Iterator[ModelInput], keep: bool) -> Iterator[Arrays]:
        """Runs one backbone on pictures that its cache lacks, and yields what the head reads."""
        engine, names = self._backbone_engine(lookup.backbone), lookup.names
        if keep:
            for_keys, for_pixels = itertools.tee(new)
            keys = (picture.key for picture in for_keys)
            computed = engine(picture.pixels for picture in for_pixels)
            for key in lookup.cache.fill(keys, computed, names.values()):
                yield lookup.cache.load(key, names)
        else:
            for features in engine(picture.pixels for picture in new):
                yield {alias: features[name] for alias, name in names.items()}

    def _look_up(self, keys: list[str]) -> list[_Lookup]:
        """Finds the pictures that each backbone's cache lacks."""
        lookups = []
        for backbone, (cache, names) in enumerate(self._open_caches()):
            missing = set(itertools.compress(keys, cache.missing(keys, names.values())))
            lookups.append(_Lookup(backbone, cache, names, missing))
        return lookups

    def _open_caches(self) -> Iterator[tuple[FeatureCache, dict[str, str]]]:
        """Yields each backbone's cache, with its names of the features that the head reads.

        The caches are opened afresh, since one remembers every file that it has verified.
        """
        for signature, names in zip(self._outline.signatures, self._outline.names, strict=True):
            cache = FeatureCache(
                BackboneSignature(*signature), self._pictures, "plain", self._dtype
            )
            yield cache, names

    def _open_backbone(self, backbone: int) -> Engine:
        """Opens a backbone's engine under the identity that training has converted it by."""
        identity, _ = self._outline.signatures[backbone]
        return open_engine(identity, lambda: self._members()[backbone][0], self._dtype)

    def _read_outline(self) -> _ModelOutline:
        """Reads the model's outline from the cache, or loads the model and caches its outline."""
        file = cache_entry("engines", VERSION, self._identity, "layout") / "layout"
        stored = read_checked(file)
        if stored:
            return _ModelOutline(*ast.literal_eval(stored.decode()))
        head_inputs = self._head_model().input
        outline = _ModelOutline([], [], self._load_model().count_params())
        for backbone, names in self._members():
            outline.signatures.append(tuple(BackboneSignature.of(backbone)))
            outline.names.append({alias: names[alias] for alias in names if alias in head_inputs})
        write_checked(file, repr(tuple(outline)).encode())
        return outline

    def _members(self) -> list[tuple["keras.Model", dict[str, str]]]:
        return backbones.member_backbones(self._load_model().get_layer("backbone"))

    def _head_model(self) -> "keras.Model":
        classifier = classifiers.Classifier.from_model(self._load_model())
        return graphs.expand_low_rank_layers(classifier.answering_head())


class _PixelFacts:
    """The cached contrast and note of pictures, which an answer needs beside their features."""

    def __init__(self, pictures: PictureSpec) -> None:
        self._folder = cache_entry("features", VERSION, "contrasts and notes", pictures)

    def load(self, key: str) -> ModelInput | None:
        """Returns the picture's input without its pixels, or `None` if it is not cached."""
        stored = read_checked(self._path(key))
        return ModelInput(pixels=None, **json.loads(stored)) if stored else None

    def store(self, key: str, picture: ModelInput) -> None:
        """Caches the contrast and the note of a decoded picture."""
        facts = {"contrast": picture.contrast, "note": picture.note}
        write_checked(self._path(key), json.dumps(facts).encode())

    def _path(self, key: str) -> Path:
        return self._folder / key[:2] / key


def _bytes_to_store(lookups: list[_Lookup], num_decoded: int) -> int:
    """Returns the disk space for the missing features, and for the decoded pictures' facts."""
    total = DISK_BLOCK * num_decoded
    for lookup in lookups:
        total += len(lookup.missing) * lookup.cache.bytes_per_picture(lookup.names.values())
    return total
