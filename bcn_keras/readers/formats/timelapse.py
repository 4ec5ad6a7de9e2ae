"""Reads the CSV file of Timelapse.

Timelapse fixes the columns of the file and the time, and its users add the rest.
"""

import posixpath
import re
from collections.abc import Callable

from bcn_keras.dataset.names import non_class_kind, words_in
from bcn_keras.readers.formats.export import Annotation, Export, label_field_question
from bcn_keras.readers.formats.sheets import Sheet, SheetRow, sheets_among, tables_at
from bcn_keras.readers.layouts import ranks
from bcn_keras.readers.layouts.layout import Location
from bcn_keras.readers.lists.paths import shared_start
from bcn_keras.readers.lists.tabular import header_key

LAYOUT = "an export of Timelapse"
COLUMNS = "File RelativePath"
RESERVED_KEYS = ("rootfolder", "file", "relativepath", "folder", "imagequality", "split", "group")
# The patterns for fields match the words of a field's name, with spaces between them.
SITE_FIELD = r"\b(site|station|location|camera)( ?name| ?id)?$"
NON_LABEL_FIELD = (
    r"\b(date|time|datetime|episode|sequence|notes?|comments?|remarks?|analyst|observer|tagger|by"
    r"|count|number|confidence)$"
)
CLEAR_LABEL_FIELD = r"species|taxon|\blabel\b|(common|scientific) ?name"
POSSIBLE_LABEL_FIELD = r"\b(class|animal|category)\b"
YES_OR_NO = re.compile("true|false|yes|no|wahr|falsch|vrai|faux", re.IGNORECASE)
YES = re.compile("true|yes|wahr|vrai", re.IGNORECASE)
CHOICE_SEPARATOR = re.compile(r",(?=\S)")  # In a field of several choices. "Deer, mule" is one.
DATE_FOLDER = re.compile(r"(19|20)\d\d([_.-]?\d\d){0,2}")
VIDEO_SUFFIXES = (".avi", ".mp4", ".mov", ".asf", ".wmv")


def find(location: Location) -> list[Export]:
    """Returns an export for each of Timelapse's tables.

    Where several folders have a table each, those folders are the sites.
    """
    # Timelapse keeps a copy of each file that it has replaced in Backups.
    tables = [
        file
        for file in tables_at(location)
        if file == location.path or file.parent.name != "Backups"
    ]
    sheets = sheets_among(tables, COLUMNS)
    are_apart = len({sheet.file.parent for sheet in sheets}) > 1
    return [
        _to_export(sheet, location, site_folder=sheet.file.parent.name if are_apart else "")
        for sheet in sheets
    ]


def _to_export(sheet: Sheet, location: Location, site_folder: str) -> Export:
    """Reads one table. `site_folder` is the name of its folder if that is a site, or else empty."""
    sheet.put_genus_before_epithets(location.classes)
    candidates = _likely_label_fields(sheet)
    label_field = next(iter(candidates)) if len(candidates) == 1 else ""
    rank_columns = ranks.rank_headings(
        sheet.header.names, location.options.label_column or label_field
    )
    site_of = _site_reader(sheet, site_folder)
    annotations = [
        Annotation(
            place=row.place,
            path=_path_of(row),
            label=row.get(label_field),
            rows=(row,),
            is_confirmed=not row.is_true("DeleteFlag"),
            lineage=ranks.lineage_of([row.get(name) for name in rank_columns]),
            time=row.get("DateTime") or f"{row.get('Date')} {row.get('Time')}".strip(),
            site=site_of(row),
            event=_episode_of(row, site_folder),
        )
        for row in sheet.rows
        if not row.get("File").lower().endswith(VIDEO_SUFFIXES)
    ]
    export = Export(LAYOUT, sheet.file, annotations, label_separator=CHOICE_SEPARATOR)
    if not label_field:
        question = label_field_question(sheet.file, candidates or _tick_box_fields(sheet))
        return export._replace(label_error=question)
    if location.options.label_column:
        return export
    return export._replace(layout=f"{LAYOUT}, with labels in {label_field!r}")


def _tick_box_fields(sheet: Sheet) -> dict[str, list[str]]:
    """Returns the ticked fields as one choice of `--label_column`, if there are several.

    Some templates have a tick box for each class, in place of a field of names.
    """
    names = [name for name in sheet.header.names if header_key(name) != "deleteflag"]
    ticked = [name for name in names if any(YES.fullmatch(row.get(name)) for row in sheet.rows)]
    return {",".join(ticked): ticked} if len(ticked) > 1 else {}


def _likely_label_fields(sheet: Sheet) -> dict[str, list[str]]:
    """Returns the fields that could hold the labels, with their values.

    Fields whose names say so go first. A name such as Species counts even if the field is empty,
    whereas one such as Class counts only if the field holds words.
    """
    fields = _free_fields(sheet)
    worded = {
        name: values
        for name, values in fields.items()
        if any(map(words_in, values)) and not non_class_kind(values)
    }
    clear = [name for name in fields if _name_matches(name, CLEAR_LABEL_FIELD)]
    best = (
        [name for name in clear if name in worded]
        or [name for name in clear if fields[name]]
        or clear
        or [name for name in worded if _name_matches(name, POSSIBLE_LABEL_FIELD)]
        or [name for name in worded if len(fields[name]) > 1]
    )
    return {name: fields[name] for name in best}


def _free_fields(sheet: Sheet) -> dict[str, list[str]]:
    """Returns the values of each field that is no tick box, and whose name gives no other role."""
    fields = {}
    for name in filter(None, sheet.header.names):
        if header_key(name) in RESERVED_KEYS:
            continue
        if _name_matches(name, NON_LABEL_FIELD) or _name_matches(name, SITE_FIELD):
            continue
        values = sorted({row.get(name) for row in sheet.rows} - {""})
        is_tick_box = bool(values) and all(map(YES_OR_NO.fullmatch, values))
        if not is_tick_box:
            fields[name] = values
    return fields


def _name_matches(name: str, pattern: str) -> bool:
    return bool(re.search(pattern, " ".join(words_in(name))))


def _folders_of(row: SheetRow) -> tuple[str, ...]:
    return tuple(filter(None, re.split(r"[\\/]", row.get("RelativePath"))))


def _path_of(row: SheetRow) -> str:
    name = row.get("File")
    return "/".join((*_folders_of(row), name)) if name else ""


def _site_reader(sheet: Sheet, site_folder: str) -> Callable[[SheetRow], str]:
    """Returns a function that gives a row's site.

    The site is in a field whose name says so, or else it is the `site_folder`, or else the first
    folder that differs among the rows and is no date.
    """
    for name in sheet.header.names:
        if _name_matches(name, SITE_FIELD) and sheet.group_by(name):
            return lambda row: row.get(name)
    if site_folder:
        return lambda row: site_folder
    undated = {
        folders: tuple(folder for folder in folders if not DATE_FOLDER.fullmatch(folder))
        for folders in set(map(_folders_of, sheet.rows))
    }
    level = len(shared_start(undated.values())) if len(set(undated.values())) > 1 else 0

    def site_of(row: SheetRow) -> str:
        folders = undated[_folders_of(row)]
        return folders[level] if level < len(folders) else ""

    return site_of


def _episode_of(row: SheetRow, site_folder: str) -> str:
    """Returns a row's folders and the number of its episode as one id, or "" if it is in none.

    Timelapse writes 25:1|8 for the first of the eight pictures of episode 25.
    """
    match = re.fullmatch(r"(\d+):\d+\|\d+", row.get("Episode", "Sequence"))
    return posixpath.join(site_folder, *_folders_of(row), match[1]) if match else ""
