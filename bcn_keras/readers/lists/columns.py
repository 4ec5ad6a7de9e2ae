"""Which column of a table is which: by a flag, by a usual name, or as the only one that fits."""

import functools
import re
from collections.abc import Sequence
from itertools import islice
from typing import NamedTuple

from bcn_keras.common.console import log
from bcn_keras.common.errors import UserError
from bcn_keras.dataset.names import resemblance, split_of, words_in
from bcn_keras.dataset.table import SPLIT_NAMES
from bcn_keras.images.boxes import Box, box_of, parse_box
from bcn_keras.readers.lists.paths import Locator, is_url
from bcn_keras.readers.lists.rows import Row
from bcn_keras.readers.lists.tabular import COLUMN_NAMES, RARER_NAMES, Named, Table, header_key
from bcn_keras.readers.lists.text import NoLabelsError
from bcn_keras.readers.questions import Choices, QuestionError, listed
from bcn_keras.readers.walk import is_picture_name

SAMPLE = 100  # Rows that are searched for on the disk to find the column of pictures.
MARKS = {
    **dict.fromkeys(("true", "yes", "y", "x", "wahr", "vrai"), True),
    **dict.fromkeys(("false", "no", "n", "", "falsch", "faux"), False),
}
CLASS_NUMBERS = "classid labelid categoryid speciesid"
TAXON_NAMES = "scientificname speciesname taxonname commonname taxon"
FOLDER_NAMES = "relativepath subfolder folderpath foldername folder directory dirname dir path"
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
    """Positions in a row. A folder may precede a path, and each class or split may have one."""

    path: Sequence[int]
    label: Sequence[int] = ()
    split: Sequence[int] = ()
    group: Sequence[int] = ()
    description: Sequence[int] = ()


class BoxColumns(NamedTuple):
    """With no `columns`, every row has the whole picture."""

    table: Table
    columns: tuple[int, ...] = ()
    form: str = "corner and size"

    def parse(self, cells: list[str]) -> Box:
        """A bad one raises `ValueError`."""
        own = ["".join(cells[i : i + 1]) for i in self.columns]
        try:
            return parse_box(own[0]) if len(own) == 1 else box_of(own, self.form)
        except ValueError as error:
            mend = "--boxes=false takes the whole pictures"
            raise ValueError(f"the box is {' '.join(own)!r}, but {error}; {mend}") from None

    def box(self, row: Row) -> Box:
        try:
            return self.parse(row[1])
        except ValueError as error:
            raise UserError(f"{self.table.file}, line {row[0]}: {error}.") from None


@functools.lru_cache(64)
def is_marked(cell: str) -> bool | None:
    """A cell's yes or no, in words or as 1 or 0 in any notation. `None` for anything else."""
    try:
        return {0.0: False, 1.0: True}.get(float(cell.replace(",", ".")))
    except ValueError:
        return MARKS.get(cell.lower())


def find_columns(table: Table, named: Named, locator: Locator) -> Columns:
    """Those of the `named` roles. Labels that no flag gives are left to `find_labels`."""
    roles = {role: table.given(f"{role}_column", name) for role, name in named.items()}
    boxes = find_box_columns(table).columns

    def free() -> list[int]:
        return table.besides(*roles.values(), boxes, roles.get("label") or named_labels(table))

    if not roles["path"]:
        file = _file_column(table, free(), locator)
        names = table.column(file)
        # Where cameras have reused their names, any column may say in which folder each lies.
        others = [i for i in free() if i != file and not boxes and len({*names}) < len(names)]
        folders = table.named(FOLDER_NAMES, table.besides([file])) + others
        holding = (i for i in folders if any(map(locator.lies_in, table.column(i), names)))
        roles["path"] = [*islice(holding, 1), file]
    for role in named.keys() & {"group", "description"}:
        roles[role] = roles[role] or table.named(COLUMN_NAMES[role], free())[:1]
    if "split" in named and not roles["split"]:
        roles["split"] = _split_columns(table, free())
    return Columns(**roles)


def _choices(table: Table, role: str, readings: Sequence[Sequence[int]]) -> Choices:
    return {
        table.flag(role, own): {*map(table.name, own)}
        if own[1:]
        else {*table.column(own[0])} - {""}
        for own in readings
    }


def _which(table: Table, role: str, readings: Sequence[Sequence[int]]) -> QuestionError:
    problem = f"It is not clear which column of {table.file} has the {role}s."
    return QuestionError(problem, _choices(table, role, readings))


def _is_list(table: Table) -> bool:
    return not table.header and is_picture_name(table.rows[0][1][0])


def _file_column(table: Table, free: list[int], locator: Locator) -> int:
    def is_file_name(cell: str) -> bool:
        return is_picture_name(cell) and not is_url(cell)

    if _is_list(table):
        return 0
    samples = {i: list(filter(None, table.column(i, SAMPLE))) for i in free}
    rows = len(table.rows[:SAMPLE])
    for i in table.named(COLUMN_NAMES["path"], free):
        if any(is_file_name(cell) or locator.may_name_a_picture(cell) for cell in samples[i]):
            return i
    by_name = table.named(f"{COLUMN_NAMES['path']} {RARER_NAMES['path']}", free)
    for fits in (is_file_name, locator.may_name_a_picture, is_url):
        counted = list if fits is is_file_name else set  # Counts name numbered pictures too.
        columns = [i for i in free if 2 * sum(map(fits, counted(samples[i]))) > rows]
        columns = [i for i in by_name if i in columns][:1] or columns
        if len(columns) > 1 and fits is not is_url:
            raise _which(table, "path", [[i] for i in columns])
        if columns:
            return columns[0]
    if by_name:
        return by_name[0]
    raise NoLabelsError(
        f"{table.file} has no column that names pictures under {locator.root}. Name one with "
        "--path_column, or give the pictures' folder as --image_root."
    )


def _split_columns(table: Table, free: list[int]) -> list[int]:
    if by_name := table.named(COLUMN_NAMES["split"], free):
        return by_name[:1]
    if not table.header and 2 in free and any(c.lower() in SPLIT_NAMES for c in table.column(2)):
        return [2]
    columns = [i for i in free if _holds_splits(table.column(i))]
    if len({tuple(map(split_of, table.column(i))) for i in columns}) > 1:
        raise _which(table, "split", [[i] for i in columns])
    marks = [i for i in marked_splits(table, free) if {*map(is_marked, table.column(i))} >= {0, 1}]
    # Alone, a bare "valid" may mean "sound", and a bare "train" may be a class.
    if (keys := [table.keys[i] for i in marks]) == ["valid"] and not columns:
        log.warning("If valid marks %s's validation split, give --split_column=valid.", table.file)
    is_unclear = keys == ["valid"] or (keys == ["train"] and not named_labels(table))
    return columns[:1] or ([] if is_unclear else marks)


def _holds_splits(cells: list[str]) -> bool:
    """Whether most cells name splits, of more than one kind. An empty one is for training."""
    splits = {
        x: split for x in islice(dict.fromkeys(cells), 20) if (split := split_of(x or "train"))
    }
    filled = list(filter(None, cells))
    return len({*splits.values()}) > 1 and 2 * sum(c in splits for c in filled) > len(filled)


def marked_splits(table: Table, columns: Sequence[int]) -> dict[int, str]:
    """Those of the columns that are like is_valid, each with the split that it marks."""
    names = {i: split_of(re.sub("^(is|in|for)", "", header_key(table.name(i)))) for i in columns}
    return {i: split for i, split in names.items() if split and _is_yes_or_no(table.column(i))}


def _is_yes_or_no(cells: list[str]) -> bool:
    """Whether nearly all that are filled in say yes or no. The others are bad rows."""
    marks = [is_marked(cell) for cell in cells if cell]
    others = marks.count(None)
    return bool(marks) and others <= max(2, len(marks) // 50) and 3 * others <= len(marks)


def named_labels(table: Table) -> list[int]:
    """Those that their names, or their place in a list, put forward as the labels."""
    columns = table.named(COLUMN_NAMES["label"]) or table.named(RARER_NAMES["label"])
    keys = [table.keys[i] for i in columns]
    if keys == ["class"]:  # Beside a taxon's name, it may be the rank.
        return columns + table.named(TAXON_NAMES)
    if keys[:1] in (["label"], ["scientificname"]):
        return table.named(keys[0])
    return columns or table.named(CLASS_NUMBERS) or [1] * _is_list(table)


def find_labels(table: Table, free: list[int]) -> list[int]:
    """The column of labels, or one of yes and no for each class. It asks unless one is likely."""
    if by_name := [[i] for i in named_labels(table) if i in free]:
        if len(by_name) > 1:
            raise _which(table, "label", by_name)
        return by_name[0]
    marks = [i for i in free if table.header and _is_yes_or_no(table.column(i))]
    rows = zip(*map(table.column, marks), strict=True)
    single = sum(list(map(is_marked, row)).count(True) == 1 for row in rows)
    one_hot = marks if len(marks) > 1 and 3 * single >= 2 * len(table.rows) else []
    readings = _likely_labels(table, [i for i in free if i not in one_hot])
    if not (readings or one_hot):
        others = listed(_choices(table, "label", [[i] for i in free[:12]]))
        mend = f"Add one, or name it:{others}" if free else "Add one."
        raise NoLabelsError(f"{table.file} has no likely column of labels. {mend}")
    only, *rivals = readings = readings + [one_hot] * bool(one_hot)
    # One column of yes and no may be a flag, and one that is mostly empty a remark.
    is_full = only[0] not in marks and 2 * table.column(only[0]).count("") < len(table.rows)
    if rivals or not (one_hot or is_full):
        raise _which(table, "label", readings)
    return only


def other_labels(table: Table, free: list[int]) -> Choices:
    return _choices(table, "label", _likely_labels(table, free))


def _likely_labels(table: Table, free: list[int]) -> list[list[int]]:
    return [[i] for i in free if could_be_labels(table.name(i), table.column(i))]


def could_be_labels(name: str, cells: Sequence[str]) -> bool:
    """Labels repeat, which captions and ids hardly do, and are no measurements, sites or dates."""
    filled = list(filter(None, cells))
    return (
        1 < len({*filled}) <= max(0.8 * len(filled), 2)
        and not any(re.fullmatch(r"-?\d*[.,]\d*[1-9][\dEe+-]*", cell) for cell in filled[:SAMPLE])
        and NO_LABEL_WORDS.isdisjoint(words_in(name))
        and not resemblance({*filled})
    )


def find_box_columns(table: Table, wanted: bool = True) -> BoxColumns:
    keys = table.keys if wanted else []
    # bbox_width outranks a plain width, which may be the picture's.
    bare = {key: i for i, key in enumerate(keys)}
    bare |= {m[1]: i for i, key in enumerate(keys) if (m := re.fullmatch("b?box(.+)", key))}
    places = {SHORT_NAMES.get(key, key): i for key, i in bare.items()}
    for form, spellings in BOX_FORMS.items():
        for names in map(str.split, spellings):
            if {*names} <= places.keys():
                return BoxColumns(table, tuple(places[name] for name in names), form)
    # A column named "box" may as well number the boxes that specimens are kept in.
    for i in table.named("box bbox boundingbox") if wanted else ():
        if any(re.search(r"\d[\s,;]+\d.*[\s,;]", cell) for cell in table.column(i)):
            return BoxColumns(table, (i,))
    return BoxColumns(table)
