"""A picture is its contents. This tells which one a path leads to, and where one has moved."""

import contextlib
import os
from collections.abc import Iterable, Sequence
from pathlib import Path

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


def followed(records: Sequence[Record], folders: Iterable[Path]) -> list[Record]:
    """With the new paths of pictures whose whole folder has moved into one of `folders`.

    A digest proves the move. Where the records have none, every lost picture must be there.
    """
    lost = [each for each in records if not os.path.exists(each.path)]
    probes = lost[:: max(len(lost) // PROBES, 1)]
    for folder in folders:
        for probe in probes:
            for before in reversed(Path(probe.path).parents):
                if _proves_move(probe, before, folder, lost):
                    log.info("The pictures of %s are now in %s.", before, folder)
                    moved = {each.path: _moved(each.path, before, folder) for each in lost}
                    return [x._replace(path=moved.get(x.path) or x.path) for x in records]
    return list(records)


def _proves_move(probe: Record, before: Path, now: Path, lost: Sequence[Record]) -> bool:
    if not (path := _moved(probe.path, before, now)):
        return False
    if probe.digest:
        return _digest_or_problem(path)[0] == probe.digest
    return not any(x.digest for x in lost) and all(_moved(x.path, before, now) for x in lost)


def _moved(path: str, before: Path, now: Path) -> str | None:
    if (
        Path(path).is_relative_to(before)
        and (file := now / Path(path).relative_to(before)).is_file()
    ):
        return str(file)
    return None
