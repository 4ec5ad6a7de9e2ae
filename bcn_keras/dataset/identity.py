"""Identifies pictures by their image data, checks that they open, and follows moved folders."""

import dataclasses
import itertools
import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from bcn_keras.common.console import caveat, log, showing_progress, some
from bcn_keras.common.errors import UserError
from bcn_keras.common.parallel import for_each_file
from bcn_keras.common.shards import file_of
from bcn_keras.dataset.inspection import ListedPicture, inspect_all
from bcn_keras.dataset.table import Dataset, Record
from bcn_keras.images.depth import Extent
from bcn_keras.images.encoding import Encoding

LOST_PICTURES_TRIED = 5  # One is too few, since it may have been deleted and not moved.


def identified(records: Sequence[Record], job_size: int = 0) -> list[Record]:
    """Fills in each record's digests, without decoding its picture.

    A record gets a `problem` instead if its path leads to no file, or to another picture.
    `job_size` is as for `inspect_all`.
    """
    pictures = [ListedPicture(record.path, (), record.digest) for record in records]
    inspections = inspect_all(pictures, decodes=False, job_size=job_size)
    return [
        record._replace(
            digest=found.digest, problem=found.problem, file_digests=tuple(found.file_digests)
        )
        for found, record in zip(inspections, records, strict=True)
    ]


def with_digests(listed: Sequence[Record], job_size: int = 0) -> list[Record]:
    """Identifies the records that have neither a digest nor a problem, and keeps the others.

    So a picture that its list has ruled out, such as an empty frame, stays ruled out.
    """

    def is_settled(record: Record) -> bool:
        return bool(record.problem or record.digest)

    found = iter(identified([record for record in listed if not is_settled(record)], job_size))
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
    """Decodes each labelled picture once, and fills in what its `Inspection` says."""
    columns = {
        name: getattr(dataset, name).copy()
        for name in ("digests", "file_digests", "problems", "extents", "encodings")
    }
    rows = np.flatnonzero(dataset.labels >= 0)
    pictures = list(
        map(ListedPicture, dataset.paths[rows], dataset.boxes[rows], dataset.digests[rows])
    )
    for found, row in zip(inspect_all(pictures, decodes=True), rows, strict=True):
        columns["digests"][row] = found.digest
        columns["file_digests"][row] = tuple(found.file_digests)
        columns["problems"][row] = found.problem
        columns["extents"][row] = Extent(*found.extent) if found.extent else None
        columns["encodings"][row] = Encoding(*found.encoding) if found.encoding else None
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


def vanished(pictures: Dataset) -> np.ndarray:
    """Returns a mask of the checked pictures whose files no longer hold them."""
    with showing_progress(False):
        return inspect_pictures(pictures).problems != ""


def existing(records: Sequence[Record]) -> list[Record]:
    """Returns the records whose files exist."""
    exist = for_each_file(os.path.exists, [file_of(record.path) for record in records])
    return list(itertools.compress(records, exist))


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
    existing_paths = {record.path for record in existing(records)}
    lost = [record for record in records if record.path not in existing_paths]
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
        [found] = identified([sample])
        if not found.problem:
            log.info("The pictures of %s are now in %s.", move.before, move.now)
            moved = iter(for_each_file(move.applied, with_digest))
            return [next(moved) if record.digest else record for record in records]
    return list(records)
