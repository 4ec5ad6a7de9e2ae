"""A picture is its image data: which one a path leads to, if it opens, and where it has moved."""

import contextlib
import dataclasses
import functools
import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from bcn_keras.common.console import caveat, log, progress, some
from bcn_keras.common.errors import UserError
from bcn_keras.common.hardware import in_parallel
from bcn_keras.common.stamps import FileFacts, stamp
from bcn_keras.dataset.pictures import REPLACED
from bcn_keras.dataset.table import Dataset, Record
from bcn_keras.images.boxes import Box, box_text
from bcn_keras.images.decoding import UnreadableError, decode, read_file
from bcn_keras.images.depth import Extent
from bcn_keras.images.digests import file_digests, picture_digest

CHUNK = 512  # Pictures between two writes to the cache.
PROBES = 5  # Lost pictures to look for. Some may have been deleted, and not moved.


class Inspection(NamedTuple):
    """A file's digest and what decoding it showed, or what is wrong with it."""

    digest: str = ""
    is_decoded: bool = False
    extent: Sequence[Any] | None = None
    problem: str = ""
    file_digests: Sequence[str] = ()

    def is_of(self, digest: str) -> bool:
        """Whether the file holds the picture that some run, of any format, knows by `digest`."""
        return digest == self.digest or digest in self.file_digests


def identified(records: Sequence[Record]) -> list[Record]:
    """Each with its `digest`, or a `problem` if its path leads to no file or to other contents."""
    found = _inspected([(each.path, (), each.digest) for each in records], decodes=False)
    return [
        record._replace(
            digest=file.digest, problem=file.problem, file_digests=(*file.file_digests,)
        )
        for file, record in zip(found, records, strict=True)
    ]


def with_digests(listed: Sequence[Record]) -> list[Record]:
    """Like `identified`, but what a list has ruled out, such as an empty frame, stays so."""
    found = iter(identified([each for each in listed if not (each.problem or each.digest)]))
    return [each if each.problem or each.digest else next(found) for each in listed]


def current_digests(pictures: Iterable[Record]) -> dict[str, str]:
    """Maps what older runs and corrections know some identified pictures by to their digests."""
    return {old: picture.digest for picture in pictures for old in picture.file_digests}


def recognised(stored: Iterable[Record], pictures: Iterable[Record]) -> list[Record]:
    """Gives today's digest to each `stored` record that knows one of `pictures` by its file's.

    That finds a picture which is no longer where it was stored, but has turned up elsewhere.
    """
    digests = current_digests(pictures)
    return [record._replace(digest=digests.get(record.digest, record.digest)) for record in stored]


def recognised_table(stored: Dataset, pictures: Iterable[Record]) -> Dataset:
    """Does what `recognised` does, for a run's whole table."""
    current = current_digests(pictures)
    digests = np.array([current.get(digest, digest) for digest in stored.digests], object)
    return dataclasses.replace(stored, digests=digests)


def sort_out(dataset: Dataset) -> Dataset:
    """Decodes each labelled picture once, and fills in the `digests`, `problems` and `extents`."""
    columns = {
        name: getattr(dataset, name).copy()
        for name in ("digests", "file_digests", "problems", "extents")
    }
    rows = np.flatnonzero(dataset.labels >= 0)
    files = list(zip(dataset.paths[rows], dataset.boxes[rows], dataset.digests[rows], strict=True))
    for found, row in zip(_inspected(files, decodes=True), rows, strict=True):
        columns["digests"][row] = found.digest
        columns["file_digests"][row] = tuple(found.file_digests)
        columns["problems"][row] = found.problem
        columns["extents"][row] = found.extent and Extent(*found.extent)
    return dataclasses.replace(dataset, **columns)


def check_pictures(dataset: Dataset, strict: bool = False) -> Dataset:
    """Like `sort_out`, and names the labelled pictures that cannot be used."""
    checked = sort_out(dataset)
    labelled = checked.take(checked.labels >= 0)
    problems = [f"{x.path} ({x.problem})" for x in labelled.take(~labelled.is_usable).records()]
    if problems:
        count = f"{len(problems):,} of {len(labelled):,} pictures"
        if strict or len(problems) == len(labelled):
            raise UserError(f"{count} cannot be read. Mend or remove them: {some(problems)}.")
        caveat(f"Skipping {count} that cannot be read: {some(problems, 20)}.")
    return checked


def _inspected(files: Sequence[tuple[str, Box, str]], decodes: bool) -> Iterator[Inspection]:
    """Takes each one's path, box and any digest that it should have. Good ones are remembered."""
    inspect = functools.partial(_inspect, decodes=decodes)
    bar = progress("Checking" if decodes else "Identifying", len(files))
    with contextlib.closing(FileFacts()) as facts, bar:
        for start in range(0, len(files), CHUNK):
            chunk = files[start : start + CHUNK]
            stamps = {(path, box): stamp(path) + box_text(box).encode() for path, box, _ in chunk}
            found = {each: Inspection(*facts.recall(key) or ()) for each, key in stamps.items()}
            new = [x for x, own in found.items() if not (own.is_decoded if decodes else own.digest)]
            found.update(zip(new, in_parallel(inspect, new), strict=True))
            facts.add({stamps[each]: found[each] for each in new if not found[each].problem})
            for path, box, digest in chunk:
                own = found[path, box]
                is_same = not digest or own.is_of(digest)
                yield own if is_same else Inspection(digest, problem=own.problem or REPLACED)
            bar.update(len(chunk))


def _inspect(picture: tuple[str, Box], decodes: bool = False) -> Inspection:
    path, box = picture
    try:
        contents = read_file(path)
        extent = decode(contents, box=box, min_side=1).extent if decodes else None
    except UnreadableError as error:
        return Inspection(problem=str(error))
    return Inspection(
        picture_digest(contents), decodes, extent, file_digests=file_digests(contents)
    )


class Move(NamedTuple):
    """A folder's contents lie in another now."""

    before: Path
    now: Path

    def applied(self, record: Record) -> Record:
        path = Path(record.path)
        if path.is_relative_to(self.before) and not os.path.exists(path):
            there = self.now / path.relative_to(self.before)
            return record._replace(path=str(there)) if os.path.isfile(there) else record
        return record


def likely_moves(records: Sequence[Record], folders: Iterable[Path]) -> dict[Move, Record]:
    """Moves into one of `folders`, each with a lost picture for which it leads to some file."""
    lost = [each for each in records if not os.path.exists(each.path)]
    moves = (
        (Move(before, folder), probe)
        for folder in folders
        for probe in lost[:: max(len(lost) // PROBES, 1)]
        for before in reversed(Path(probe.path).parents)
    )
    return {move: found for move, probe in moves if (found := move.applied(probe)) != probe}


def followed(records: Sequence[Record], folders: Iterable[Path]) -> list[Record]:
    """With the new paths of pictures whose folder has moved, where a digest proves that."""
    for move, found in likely_moves([each for each in records if each.digest], folders).items():
        if _inspect((found.path, ())).is_of(found.digest):
            log.info("The pictures of %s are now in %s.", *move)
            return [move.applied(each) if each.digest else each for each in records]
    return list(records)
