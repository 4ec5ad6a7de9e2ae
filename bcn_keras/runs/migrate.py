"""The door for stored runs: any format in, the newest out. A run's folder is never changed.

Formats 1 and 2 knew a picture by its path. They stored a table only after `--add_to` or
`--corrections`, and then without digests, discards or who gave each label. Format 3 knew a picture
by the hash of its whole file. Where that file is not at hand, the old digest stays in the table,
until `identity.recognised` meets the picture again.
"""

import contextlib
import csv
import dataclasses
import itertools
import json
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from bcn_keras.common.batches import Arrays
from bcn_keras.common.console import caveat, in_silence, log, some
from bcn_keras.common.errors import UserError, first_line
from bcn_keras.common.spreadsheets import TEXT
from bcn_keras.dataset.identity import (
    Move,
    current_digests,
    followed,
    identified,
    likely_moves,
    recognised,
    sort_out,
)
from bcn_keras.dataset.names import splits_among
from bcn_keras.dataset.near_duplicates import NearDuplicateIndex
from bcn_keras.dataset.renaming import Vocabulary
from bcn_keras.dataset.splits import Splits
from bcn_keras.dataset.table import Dataset, Record, class_name
from bcn_keras.images.boxes import box_text
from bcn_keras.images.decoding import read_file
from bcn_keras.images.digests import digest_of
from bcn_keras.inference.novelty import Novelty
from bcn_keras.inference.trade_off import NEVER, Thresholds, TradeOff
from bcn_keras.readers.class_lists import renames_in
from bcn_keras.readers.corrections import files_in, read_corrections
from bcn_keras.readers.layouts import packed
from bcn_keras.readers.options import DataOptions
from bcn_keras.readers.reading import unpacked
from bcn_keras.readers.rereading import each_reading
from bcn_keras.readers.walk import is_picture_name
from bcn_keras.runs.record import (
    FORMAT_VERSION,
    METRICS,
    NOVELTY,
    PICTURES,
    PREDICTIONS,
    RECORD,
    TRADE_OFF,
    TWINS,
    RunRecord,
    read_arrays,
    read_pictures,
)

# The first formats of which each is true.
STORES_PICTURES = 3
IGNORES_METADATA = KEEPS_EACH_RENAME = TYPICAL_HOLD_OUT = 4
# What a run did before it had these flags, and figures.
EARLIER_FLAGS = {
    **dict.fromkeys(("second_backbone", "add_to", "corrections")),
    **{"framing": "crop", "boxes": False, "adapter_rank": 0, "rare_views": False},
}
EARLIER_METRICS = {
    **dict.fromkeys(("parent_precision", "unknown_novel", "more_labels", "against", "places")),
    **{"left_out": {}, "unscored_classes": 0, "unknown_classes": {}},
}


def read_record(folder: Path, flag: str = "workdir") -> RunRecord:
    """`flag` is the one that named the folder."""
    if not (folder / RECORD).is_file():
        raise UserError(f"{folder} is not a run folder: it has no {RECORD}. Check --{flag}.")
    try:
        stored = json.loads((folder / RECORD).read_text(encoding="utf-8"))
        if (version := int(stored["format_version"])) <= FORMAT_VERSION:
            stored |= {name: EARLIER_FLAGS | stored[name] for name in ("request", "flags")}
            for doubt in stored.get("doubted_labels", ()):
                doubt.setdefault("digest", doubt["path"])
            if version < KEEPS_EACH_RENAME:
                stored["renames"] = _renames(stored)
            known = {field.name for field in dataclasses.fields(RunRecord)}
            return RunRecord(**{name: stored[name] for name in known & stored.keys()})
    except (KeyError, TypeError, ValueError) as error:
        raise UserError(f"{folder / RECORD} is damaged: {first_line(error)}.") from None
    raise UserError(
        f"{folder} has run-folder format {version}, and this bcn_keras reads up to "
        f"{FORMAT_VERSION}. Upgrade to a newer bcn_keras."
    )


def _renames(stored: dict[str, Any]) -> list[dict[str, str]]:
    """Format 3 forgot each old name that had passed to another class. Its files still tell."""
    remembered: dict[str, str] = stored.get("renamed", {})
    lost, flags, visited = dict[str, str](), stored["flags"], set()
    with contextlib.suppress(UserError, OSError, KeyError, ValueError):
        while True:
            if flags.get("rename"):
                lost = renames_in(flags["rename"], stored["class_names"]) | lost
            if not (origin := flags.get("add_to")) or origin in visited:
                break
            visited.add(origin)
            flags = json.loads(Path(origin, RECORD).read_text(encoding="utf-8"))["flags"]
    lost = {old: new for old, new in lost.items() if {old, new} <= {*stored["class_names"]}}
    return [lost | remembered] if lost or remembered else []


def read_metrics(folder: Path) -> dict[str, Any]:
    metrics = json.loads((folder / METRICS).read_text(encoding="utf-8"))
    return metrics | {name: value for name, value in EARLIER_METRICS.items() if name not in metrics}


def read_trade_off(folder: Path) -> TradeOff | None:
    """Where a run has not kept its units, each picture counts as one."""
    if not (file := folder / TRADE_OFF).exists():
        return None
    return read_arrays(file, TradeOff, lambda own: {"units": np.arange(len(own["weights"]))} | own)


def read_novelty(folder: Path) -> Novelty:
    """A run from before the test of what lies outside its pictures' plane finds nothing there."""

    def completed(arrays: Arrays) -> Arrays:
        no_plane = {
            "axes": np.zeros_like(arrays["centre"][:, None]),
            "outside_from": np.array(np.inf),
        }
        return no_plane | arrays

    return read_arrays(folder / NOVELTY, Novelty, completed)


def with_thresholds(record: RunRecord, trade_off: TradeOff | None) -> RunRecord:
    """By today's rule, whichever rule fitted the stored ones."""
    precision = record.flags["target_precision"]
    if trade_off:
        return dataclasses.replace(record, **trade_off.thresholds(precision)._asdict())
    # Format 1 kept no held-out answers, so each calibrated score must vouch for itself.
    lowest = record.unsure_below if record.unsure_below < 1 and record.calibrated_on else NEVER
    thresholds = Thresholds(*[max(lowest, precision)] * 3)
    return dataclasses.replace(record, **thresholds._asdict())


def read_dataset_of(folder: Path, hints: Sequence[str | None] = ()) -> Dataset:
    """A run's table. `hints` are the user's flags that may say where its pictures are now."""
    record = read_record(folder)
    if record.format_version >= STORES_PICTURES:
        places = _places(folder, hints)
        records = followed(unpacked(read_pictures(folder)), places)
        if record.format_version < IGNORES_METADATA:
            twins = (
                read_arrays(folder / TWINS, NearDuplicateIndex)
                if (folder / TWINS).exists()
                else None
            )
            records = _followed_by_looks(records, places, twins)
            records = _with_picture_digests(records, folder, twins)
            # It did not keep which corrected pictures its data had listed too.
            records = [x._replace(is_picked=x.labelled_by == "review") for x in records]
        return Dataset.from_records(records)
    records = (_from_list if (folder / PICTURES).exists() else _from_data)(folder, record, hints)
    is_tuned = any(x.flags["epochs"] or x.flags["adapter_rank"] for x in _ancestry(record))
    held_out = _held_out(folder, record)
    return Dataset.from_records(
        each._replace(seen_by="backbone" if is_tuned else "head")
        if each.split == "train" and each.label and each.path not in held_out
        else each
        for each in records
    )


def comparable(record: RunRecord, stored: RunRecord | None, table: Dataset) -> RunRecord:
    """Gives a new job's record the table's fingerprints that the `stored` job's release would."""
    if stored is None or stored.format_version >= IGNORES_METADATA:
        return record
    if stored.format_version < STORES_PICTURES:
        return dataclasses.replace(record, data_fingerprint=_old_fingerprint(table))
    table = as_known_to(stored, table)
    return dataclasses.replace(
        record,
        data_fingerprint=table.fingerprint(),
        decisions_fingerprint=record.decisions_fingerprint and table.decisions_fingerprint(),
    )


def as_known_to(stored: RunRecord | None, pictures: Dataset) -> Dataset:
    """Gives checked pictures the digests that the `stored` job's release would."""
    if stored is None or stored.format_version >= IGNORES_METADATA:
        return pictures
    return _with_file_digests(pictures)


def has_begun_in_older_format(folder: Path) -> bool:
    """Whether a folder holds a job whose checkpoints go by `hold_out_of_format_3`."""
    return (folder / RECORD).is_file() and read_record(folder).format_version < TYPICAL_HOLD_OUT


def hold_out_of_format_3(
    train: Dataset, vectors: np.ndarray | None, fraction: float, seed: int
) -> np.ndarray:
    """Masks what a job of that format has held out. It has trained on any other picture."""
    return Splits.of(train, vectors, clusters=10).hold_out(fraction, seed)


def audit_order_of_format_3(pictures: Sequence[Record]) -> list[Record]:
    """Sorts identified pictures as that format's audits drew them: by their whole files."""

    def place(picture: Record) -> str:
        old = picture._replace(digest=(*picture.file_digests, picture.digest)[0])
        return digest_of(old.key.encode())

    return sorted(pictures, key=place)


def _with_file_digests(pictures: Dataset) -> Dataset:
    digests = pictures.digests.copy()
    for row, old in enumerate(pictures.file_digests):
        if old:
            digests[row] = old[0]
    return dataclasses.replace(pictures, digests=digests)


def _followed_by_looks(
    stored: list[Record], places: list[Path], twins: NearDuplicateIndex | None
) -> list[Record]:
    """Finds a folder that has moved, where no hash can prove that since its files have new EXIF."""
    trained = [record for record in stored if record.label and record.split == "train"]
    for move, found in likely_moves(trained, places).items():
        if twins and twins.shows([found.key], Dataset.from_records([found._replace(digest="")]))[0]:
            return list(map(move.applied, stored))
    return stored


def _with_picture_digests(
    stored: list[Record], folder: Path, twins: NearDuplicateIndex | None
) -> list[Record]:
    """Replaces the hashes of whole files, wherever a file proves to hold the same picture."""
    files = identified([record._replace(digest="") for record in stored])
    changed = [
        (record, file)
        for record, file in zip(stored, files, strict=True)
        if record.digest and file.digest and record.digest not in (file.digest, *file.file_digests)
    ]
    if changed and twins:  # A tool may have rewritten their EXIF, which no hash can see through.
        changed.sort(key=lambda pair: pair[1])  # The order of a table.
        now = Dataset.from_records(file for _, file in changed)
        is_same = twins.shows([record.key for record, _ in changed], now)
        for record, file in itertools.compress(changed, is_same):
            files.append(file._replace(file_digests=(record.digest,)))

    digests = current_digests(files)
    undone = [x.path for x, _ in changed if x.labelled_by == "review" and x.digest not in digests]
    if undone:
        caveat(
            f"{len(undone):,} files have changed since they were corrected or discarded for "
            f"{folder}, which is too old to tell if only their metadata has. If so, decide on "
            f"them again: {some(undone)}."
        )
    by_digest = {file.digest: file.file_digests for file in reversed(files)}
    return [x._replace(file_digests=by_digest.get(x.digest, ())) for x in recognised(stored, files)]


def _old_fingerprint(table: Dataset) -> str:
    """A box's digest was that of its file's contents and its numbers together."""
    digests = _with_file_digests(table).digests
    for row in np.flatnonzero(table.is_usable & table.boxes.astype(bool)):
        digests[row] = digest_of(read_file(table.paths[row]) + box_text(table.boxes[row]).encode())
    boxes = np.fromiter([()] * len(table), object, len(table))
    return dataclasses.replace(table, digests=digests, boxes=boxes).fingerprint()


def _from_data(folder: Path, record: RunRecord, hints: Sequence[str | None]) -> list[Record]:
    """Its `--data` read again, or the same pictures elsewhere. The fingerprint proves which."""
    options, as_it_is, most_known = DataOptions.of(record.flags), [], -1
    # Folders named test/ in a table's paths were trained on, unless a column said otherwise.
    is_tested = read_metrics(folder)["split"] == "test"
    for data in dict.fromkeys([options.data, *filter(None, hints)]):
        for listed in _old_readings(dataclasses.replace(options, data=data), record.class_names):
            with in_silence():
                table = sort_out(listed)
            undivided = dataclasses.replace(table, splits=np.full_like(table.splits, "train"))
            for reading in (table, undivided):
                if _old_fingerprint(reading) == record.data_fingerprint:
                    return reading.records()
            known = sum(name in record.class_names for name in table.class_names)
            if data == options.data and known > most_known:
                as_it_is, most_known = (table if is_tested else undivided).records(), known
    caveat(
        f"The run in {folder} keeps no list of its pictures, and its --data={options.data} "
        f"{'has changed' if as_it_is else 'is gone'}. So some that it trained on may pass for new."
    )
    return as_it_is


def _old_readings(options: DataOptions, classes: Sequence[str]) -> Iterator[Dataset]:
    """Today's, and those that differ from it as the last release's did."""
    # COCO's boxes were not used, and its sequences were the only groups.
    whole = dataclasses.replace(options, boxes=False)
    for each in dict.fromkeys((options, whole, dataclasses.replace(whole, group_column="seq_id"))):
        for _, table in each_reading(each, classes):
            yield table
            if table.groups.any():
                yield dataclasses.replace(table, groups=np.full_like(table.groups, ""))
    with contextlib.suppress(UserError):
        if records := _in_class_folders(packed.opened(Path(options.data).absolute()), classes):
            yield Dataset.from_records(records)


def _in_class_folders(root: Path, classes: Sequence[str]) -> list[Record]:
    """Any folder could be a class, even a bin, and namesakes went by their paths."""
    pictures = {}
    for folder, inner, files in os.walk(root, followlinks=True):
        real = Path(folder).resolve()
        is_loop = any(real == each.resolve() for each in Path(folder).parents)
        inner[:] = [x for x in inner if not (is_loop or x.startswith((".", "__MACOSX")))]
        if not is_loop:
            names = (x for x in files if is_picture_name(x) and not x.startswith("."))
            pictures[Path(folder).relative_to(root).parts] = [Path(folder, x) for x in names]
    splits, records = splits_among({x for at in pictures for x in at} - {*classes}), list[Record]()
    for at, paths in pictures.items():
        split = next((splits[x] for x in at if x in splits), None if splits else "train")
        own = [class_name(x) for x in at if x not in splits]
        runs = ("/".join(own[i:end]) for end in range(len(own), 0, -1) for i in range(end))
        if split and (label := next((x for x in runs if x in classes), None)):
            records += (Record(str(path), label, split) for path in paths)
    return records


def _from_list(folder: Path, record: RunRecord, hints: Sequence[str | None]) -> list[Record]:
    """Its files of corrections, where they are still there, give back the discards."""
    ancestry = list(_ancestry(record))
    flags = [each.flags["corrections"] for each in ancestry if each.flags["corrections"]]
    decisions = [each for flag in reversed(flags) for each in _decisions(flag)]
    listed = [  # Its groups are numbers, which new data may use for others.
        each._replace(group=each.group and f"#{int(each.group):09d}")
        for each in read_pictures(folder)
    ]
    for move in likely_moves(listed, _places(folder, hints)):
        if _is_its_data(record, listed, move):
            listed = list(map(move.applied, listed))
            decisions = list(map(move.applied, decisions))
            break

    decided = {each.key: each for each in identified(decisions) if each.digest}
    records = identified(listed)
    if flags or ancestry[-1].flags["add_to"]:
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
                decisions += read_corrections([file], None, Vocabulary(()))
        except UserError:
            log.warning("%s cannot be read, so what it discarded may come back as new.", file)
    return decisions


def _is_its_data(record: RunRecord, listed: list[Record], move: Move) -> bool:
    table = Dataset.from_records(listed)  # In the old paths' order, as the fingerprint was.
    found = identified(list(map(move.applied, table.records())))
    if not all(each.digest for each in found):
        return False
    paths, digests = np.array([(each.path, each.file_digests[0]) for each in found], object).T
    table = dataclasses.replace(table, paths=paths, digests=digests)
    return _old_fingerprint(table) == record.data_fingerprint


def _places(folder: Path, hints: Sequence[str | None]) -> list[Path]:
    """Where its pictures may have moved to."""
    named = [Path(hint).expanduser().absolute() for hint in hints if hint]
    return [*(x if x.is_dir() else x.parent for x in named), *folder.parents, Path.cwd()]


def _ancestry(record: RunRecord) -> Iterator[RunRecord]:
    """The run and those that it started from, as far as their folders are there."""
    yield record
    visited = set()
    while (old := _origin(record)) and old not in visited and Path(old, RECORD).is_file():
        visited.add(old)
        yield (record := read_record(Path(old)))


def _origin(record: RunRecord) -> str | None:
    return record.flags["add_to"] or record.flags["init_from"]


def _held_out(folder: Path, record: RunRecord) -> set[str]:
    """The training pictures that it set aside, where those are what it was scored on."""
    if read_metrics(folder)["split"] != "val" or _origin(record):
        return set()
    file = folder / PREDICTIONS
    with file.open(newline="", encoding=TEXT["encoding"], errors=TEXT["errors"]) as rows:
        return {row["path"] for row in csv.DictReader(rows)}
