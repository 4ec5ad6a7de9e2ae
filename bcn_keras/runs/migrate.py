"""From a run of any format to what the newest stores. The run's folder is never changed.

Formats 1 and 2 knew a picture by its path. They stored a table only after `--add_to` or
`--corrections`, and then without digests, discards or who gave each label.
"""

import contextlib
import csv
import dataclasses
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from bcn_keras.console import caveat, in_silence, log
from bcn_keras.data.boxes import box_text
from bcn_keras.data.dataset import Dataset, Record, digest_of
from bcn_keras.data.identity import Move, followed, identified, likely_moves
from bcn_keras.data.pixels import read_file
from bcn_keras.data.settings import DataSettings
from bcn_keras.data.sources import read_dataset, unpacked
from bcn_keras.data.sources.corrections import files_in, read_corrections
from bcn_keras.errors import UserError
from bcn_keras.runs import pictures
from bcn_keras.runs.record import PICTURES, PREDICTIONS, RECORD, RunRecord
from bcn_keras.runs.run import Run
from bcn_keras.runtime import load_tensorflow
from bcn_keras.spreadsheets import TEXT

STORES_PICTURES = 3  # The first format that does.


def own_pictures(run: Run, *hints: str | None) -> Dataset:
    """A run's table. `hints` are the user's flags that may say where its pictures are now."""
    if run.record.format_version >= STORES_PICTURES:
        records = unpacked(pictures.read(run.folder))
        return Dataset.from_records(followed(records, _places(run, hints)))
    is_listed = (run.folder / PICTURES).exists()
    records = _from_list(run, hints) if is_listed else _from_data(run, hints)
    is_tuned = any(map(_tunes, _ancestry(run.record)))
    held_out = _held_out(run)
    return Dataset.from_records(
        each._replace(seen_by="backbone" if is_tuned else "head")
        if each.split == "train" and each.label and each.path not in held_out
        else each
        for each in records
    )


def comparable(record: RunRecord, stored: RunRecord | None, table: Dataset) -> RunRecord:
    """A new job's record, with its fingerprint as the `stored` job would have computed it."""
    if stored is None or stored.format_version >= STORES_PICTURES:
        return record
    return dataclasses.replace(record, data_fingerprint=_old_fingerprint(table))


def _old_fingerprint(table: Dataset) -> str:
    """A box's digest was that of its file's contents and its numbers together."""
    digests = table.digests.copy()
    for row in np.flatnonzero(table.is_usable & table.boxes.astype(bool)):
        digests[row] = digest_of(read_file(table.paths[row]) + box_text(table.boxes[row]).encode())
    boxes = np.fromiter([()] * len(table), object, len(table))
    return dataclasses.replace(table, digests=digests, boxes=boxes).fingerprint()


def _from_data(run: Run, hints: Sequence[str | None]) -> list[Record]:
    """Its `--data` read again, or the same pictures elsewhere. The fingerprint proves which."""
    load_tensorflow()
    from bcn_keras.data.checking import sort_out

    settings, as_it_is = DataSettings.of_run(run.record.flags), []
    # Folders named test/ in a table's paths were trained on, unless a column said otherwise.
    is_tested = run.metrics["split"] == "test"
    for data in dict.fromkeys([settings.data, *filter(None, hints)]):
        with contextlib.suppress(UserError), in_silence():
            table = sort_out(read_dataset(dataclasses.replace(settings, data=data)))
            undivided = dataclasses.replace(table, splits=np.full_like(table.splits, "train"))
            for reading in (table, undivided):
                if _old_fingerprint(reading) == run.record.data_fingerprint:
                    return reading.records()
            if data == settings.data:
                as_it_is = (table if is_tested else undivided).records()
    caveat(
        f"The run in {run.folder} keeps no list of its pictures, and its --data={settings.data} "
        f"{'has changed' if as_it_is else 'is gone'}. So some that it trained on may pass for new."
    )
    return as_it_is


def _from_list(run: Run, hints: Sequence[str | None]) -> list[Record]:
    """Its files of corrections, where they are still there, give back the discards."""
    ancestry = list(_ancestry(run.record))
    flags = [record.flags["corrections"] for record in ancestry if record.flags.get("corrections")]
    decisions = [each for flag in reversed(flags) for each in _decisions(flag)]
    listed = [  # Its groups are numbers, which new data may use for others.
        each._replace(group=each.group and f"#{int(each.group):09d}")
        for each in pictures.read(run.folder)
    ]
    for move in likely_moves(listed, _places(run, hints)):
        if _is_its_data(run, listed, move):
            listed, decisions = list(map(move.applied, listed)), list(map(move.applied, decisions))
            break

    decided = {each.key: each for each in identified(decisions) if each.digest}
    records = identified(listed)
    if flags or ancestry[-1].flags.get("add_to"):
        records = [
            x._replace(labelled_by="review" if x.key in decided else "old run") for x in records
        ]
    discarded = {key for key, each in decided.items() if not each.label} - {x.key for x in records}
    return records + [decided[key] for key in discarded]


def _decisions(flag: str) -> list[Record]:
    decisions = []
    for file in files_in(flag):
        try:
            with in_silence():
                decisions += read_corrections([file], None, str)
        except UserError:
            log.warning("%s cannot be read, so what it discarded may come back as new.", file)
    return decisions


def _is_its_data(run: Run, listed: list[Record], move: Move) -> bool:
    table = Dataset.from_records(listed)  # In the old paths' order, as the fingerprint was.
    found = identified(list(map(move.applied, table.records())))
    paths, digests = np.array([(each.path, each.digest) for each in found], object).T
    table = dataclasses.replace(table, paths=paths, digests=digests)
    return all(digests) and _old_fingerprint(table) == run.record.data_fingerprint


def _places(run: Run, hints: Sequence[str | None]) -> list[Path]:
    """Where its pictures may have moved to."""
    named = [Path(hint).expanduser().absolute() for hint in hints if hint]
    return [*(x if x.is_dir() else x.parent for x in named), *run.folder.parents, Path.cwd()]


def _ancestry(record: RunRecord) -> Iterator[RunRecord]:
    """The run and those that it started from, as far as their folders are there."""
    yield record
    visited = set()
    while (old := _origin(record)) and old not in visited and Path(old, RECORD).is_file():
        visited.add(old)
        yield (record := RunRecord.read(Path(old)))


def _origin(record: RunRecord) -> str | None:
    return record.flags.get("add_to") or record.flags.get("init_from")


def _tunes(record: RunRecord) -> bool:
    return bool(record.flags["epochs"] or record.flags.get("adapter_rank"))


def _held_out(run: Run) -> set[str]:
    """The training pictures that it set aside, where those are what it was scored on."""
    if run.metrics["split"] != "val" or _origin(run.record):
        return set()
    file = run.folder / PREDICTIONS
    with file.open(newline="", encoding=TEXT["encoding"], errors=TEXT["errors"]) as rows:
        return {row["path"] for row in csv.DictReader(rows)}
