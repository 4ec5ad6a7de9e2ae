"""The CSV file of Timelapse. It fixes the columns of the file and the time; users add the rest."""

import posixpath
import re
from collections.abc import Callable

from bcn_keras.dataset.names import resemblance, words_in
from bcn_keras.readers.formats.export import Annotation, Export, which_field
from bcn_keras.readers.formats.sheets import Sheet, SheetRow, sheets_among, tables_at
from bcn_keras.readers.layouts import ranks
from bcn_keras.readers.layouts.layout import Location
from bcn_keras.readers.lists.paths import shared_start
from bcn_keras.readers.lists.tabular import header_key

LAYOUT = "an export of Timelapse"
COLUMNS = "File RelativePath"
OWN_COLUMNS = ("rootfolder", "file", "relativepath", "folder", "imagequality", "split", "group")
# These match the words of a field's name, with spaces between them.
SITE = r"\b(site|station|location|camera)( ?name| ?id)?$"
NO_LABEL = (
    r"\b(date|time|datetime|episode|sequence|notes?|comments?|remarks?|analyst|observer|tagger|by"
    r"|count|number|confidence)$"
)
LABELS = (r"species|taxon|\blabel\b|(common|scientific) ?name", r"\b(class|animal|category)\b")
FLAG = re.compile("true|false|yes|no|wahr|falsch|vrai|faux", re.IGNORECASE)
TICK = re.compile("true|yes|wahr|vrai", re.IGNORECASE)
DATED = re.compile(r"(19|20)\d\d([_.-]?\d\d){0,2}")
VIDEOS = (".avi", ".mp4", ".mov", ".asf", ".wmv")


def find(location: Location) -> list[Export]:
    """Where each of several folders has its own file, those folders are the sites."""
    # It keeps a copy of each file that it has replaced.
    tables = [x for x in tables_at(location) if x == location.path or x.parent.name != "Backups"]
    sheets = sheets_among(tables, COLUMNS)
    are_apart = len({sheet.file.parent for sheet in sheets}) > 1
    return [_export(sheet, location, sheet.file.parent.name * are_apart) for sheet in sheets]


def _export(sheet: Sheet, location: Location, folder: str) -> Export:
    fields = _label_fields(sheet)
    field = next(iter(fields)) if len(fields) == 1 else ""
    label = location.options.label_column or field
    parents = [x for x in ranks.RANKS if x in sheet.header and x != header_key(label)]
    parents = [] if {*parents} <= ranks.AMBIGUOUS else parents
    site_of = _site_reader(sheet, folder)
    annotations = [
        Annotation(
            row.place,
            row.get("File") and "/".join((*_folders(row), row.get("File"))),
            row.get(field),
            rows=(row,),
            is_confirmed=not row.is_true("DeleteFlag"),
            lineage=ranks.lineage_of([row.get(name) for name in parents]),
            time=row.get("DateTime") or f"{row.get('Date')} {row.get('Time')}".strip(),
            site=site_of(row),
            event=_episode(row, folder),
        )
        for row in sheet.rows
        if not row.get("File").lower().endswith(VIDEOS)
    ]
    is_chosen = field and not location.options.label_column
    layout = f"{LAYOUT}, with labels in {field!r}" if is_chosen else LAYOUT
    doubt = None if field else which_field(sheet.file, fields or _tick_boxes(sheet))
    return Export(layout, sheet.file, annotations, doubt)


def _tick_boxes(sheet: Sheet) -> dict[str, list[str]]:
    """Some templates have one for each class, in place of a field of names."""
    names = [x for x in sheet.header.names if header_key(x) != "deleteflag"]
    ticked = [x for x in names if any(TICK.fullmatch(row.get(x)) for row in sheet.rows)]
    return {",".join(ticked): ticked} if len(ticked) > 1 else {}


def _label_fields(sheet: Sheet) -> dict[str, list[str]]:
    """The fields that could hold the labels, with their values. One that says so goes first."""
    fields = {}
    for name in filter(None, sheet.header.names):
        if not (header_key(name) in OWN_COLUMNS or _says(name, NO_LABEL) or _says(name, SITE)):
            values = sorted({row.get(name) for row in sheet.rows} - {""})
            if not (values and all(map(FLAG.fullmatch, values))):
                fields[name] = values
    in_words = {k: x for k, x in fields.items() if any(map(words_in, x)) and not resemblance(x)}
    for label, among in zip(LABELS, (fields, in_words), strict=True):
        if named := {name: values for name, values in among.items() if _says(name, label)}:
            used = {name: x for name, x in named.items() if name in in_words}
            return used or {name: x for name, x in named.items() if x} or named
    return {name: values for name, values in in_words.items() if len(values) > 1}


def _says(name: str, pattern: str) -> bool:
    return bool(re.search(pattern, " ".join(words_in(name))))


def _folders(row: SheetRow) -> tuple[str, ...]:
    return tuple(filter(None, re.split(r"[\\/]", row.get("RelativePath"))))


def _site_reader(sheet: Sheet, folder: str) -> Callable[[SheetRow], str]:
    """A field that says so, or else the first folder that differs and is no date."""
    for name in sheet.header.names:
        if _says(name, SITE) and sheet.by(name):
            return lambda row: row.get(name)
    every = {_folders(row) for row in sheet.rows}
    places = {each: tuple(x for x in each if not DATED.fullmatch(x)) for each in every}
    level = len(shared_start(places.values())) if len({*places.values()}) > 1 else 0
    return lambda row: folder or "".join(places[_folders(row)][level : level + 1])


def _episode(row: SheetRow, folder: str) -> str:
    """Timelapse writes 25:1|8 for the first of the eight pictures of episode 25."""
    number = re.fullmatch(r"(\d+):\d+\|\d+", row.get("Episode", "Sequence"))
    return posixpath.join(folder, *_folders(row), number[1]) if number else ""
