"""The CSV file of Timelapse. It fixes the columns of the file and the time; users add the rest."""

import re
from collections.abc import Callable

from bcn_keras.console import some
from bcn_keras.dataset.formats.export import Annotation, Export
from bcn_keras.dataset.formats.sheets import Row, Sheet, sheets_among, tables_at
from bcn_keras.dataset.layouts import ranks
from bcn_keras.dataset.layouts.layout import Location
from bcn_keras.dataset.lists.paths import shared_start
from bcn_keras.dataset.lists.tabular import header_key

LAYOUT = "an export of Timelapse"
COLUMNS = "File RelativePath"
SITE = re.compile(r"(site|station|location|camera)(name|id)?$")
NO_LABEL = re.compile(
    r"^(rootfolder|file|relativepath|folder|imagequality|utcoffset|split|group)$"
    r"|(date|time|episode|sequence|notes?|comments?|remarks?|analyst|observer|tagger|by)$"
)
LABEL = re.compile(r"species|label|taxon|class|(common|scientific)name")
FLAG_OR_COUNTER = re.compile(r"true|false|wahr|falsch|vrai|faux|[\d.,-]+", re.IGNORECASE)
DATED = re.compile(r"(19|20)\d\d([_.-]?\d\d){0,2}")
VIDEOS = (".avi", ".mp4", ".mov", ".asf", ".wmv")


def find(location: Location) -> list[Export]:
    return [_export(x, location) for x in sheets_among(tables_at(location), COLUMNS)]


def _export(sheet: Sheet, location: Location) -> Export:
    fields = _label_fields(sheet)
    field = next(iter(fields)) if len(fields) == 1 else ""
    label = location.options.label_column or field
    parents = [x for x in ranks.RANKS if x in sheet.header and x != header_key(label)]
    parents = [] if {*parents} <= ranks.AMBIGUOUS else parents
    site_of = _site_reader(sheet)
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
            event=_episode(row),
        )
        for row in sheet.rows
        if not row.get("File").lower().endswith(VIDEOS)
    ]
    is_chosen = field and not location.options.label_column
    layout = f"{LAYOUT}, with labels in {field!r}" if is_chosen else LAYOUT
    return Export(layout, sheet.file, annotations, "" if field else _question(fields))


def _label_fields(sheet: Sheet) -> dict[str, list[str]]:
    """The fields that could hold the labels, with their values. One that says so goes first."""
    fields, named = {}, {}
    for name in filter(None, sheet.header.names):
        key, values = header_key(name), sorted(sheet.by(name))
        if NO_LABEL.search(key) or SITE.search(key):
            continue
        has_words = not all(map(FLAG_OR_COUNTER.fullmatch, values))
        if LABEL.search(key) and (has_words or not values):
            named[name] = values
        elif has_words and len(values) > 1:
            fields[name] = values
    return {name: values for name, values in named.items() if values} or named or fields


def _question(fields: dict[str, list[str]]) -> str:
    if not fields:
        return f"is {LAYOUT} with no field of names. Name that of the labels with --label_column."
    choices = (f"\n  --label_column={x!r} gives {some(values)}" for x, values in fields.items())
    return f"is {LAYOUT}, and several fields could hold the labels. Choose one:{''.join(choices)}"


def _folders(row: Row) -> tuple[str, ...]:
    return tuple(filter(None, re.split(r"[\\/]", row.get("RelativePath"))))


def _site_reader(sheet: Sheet) -> Callable[[Row], str]:
    """A field that says so, or else the first folder that differs and is no date."""
    for name in sheet.header.names:
        if SITE.search(header_key(name)) and sheet.by(name):
            return lambda row: row.get(name)
    every = {_folders(row) for row in sheet.rows}
    places = {each: tuple(x for x in each if not DATED.fullmatch(x)) for each in every}
    level = len(shared_start(places.values())) if len({*places.values()}) > 1 else 0
    return lambda row: "".join(places[_folders(row)][level : level + 1])


def _episode(row: Row) -> str:
    """Timelapse writes 25:1|8 for the first of the eight pictures of episode 25."""
    number = re.fullmatch(r"(\d+):\d+\|\d+", row.get("Episode", "Sequence"))
    return "/".join((*_folders(row), number[1])) if number else ""
