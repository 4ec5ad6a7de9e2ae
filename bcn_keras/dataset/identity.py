"""Identifies pictures by their image data, checks that they open, and follows moved folders."""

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

PICTURES_PER_CACHE_WRITE = 512
LOST_PICTURES_TRIED = 5  # One is too few, since it may have been deleted and not moved.


class Inspection(NamedTuple):
    """A file's digest and what decoding it showed, or what is wrong with it.

    The cache stores the fields in this order.

    Attributes:
        digest: The picture's digest, in which metadata plays no part.
        is_decoded: Whether the picture was decoded, and not only hashed.
        extent: The fields of its samples' `Extent`, if it has one.
        problem: Why it cannot be used. It is empty for a good picture.
        file_digests: The digests that runs of older formats know it by.
    """

    digest: str = ""
    is_decoded: bool = False
    extent: Sequence[Any] | None = None
    problem: str = ""
    file_digests: Sequence[str] = ()

    def is_of(self, digest: str) -> bool:
        """Returns whether this is the picture that some run, of any format, knows by `digest`."""
        return digest == self.digest or digest in self.file_digests


class _ListedPicture(NamedTuple):
    """A picture to inspect, with the digest that it should have. That is empty if any will do."""

    path: str
    box: Box
    expected_digest: str


def identified(records: Sequence[Record]) -> list[Record]:
    """Fills in each record's digests, without decoding its picture.

    A record gets a `problem` instead if its path leads to no file, or to another picture.
    """
    pictures = [_ListedPicture(record.path, (), record.digest) for record in records]
    return [
        record._replace(
            digest=found.digest, problem=found.problem, file_digests=tuple(found.file_digests)
        )
        for found, record in zip(_inspect_all(pictures, decodes=False), records, strict=True)
    ]


def with_digests(listed: Sequence[Record]) -> list[Record]:
    """Identifies the records that have neither a digest nor a problem, and keeps the others.

    So a picture that its list has ruled out, such as an empty frame, stays ruled out.
    """

    def is_settled(record: Record) -> bool:
        return bool(record.problem or record.digest)

    found = iter(identified([record for record in listed if not is_settled(record)]))
    return [record if is_settled(record) else next(found) for record in listed]


def current_digests(pictures: Iterable[Record]) -> dict[str, str]:
    """Maps the file digests of identified pictures, which older runs store, to their digests."""
    return {old: picture.digest for picture in pictures for old in picture.file_digests}


def with_current_digests(stored: Iterable[Record], pictures: Iterable[Record]) -> list[Record]:
    """Updates the digest of each `stored` record that knows one of `pictures` by a file digest.

    That finds a picture which is no longer where it was stored, but has turned up elsewhere.
    """
    digests = current_digests(pictures)
    return [record._replace(digest=digests.get(record.digest, record.digest)) for record in stored]


def table_with_current_digests(stored: Dataset, pictures: Iterable[Record]) -> Dataset:
    """Does what `with_current_digests` does, for a run's whole table."""
    current = current_digests(pictures)
    digests = np.array([current.get(digest, digest) for digest in stored.digests], object)
    return dataclasses.replace(stored, digests=digests)


def inspect_pictures(dataset: Dataset) -> Dataset:
    """Decodes each labelled picture once, and fills in its digests, problem and extent."""
    columns = {
        name: getattr(dataset, name).copy()
        for name in ("digests", "file_digests", "problems", "extents")
    }
    rows = np.flatnonzero(dataset.labels >= 0)
    pictures = list(
        map(_ListedPicture, dataset.paths[rows], dataset.boxes[rows], dataset.digests[rows])
    )
    for found, row in zip(_inspect_all(pictures, decodes=True), rows, strict=True):
        columns["digests"][row] = found.digest
        columns["file_digests"][row] = tuple(found.file_digests)
        columns["problems"][row] = found.problem
        columns["extents"][row] = Extent(*found.extent) if found.extent else None
    return dataclasses.replace(dataset, **columns)


def check_pictures(dataset: Dataset, strict: bool = False) -> Dataset:
    """Does what `inspect_pictures` does, and warns of the labelled pictures that cannot be read.

    Raises:
        UserError: If none of them can be read, or if any cannot and `strict` is set.
    """
    checked = inspect_pictures(dataset)
    labelled = checked.take(checked.labels >= 0)
    unreadable = labelled.take(~labelled.is_usable).records()
    problems = [f"{record.path} ({record.problem})" for record in unreadable]
    if problems:
        count = f"{len(problems):,} of {len(labelled):,} pictures"
        if strict or len(problems) == len(labelled):
            raise UserError(f"{count} cannot be read. Mend or remove them: {some(problems)}.")
        caveat(f"Skipping {count} that cannot be read: {some(problems, 20)}.")
    return checked


def _inspect_all(pictures: Sequence[_ListedPicture], decodes: bool) -> Iterator[Inspection]:
    """Yields each picture's inspection, with a problem if it has not the expected digest."""
    bar = progress("Checking" if decodes else "Identifying", len(pictures))
    with contextlib.closing(FileFacts()) as cache, bar:
        for start in range(0, len(pictures), PICTURES_PER_CACHE_WRITE):
            chunk = pictures[start : start + PICTURES_PER_CACHE_WRITE]
            inspections = _inspect_with_cache(chunk, cache, decodes)
            for path, box, expected_digest in chunk:
                found = inspections[path, box]
                if not expected_digest or found.is_of(expected_digest):
                    yield found
                else:
                    yield Inspection(expected_digest, problem=found.problem or REPLACED)
            bar.update(len(chunk))


def _inspect_with_cache(
    pictures: Sequence[_ListedPicture], cache: FileFacts, decodes: bool
) -> dict[tuple[str, Box], Inspection]:
    """Returns the inspections by (path, box). It opens only the files that the cache lacks.

    Only good pictures are cached, so a bad one is tried again the next time.
    """
    keys = {(path, box): stamp(path) + box_text(box).encode() for path, box, _ in pictures}
    inspections = {}
    missing = []
    for picture, key in keys.items():
        cached = Inspection(*(cache.recall(key) or ()))
        is_enough = cached.is_decoded if decodes else bool(cached.digest)
        if is_enough:
            inspections[picture] = cached
        else:
            missing.append(picture)
    inspect = functools.partial(_inspect, decodes=decodes)
    fresh = dict(zip(missing, in_parallel(inspect, missing), strict=True))
    cache.add({keys[picture]: found for picture, found in fresh.items() if not found.problem})
    return inspections | fresh


def _inspect(picture: tuple[str, Box], decodes: bool = False) -> Inspection:
    """Reads and hashes the file of a (path, box). If `decodes`, it checks that it decodes too."""
    path, box = picture
    try:
        contents = read_file(path)
        extent = decode(contents, box=box, min_side=1).extent if decodes else None
    except UnreadableError as error:
        return Inspection(problem=str(error))
    return Inspection(
        digest=picture_digest(contents),
        is_decoded=decodes,
        extent=extent,
        file_digests=file_digests(contents),
    )


class Move(NamedTuple):
    """A move of a folder's contents, from the folder `before` to the folder `now`."""

    before: Path
    now: Path

    def applied(self, record: Record) -> Record:
        """Returns the record with its new path, if the old file is gone and the new one exists."""
        path = Path(record.path)
        if not path.is_relative_to(self.before) or os.path.exists(path):
            return record
        new_path = self.now / path.relative_to(self.before)
        return record._replace(path=str(new_path)) if os.path.isfile(new_path) else record


def likely_moves(records: Sequence[Record], folders: Iterable[Path]) -> dict[Move, Record]:
    """Finds the moves into one of `folders` that lead some lost picture to a file.

    Returns:
        Each such move, with that picture's record at its new path. The caller must check that the
        file there holds the same picture.
    """
    lost = [record for record in records if not os.path.exists(record.path)]
    sample = lost[:: max(len(lost) // LOST_PICTURES_TRIED, 1)]
    moves = {}
    for folder in folders:
        for record in sample:
            for old_folder in reversed(Path(record.path).parents):
                move = Move(old_folder, folder)
                moved = move.applied(record)
                if moved != record:
                    moves[move] = moved
    return moves


def with_moved_paths(records: Sequence[Record], folders: Iterable[Path]) -> list[Record]:
    """Updates the paths of missing pictures whose folder has moved to one of `folders`.

    One picture's digest proves the move for all of them, and only the first such move is applied.
    """
    with_digest = [record for record in records if record.digest]
    for move, sample in likely_moves(with_digest, folders).items():
        whole_picture: Box = ()
        if _inspect((sample.path, whole_picture)).is_of(sample.digest):
            log.info("The pictures of %s are now in %s.", move.before, move.now)
            return [move.applied(record) if record.digest else record for record in records]
    return list(records)
