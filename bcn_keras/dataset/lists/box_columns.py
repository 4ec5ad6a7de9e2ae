"""The columns of a table that give a box."""

import re
from typing import NamedTuple

from bcn_keras.dataset.lists.rows import Row
from bcn_keras.dataset.lists.table import Table
from bcn_keras.errors import UserError
from bcn_keras.images.boxes import Box, box_of, parse_box

IN_ONE_CELL = ("box", "bbox", "boundingbox")
# Corners first: beside them, a width and a height are the whole picture's.
FORMS = {
    "corners": ("xmin ymin xmax ymax", "x1 y1 x2 y2", "left top right bottom"),
    "centre and size": ("xcenter ycenter w h", "xcentre ycentre w h", "cx cy w h"),
    "corner and size": ("x y w h", "left top w h", "xmin ymin w h"),
}
SHORT_NAMES = {"width": "w", "height": "h"}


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

    def in_words(self) -> str:
        return f"boxes ({self.form}) in {', '.join(repr(self.table.name(i)) for i in self.columns)}"


def find_box_columns(table: Table, wanted: bool = True) -> BoxColumns:
    keys = table.keys if wanted else []
    # bbox_width outranks a plain width, which may be the picture's.
    bare = {key: i for i, key in enumerate(keys)}
    bare |= {m[1]: i for i, key in enumerate(keys) if (m := re.fullmatch("b?box(.+)", key))}
    places = {SHORT_NAMES.get(key, key): i for key, i in bare.items()}
    for form, spellings in FORMS.items():
        for names in map(str.split, spellings):
            if {*names} <= places.keys():
                return BoxColumns(table, tuple(places[name] for name in names), form)
    # A column named "box" may as well number the boxes that specimens are kept in.
    single = (i for i, key in enumerate(keys) if key in IN_ONE_CELL)
    listing = (
        i for i in single if any(re.search(r"\d[\s,;]+\d.*[\s,;]", c) for c in table.column(i))
    )
    return BoxColumns(table, tuple(listing)[:1])
