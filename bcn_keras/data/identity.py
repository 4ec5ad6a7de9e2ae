"""A picture is its contents. This tells which one a path leads to, and where one has moved."""

import contextlib
import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from bcn_keras.console import log, progress
from bcn_keras.data.dataset import Record, digest_of
from bcn_keras.data.known_good import KnownGood, stamp
from bcn_keras.data.pixels import UnreadableError, read_file
from bcn_keras.files import cache_folder
from bcn_keras.hardware import in_parallel

REPLACED = "the file holds another picture now"
PROBES = 5  # Lost pictures to look for. Some may have been deleted, and not moved.


def identified(records: Sequence[Record]) -> list[Record]:
    """Each with its `digest`, or a `problem` if its path leads to no file or to other contents."""
    with contextlib.closing(KnownGood(cache_folder("pictures"))) as known:
        recalled = {path: known.recall(stamp(path)) for path in {each.path for each in records}}
    found = {path: (each[0], "") for path, each in recalled.items() if each}
    new = [path for path in recalled if path not in found]
    digests = progress("Identifying", len(new), iterable=in_parallel(_digest_or_problem, new))
    found.update(zip(new, digests, strict=True))
    return [
        each._replace(
            digest=each.digest or digest,
            problem=problem or (REPLACED if each.digest not in ("", digest) else ""),
        )
        for each in records
        for digest, problem in [found[each.path]]
    ]


def _digest_or_problem(path: str) -> tuple[str, str]:
    try:
        return digest_of(read_file(path)), ""
    except UnreadableError as error:
        return "", str(error)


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
        if _digest_or_problem(found.path)[0] == found.digest:
            log.info("The pictures of %s are now in %s.", *move)
            return [move.applied(each) if each.digest else each for each in records]
    return list(records)
