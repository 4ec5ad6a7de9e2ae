"""`--corrections`: what a person decided in the review, laid over the data."""

import os
from collections.abc import Callable, Iterator
from pathlib import Path

from bcn_keras.console import log, some
from bcn_keras.data.boxes import Box
from bcn_keras.data.index import Index, Record
from bcn_keras.data.sources.box_columns import find_box_columns
from bcn_keras.data.sources.names import speller
from bcn_keras.data.sources.paths import Locator, paths_in, picture_folder
from bcn_keras.data.sources.table import find_table, named_columns
from bcn_keras.errors import UserError
from bcn_keras.spreadsheets import as_read

COLUMNS: dict[str, str | None] = {"path": None, "label": None}
DISCARDED = ""  # In place of a label.

Key = tuple[str, Box]


def files_in(flag: str) -> list[Path]:
    return [Path(path).absolute() for path in paths_in(flag)]


def corrected(index: Index, flag: str, image_root: str | None) -> Index:
    """A picture that the data lacks joins the training split. A later file overrules an earlier."""
    spelt = speller(index.class_names)
    decided = {
        key: label
        for file in files_in(flag)
        for key, label in _read(file, image_root, spelt).items()
    }
    names, records, matched = {os.path.basename(path) for path, _ in decided}, [], {}
    for record in index.records():
        # Following links is slow, so it is done only where that could lead to a match.
        is_near = os.path.basename(record.path) in names or os.path.islink(record.path)
        if is_near and (key := (os.path.realpath(record.path), record.box)) in decided:
            matched[key] = record
            if decided[key] != record.label:
                record = record._replace(label=decided[key], description="", lineage=())
        if record.label != DISCARDED:
            records.append(record)
    relabelled = sum(decided[key] not in (old.label, DISCARDED) for key, old in matched.items())
    discarded, new = len(index) - len(records), decided.keys() - matched.keys()
    added = [Record(path, decided[path, box], box=box) for path, box in new if decided[path, box]]
    after = Index.from_records(records + added)
    log.info(
        "The corrections add %d pictures, relabel %d and take out %d.\n%s",
        *(len(added), relabelled, discarded, after.describe()),
    )
    if held := sum(old.split != "train" for old in matched.values()):
        log.warning("%d corrected pictures are in val or test, and are not trained on.", held)
    if gained := sorted({*after.class_names} - {*index.class_names}):
        log.info("New classes: %s.", some(gained, 20))
    if lost := sorted({*index.class_names} - {*after.class_names}):
        log.warning("The corrections leave no picture of %s.", some(lost, 20))
    return after


def _read(file: Path, image_root: str | None, spelt: Callable[[str], str]) -> dict[Key, str]:
    if not file.is_file():
        raise UserError(f"--corrections={file} is not a file. Give the CSV that review.html saves.")
    locator = Locator(picture_folder(image_root, file.parent))
    rows = list(_rows(file, locator))
    paths = locator.locate(file, [path for _, path, _, _ in rows], [None] * len(rows))
    decided: dict[Key, tuple[int, str]] = {}
    for (line, _, box, written), path in zip(rows, paths, strict=True):
        label = written and spelt(as_read(written))
        first, earlier = decided.setdefault((os.path.realpath(path), box), (line, label))
        if earlier != label:
            raise UserError(f"{file}: lines {first} and {line} disagree about {path}. Keep one.")
    return {key: label for key, (_, label) in decided.items()}


def _rows(file: Path, locator: Locator) -> Iterator[tuple[int, str, Box, str]]:
    table = find_table(file, COLUMNS, locator)
    roles = named_columns(table.header, COLUMNS | {"action": "action"})
    if not COLUMNS.keys() <= roles.keys():
        raise UserError(f"{file} needs a header with the columns path and label.")
    boxes = find_box_columns(table)
    actions = table.column(roles["action"]) if "action" in roles else [""] * len(table.rows)
    columns = table.column(roles["path"]), table.column(roles["label"]), actions
    for row, path, label, action in zip(table.rows, *columns, strict=True):
        where, is_discarded = f"{file}, line {row[0]}", action.lower() == "discard"
        if action.lower() not in ("", "keep", "discard"):
            raise UserError(f"{where}: the action is {action!r}. It must be keep or discard.")
        if "\n" in path + label:
            raise UserError(f"{where}: a path or label spans several lines. Remove the line break.")
        if not (path and (label or is_discarded)):
            raise UserError(
                f"{where}: the {'label' if path else 'path'} is empty. Fill it in, remove the "
                "line, or write discard in a column named action."
            )
        yield row[0], as_read(path), boxes.box(row), DISCARDED if is_discarded else label
