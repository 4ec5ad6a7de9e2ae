"""Which column of a table is which: by its name if that tells, and else by what it holds."""

import functools
import re
from typing import NamedTuple

from bcn_keras.console import log, some
from bcn_keras.dataset.lists.paths import Locator, is_url
from bcn_keras.dataset.lists.rows import Row
from bcn_keras.dataset.lists.tabular import (
    COLUMN_NAMES,
    RARER_NAMES,
    Named,
    Table,
    header_key,
    named_columns,
)
from bcn_keras.dataset.lists.text import NoLabelsError
from bcn_keras.dataset.names import split_of
from bcn_keras.dataset.table import SPLIT_NAMES
from bcn_keras.dataset.walk import is_picture_name
from bcn_keras.errors import UserError
from bcn_keras.images.boxes import Box, box_of, parse_box

SAMPLE = 100  # Rows that are searched for on the disk to find the column of pictures.
MARKS = {
    **dict.fromkeys(("true", "yes", "y", "x", "wahr", "vrai"), True),
    **dict.fromkeys(("false", "no", "n", "", "falsch", "faux"), False),
}
BOX_NAMES = ("box", "bbox", "boundingbox")
# Corners first: beside them, a width and a height are the whole picture's.
BOX_FORMS = {
    "corners": ("xmin ymin xmax ymax", "x1 y1 x2 y2", "left top right bottom"),
    "centre and size": ("xcenter ycenter w h", "xcentre ycentre w h", "cx cy w h"),
    "corner and size": ("x y w h", "left top w h", "xmin ymin w h"),
}
SHORT_NAMES = {"width": "w", "height": "h"}


class Columns(NamedTuple):
    """Positions in a row.

    Attributes:
        roles: The path, and any of the label, split, group and description.
        one_hot: In place of a label, a column of yes or no for each class.
        split_flags: In place of a split, columns such as is_valid, each with the split it marks.
        label_is_guessed: Only what it holds suggests the column of labels.
    """

    roles: dict[str, int]
    one_hot: list[int]
    split_flags: dict[int, str]
    label_is_guessed: bool = False


class BoxColumns(NamedTuple):
    """With no `columns`, every row has the whole picture."""

    table: Table
    columns: tuple[int, ...] = ()
    form: str = "corner and size"

    def box(self, row: Row) -> Box:
        line, cells = row
        own = [cells[i] if i < len(cells) else "" for i in self.columns]
        try:
            return parse_box(own[0]) if len(own) == 1 else box_of(own, self.form)
        except ValueError as error:
            raise UserError(
                f"{self.table.file}, line {line}: the box is {' '.join(own)!r}, but {error}. Mend "
                "it, or give --boxes=false for the whole pictures."
            ) from None


@functools.lru_cache(64)
def is_marked(cell: str) -> bool | None:
    """A cell's yes or no, in words or as 1 or 0 in any notation. `None` for anything else."""
    try:
        return {0.0: False, 1.0: True}.get(float(cell.replace(",", ".")))
    except ValueError:
        return MARKS.get(cell.lower())


def find_columns(table: Table, named: Named, locator: Locator) -> Columns:
    """The columns of the `named` roles. Labels and splits are sought only if "label" is one."""
    roles = named_columns(table.header, named)
    _check_header(table, roles, named)
    if "path" not in roles:
        roles["path"] = _path_column(table, locator)
    elif not named["path"] and not _leads_to_pictures(table, roles["path"], locator):
        # An "image" column of ids or links may stand beside the files' own.
        others = [i for i in range(table.width) if i not in roles.values()]
        found = [i for i in others if _leads_to_pictures(table, i, locator)]
        roles["path"] = found[0] if len(found) == 1 else roles["path"]
    if "label" not in named:
        return Columns(roles, [], {})
    if not table.header and roles["path"] == 0:
        roles["label"] = 1

    def free() -> list[int]:
        return [i for i in range(table.width) if i not in roles.values() and i not in flags]

    flags: dict[int, str] = {}
    if "split" not in roles:
        roles |= _split_column(table, free())
    if "split" not in roles:
        flags = _split_flags(table, free(), has_label="label" in roles)
    elif (marked := _flagged_split(table.name(roles["split"]))) and _is_yes_or_no(
        table.column(roles["split"])
    ):
        flags = {roles.pop("split"): marked}
    if "label" in roles:
        return Columns(roles, [], flags)
    by_name = _by_rarer_name(table, "label", free())
    if not by_name and (one_hot := _one_hot(table, free())):
        return Columns(roles, one_hot, flags)
    label = _label_column(table, by_name, free())
    return Columns(roles | {"label": label}, [], flags, label_is_guessed=not by_name)


def _check_header(table: Table, roles: dict[str, int], named: Named) -> None:
    keys = table.keys
    for role, name in named.items():
        if name and table.header and role not in roles:
            raise UserError(
                f"{table.file}: --{role}_column={name} is not among {', '.join(table.header)}."
            )
        if role not in roles or role == "description":
            continue
        rivals = [key for key in keys if key in COLUMN_NAMES[role].split()]
        if keys.count(keys[roles[role]]) > 1:
            raise UserError(
                f"{table.file}: two columns are named {table.name(roles[role])}. Rename one."
            )
        # "class" beside "species" may be the taxonomic rank: only the user knows.
        if role == "label" and not name and len(rivals) > 1 and "label" not in rivals:
            raise _undecided(table, role, [keys.index(key) for key in rivals])


def _undecided(table: Table, role: str, columns: list[int]) -> UserError:
    mend = f"Choose one with --{role}_column" if table.header else "Give the file a header"
    names = " or ".join(map(table.name, columns))
    return UserError(f"{table.file}: the {role}s could be in {names}. {mend}.")


def _by_rarer_name(table: Table, role: str, columns: list[int]) -> list[int]:
    keys = dict(enumerate(table.keys))
    return [i for name in RARER_NAMES[role].split() for i in columns if keys.get(i) == name]


def _leads_to_pictures(table: Table, column: int, locator: Locator) -> bool:
    cells = filter(None, table.column(column, SAMPLE))
    return any(
        (is_picture_name(c) and not is_url(c)) or locator.may_name_a_picture(c) for c in cells
    )


def _path_column(table: Table, locator: Locator) -> int:
    if not table.header and is_picture_name(table.rows[0][1][0]):
        return 0
    samples = {i: set(table.column(i, SAMPLE)) - {""} for i in range(table.width)}
    rows = len(table.rows[:SAMPLE])
    for fits in (
        lambda cell: is_picture_name(cell) and not is_url(cell),
        locator.may_name_a_picture,
        is_url,
    ):
        columns = [i for i, cells in samples.items() if 2 * sum(map(fits, cells)) > rows]
        if by_name := _by_rarer_name(table, "path", columns):
            return by_name[0]
        if len(columns) > 1 and fits is not is_url:
            raise _undecided(table, "path", columns)
        if columns:
            return columns[0]
    if by_name := _by_rarer_name(table, "path", list(samples)):
        return by_name[0]
    raise NoLabelsError(
        f"{table.file} has no column that names pictures under {locator.root}. Name one with "
        "--path_column, or give the pictures' folder as --image_root."
    )


def _split_column(table: Table, free: list[int]) -> dict[str, int]:
    if not table.header and 2 in free and any(c.lower() in SPLIT_NAMES for c in table.column(2)):
        return {"split": 2}
    columns = [i for i in free if _holds_splits(table.column(i))]
    if len({tuple(map(split_of, table.column(i))) for i in columns}) > 1:
        raise _undecided(table, "split", columns)
    return {"split": columns[0]} if columns else {}


def _holds_splits(cells: list[str]) -> bool:
    """Whether most cells name splits. The others are refused later, each with its line."""
    values = set(cells) - {""}
    if len(values) > 20:
        return False
    splits = {value: split for value in values if (split := split_of(value))}
    if splits.keys() == values:
        return len({splits.get(cell, "train") for cell in cells}) > 1
    return len(set(splits.values())) > 1 and sum(c in splits for c in cells) > len(cells) / 2


def _flagged_split(name: str) -> str | None:
    return split_of(re.sub(r"^(is|in|for)", "", header_key(name)))


def _is_yes_or_no(cells: list[str]) -> bool:
    """Whether nearly all cells say yes or no. The others are refused later, by their lines."""
    others = sum(is_marked(cell) is None for cell in cells)
    return others <= max(2, len(cells) // 50) and 3 * others <= len(cells)


def _split_flags(table: Table, free: list[int], has_label: bool) -> dict[int, str]:
    """Among classes, a bare "train" may be one. Elsewhere a bare "valid" may mean "sound"."""
    flags = {
        i: split
        for i in free
        if table.header
        and (split := _flagged_split(table.name(i)))
        and _is_yes_or_no(cells := table.column(i))
        and len({bool(is_marked(cell)) for cell in cells}) == 2
    }
    if len(flags) != 1:
        return flags
    [column] = flags
    if table.keys[column] == "valid":
        log.warning(
            "%s: if the column %s marks the validation pictures, give --split_column=%s.",
            *(table.file, table.name(column), table.name(column)),
        )
        return {}
    return flags if has_label or table.keys[column] != "train" else {}


def _one_hot(table: Table, free: list[int]) -> list[int]:
    if not table.header:
        return []
    columns = [i for i in free if table.header[i] and _is_yes_or_no(table.column(i))]
    rows = zip(*map(table.column, columns), strict=True)
    marked = sum(any(map(is_marked, row)) for row in rows)
    return columns if len(columns) > 1 and 2 * marked > len(table.rows) else []


def _label_column(table: Table, by_name: list[int], free: list[int]) -> int:
    if by_name and table.keys[by_name[0]] == "scientificname":
        return by_name[0]
    columns = by_name or [i for i in free if _could_be_labels(table.column(i))]
    if not columns:
        others = some([table.name(i) for i in free], 12) or "no other"
        raise NoLabelsError(
            f"{table.file} has no column of labels: beside the pictures it has {others}. Add "
            "one, or name it with --label_column."
        )
    # A class's number and its name divide the rows alike, and the name is the better label.
    cells = [table.column(i) for i in columns]
    if {len(set(each)) for each in cells} != {len(set(zip(*cells, strict=True)))}:
        raise _undecided(table, "label", columns)
    return min(columns, key=lambda i: table.column(i, 1)[0].isdigit())


def _could_be_labels(cells: list[str]) -> bool:
    """Labels repeat, which captions, ids and measurements hardly do."""
    filled = list(filter(None, cells))
    return 2 * len(filled) > len(cells) and 1 < len(set(filled)) <= max(0.8 * len(filled), 2)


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
    single = (i for i, key in enumerate(keys) if key in BOX_NAMES)
    listing = (
        i for i in single if any(re.search(r"\d[\s,;]+\d.*[\s,;]", c) for c in table.column(i))
    )
    return BoxColumns(table, tuple(listing)[:1])
