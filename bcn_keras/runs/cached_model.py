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
from collections.abc import Callable, Iterable, Iterator, Sequence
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
from bcn_keras.common.cache_table import TABLE_FILE, CacheTable
from bcn_keras.common.hardware import cores
from bcn_keras.common.parallel import MAX_SECONDS_TO_GATHER, in_lists, in_parallel
from bcn_keras.common.runtime import Deferred
from bcn_keras.dataset.identity import with_digests
from bcn_keras.dataset.pictures import ModelInput, read_inputs
from bcn_keras.dataset.table import Record
from bcn_keras.features.cache import (
    BYTES_PER_ROW,
    PICTURES_AT_ONCE,
    VERSION,
    BackboneSignature,
    FeatureCache,
    joined,
    renamed,
)
from bcn_keras.features.engine import Engine, open_engine
from bcn_keras.images.decoding import UnreadableError
from bcn_keras.images.framing import PictureSpec
from bcn_keras.runs.model_inputs import PictureOutput, apply_model

if TYPE_CHECKING:
    import keras

    from bcn_keras.common.workers import Workers

PICTURES_PER_CORE = 256  # They are identified and looked up in the cache together.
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


class _Chunk(NamedTuple):
    """Identified pictures, with what the cache knows of them.

    Attributes:
        distinct: The first readable picture of each key.
        lookups: One for each backbone.
        cached: The inputs of the pictures that need no decoding, by their keys.
    """

    pictures: list[Record]
    distinct: dict[str, Record]
    lookups: list[_Lookup]
    cached: dict[str, ModelInput]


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
        tables = [entry / TABLE_FILE for entry in entries if (entry / TABLE_FILE).exists()]
        return all(os.access(path, os.W_OK) for path in folders + entries + tables)
    return False


class CachedModel:
    """A stored model that runs as two parts, with the feature cache between backbone and head.

    Args:
        identity: Names the model in the cache.
        load_model: Returns the Keras model. It is called only if a part is not converted yet.
        pictures: How the model's pictures are framed.
        dtype: What a transformer's blocks compute in.
        workers: The devices that the model is loaded on, if there are several.
    """

    def __init__(
        self,
        identity: bytes,
        load_model: Callable[[], "keras.Model"],
        pictures: PictureSpec,
        dtype: str,
        workers: "Workers | None" = None,
    ) -> None:
        self._identity = identity
        self._load_model = load_model
        self._pictures = pictures
        self._dtype = dtype
        self._workers = workers
        self._facts = _PixelFacts(pictures)
        self._outline = self._read_outline()
        self._backbone_engine = functools.cache(self._open_backbone)
        self._head_engine = open_engine(
            (identity, "head"),
            self._head_model,
            workers=workers,
            num_weights=self._outline.num_weights,
        )

    def outputs(self, pictures: Sequence[Record]) -> Iterator[PictureOutput]:
        """Yields each picture's outputs or its error. It decodes only those that are not cached."""
        bytes_per_picture = BYTES_PER_ROW  # For its contrast and note.
        for cache, names in self._open_caches():
            bytes_per_picture += cache.bytes_per_picture(names.values())
        budget = _DiskBudget(len(pictures) * bytes_per_picture)
        look_up = functools.partial(self._look_up, job_size=len(pictures))
        # A thread looks the next chunk up while this one is computed.
        chunks = in_parallel(look_up, in_lists(pictures, PICTURES_PER_CORE * cores()), threads=1)
        for chunk in chunks:
            yield from _for_every_copy(chunk, self._answer_distinct(chunk, budget, len(pictures)))

    def _look_up(self, listed: list[Record], job_size: int) -> _Chunk:
        """Identifies some of a job's pictures, and finds out what the cache has of them."""
        pictures = with_digests(listed, job_size)
        distinct: dict[str, Record] = {}
        for picture in pictures:
            if not picture.problem:
                distinct.setdefault(picture.key, picture)
        keys = list(distinct)
        lookups = []
        for backbone, (cache, names) in enumerate(self._open_caches()):
            missing = set(itertools.compress(keys, cache.missing(keys, names.values())))
            lookups.append(_Lookup(backbone, cache, names, missing))
        with_features = distinct.keys() - set().union(*(lookup.missing for lookup in lookups))
        return _Chunk(pictures, distinct, lookups, self._facts.load(with_features))

    def _answer_distinct(
        self, chunk: _Chunk, budget: _DiskBudget, job_size: int
    ) -> Iterator[PictureOutput]:
        """Decodes the distinct pictures that are not wholly cached, and runs the model on all."""
        to_decode = [picture for key, picture in chunk.distinct.items() if key not in chunk.cached]
        keep = budget.take(_bytes_to_store(chunk.lookups, len(to_decode)))
        decoded = read_inputs(to_decode, self._pictures, job_size)

        def input_of(key: str) -> ModelInput | UnreadableError:
            picture = chunk.cached.get(key) or next(decoded)
            return picture._replace(key=key) if isinstance(picture, ModelInput) else picture

        def model(inputs: Iterator[ModelInput]) -> Iterator[Arrays]:
            copies = itertools.tee(self._facts.fill(inputs) if keep else inputs, len(chunk.lookups))
            by_backbone = [
                renamed(self._features(lookup, copy, keep), lookup.names)
                for lookup, copy in zip(chunk.lookups, copies, strict=True)
            ]
            return self._head_engine(joined(by_backbone))

        return apply_model(model, map(input_of, chunk.distinct))

    def _features(
        self, lookup: _Lookup, inputs: Iterator[ModelInput], keep: bool
    ) -> Iterator[Arrays]:
        """Yields one backbone's features of each input: from the cache, or else computed.

        Computed features are cached if `keep` is set.
        """
        names = lookup.names.values()
        if not lookup.missing:
            yield from lookup.cache.load((picture.key for picture in inputs), names)
            return
        for_backbone, for_keys = itertools.tee(inputs)
        keys, for_cache = itertools.tee(picture.key for picture in for_keys)
        new = (picture for picture in for_backbone if picture.key in lookup.missing)
        computed = self._compute(lookup, new, keep)
        loaded = lookup.cache.load((key for key in for_cache if key not in lookup.missing), names)
        for key in keys:
            yield next(computed if key in lookup.missing else loaded)

    def _compute(self, lookup: _Lookup, new: Iterator[ModelInput], keep: bool) -> Iterator[Arrays]:
        """Runs one backbone on pictures that its cache lacks, and yields what the head reads."""
        engine, names = self._backbone_engine(lookup.backbone), lookup.names.values()
        if not keep:
            yield from engine((picture.pixels for picture in new), names)
            return
        for_keys, for_pixels = itertools.tee(new)
        pixels = (picture.pixels for picture in for_pixels)
        computed = engine(pixels, lookup.cache.stored_with(names))
        yield from lookup.cache.fill((picture.key for picture in for_keys), computed, names)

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
        return open_engine(
            identity, lambda: self._members()[backbone][0], self._dtype, self._workers
        )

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
        self._table = CacheTable(cache_entry("features", VERSION, "contrasts and notes", pictures))

    def load(self, keys: Iterable[str]) -> dict[str, ModelInput]:
        """Returns the inputs of those pictures that are cached, without their pixels."""
        stored = self._table.get(list(map(os.fsencode, keys)))
        return {
            os.fsdecode(key): ModelInput(None, *json.loads(facts)) for key, facts in stored.items()
        }

    def fill(self, inputs: Iterable[ModelInput]) -> Iterator[ModelInput]:
        """Yields the `inputs`, and caches the contrast and the note of each decoded one."""
        for pictures in in_lists(inputs, PICTURES_AT_ONCE, MAX_SECONDS_TO_GATHER):
            facts = {
                os.fsencode(picture.key): json.dumps([picture.contrast, picture.note]).encode()
                for picture in pictures
                if picture.pixels is not None
            }
            self._table.put(facts)
            yield from pictures


def _for_every_copy(chunk: _Chunk, of_distinct: Iterator[PictureOutput]) -> Iterator[PictureOutput]:
    """Yields the output or the error of each of a chunk's pictures. Copies share one output."""
    copies_left = collections.Counter(picture.key for picture in chunk.pictures)
    kept: dict[str, PictureOutput] = {}
    for picture in chunk.pictures:
        if picture.problem:
            yield UnreadableError(picture.problem)
            continue
        key = picture.key
        output = kept.pop(key) if key in kept else next(of_distinct)
        copies_left[key] -= 1
        if copies_left[key]:
            kept[key] = output
        yield output


def _bytes_to_store(lookups: list[_Lookup], num_decoded: int) -> int:
    """Returns the disk space for the missing features, and for the decoded pictures' facts."""
    total = BYTES_PER_ROW * num_decoded
    for lookup in lookups:
        total += len(lookup.missing) * lookup.cache.bytes_per_picture(lookup.names.values())
    return total
