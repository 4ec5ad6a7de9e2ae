"""The roles of a table's columns, found by a flag, a usual heading or their contents."""

import functools
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from itertools import islice
from typing import NamedTuple

from bcn_keras.common.console import log
from bcn_keras.common.errors import UserError
from bcn_keras.dataset.names import non_class_kind, split_of, words_in
from bcn_keras.dataset.table import SPLIT_NAMES
from bcn_keras.images.boxes import Box, box_of, parse_box
from bcn_keras.readers.lists.paths import Locator, is_url
from bcn_keras.readers.lists.rows import Row, cell_at
from bcn_keras.readers.lists.tabular import (
    COLUMN_NAMES,
    RARER_NAMES,
    ColumnFlags,
    Table,
    header_key,
)
from bcn_keras.readers.lists.text import NoLabelsError
from bcn_keras.readers.questions import Choices, QuestionError, format_choices
from bcn_keras.readers.walk import is_picture_name

MAX_ROWS_SAMPLED = 100  # For the costly tests, such as the search for a column's cells on disk.
MAX_COLUMNS_OFFERED = 12
MAX_SPLIT_SPELLINGS = 20
YES_NO_WORDS = {
    **dict.fromkeys(("true", "yes", "y", "x", "wahr", "vrai"), True),
    **dict.fromkeys(("false", "no", "n", "", "falsch", "faux"), False),
}
CLASS_ID_NAMES = "classid labelid categoryid speciesid"
TAXON_NAMES = "scientificname speciesname taxonname commonname taxon sciname latinname"
FOLDER_NAMES = "relativepath subfolder folderpath foldername folder directory dirname dir path"
# A heading with one of these words is not that of the labels.
NO_LABEL_WORDS = {
    *("site", "location", "station", "deployment", "camera", "date", "time", "datetime"),
    *("timestamp", "fold", "width", "height", "score", "confidence", "predicted", "prediction"),
}
# Corners first: beside them, a width and a height are the whole picture's.
BOX_FORMS = {
    "corners": ("xmin ymin xmax ymax", "x1 y1 x2 y2", "x0 y0 x1 y1", "left top right bottom"),
    "centre and size": ("xcenter ycenter w h", "xcentre ycentre w h", "cx cy w h"),
    "corner and size": ("x y w h", "left top w h", "xmin ymin w h"),
}
SHORT_NAMES = {"width": "w", "height": "h"}


class Columns(NamedTuple):
    """The positions of the columns that have each role.

    A role may have several: a folder may precede a file's name, and each class or split may have a
    column of yes and no.
    """

    path: Sequence[int]
    label: Sequence[int] = ()
    split: Sequence[int] = ()
    group: Sequence[int] = ()
    description: Sequence[int] = ()


class BoxColumns(NamedTuple):
    """The columns that give each row of a table its box.

    Attributes:
        table: The table.
        columns: Four with a number each, or one with all four. With none, every row has the whole
            picture.
        form: What the numbers mean, as a key of `BOX_FORMS`.
    """

    table: Table
    columns: tuple[int, ...] = ()
    form: str = "corner and size"

    def parse(self, cells: list[str]) -> Box:
        """Returns the box in a row's cells, or raises `ValueError` for a bad one."""
        values = [cell_at(cells, i) for i in self.columns]
        try:
            return parse_box(values[0]) if len(values) == 1 else box_of(values, self.form)
        except ValueError as error:
            advice = "--boxes=false takes the whole pictures"
            raise ValueError(f"the box is {' '.join(values)!r}, but {error}; {advice}") from None

    def box_of_row(self, row: Row) -> Box:
        """Returns a row's box, or raises a `UserError` that names the line."""
        line, cells = row
        try:
            return self.parse(cells)
        except ValueError as error:
            raise UserError(f"{self.table.file}, line {line}: {error}.") from None


@functools.lru_cache(64)
def parse_yes_no(cell: str) -> bool | None:
    """Reads a cell as yes or no, in words or as 1 or 0 in any notation. Others give `None`."""
    try:
        return {0.0: False, 1.0: True}.get(float(cell.replace(",", ".")))
    except ValueError:
        return YES_NO_WORDS.get(cell.lower())


def find_columns(table: Table, column_flags: ColumnFlags, locator: Locator) -> Columns:
    """Finds the columns for the roles in `column_flags`.

    Labels that no flag gives are left to `find_label_columns`.
    """
    roles = {
        role: table.columns_of_flag(f"{role}_column", value) for role, value in column_flags.items()
    }
    box_columns = find_box_columns(table).columns

    def free_columns() -> list[int]:
        label_columns = roles.get("label") or named_label_columns(table)
        return table.columns_besides(*roles.values(), box_columns, label_columns)

    if not roles["path"]:
        roles["path"] = _find_path_columns(table, free_columns(), bool(box_columns), locator)
    for role in ("group", "description"):
        if role in roles and not roles[role]:
            roles[role] = table.columns_named(COLUMN_NAMES[role], free_columns())[:1]
    if "split" in roles and not roles["split"]:
        roles["split"] = _find_split_columns(table, free_columns())
    return Columns(**roles)


def _column_choices(table: Table, role: str, candidates: Sequence[Sequence[int]]) -> Choices:
    """Returns the flag for each candidate, with its column's values or its columns' headings."""
    choices = {}
    for columns in candidates:
        if len(columns) > 1:
            values = set(map(table.name, columns))
        else:
            values = set(table.column(columns[0])) - {""}
        choices[table.flag_for(role, columns)] = values
    return choices


def _column_question(table: Table, role: str, candidates: Sequence[Sequence[int]]) -> QuestionError:
    """Returns the error that asks which of the `candidates` has the `role`."""
    problem = f"It is not clear which column of {table.file} has the {role}s."
    return QuestionError(problem, _column_choices(table, role, candidates))


def _is_plain_list(table: Table) -> bool:
    """Returns whether a table has no header, and starts with a picture's name."""
    if table.header:
        return False
    _, first_cells = table.rows[0]
    return is_picture_name(first_cells[0])


def _find_path_columns(
    table: Table, free: list[int], has_boxes: bool, locator: Locator
) -> list[int]:
    """Returns the column of files, after a column of their folders if there is one."""
    file_column = _find_file_column(table, free, locator)
    names = table.column(file_column)
    candidates = table.columns_named(FOLDER_NAMES, table.columns_besides([file_column]))
    # Where cameras have reused their names, any column may say in which folder each lies.
    if not has_boxes and len(set(names)) < len(names):
        candidates += [i for i in free if i != file_column]
    for folder_column in candidates:
        if any(map(locator.lies_in, table.column(folder_column), names)):
            return [folder_column, file_column]
    return [file_column]


def _is_file_name(cell: str) -> bool:
    return is_picture_name(cell) and not is_url(cell)


def _find_file_column(table: Table, free: list[int], locator: Locator) -> int:
    """Returns the one of the `free` columns that names the pictures, or asks which does."""
    if _is_plain_list(table):
        return 0
    samples = {i: list(filter(None, table.column(i, MAX_ROWS_SAMPLED))) for i in free}
    for i in table.columns_named(COLUMN_NAMES["path"], free):
        if any(_is_file_name(cell) or locator.may_name_a_picture(cell) for cell in samples[i]):
            return i

    by_heading = table.columns_named(f"{COLUMN_NAMES['path']} {RARER_NAMES['path']}", free)
    num_rows = min(len(table.rows), MAX_ROWS_SAMPLED)

    def columns_where_most(
        fits: Callable[[str], bool], cells: Mapping[int, Collection[str]]
    ) -> list[int]:
        """Returns the columns in which most rows fit, or just the one with the best heading."""
        columns = [i for i in free if 2 * sum(map(fits, cells[i])) > num_rows]
        return [i for i in by_heading if i in columns][:1] or columns

    # A column of counts names numbered pictures too, but with few distinct cells.
    distinct = {i: set(cells) for i, cells in samples.items()}
    columns = columns_where_most(_is_file_name, samples)
    if not columns:
        columns = columns_where_most(locator.may_name_a_picture, distinct)
    if len(columns) > 1:
        raise _column_question(table, "path", [[i] for i in columns])
    if not columns:
        columns = columns_where_most(is_url, distinct) or by_heading
    if not columns:
        raise NoLabelsError(
            f"{table.file} has no column that names pictures under {locator.root}. Name one with "
            "--path_column, or give the pictures' folder as --image_root."
        )
    return columns[0]


def _find_split_columns(table: Table, free: list[int]) -> list[int]:
    """Returns the column that names the splits, or else any that mark them with yes and no."""
    by_heading = table.columns_named(COLUMN_NAMES["split"], free)
    if by_heading:
        return by_heading[:1]
    third = 2  # A list without a header has the path, the label and then the split.
    may_be_third = not table.header and third in free
    if may_be_third and any(cell.lower() in SPLIT_NAMES for cell in table.column(third)):
        return [third]
    by_contents = [i for i in free if _holds_splits(table.column(i))]
    divisions = {tuple(map(split_of, table.column(i))) for i in by_contents}
    if len(divisions) > 1:
        raise _column_question(table, "split", [[i] for i in by_contents])
    if by_contents:
        return by_contents[:1]

    markers = [
        i
        for i in marked_splits(table, free)
        if {False, True} <= set(map(parse_yes_no, table.column(i)))
    ]
    # Alone, a bare "valid" may mean "sound", and a bare "train" may be a class.
    keys = [table.keys[i] for i in markers]
    if keys == ["valid"]:
        log.warning("If valid marks %s's validation split, give --split_column=valid.", table.file)
        return []
    if keys == ["train"] and not named_label_columns(table):
        return []
    return markers


def _holds_splits(cells: list[str]) -> bool:
    """Returns whether most cells name splits, of several kinds. An empty one means training."""
    spellings = islice(dict.fromkeys(cells), MAX_SPLIT_SPELLINGS)
    splits = {cell: split for cell in spellings if (split := split_of(cell or "train"))}
    filled = list(filter(None, cells))
    num_splits = sum(1 for cell in filled if cell in splits)
    return len(set(splits.values())) > 1 and 2 * num_splits > len(filled)


def marked_splits(table: Table, columns: Sequence[int]) -> dict[int, str]:
    """Returns those of the `columns` that are like is_valid, each with the split that it marks."""
    splits = {i: split_of(re.sub("^(is|in|for)", "", header_key(table.name(i)))) for i in columns}
    return {i: split for i, split in splits.items() if split and _is_yes_or_no(table.column(i))}


def _is_yes_or_no(cells: list[str]) -> bool:
    """Returns whether nearly all filled cells say yes or no. The others are then bad rows."""
    answers = [parse_yes_no(cell) for cell in cells if cell]
    if not answers:
        return False
    num_others = answers.count(None)
    return num_others <= max(2, len(answers) // 50) and 3 * num_others <= len(answers)


def named_label_columns(table: Table) -> list[int]:
    """Returns the columns whose headings, or whose place in a plain list, suggest the labels."""
    columns = table.columns_named(COLUMN_NAMES["label"])
    if not columns:
        columns = table.columns_named(RARER_NAMES["label"])
    keys = [table.keys[i] for i in columns]
    if keys == ["class"]:  # Beside a taxon's name, it may be the rank.
        return columns + table.columns_named(TAXON_NAMES)
    if keys and keys[0] in ("label", "scientificname"):  # These outrank all other headings.
        return table.columns_named(keys[0])
    if columns:
        return columns
    if _is_plain_list(table):
        return [1]
    return table.columns_named(CLASS_ID_NAMES)


def find_label_columns(table: Table, free: list[int]) -> list[int]:
    """Returns the column of labels, or a column of yes and no for each class, from the `free` ones.

    Raises:
        QuestionError: If several are likely, or the only one is doubtful.
        NoLabelsError: If none is likely.
    """
    by_heading = [i for i in named_label_columns(table) if i in free]
    if len(by_heading) > 1:
        raise _column_question(table, "label", [[i] for i in by_heading])
    if _is_plain_list(table) and len(free) > 1 and _has_decimals(table.column(1)):
        raise _column_question(table, "label", [[i] for i in free])
    if by_heading:
        return by_heading

    yes_no_columns = [i for i in free if table.header and _is_yes_or_no(table.column(i))]
    one_hot = yes_no_columns if _are_one_hot(table, yes_no_columns) else []
    candidates = _likely_label_columns(table, [i for i in free if i not in one_hot])
    if one_hot:
        candidates.append(one_hot)
    if not candidates:
        choices = _column_choices(table, "label", [[i] for i in free[:MAX_COLUMNS_OFFERED]])
        advice = f"Add one, or name it:{format_choices(choices)}" if free else "Add one."
        raise NoLabelsError(f"{table.file} has no likely column of labels. {advice}")
    if len(candidates) > 1:
        raise _column_question(table, "label", candidates)
    if one_hot:
        return one_hot

    [[column]] = candidates
    # One column of yes and no may be a flag, and one that is mostly empty a remark.
    if column in yes_no_columns or 2 * table.column(column).count("") >= len(table.rows):
        raise _column_question(table, "label", candidates)
    return [column]


def _has_decimals(cells: list[str]) -> bool:
    return any(re.fullmatch(r"-?\d*[.,]\d+", cell) for cell in cells[:MAX_ROWS_SAMPLED])


def _are_one_hot(table: Table, columns: list[int]) -> bool:
    """Returns whether at least two thirds of the rows say yes in just one of several `columns`."""
    if len(columns) < 2:
        return False
    rows = zip(*map(table.column, columns), strict=True)
    num_single = sum(1 for row in rows if list(map(parse_yes_no, row)).count(True) == 1)
    return 3 * num_single >= 2 * len(table.rows)


def label_choices(table: Table, free: list[int]) -> Choices:
    """Returns the flag and the classes of each of the `free` columns that could hold labels."""
    return _column_choices(table, "label", _likely_label_columns(table, free))


def _likely_label_columns(table: Table, free: list[int]) -> list[list[int]]:
    """Returns each of the `free` columns that could hold labels, as a candidate by itself."""
    return [[i] for i in free if could_be_labels(table.name(i), table.column(i))]


def could_be_labels(name: str, cells: Sequence[str]) -> bool:
    """Returns whether a column with this heading and these cells could hold labels.

    Labels repeat, which captions and ids hardly do, and they are no measurements, sites or dates.
    """
    filled = list(filter(None, cells))
    distinct = set(filled)
    return (
        1 < len(distinct) <= max(0.8 * len(filled), 2)
        and not any(map(_is_measurement, filled[:MAX_ROWS_SAMPLED]))
        and NO_LABEL_WORDS.isdisjoint(words_in(name))
        and not non_class_kind(distinct)
    )


def _is_measurement(cell: str) -> bool:
    """Returns whether a cell is a number with a fractional part."""
    return bool(re.fullmatch(r"-?\d*[.,]\d*[1-9][\dEe+-]*", cell))


def find_box_columns(table: Table, wanted: bool = True) -> BoxColumns:
    """Finds the columns that give boxes. The result has none if boxes are not `wanted`."""
    if not wanted:
        return BoxColumns(table)
    by_key = {key: i for i, key in enumerate(table.keys)}
    # bbox_width outranks a plain width, which may be the picture's.
    for i, key in enumerate(table.keys):
        if match := re.fullmatch("b?box(.+)", key):
            by_key[match[1]] = i
    by_short_name = {SHORT_NAMES.get(key, key): i for key, i in by_key.items()}
    for form, spellings in BOX_FORMS.items():
        for names in map(str.split, spellings):
            if set(names) <= by_short_name.keys():
                return BoxColumns(table, tuple(by_short_name[name] for name in names), form)
    # A column named "box" may as well number the boxes that specimens are kept in.
    for i in table.columns_named("box bbox boundingbox"):
        if any(re.search(r"\d[\s,;]+\d.*[\s,;]", cell) for cell in table.column(i)):
            return BoxColumns(table, (i,))
    return BoxColumns(table)
