"""A table with a row for each picture: a CSV, a list file, a workbook or JSON objects."""

import ast
import contextlib
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from bcn_keras.console import caveat, some
from bcn_keras.dataset.layouts import ranks
from bcn_keras.dataset.layouts.entries import Entry, to_records
from bcn_keras.dataset.layouts.layout import TABLE_FLAGS, Location, Reading
from bcn_keras.dataset.lists.columns import (
    BoxColumns,
    Columns,
    find_box_columns,
    find_columns,
    is_marked,
)
from bcn_keras.dataset.lists.tabular import COLUMN_NAMES, Table, find_table, is_heading
from bcn_keras.dataset.lists.text import NoLabelsError
from bcn_keras.dataset.table import Record
from bcn_keras.dataset.walk import is_picture_name
from bcn_keras.errors import UserError


def read(location: Location) -> Reading:
    """Any file as a table, or a `NoLabelsError`. Rows without a split are for training."""
    named = {role: getattr(location.options, f"{role}_column", None) for role in COLUMN_NAMES}
    table = find_table(location.path, named, location.locator)
    if not table.rows:
        raise NoLabelsError(f"{location.path} has a header but lists no pictures.")
    columns = find_columns(table, named, location.locator)
    label = columns.roles.get("label")
    if location.found_in and label is not None and not any(table.column(label)):
        raise NoLabelsError(f"{location.path} gives no picture a label.")
    boxes = find_box_columns(table, location.options.boxes)
    parents = ranks.find_rank_columns(
        table, location.options.parent_columns, columns.roles.values(), label
    )
    entries = list(_entries(location, table, columns, boxes, parents))
    records = to_records(location, entries)
    records = records if parents else ranks.with_folders(records)
    _warn_of_joined_labels(location.path, {record.label for record in records})
    layout = _in_words(table, columns, boxes, parents)
    return Reading(layout, records, TABLE_FLAGS, columns.label_is_guessed)


def _in_words(table: Table, columns: Columns, boxes: BoxColumns, parents: list[int]) -> str:
    roles = [f"{role}s in {table.name(i)!r}" for role, i in columns.roles.items()]
    roles += [f"splits in {table.name(i)!r}" for i in columns.split_flags]
    roles += ["a column for each class"] * bool(columns.one_hot)
    roles += [f"parents in {table.name(i)!r}" for i in parents]
    if boxes.columns:
        names = ", ".join(repr(table.name(i)) for i in boxes.columns)
        roles += [f"boxes ({boxes.form}) in {names}"]
    return f"a table with {', '.join(roles)}"


def _entries(
    location: Location, table: Table, columns: Columns, boxes: BoxColumns, parents: list[int]
) -> Iterator[Entry]:
    width = len(table.header) or max(len(table.rows[0][1]), max(columns.roles.values()) + 1)
    paths = table.column(columns.roles["path"])
    has_suffixes = 2 * sum(map(is_picture_name, paths)) > len(paths)
    # Label Studio, whose column this is, also lists the pictures that nobody has labelled.
    may_lack_labels = bool(columns.one_hot) or "leadtime" in table.keys
    marks, remarks = [*columns.one_hot, *columns.split_flags], []
    read = {*columns.roles.values(), *marks, *boxes.columns, *parents}
    further = [(i, heading) for i, heading in enumerate(table.header) if heading and i not in read]
    for line, listed in table.rows:
        cells = listed + [""] * (width - len(listed))
        place, labels, record = _entry(line, cells, table, columns)
        unclear = [i for i in marks if is_marked(cells[i]) is None]
        if not (record.path or labels) or _is_header(record.path, labels):
            continue
        if (has_suffixes or unclear) and _is_remark(location, record.path):
            remarks.append(f"{place} ({record.path[:40]})")
            continue
        where = f"{table.file}, {place}"
        if unclear:
            name, cell = table.name(unclear[0]), cells[unclear[0]]
            raise UserError(f"{where}: {name} is {cell!r}. It must be 0 or 1.")
        if any(cells[width:]):
            raise UserError(
                f"{where} has more cells than the first. Put quotes around a path or label that "
                "holds the separator. A picture cannot have several labels."
            )
        if not record.path or not (labels or may_lack_labels):
            role = "label" if record.path else "path"
            raise UserError(f"{where}: the {role} is empty. Fill it in, or remove the line.")
        if parents or boxes.columns or further:  # The check saves seconds on a long list.
            record = record._replace(
                lineage=ranks.lineage_of([cells[i] for i in parents]),
                box=boxes.box((line, cells)),
                columns=tuple((name, cells[i]) for i, name in further if cells[i]),
            )
        if len(labels) < 2:
            yield Entry(place, labels, record)
        elif location.on_conflict:  # It takes the further labels as rows of their own.
            yield from (Entry(place, [label], record) for label in labels)
        else:
            raise UserError(
                f"{where}: {record.path} has several labels ({some(labels)}), and a "
                "classifier takes one. Keep one label, or remove the line."
            )
    if remarks:
        caveat(f"{table.file} names no picture on {some(remarks)}. Left out.")


def _entry(line: int, cells: list[str], table: Table, columns: Columns) -> Entry:
    values = {"split": ""} | {role: cells[i] for role, i in columns.roles.items()}
    labels = _labels(values.pop("label", ""))
    labels += [table.header[i] for i in columns.one_hot if is_marked(cells[i])]
    if columns.split_flags:
        marked = [split for i, split in columns.split_flags.items() if is_marked(cells[i])]
        unmarked = "test" if "train" in columns.split_flags.values() else "train"
        if len(marked) > 1:
            raise UserError(f"{table.file}, line {line} is marked as {some(marked)}. Keep one.")
        values["split"] = marked[0] if marked else unmarked
    return Entry(f"line {line}", labels, Record(**values))  # type: ignore[arg-type]


def _labels(cell: str) -> list[str]:
    """The labels in a cell, which may hold a list as JSON, pandas or Label Studio writes one."""
    if cell.startswith(("[", "{")):
        with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            value = ast.literal_eval(cell)
            choices = value.get("choices") if isinstance(value, dict) else value
            if isinstance(choices, list):
                return list(map(str, choices))
    return [cell] if cell else []


def _is_header(path: str, labels: Sequence[str]) -> bool:
    """Whether a row is the header again, in another spelling, where two lists were joined."""
    label = "".join(labels)
    return not is_picture_name(path) and is_heading(path, "path") and is_heading(label, "label")


def _is_remark(location: Location, cell: str) -> bool:
    """A total or a comment among rows that name files."""
    is_path = is_picture_name(cell) or re.search(r"[/\\]\S*$|\.[a-zA-Z]\w{1,3}$", cell)
    return bool(cell) and not is_path and not location.locator.may_name_a_picture(cell)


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
