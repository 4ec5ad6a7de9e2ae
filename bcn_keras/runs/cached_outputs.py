"""A run's outputs for many files, through the cache.

The backbone's features are kept, and only the head runs again. So a later command takes seconds,
under any run that has the same backbone.
"""

import ast
import contextlib
import functools
import itertools
import json
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from threadpoolctl import threadpool_limits
from tqdm import tqdm

from bcn_keras.common.batches import Arrays
from bcn_keras.common.cache import (
    cache_entry,
    cache_folder,
    make_room,
    read_checked,
    room,
    write_checked,
)
from bcn_keras.common.console import progress, showing_progress
from bcn_keras.common.runtime import Deferred
from bcn_keras.dataset.identity import with_digests
from bcn_keras.dataset.pictures import warn_of_notes
from bcn_keras.dataset.table import Record
from bcn_keras.features.cache import DISK_BLOCK, VERSION, BackboneSignature, FeatureCache
from bcn_keras.features.engine import WORTH_CONVERTING, Engine, answering_dtype, open_engine
from bcn_keras.images.decoding import UnreadableError
from bcn_keras.images.framing import contrast
from bcn_keras.runs.stored_run import StoredRun

if TYPE_CHECKING:
    import keras

CHUNK = 512  # Pictures whose features are made before any of them is answered.
FIRST_CHUNKS = (16, 32)  # Small, so that the pace shows early.
SHARE_OF_ROOM = 0.25  # A season that needs more of the cache is not kept.

backbones = Deferred("bcn_keras.models.backbones")
classifiers = Deferred("bcn_keras.models.classifier")
graphs = Deferred("bcn_keras.models.graphs")

PictureOutput = Arrays | UnreadableError


class _Layout(NamedTuple):
    """All that is needed of a model to use its kept features, so that it need not be loaded.

    Attributes:
        makers: Each backbone's, as a plain tuple.
        reads: For each backbone, its own name for each feature that the head reads.
        weights: How many the whole model has.
    """

    makers: list[tuple]
    reads: list[dict[str, str]]
    weights: int


def outputs(
    run: StoredRun, pictures: Sequence[Record], doing: str | None
) -> Iterator[PictureOutput]:
    """Like `StoredRun.outputs`, which stands in where nothing can be kept."""
    if pictures and _can_keep(run):
        keeper = _Keeper(run)
        if (needed := len(pictures) * keeper.bytes_of_each()) <= SHARE_OF_ROOM * room():
            make_room(needed)
            return keeper.outputs(pictures, doing)
    return run.outputs(pictures, doing) if pictures else iter(())


def prepare(run: StoredRun) -> None:
    """While a new run's model is loaded, spares its first command the loading."""
    if _can_keep(run) and run.model.count_params() >= WORTH_CONVERTING:
        _Keeper(run).head  # noqa: B018


def chunk_ends(count: int) -> list[int]:
    """After how many of so many pictures the outputs have caught up with the work."""
    ends = itertools.accumulate(itertools.chain(FIRST_CHUNKS, itertools.repeat(CHUNK)))
    return [*itertools.takewhile(lambda end: end < count, ends), count]


def _can_keep(run: StoredRun) -> bool:
    with contextlib.suppress(OSError):
        return not run.record.is_adopted and os.access(cache_folder("features"), os.W_OK)
    return False


class _Keeper:
    def __init__(self, run: StoredRun) -> None:
        self.run, self.precision = run, answering_dtype(run.record.precision)
        self.layout = self._layout()
        self.looks = cache_entry("features", VERSION, "contrasts and notes", run.pictures)
        self._engine = functools.cache(self._open_backbone)

    def bytes_of_each(self) -> int:
        return DISK_BLOCK + sum(x.bytes_of_each(own.values()) for x, own in self._shelves())

    def outputs(self, pictures: Sequence[Record], doing: str | None) -> Iterator[PictureOutput]:
        notes = []
        # Between the small products of one answer and the next, NumPy's threads would spin.
        with progress(doing, len(pictures)) as bar, threadpool_limits(1, "blas"):
            for start, end in itertools.pairwise([0, *chunk_ends(len(pictures))]):
                with showing_progress(False):
                    chunk = with_digests(pictures[start:end])
                for picture, each in zip(chunk, self._chunk(chunk, bar), strict=True):
                    if doing and isinstance(each, dict) and each["note"]:
                        notes.append((picture.path, each["note"]))
                    yield each
        warn_of_notes(notes)

    @functools.cached_property
    def head(self) -> Engine:
        identity = self.run.identity, "head"
        return open_engine(identity, self._head_model, weights=self.layout.weights)

    def _chunk(self, pictures: list[Record], bar: tqdm) -> Iterator[PictureOutput]:
        shelves, problems = self._shelves(), {}
        readable = {each.key: each for each in pictures if not each.problem}
        looks = {key: read_checked(self._look(key)) for key in readable}
        lacking = [{key for key in readable if not x.has(key, own.values())} for x, own in shelves]
        wanted = {key for key in readable if not looks[key]}.union(*lacking)
        new = [each for key, each in readable.items() if key in wanted]
        bar.update(len(pictures) - len(new))
        for picture, look in zip(new, self._made(new, lacking), strict=True):
            if isinstance(look, UnreadableError):
                problems[picture.key] = str(look)
            else:
                write_checked(self._look(picture.key), look)
                looks[picture.key] = look
            bar.update()

        faults = [each.problem or problems.get(each.key) for each in pictures]
        keys = [each.key for each, fault in zip(pictures, faults, strict=True) if not fault]
        rows = self.head(
            {name: x.load(key, own[name]) for x, own in shelves for name in own} for key in keys
        )
        for each, fault in zip(pictures, faults, strict=True):
            yield (
                UnreadableError(fault) if fault else next(rows) | json.loads(looks[each.key] or b"")
            )

    def _made(
        self, pictures: list[Record], lacking: list[set[str]]
    ) -> Iterator[bytes | UnreadableError]:
        """Shelves the features that each backbone lacks, and gives each contrast and note."""
        inputs = zip(pictures, self.run.inputs(pictures), strict=True)
        makers = [(i, *own, lacking[i]) for i, own in enumerate(self._shelves()) if lacking[i]]
        results, *copies = itertools.tee(inputs, 1 + len(makers))

        def features(place: int, copy: Iterator[tuple[Record, object]]) -> Iterator[Arrays]:
            own = (x for picture, x in copy if picture.key in lacking[place])
            return self._engine(place)(each[0] for each in own if isinstance(each, tuple))

        made = [features(place, copy) for (place, *_), copy in zip(makers, copies, strict=True)]
        for picture, each in results:
            if isinstance(each, UnreadableError):
                yield each
                continue
            for (_, shelf, own, keys), rows in zip(makers, made, strict=True):
                if picture.key in keys:
                    shelf.put(picture.key, next(rows), own.values())
            pixels, note = each
            look = {"contrast": float(contrast(pixels[np.newaxis])[0]), "note": note}
            yield json.dumps(look).encode()

    def _open_backbone(self, place: int) -> Engine:
        """Training has converted the same."""
        identity, _ = self.layout.makers[place]
        return open_engine(identity, lambda: self._members()[place][0], self.precision)

    def _shelves(self) -> list[tuple[FeatureCache, dict[str, str]]]:
        """New ones each time, since a shelf remembers each file that it has verified."""
        return [
            (
                FeatureCache(BackboneSignature(*maker), self.run.pictures, "plain", self.precision),
                own,
            )
            for maker, own in zip(self.layout.makers, self.layout.reads, strict=True)
        ]

    def _look(self, key: str) -> Path:
        return self.looks / key[:2] / key

    def _layout(self) -> _Layout:
        file = cache_entry("engines", VERSION, self.run.identity, "layout") / "layout"
        if stored := read_checked(file):
            return _Layout(*ast.literal_eval(stored.decode()))
        members, read = self._members(), self._head_model().input
        layout = _Layout(
            [tuple(BackboneSignature.of(member)) for member, _ in members],
            [{name: own[name] for name in own if name in read} for _, own in members],
            self.run.model.count_params(),
        )
        write_checked(file, repr(tuple(layout)).encode())
        return layout

    def _members(self) -> list[tuple["keras.Model", dict[str, str]]]:
        return backbones.members(self.run.model.get_layer("backbone"))

    def _head_model(self) -> "keras.Model":
        return graphs.expanded(classifiers.Classifier.from_model(self.run.model).answering_head())
