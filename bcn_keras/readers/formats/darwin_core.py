"""Reads Darwin Core (dwc.tdwg.org/text) as GBIF's downloads have it: occurrences and media."""

import csv
import functools
import io
import os
import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from xml.etree.ElementTree import Element

from bcn_keras.common.console import log
from bcn_keras.readers.formats.class_folders import unless_class_folders
from bcn_keras.readers.formats.downloads import FileKey, file_key, match_downloads, pictures_at
from bcn_keras.readers.formats.export import Annotation, Export
from bcn_keras.readers.formats.markup import read_xml
from bcn_keras.readers.formats.sheets import (
    Header,
    Sheet,
    SheetRow,
    has_columns,
    parse_sheet,
    read_sheet,
    tables_at,
)
from bcn_keras.readers.layouts import ranks
from bcn_keras.readers.layouts.layout import Location
from bcn_keras.readers.lists.paths import is_url
from bcn_keras.readers.lists.tabular import is_heading
from bcn_keras.readers.lists.text import NoLabelsError, parsing_as, read_text
from bcn_keras.readers.walk import is_picture_name

LAYOUT = "Darwin Core occurrences"
DESCRIPTOR = "meta.xml"
ARCHIVE_FILES = (DESCRIPTOR, "occurrence.txt", "multimedia.txt")
OCCURRENCE_COLUMNS = "gbifID|occurrenceID species|scientificName"
MEDIA_COLUMNS = "gbifID|coreid|id|occurrenceID identifier|accessURI"
ID_COLUMNS = ("gbifID", "coreid", "id", "occurrenceID")
RANKS = ("kingdom", "phylum", "class", "order", "family", "genus")
EVENT_COLUMNS = "id|eventID eventDate|locationID|locality"
UNCONFIRMED_STATUS = re.compile(
    "machine|predict|automat|reject|incorrect|invalid|not.?accepted|misidentif", re.IGNORECASE
)


def find(location: Location) -> list[Export]:
    """Finds the tables of occurrences whose pictures have been downloaded."""
    if location.options.path_column not in (None, "gbifID"):
        return []
    exports = []
    for file in _candidate_tables(location):
        table = _read_occurrences(file)
        if table is None:
            continue
        export = _to_export(location, table)
        if export:
            exports += unless_class_folders(location, export, _label_column(table))
    return exports


def _candidate_tables(location: Location) -> list[Path]:
    """Returns an archive's occurrences, whichever part of it was given, or else all the tables."""
    files = location.files if location.path.is_dir() else [location.path]
    archives = sorted({file.parent for file in files if file.name.lower() in ARCHIVE_FILES})
    tables = [_table_file(folder, "Occurrence", "occurrence.txt") for folder in archives]
    return [file for file in tables if file.is_file()] or tables_at(location)


def _read_occurrences(file: Path) -> Sheet | None:
    """Reads a table of occurrences, or returns `None` for any other file.

    A table to which somebody has added a column of paths or labels counts as a plain table.
    """
    table = _read_table(file, OCCURRENCE_COLUMNS, "Occurrence")
    if table is None or not table.header.has("species|scientificName"):
        return None
    if "label" in table.header or any(is_heading(name, "path") for name in table.header.names):
        return None
    return table


def _label_column(table: Sheet) -> str:
    """Returns the column of labels, which is `species` if the table has it.

    GBIF's `scientificName` includes authors and subspecies, and may be of any rank.
    """
    return "species" if "species" in table.header else "scientificName"


def _to_export(location: Location, table: Sheet) -> Export | None:
    """Annotates each occurrence's pictures, or returns `None` if none of them is there."""
    table.put_genus_before_epithets(location.classes)
    events = _read_events(table)
    # Under a core of events, `id` is the event's.
    id_columns = ("gbifID", "occurrenceID") if events is not None else ID_COLUMNS
    ids = [row.get(*id_columns) or (row.place if events is not None else "") for row in table.rows]
    occurrences = dict(zip(ids, table.rows, strict=True))
    occurrences.pop("", None)
    files = _find_downloads(location, occurrences, _media_addresses(table, occurrences))
    if not files:
        _report_no_pictures(location, table)
        return None
    num_lacking = len(occurrences) - len(files)
    if num_lacking:
        log.info("%d occurrences of %s have no picture here.", num_lacking, table.file)
    label_column = _label_column(table)
    annotations = [
        _annotate(path, row, label_column, events or {})
        for occurrence_id, row in zip(ids, table.rows, strict=True)
        for path in files.get(occurrence_id, ())
    ]
    return Export(LAYOUT, table.file, annotations)


def _read_events(occurrences: Sheet) -> dict[str, list[SheetRow]] | None:
    """Returns the rows of an archive's core by their ids, or `None` unless it is of events."""
    folder = occurrences.file.parent
    description = _find_description(folder, "Event")
    is_core = description is not None and description.tag.endswith("core")
    file = _table_file(folder, "Event", "event.txt")
    if not (is_core or (description is None and file.is_file())):
        return None
    table = _read_table(file, EVENT_COLUMNS, "Event") if file.is_file() else None
    return {row.get("coreid", "id", "eventID"): [row] for row in table.rows} if table else {}


def _annotate(
    path: str, occurrence: SheetRow, label_column: str, events: dict[str, list[SheetRow]]
) -> Annotation:
    """Returns the annotation of one of an occurrence's pictures."""
    status = occurrence.get("identificationVerificationStatus")
    is_absent = occurrence.get("occurrenceStatus").lower() == "absent"
    annotation = Annotation(
        place=occurrence.place,
        path=path,
        label=occurrence.get(label_column),
        rows=(occurrence, *events.get(occurrence.get("coreid", "id", "eventID"), ())),
        is_confirmed=not (is_absent or UNCONFIRMED_STATUS.search(status)),
        lineage=ranks.lineage_of([occurrence.get(rank) for rank in RANKS]),
        event=occurrence.get(*ID_COLUMNS),
    )
    site = annotation.get("locationID") or annotation.get("locality")
    return annotation._replace(time=annotation.get("eventDate"), site=site)


def _report_no_pictures(location: Location, table: Sheet) -> None:
    """Tells the user how to name the downloads, as an error only if nothing else can give labels.

    The folder's other files may still give them, and so may a column of file names that somebody
    has added to the table.
    """
    first_row = table.rows[0].cells if table.rows else ()
    if any(is_picture_name(cell) for cell in first_row if not is_url(cell)):
        return
    problem = (
        f"{table.file} holds {LAYOUT}, but no picture under {location.locator.root} is named "
        "after one. Download each as GBIFID.jpg or GBIFID_2.jpg, or under the name that its "
        "address ends in. If they lie elsewhere, give --image_root."
    )
    if location.path.is_file():
        raise NoLabelsError(problem)
    log.info("%s", problem)


def _media_addresses(table: Sheet, occurrences: dict[str, SheetRow]) -> list[tuple[str, str]]:
    """Returns (occurrence id, address) for each of the occurrences' media."""
    pairs = [
        (occurrence_id, address)
        for occurrence_id, row in occurrences.items()
        for address in re.split(r"\s*[|;]\s*", row.get("associatedMedia"))
    ]
    file = _table_file(table.file.parent, "Multimedia", "multimedia.txt")
    media = _read_table(file, MEDIA_COLUMNS, "Multimedia") if file.is_file() else None
    by_core_id = defaultdict(list)  # An event's media are those of all its occurrences.
    for occurrence_id, row in occurrences.items():
        by_core_id[row.get(*ID_COLUMNS)].append(occurrence_id)
    for row in media.rows if media else ():
        named = row.get("occurrenceID", "associatedObservationReference")
        owners = [named] if named in occurrences else by_core_id[row.get(*ID_COLUMNS)]
        pairs += [(owner, row.get("accessURI", "identifier")) for owner in owners]
    return [
        (occurrence_id, address)
        for occurrence_id, address in dict.fromkeys(pairs)
        if occurrence_id in occurrences and address
    ]


def _find_downloads(
    location: Location, occurrences: dict[str, SheetRow], addresses: list[tuple[str, str]]
) -> dict[str, list[str]]:
    """Returns each occurrence's pictures, which are named after it or after their addresses."""
    pictures = pictures_at(location)
    by_id = _match_by_id(pictures, occurrences)
    by_address = _match_by_address(pictures, addresses)
    return max(by_id, by_address, key=len)


def _match_by_id(pictures: list[str], occurrences: dict[str, SheetRow]) -> dict[str, list[str]]:
    """Returns the pictures that are named after each occurrence's id or catalogue number."""
    schemes = (
        {
            occurrence_id: file_key(row.get(column))
            for occurrence_id, row in occurrences.items()
            if row.get(column)
        }
        for column in (*ID_COLUMNS, "catalogNumber")
    )
    return match_downloads(pictures, schemes, _ids_in_path)


def _ids_in_path(path: str) -> set[FileKey]:
    """Returns the ids that a picture may be named after.

    It may be stored as 4011.jpg, 4011_2.jpg, 4011/a.jpg or Sitta_europaea_4011223344.jpg.
    """
    *_, folder, name = path.split(os.sep)
    _, stem = file_key(name)
    without_counter = re.sub(r"[ _-]\(?\d{1,2}\)?$", "", stem)
    long_numbers = re.findall(r"\d{7,}", stem)
    return set(map(file_key, {stem, without_counter, folder, *long_numbers}))


def _match_by_address(
    pictures: list[str], addresses: list[tuple[str, str]]
) -> dict[str, list[str]]:
    """Returns the pictures that are named after the ends of each occurrence's addresses."""
    by_folder_and_name, by_name, by_folder = {}, {}, {}
    for _, address in addresses:
        *folders, name = address.split("?")[0].split("/")
        folder = folders[-1] if folders else ""
        by_folder_and_name[address] = file_key(name, folder)
        by_name[address] = file_key(name)
        by_folder[address] = file_key(folder)  # photos/123/large.jpg is saved as 123.jpg.
    matches = match_downloads(pictures, (by_folder_and_name, by_name, by_folder))
    by_occurrence = defaultdict[str, list[str]](list)
    for occurrence_id, address in addresses:
        if address in matches:
            by_occurrence[occurrence_id] += matches[address]
    return by_occurrence


def _read_table(file: Path, columns: str, row_type: str) -> Sheet | None:
    """Reads a table by its header, or else as the descriptor describes that type of row."""
    if has_columns(file, columns):
        if file.suffix.lower() != ".xlsx":
            tab_separated = parse_sheet(file, functools.partial(_split_at_tabs, file), columns)
            if tab_separated:
                return tab_separated
        return read_sheet(file, columns)
    description = _find_description(file.parent, row_type)
    if description is not None and _table_file(file.parent, row_type, "") == file:
        with parsing_as(LAYOUT, file.with_name(DESCRIPTOR), "Download the archive again."):
            return _read_as_described(file, description)
    return None


def _split_at_tabs(file: Path) -> Iterator[tuple[int, list[str]]]:
    """Yields each line's number and cells. Between tabs, a quote is a plain character."""
    for line, text in enumerate(read_text(file).split("\n"), start=1):
        if text.strip():
            yield line, [_unquote(cell.strip()) for cell in text.split("\t")]


def _unquote(cell: str) -> str:
    """Removes the quotes that a spreadsheet puts around some cells when it saves the file again."""
    is_quoted = len(cell) > 1 and cell[0] == cell[-1] == '"'
    return cell[1:-1].replace('""', '"') if is_quoted else cell


def _find_description(folder: Path, row_type: str) -> Element | None:
    """Returns the descriptor's element for the table with that type of row, if there is one."""
    file = folder / DESCRIPTOR
    if not (file.is_file() and b"rowType" in file.read_bytes()):  # Other tools use the name too.
        return None
    for table in read_xml(file):
        if table.get("rowType", "").endswith(f"/{row_type}"):
            return table
    return None


def _table_file(folder: Path, row_type: str, default_name: str) -> Path:
    """Returns the file that the descriptor names for that type of row, or else the default."""
    description = _find_description(folder, row_type)
    name = None if description is None else description.findtext("{*}files/{*}location")
    return folder / (name or default_name).strip()


def _read_as_described(file: Path, description: Element) -> Sheet:
    """Reads a table whose columns the descriptor names.

    The column of ids may be a term's as well, so each row gets its id once more in front.
    """
    terms = {
        int(field.attrib["index"]): re.split("[/#]", field.attrib["term"])[-1]
        for field in description.iterfind("{*}field[@index]")
    }
    id_fields = (*description.iterfind("{*}id"), *description.iterfind("{*}coreid"))
    id_index = int(id_fields[0].attrib["index"]) if id_fields else 0
    lines = _split_as_described(file, description)
    width = max(len(cells) for _, cells in lines)
    header = Header(["coreid", *(terms.get(i, "") for i in range(width))])
    num_header_lines = int(description.get("ignoreHeaderLines", 0))
    rows = []
    for line, cells in lines[num_header_lines:]:
        row_id = "".join(cells[id_index : id_index + 1])  # It is empty if the row is too short.
        rows.append(SheetRow(header, [row_id, *cells], line))
    return Sheet(file, header, rows)


def _split_as_described(file: Path, description: Element) -> list[tuple[int, list[str]]]:
    """Returns each line's number and cells, by the descriptor's separator and quote."""
    quote = description.get("fieldsEnclosedBy", '"')
    reader = csv.reader(
        io.StringIO(read_text(file)),
        delimiter=description.get("fieldsTerminatedBy", ",").replace("\\t", "\t"),
        quotechar=quote or None,
        quoting=csv.QUOTE_MINIMAL if quote else csv.QUOTE_NONE,
    )
    try:
        return [(reader.line_num, [cell.strip() for cell in cells]) for cells in reader if cells]
    except csv.Error as error:
        raise ValueError(f"line {reader.line_num} of {file.name} is not as it says") from error
