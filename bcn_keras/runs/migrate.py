"""Readers that open a stored run of any format as one of the newest. Its folder is never changed.

Formats 1 and 2 knew a picture by its path. They stored a table only after `--add_to` or
`--corrections`, and then without digests, discards or who gave each label. Format 3 knew a picture
by the hash of its whole file. Where that file is not at hand, the old digest stays in the table,
until `identity.with_current_digests` meets the picture again.
"""

import contextlib
import csv
import dataclasses
import itertools
import json
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from bcn_keras.common.batches import Arrays
from bcn_keras.common.console import caveat, in_silence, log, some
from bcn_keras.common.errors import UserError, first_line
from bcn_keras.common.options import Flags
from bcn_keras.common.spreadsheets import TEXT
from bcn_keras.dataset.identity import (
    Move,
    current_digests,
    identified,
    inspect_pictures,
    likely_moves,
    with_current_digests,
    with_moved_paths,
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
from bcn_keras.readers.class_lists import read_unchecked_renames
from bcn_keras.readers.corrections import correction_files, read_corrections
from bcn_keras.readers.layouts import packed
from bcn_keras.readers.options import DataOptions
from bcn_keras.readers.reading import with_unpacked_paths
from bcn_keras.readers.rereading import possible_readings
from bcn_keras.readers.walk import is_picture_name
from bcn_keras.runs.record import (
    FORMAT_VERSION,
    METRICS,
    NEAR_DUPLICATES,
    NOVELTY,
    PICTURES,
    PREDICTIONS,
    RECORD,
    TRADE_OFF,
    RunRecord,
    read_arrays,
    read_pictures,
)

# Each of these is the first format of which its name is true.
STORES_PICTURES = 3
IGNORES_METADATA = 4
KEEPS_EACH_RENAME = 4
HAS_TYPICAL_HOLD_OUT = 4
CHOOSES_RESAMPLING = 4

# The values that describe a run from before these flags and figures existed.
EARLIER_FLAGS = {
    "second_backbone": None,
    "add_to": None,
    "corrections": None,
    "framing": "crop",
    "boxes": False,
    "adapter_rank": 0,
    "rare_views": False,
    "rand_augment": 0,
    "random_erasing": 0.0,
    "shrink_to": None,
    "cutmix": 0.0,
    "resampling": "bilinear",
    "min_recall": None,
    "schedule": "cosine",
    "imbalance_order": "size",
}
EARLIER_METRICS: dict[str, Any] = {
    "parent_precision": None,
    "unknown_novel": None,
    "more_labels": None,
    "top1_with_seen": None,
    "target_precision": None,
    "provable": [],
    "min_recall": [],
    "against": None,
    "places": None,
    "left_out": {},
    "unscored_classes": 0,
    "unknown_classes": {},
}


def read_record(folder: Path, flag: str = "workdir") -> RunRecord:
    """Reads a run's `run.json`, and fills in what its format lacks.

    Args:
        folder: The run folder.
        flag: The flag that named the folder, for a message.

    Raises:
        UserError: If the file is missing or damaged, or of a newer format.
    """
    if not (folder / RECORD).is_file():
        raise UserError(f"{folder} is not a run folder: it has no {RECORD}. Check --{flag}.")
    try:
        stored = _read_json(folder / RECORD)
        version = int(stored["format_version"])
        if version <= FORMAT_VERSION:
            return _upgraded_record(stored, version)
    except (KeyError, TypeError, ValueError) as error:
        raise UserError(f"{folder / RECORD} is damaged: {first_line(error)}.") from None
    raise UserError(
        f"{folder} has run-folder format {version}, and this bcn_keras reads up to "
        f"{FORMAT_VERSION}. Upgrade to a newer bcn_keras."
    )


def _upgraded_record(stored: dict[str, Any], version: int) -> RunRecord:
    """Completes the contents of a `run.json` in place, and returns them as a record."""
    for name in ("request", "flags"):
        stored[name] = EARLIER_FLAGS | stored[name]
    for doubt in stored.get("doubted_labels", ()):
        doubt.setdefault("digest", doubt["path"])
    if version < KEEPS_EACH_RENAME:
        stored["renames"] = _recovered_renames(stored)
    field_names = {field.name for field in dataclasses.fields(RunRecord)}
    return RunRecord(**{name: value for name, value in stored.items() if name in field_names})


def _recovered_renames(stored: dict[str, Any]) -> list[dict[str, str]]:
    """Returns the renames of a run of format 3 or older, as one step at most.

    Format 3 forgot each old name that had passed to another class. The `--rename` files of the run,
    and of those that it added to, still tell, as far as they can be read.
    """
    run_flags = stored["flags"]
    from_files: dict[str, str] = {}
    with contextlib.suppress(UserError, OSError, KeyError, ValueError):
        # Not through `read_record`, which would start this search again for each ancestor.
        for flags in _ancestry(run_flags, lambda folder: _read_json(folder / RECORD)["flags"]):
            if flags.get("rename"):
                from_files = (
                    read_unchecked_renames(flags["rename"], stored["class_names"]) | from_files
                )
            if not flags.get("add_to"):  # Under `--init_from`, no renames are inherited.
                break
    forgotten = {
        old: new for old, new in from_files.items() if {old, new} <= set(stored["class_names"])
    }
    remembered = stored.get("renamed", {})
    return [forgotten | remembered] if forgotten or remembered else []


def read_metrics(folder: Path) -> dict[str, Any]:
    """Reads a run's `metrics.json`, and adds the figures that its format lacks."""
    metrics = _read_json(folder / METRICS)
    return metrics | {name: value for name, value in EARLIER_METRICS.items() if name not in metrics}


def read_trade_off(folder: Path) -> TradeOff | None:
    """Reads a run's held-out answers, or returns `None` if it has kept none.

    Where a run has not kept their units, each picture counts as one.
    """
    file = folder / TRADE_OFF
    if not file.exists():
        return None

    def with_units(arrays: Arrays) -> Arrays:
        return {"units": np.arange(len(arrays["weights"]))} | arrays

    return read_arrays(file, TradeOff, with_units)


def read_novelty(folder: Path) -> Novelty:
    """Reads a run's test of novelty.

    An older run lacks the test of what lies outside its pictures' plane, and finds nothing there.
    """

    def with_plane(arrays: Arrays) -> Arrays:
        no_plane = {
            "axes": np.zeros_like(arrays["centre"][:, None]),
            "outside_from": np.array(np.inf),
        }
        return no_plane | arrays

    return read_arrays(folder / NOVELTY, Novelty, with_plane)


def with_thresholds(record: RunRecord, trade_off: TradeOff | None) -> RunRecord:
    """Returns the record with confidence thresholds by today's rule, whichever fitted its own."""
    precision = record.flags["target_precision"]
    if trade_off:
        thresholds = trade_off.thresholds(precision)
    else:
        # Format 1 kept no held-out answers, so each calibrated score must vouch for itself.
        has_threshold = record.unsure_below < 1 and record.calibrated_on
        stored_threshold = record.unsure_below if has_threshold else NEVER
        threshold = max(stored_threshold, precision)
        thresholds = Thresholds(
            unsure_below=threshold, parent_from=threshold, novel_parent_from=threshold
        )
    return dataclasses.replace(record, **thresholds._asdict())


def read_dataset_of(folder: Path, hints: Sequence[str | None] = ()) -> Dataset:
    """Returns a run's table of pictures, which for formats 1 and 2 it rebuilds.

    Args:
        folder: The run folder.
        hints: The values of the user's flags that may say where the pictures have moved to.
    """
    record = read_record(folder)
    if record.format_version < STORES_PICTURES:
        return Dataset.from_records(_rebuild_pictures(folder, record, hints))
    search_folders = _search_folders(folder, hints)
    pictures = with_moved_paths(with_unpacked_paths(read_pictures(folder)), search_folders)
    if record.format_version < IGNORES_METADATA:
        pictures = _upgrade_pictures_of_format_3(pictures, folder, search_folders)
    return Dataset.from_records(pictures)


def comparable_record(record: RunRecord, stored: RunRecord, table: Dataset) -> RunRecord:
    """Returns a new job's record in a form that can be compared with that of the `stored` job.

    Its fingerprints of the `table` are those that the stored job's release would have computed.
    """
    if stored.format_version >= IGNORES_METADATA:
        return record
    if stored.format_version < STORES_PICTURES:
        return dataclasses.replace(record, data_fingerprint=_fingerprint_of_format_2(table))
    table = as_known_to(stored, table)
    record = dataclasses.replace(record, data_fingerprint=table.fingerprint())
    if record.decisions_fingerprint:
        record = dataclasses.replace(record, decisions_fingerprint=table.decisions_fingerprint())
    return record


def as_known_to(stored: RunRecord, pictures: Dataset) -> Dataset:
    """Returns checked pictures with the digests that the `stored` job's release would give them."""
    if stored.format_version >= IGNORES_METADATA:
        return pictures
    return _with_file_digests(pictures)


def has_begun_in_older_format(folder: Path) -> bool:
    """Returns whether a folder holds a job of format 3 or older.

    Its checkpoints go by `hold_out_of_format_3`, and by all the epochs of any adapters.
    """
    if not (folder / RECORD).is_file():
        return False
    return read_record(folder).format_version < HAS_TYPICAL_HOLD_OUT


def hold_out_of_format_3(
    train: Dataset, vectors: np.ndarray | None, fraction: float, seed: int
) -> np.ndarray:
    """Returns a mask of the pictures that a job of format 3 or older has held out.

    Such a job has trained on all the others, so it must keep this hold-out when it resumes.
    """
    return Splits.of(train, vectors, clusters=10).hold_out(fraction, seed)


def audit_order_of_format_3(pictures: Sequence[Record]) -> list[Record]:
    """Sorts identified pictures as the audits of format 3 drew them: by their whole files."""

    def sort_key(picture: Record) -> str:
        if picture.file_digests:
            picture = picture._replace(digest=picture.file_digests[0])
        return digest_of(picture.key.encode())

    return sorted(pictures, key=sort_key)


def _read_json(file: Path) -> dict[str, Any]:
    return json.loads(file.read_text(encoding="utf-8"))


def _search_folders(folder: Path, hints: Sequence[str | None]) -> list[Path]:
    """Returns the folders to which the pictures of the run in `folder` may have moved."""
    hinted_paths = [Path(hint).expanduser().absolute() for hint in hints if hint]
    hinted_folders = [path if path.is_dir() else path.parent for path in hinted_paths]
    return [*hinted_folders, *folder.parents, Path.cwd()]


def _ancestry(flags: Flags, read_flags: Callable[[Path], Flags]) -> Iterator[Flags]:
    """Yields a run's flags, then those of the run that it started from, and so on.

    It ends at a folder that is gone, or that it has already visited.

    Args:
        flags: The flags of the newest run.
        read_flags: Reads the flags of the run in a folder.
    """
    visited = set()
    while True:
        yield flags
        origin = _origin(flags)
        if not origin or origin in visited or not Path(origin, RECORD).is_file():
            return
        visited.add(origin)
        flags = read_flags(Path(origin))


def _upgraded_flags(folder: Path) -> Flags:
    """Reads a run's flags, with any that its format lacks."""
    return read_record(folder).flags


def _origin(flags: Flags) -> str | None:
    """Returns the folder of the run that a job with these flags started from, if any."""
    return flags["add_to"] or flags["init_from"]


def _with_file_digests(pictures: Dataset) -> Dataset:
    """Returns checked pictures with the hashes of their whole files as their digests."""
    digests = pictures.digests.copy()
    for row, file_digests in enumerate(pictures.file_digests):
        if file_digests:
            digests[row] = file_digests[0]
    return dataclasses.replace(pictures, digests=digests)


def _upgrade_pictures_of_format_3(
    pictures: list[Record], folder: Path, search_folders: list[Path]
) -> list[Record]:
    """Returns the stored pictures of a run of format 3 with today's paths, digests and fields."""
    index_file = folder / NEAR_DUPLICATES
    index = read_arrays(index_file, NearDuplicateIndex) if index_file.exists() else None
    pictures = _followed_by_thumbnails(pictures, search_folders, index)
    pictures = _with_picture_digests(pictures, folder, index)
    # That format did not keep which corrected pictures its data had listed too.
    return [picture._replace(is_picked=picture.labelled_by == "review") for picture in pictures]


def _followed_by_thumbnails(
    stored: list[Record], search_folders: list[Path], index: NearDuplicateIndex | None
) -> list[Record]:
    """Returns the pictures with their new paths, if a thumbnail proves that their folder has moved.

    No hash of a whole file can prove that once the files have new EXIF.
    """
    trained = [picture for picture in stored if picture.label and picture.split == "train"]
    for move, found in likely_moves(trained, search_folders).items():
        if index:
            [is_same] = index.shows([found.key], Dataset.from_records([found._replace(digest="")]))
            if is_same:
                return list(map(move.applied, stored))
    return stored


def _with_picture_digests(
    stored: list[Record], folder: Path, index: NearDuplicateIndex | None
) -> list[Record]:
    """Replaces the hashes of whole files, wherever a file proves to hold the same picture."""
    files = identified([picture._replace(digest="") for picture in stored])
    changed = [
        (picture, file)
        for picture, file in zip(stored, files, strict=True)
        if _has_changed(picture, file)
    ]
    if changed and index:  # A tool may have rewritten their EXIF, which no hash can see through.
        changed.sort(key=lambda pair: pair[1])  # By the files, as a table orders its rows.
        stored_keys = [picture.key for picture, _ in changed]
        is_same = index.shows(stored_keys, Dataset.from_records(file for _, file in changed))
        for picture, file in itertools.compress(changed, is_same):
            files.append(file._replace(file_digests=(picture.digest,)))
    _warn_of_lost_decisions([picture for picture, _ in changed], files, folder)

    # Of several files that hold one picture, the first counts.
    file_digests = {file.digest: file.file_digests for file in reversed(files)}
    return [
        picture._replace(file_digests=file_digests.get(picture.digest, ()))
        for picture in with_current_digests(stored, files)
    ]


def _has_changed(stored: Record, file: Record) -> bool:
    """Returns whether a stored picture's file can be read, and has no digest that matches."""
    if not (stored.digest and file.digest):
        return False
    return stored.digest not in (file.digest, *file.file_digests)


def _warn_of_lost_decisions(changed: list[Record], files: list[Record], folder: Path) -> None:
    """Warns of the reviewed pictures among `changed` that none of the `files` is known to hold."""
    known_digests = current_digests(files)
    lost = [
        picture.path
        for picture in changed
        if picture.labelled_by == "review" and picture.digest not in known_digests
    ]
    if lost:
        caveat(
            f"{len(lost):,} files have changed since they were corrected or discarded for "
            f"{folder}, which is too old to tell if only their metadata has. If so, decide on "
            f"them again: {some(lost)}."
        )


def _rebuild_pictures(folder: Path, record: RunRecord, hints: Sequence[str | None]) -> list[Record]:
    """Returns the pictures of a run of format 1 or 2, and marks those that it has learnt from."""
    if (folder / PICTURES).exists():
        pictures = _pictures_from_list(folder, record, hints)
    else:
        pictures = _pictures_from_data(folder, record, hints)
    ancestry = _ancestry(record.flags, _upgraded_flags)
    is_fine_tuned = any(flags["epochs"] or flags["adapter_rank"] for flags in ancestry)
    held_out = _held_out_paths(folder, record)

    def marked(picture: Record) -> Record:
        if picture.split == "train" and picture.label and picture.path not in held_out:
            return picture._replace(seen_by="backbone" if is_fine_tuned else "head")
        return picture

    return list(map(marked, pictures))


def _held_out_paths(folder: Path, record: RunRecord) -> set[str]:
    """Returns the training pictures that a run set aside, where those are what it was scored on."""
    if read_metrics(folder)["split"] != "val" or _origin(record.flags):
        return set()
    file = folder / PREDICTIONS
    with file.open(newline="", encoding=TEXT["encoding"], errors=TEXT["errors"]) as rows:
        return {row["path"] for row in csv.DictReader(rows)}


def _fingerprint_of_format_2(table: Dataset) -> str:
    """Returns a checked table's fingerprint as formats 1 and 2 computed it.

    There a box's digest was that of its file's contents and its numbers together.
    """
    digests = _with_file_digests(table).digests
    for row in np.flatnonzero(table.is_usable & table.boxes.astype(bool)):
        digests[row] = digest_of(read_file(table.paths[row]) + box_text(table.boxes[row]).encode())
    no_boxes = np.fromiter([()] * len(table), dtype=object, count=len(table))
    return dataclasses.replace(table, digests=digests, boxes=no_boxes).fingerprint()


def _pictures_from_data(
    folder: Path, record: RunRecord, hints: Sequence[str | None]
) -> list[Record]:
    """Reads the `--data` of a run that keeps no list, or the same pictures at one of the `hints`.

    The run's fingerprint proves which reading is right. If none is, this warns, and returns the
    reading of `--data` that has the most of the run's classes, if there is any.
    """
    options = DataOptions.of(record.flags)
    has_test_split = read_metrics(folder)["split"] == "test"
    closest: list[Record] = []
    most_classes_known = -1
    for data in dict.fromkeys([options.data, *filter(None, hints)]):
        for listed in _old_readings(dataclasses.replace(options, data=data), record.class_names):
            with in_silence():
                table = inspect_pictures(listed)
            # A test/ folder in a table's paths was trained on, unless a column said otherwise.
            undivided = dataclasses.replace(table, splits=np.full_like(table.splits, "train"))
            for reading in (table, undivided):
                if _fingerprint_of_format_2(reading) == record.data_fingerprint:
                    return reading.records()
            known_classes = [name for name in table.class_names if name in record.class_names]
            if data == options.data and len(known_classes) > most_classes_known:
                closest = table.records() if has_test_split else undivided.records()
                most_classes_known = len(known_classes)
    caveat(
        f"The run in {folder} keeps no list of its pictures, and its --data={options.data} "
        f"{'has changed' if closest else 'is gone'}. So some that it trained on may pass for new."
    )
    return closest


def _old_readings(options: DataOptions, classes: Sequence[str]) -> Iterator[Dataset]:
    """Yields today's readings of the data, and those that differ as an older release's did."""
    # COCO's boxes were not used, and its sequences were the only groups.
    without_boxes = dataclasses.replace(options, boxes=False)
    by_sequence = dataclasses.replace(without_boxes, group_column="seq_id")
    for variant in dict.fromkeys((options, without_boxes, by_sequence)):
        for _, table in possible_readings(variant, classes):
            yield table
            if table.groups.any():
                yield dataclasses.replace(table, groups=np.full_like(table.groups, ""))
    with contextlib.suppress(UserError):
        root = packed.unpacked_path(Path(options.data).absolute())
        pictures = _read_class_folders(root, classes)
        if pictures:
            yield Dataset.from_records(pictures)


def _read_class_folders(root: Path, classes: Sequence[str]) -> list[Record]:
    """Reads the folders of a run's `classes` by the rules of formats 1 and 2.

    Any folder could be a class, even a bin, and folders of the same name went by their paths.
    """
    pictures_by_folder = _find_pictures_by_folder(root)
    folder_names = {name for parts in pictures_by_folder for name in parts}
    split_of_folder = splits_among(folder_names - set(classes))
    pictures = []
    for parts, paths in pictures_by_folder.items():
        splits = [split_of_folder[name] for name in parts if name in split_of_folder]
        if split_of_folder and not splits:  # The data has splits, and this folder is in none.
            continue
        split = splits[0] if splits else "train"
        names = [class_name(name) for name in parts if name not in split_of_folder]
        label = _find_class_in_path(names, classes)
        if label:
            pictures += [Record(str(path), label, split) for path in paths]
    return pictures


def _find_pictures_by_folder(root: Path) -> dict[tuple[str, ...], list[Path]]:
    """Returns the pictures of each folder, by the parts of the folder's path below `root`.

    It follows links, unless they lead in a circle, and passes over all that is hidden.
    """
    pictures = {}
    for walked, subfolders, files in os.walk(root, followlinks=True):
        folder = Path(walked)
        target = folder.resolve()
        if any(target == parent.resolve() for parent in folder.parents):
            subfolders.clear()
            continue
        subfolders[:] = [name for name in subfolders if not name.startswith((".", "__MACOSX"))]
        names = [name for name in files if is_picture_name(name) and not name.startswith(".")]
        pictures[folder.relative_to(root).parts] = [folder / name for name in names]
    return pictures


def _find_class_in_path(names: list[str], classes: Sequence[str]) -> str | None:
    """Returns the class that some adjacent folder `names` spell: the deepest, then the longest."""
    for end in range(len(names), 0, -1):
        for start in range(end):
            candidate = "/".join(names[start:end])
            if candidate in classes:
                return candidate
    return None


def _pictures_from_list(
    folder: Path, record: RunRecord, hints: Sequence[str | None]
) -> list[Record]:
    """Reads the short list of pictures that a run of format 1 or 2 keeps, and completes it.

    The files of corrections of the run and of its ancestors, where they are still there, tell
    which labels a review gave, and give back the discards.
    """
    ancestry = list(_ancestry(record.flags, _upgraded_flags))
    corrections = [flags["corrections"] for flags in ancestry if flags["corrections"]]
    decisions = []
    for flag_value in reversed(corrections):  # From the oldest on, so that a later decision wins.
        decisions += _read_decisions(flag_value)

    listed = list(map(_with_marked_group, read_pictures(folder)))
    for move in likely_moves(listed, _search_folders(folder, hints)):
        if _move_restores_data(record, listed, move):
            listed = list(map(move.applied, listed))
            decisions = list(map(move.applied, decisions))
            break

    decided = {decision.key: decision for decision in identified(decisions) if decision.digest}
    pictures = identified(listed)
    # A run whose folder is gone may have had corrections too.
    has_lost_ancestor = ancestry[-1]["add_to"]
    if corrections or has_lost_ancestor:
        pictures = [
            picture._replace(labelled_by="review" if picture.key in decided else "old run")
            for picture in pictures
        ]
    discarded = {key for key, decision in decided.items() if not decision.label}
    listed_keys = {picture.key for picture in pictures}
    return pictures + [decided[key] for key in discarded - listed_keys]


def _with_marked_group(picture: Record) -> Record:
    """Marks an old list's group, which is a bare number that new data may use for another."""
    if not picture.group:
        return picture
    return picture._replace(group=f"#{int(picture.group):09d}")


def _read_decisions(corrections: str) -> list[Record]:
    """Reads the files that a value of `--corrections` names, and warns of any that it cannot."""
    decisions = []
    for file in correction_files(corrections):
        try:
            with in_silence():
                decisions += read_corrections([file], None, Vocabulary(()))
        except UserError:
            log.warning("%s cannot be read, so what it discarded may come back as new.", file)
    return decisions


def _move_restores_data(record: RunRecord, listed: list[Record], move: Move) -> bool:
    """Returns whether the files that `move` leads to have the fingerprint of the run's data."""
    table = Dataset.from_records(listed)  # In the old paths' order, as the fingerprint was.
    moved = identified(list(map(move.applied, table.records())))
    if not all(picture.digest for picture in moved):
        return False
    paths = np.array([picture.path for picture in moved], dtype=object)
    digests = np.array([picture.file_digests[0] for picture in moved], dtype=object)
    table = dataclasses.replace(table, paths=paths, digests=digests)
    return _fingerprint_of_format_2(table) == record.data_fingerprint
