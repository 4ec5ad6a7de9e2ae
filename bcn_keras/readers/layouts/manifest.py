"""The reader for a table with a row for each picture: a CSV, a list, a workbook or JSON."""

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
from bcn_keras.readers.lists.binomials import put_genus_before_epithets
from bcn_keras.readers.lists.columns import (
    BoxColumns,
    Columns,
    find_box_columns,
    find_columns,
    find_label_columns,
    label_choices,
    marked_splits,
    named_label_columns,
    parse_yes_no,
)
from bcn_keras.readers.lists.tabular import COLUMN_NAMES, Table, find_table, is_heading
from bcn_keras.readers.lists.text import NoLabelsError
from bcn_keras.readers.walk import is_picture_name


def read(location: Location) -> Reading:
    """Reads any file as a table. Rows without a split are for training.

    Raises:
        NoLabelsError: If the file is no list of labelled pictures.
    """
    options = location.options
    table, columns = _open_table(location)
    parents = table.columns_of_flag("parent_columns", options.parent_columns)
    if not columns.label:
        free = table.columns_besides(*columns, parents, find_box_columns(table).columns)
        columns = columns._replace(label=find_label_columns(table, free))
    boxes = find_box_columns(table, options.boxes)
    parents = ranks.find_rank_columns(
        table, parents, table.columns_besides(*columns), columns.label
    )

    records = to_records(location, list(_labelled_rows(location, table, columns, boxes, parents)))
    if not parents:
        records = ranks.with_folder_lineages(records)
    labels = {record.label for record in records} - {""}
    _warn_of_joined_labels(location.path, labels)

    choices = None
    is_guessed = False
    if not options.label_column:
        choices = {table.flag_for("label", columns.label): labels}
        is_guessed = not (table.header and named_label_columns(table))
    unused = table.columns_besides(*columns, boxes.columns)
    return Reading(
        layout=_describe_layout(table, columns, boxes, parents),
        records=records,
        flags=TABLE_FLAGS,
        choices=choices,
        labels_are_guessed=is_guessed,
        others=functools.partial(label_choices, table, unused),
        lacks_groups=not columns.group,
    )


def _open_table(location: Location) -> tuple[Table, Columns]:
    """Returns a file's table and its columns. Those of the labels are set only by a flag."""
    locator = location.locator
    column_flags = {
        role: getattr(location.options, f"{role}_column", None) for role in COLUMN_NAMES
    }
    table = find_table(location.path, column_flags, locator)
    if not table.rows:
        raise NoLabelsError(f"{location.path} has a header but lists no pictures.")
    put_genus_before_epithets(table.header, [cells for _, cells in table.rows], location.classes)
    columns = find_columns(table, column_flags, locator)
    if location.found_in and not any(map(locator.may_name_a_picture, table.paths(columns.path))):
        raise NoLabelsError(
            f"{location.path} names no picture under {locator.root}. If they lie in another "
            "folder, give it as --image_root."
        )
    return table, columns


def _describe_layout(table: Table, columns: Columns, boxes: BoxColumns, parents: list[int]) -> str:
    """Says which columns have which roles."""
    roles = {f"{role}s": positions for role, positions in columns._asdict().items()}
    roles |= {"parents": parents, f"boxes ({boxes.form})": boxes.columns}
    phrases = []
    for role, positions in roles.items():
        if positions:
            headings = [repr(table.name(i)) for i in positions]
            phrases.append(f"{role} in {some(headings)}")
    return f"a table with {', '.join(phrases)}"


def _labelled_rows(
    location: Location, table: Table, columns: Columns, boxes: BoxColumns, parents: list[int]
) -> Iterator[LabelledRow]:
    """Yields the table's rows. A bad one has no labels, and its record has a `problem`."""
    width = _row_width(table, columns)
    paths = table.paths(columns.path)
    split_markers = marked_splits(table, columns.split)
    most_have_suffixes = 2 * sum(map(is_picture_name, paths)) > len(paths)
    unused = table.columns_besides(*columns, boxes.columns, parents)
    further = [(i, name) for i, name in enumerate(table.header) if name and i in unused]
    for (line, unpadded), path in zip(table.rows, paths, strict=True):
        cells = unpadded + [""] * (width - len(unpadded))
        try:
            labels = _row_labels(table, cells, columns.label)
            if any(cells[width:]):
                raise ValueError("it has too many cells; put quotes around one with the separator")
            if _is_remark(path, most_have_suffixes, location):
                raise ValueError(f"{path[:40]!r} names no picture")
            record = Record(
                path,
                split=_row_split(table, cells, columns.split, split_markers),
                group="/".join(filter(None, (cells[i] for i in columns.group))),
                description="".join(cells[i] for i in columns.description),
                lineage=ranks.lineage_of([cells[i] for i in parents]) if parents else (),
                box=boxes.parse(cells) if boxes.columns else (),
                columns=tuple((name, cells[i]) for i, name in further if cells[i]),
            )
        except ValueError as error:
            labels = []
            record = Record(path, problem=str(error))
        if location.on_conflict and len(labels) > 1:
            # `on_conflict` takes the further labels as rows of their own.
            yield from (LabelledRow(f"line {line}", [label], record) for label in labels)
        elif path or labels:
            yield LabelledRow(f"line {line}", labels, record)


def _row_width(table: Table, columns: Columns) -> int:
    """Returns how many cells a row may fill.

    Without a header, that is as many as the first row has, or as the `columns` need.
    """
    if table.header:
        return len(table.header)
    _, first_cells = table.rows[0]
    last_column = max(i for positions in columns for i in positions)
    return max(len(first_cells), last_column + 1)


def _is_remark(path: str, most_have_suffixes: bool, location: Location) -> bool:
    """Returns whether a cell among the paths is a heading, or a word such as "Total"."""
    if not path or is_picture_name(path):
        return False
    stands_out = most_have_suffixes or is_heading(path, "path")
    return stands_out and not location.locator.may_name_a_picture(path)


def _columns_saying_yes(table: Table, cells: list[str], columns: Sequence[int]) -> list[int]:
    """Returns the `columns` in which a row says yes. All must say yes or no."""
    for i in columns:
        if parse_yes_no(cells[i]) is None:
            raise ValueError(f"{table.name(i)} is {cells[i]!r}, and not 0 or 1")
    return [i for i in columns if parse_yes_no(cells[i])]


def _row_split(
    table: Table, cells: list[str], columns: Sequence[int], markers: dict[int, str]
) -> str:
    """Returns a row's split as it is written, or as the `markers`, such as is_valid, give it.

    Several marked splits are joined with "and", which makes a bad row later.
    """
    if not markers:
        return "".join(cells[i] for i in columns)
    marked = [markers[i] for i in _columns_saying_yes(table, cells, list(markers))]
    if marked:
        return " and ".join(marked)
    return "test" if "train" in markers.values() else "train"


def _row_labels(table: Table, cells: list[str], columns: Sequence[int]) -> list[str]:
    """Returns a row's labels, from one column or from a column of yes and no for each class.

    One cell may hold a list of labels, as JSON, pandas or Label Studio writes one.
    """
    if len(columns) > 1:
        return list(map(table.name, _columns_saying_yes(table, cells, columns)))
    cell = cells[columns[0]]
    if cell.startswith(("[", "{")):
        with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            value = ast.literal_eval(cell)
            choices = value.get("choices") if isinstance(value, dict) else value
            if isinstance(choices, list):
                return list(map(str, choices))
    return [cell] if cell else []


def _warn_of_joined_labels(path: Path, labels: set[str]) -> None:
    """Warns of labels that seem to be several in one cell, such as "cat, dog"."""

    def is_joined(label: str) -> bool:
        if re.search("[;|]", label):
            return True
        divisions = (set(re.split(separator, label)) for separator in (r"\s*[,+&/]\s*", " "))
        return any(len(parts) > 1 and parts <= labels for parts in divisions)

    # Where every label has a separator, they are a taxonomy's paths.
    joined = sorted(filter(is_joined, labels))
    if 0 < len(joined) < len(labels):
        caveat(
            f"Some rows of {path} seem to have several labels: {some(joined)}. A picture has one "
            "class, so each such mixture becomes a class of its own."
        )
