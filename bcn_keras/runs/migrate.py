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
from bcn_keras.data.identity import identified
from bcn_keras.data.pixels import read_file
from bcn_keras.data.settings import DataSettings
from bcn_keras.data.sources import read_dataset
from bcn_keras.data.sources.corrections import files_in, read_corrections
from bcn_keras.errors import UserError
from bcn_keras.runs import pictures
from bcn_keras.runs.record import PICTURES, PREDICTIONS, RunRecord
from bcn_keras.runs.run import Run
from bcn_keras.runtime import load_tensorflow
from bcn_keras.spreadsheets import TEXT

STORES_PICTURES = 3  # The first format that does.


def own_pictures(run: Run, *hints: str | None) -> Dataset:
    """A run's table. `hints` are the user's flags that may say where its pictures are now."""
    if run.record.format_version >= STORES_PICTURES:
        return Dataset.from_records(pictures.read(run.folder, hints))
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
    """The files of corrections, where they are still there, give back the discards."""
    ancestry = list(_ancestry(run.record))
    flags = [record.flags["corrections"] for record in ancestry if record.flags.get("corrections")]
    decisions: dict[str, Record] = {}
    for file in (file for flag in reversed(flags) for file in files_in(flag)):
        if not file.is_file():
            log.warning("%s is gone, so what it discarded may come back as new.", file)
        with contextlib.suppress(UserError), in_silence():
            decisions |= {each.key: each for each in read_corrections([file], None, str)}
    may_be_corrected = flags or ancestry[-1].flags.get("add_to")
    records = [
        each._replace(
            group=each.group and f"#{int(each.group):09d}",  # Numbers, which new data may reuse.
            labelled_by="review"
            if each.key in decisions
            else "old run"
            if may_be_corrected
            else "data",
        )
        for each in identified(pictures.read(run.folder, hints))
    ]
    known = {each.key for each in records}
    return records + [
        x for x in decisions.values() if x.digest and not x.label and x.key not in known
    ]


def _ancestry(record: RunRecord) -> Iterator[RunRecord]:
    """The run and those that it started from, as far as their folders are there."""
    visited = set()
    with contextlib.suppress(UserError):
        yield record
        while (
            old := record.flags.get("add_to") or record.flags.get("init_from")
        ) and old not in visited:
            visited.add(old)
            yield (record := RunRecord.read(Path(old)))


def _tunes(record: RunRecord) -> bool:
    return bool(record.flags["epochs"] or record.flags.get("adapter_rank"))


def _held_out(run: Run) -> set[str]:
    """The training pictures that it set aside, where those are what it was scored on."""
    if run.metrics["split"] != "val" or any(
        run.record.flags.get(x) for x in ("add_to", "init_from")
    ):
        return set()
    file = run.folder / PREDICTIONS
    with file.open(newline="", encoding=TEXT["encoding"], errors=TEXT["errors"]) as rows:
        return {row["path"] for row in csv.DictReader(rows)}
