"""A table with a row for each picture: a CSV, a list file, a workbook or JSON objects."""

import ast
import contextlib
import functools
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from bcn_keras.common.console import caveat, some
from bcn_keras.dataset.table import Record
from bcn_keras.readers.layouts import ranks
from bcn_keras.readers.layouts.entries import LabelledRow, to_records
from bcn_keras.readers.layouts.layout import TABLE_FLAGS, Location, Reading
from bcn_keras.readers.lists.columns import (
    BoxColumns,
    Columns,
    find_box_columns,
    find_columns,
    find_labels,
    is_marked,
    marked_splits,
    named_labels,
    other_labels,
)
from bcn_keras.readers.lists.tabular import COLUMN_NAMES, Table, find_table, is_heading
from bcn_keras.readers.lists.text import NoLabelsError
from bcn_keras.readers.walk import is_picture_name


def read(location: Location) -> Reading:
    """Any file as a table, or a `NoLabelsError`. Rows without a split are for training."""
    options, locator = location.options, location.locator
    named = {role: getattr(options, f"{role}_column", None) for role in COLUMN_NAMES}
    table = find_table(location.path, named, locator)
    if not table.rows:
        raise NoLabelsError(f"{location.path} has a header but lists no pictures.")
    columns = find_columns(table, named, locator)
    if location.found_in and not any(map(locator.may_name_a_picture, table.paths(columns.path))):
        raise NoLabelsError(
            f"{location.path} names no picture under {locator.root}. If they lie in another "
            "folder, give it as --image_root."
        )
    parents = table.given("parent_columns", options.parent_columns)
    if not columns.label:
        free = table.besides(*columns, parents, find_box_columns(table).columns)
        columns = columns._replace(label=find_labels(table, free))
    boxes = find_box_columns(table, options.boxes)
    parents = ranks.find_rank_columns(table, parents, table.besides(*columns), columns.label)
    records = to_records(location, list(_entries(location, table, columns, boxes, parents)))
    records = records if parents else ranks.with_folders(records)
    _warn_of_joined_labels(location.path, labels := {record.label for record in records} - {""})
    roles = {f"{role}s": own for role, own in columns._asdict().items()}
    roles |= {"parents": parents, f"boxes ({boxes.form})": boxes.columns}
    said = [f"{x} in {some([repr(table.name(i)) for i in own])}" for x, own in roles.items() if own]
    choices = None if options.label_column else {table.flag("label", columns.label): labels}
    is_guessed = bool(choices) and not (table.header and named_labels(table))
    layout = f"a table with {', '.join(said)}"
    others = functools.partial(other_labels, table, table.besides(*columns, boxes.columns))
    return Reading(layout, records, TABLE_FLAGS, choices, "", is_guessed, others, not columns.group)


def _entries(
    location: Location, table: Table, columns: Columns, boxes: BoxColumns, parents: list[int]
) -> Iterator[LabelledRow]:
    width = len(table.header) or max(len(table.rows[0][1]), *(i + 1 for x in columns for i in x))
    paths, split_marks = table.paths(columns.path), marked_splits(table, columns.split)
    has_suffixes = 2 * sum(map(is_picture_name, paths)) > len(paths)
    unread = table.besides(*columns, boxes.columns, parents)
    further = [(i, name) for i, name in enumerate(table.header) if name and i in unread]
    for (line, listed), path in zip(table.rows, paths, strict=True):
        cells = listed + [""] * (width - len(listed))
        try:
            labels = _labels(table, cells, columns.label)
            if any(cells[width:]):
                raise ValueError("it has too many cells; put quotes around one with the separator")
            may_be_remark = not is_picture_name(path) and (has_suffixes or is_heading(path, "path"))
            if path and may_be_remark and not location.locator.may_name_a_picture(path):
                raise ValueError(f"{path[:40]!r} names no picture")
            record = Record(
                path,
                split=_split(table, cells, columns.split, split_marks),
                group="/".join(filter(None, (cells[i] for i in columns.group))),
                description="".join(cells[i] for i in columns.description),
                lineage=ranks.lineage_of([cells[i] for i in parents]) if parents else (),
                box=boxes.parse(cells) if boxes.columns else (),
                columns=tuple((name, cells[i]) for i, name in further if cells[i]),
            )
        except ValueError as error:
            labels, record = [], Record(path, problem=str(error))
        if location.on_conflict and labels[1:]:  # It takes the further ones as rows of their own.
            yield from (LabelledRow(f"line {line}", [label], record) for label in labels)
        elif path or labels:
            yield LabelledRow(f"line {line}", labels, record)


def _marked(table: Table, cells: list[str], columns: Sequence[int]) -> list[int]:
    for i in (i for i in columns if is_marked(cells[i]) is None):
        raise ValueError(f"{table.name(i)} is {cells[i]!r}, and not 0 or 1")
    return [i for i in columns if is_marked(cells[i])]


def _split(table: Table, cells: list[str], columns: Sequence[int], marks: dict[int, str]) -> str:
    if not marks:
        return "".join(cells[i] for i in columns)
    marked = [marks[i] for i in _marked(table, cells, list(marks))]
    return " and ".join(marked) or ("test" if "train" in marks.values() else "train")


def _labels(table: Table, cells: list[str], columns: Sequence[int]) -> list[str]:
    """One cell may hold a list of them, as JSON, pandas or Label Studio writes one."""
    if len(columns) > 1:
        return list(map(table.name, _marked(table, cells, columns)))
    cell = cells[columns[0]]
    if cell.startswith(("[", "{")):
        with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            value = ast.literal_eval(cell)
            choices = value.get("choices") if isinstance(value, dict) else value
            if isinstance(choices, list):
                return list(map(str, choices))
    return [cell] if cell else []


def _warn_of_joined_labels(path: Path, labels: set[str]) -> None:
    def is_joined(label: str) -> bool:
        mixtures = (set(re.split(separator, label)) for separator in (r"\s*[,+&/]\s*", " "))
        return bool(re.search("[;|]", label)) or any(len(m) > 1 and m <= labels for m in mixtures)

    # Where every label has a separator, they are a taxonomy's paths.
    joined = sorted(filter(is_joined, labels))
    if 0 < len(joined) < len(labels):
        caveat(
            f"Some rows of {path} seem to have several labels: {some(joined)}. A picture has one "
            "class, so each such mixture becomes a class of its own."
        )
