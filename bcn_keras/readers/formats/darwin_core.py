"""Darwin Core (dwc.tdwg.org/text), as GBIF's downloads have it: occurrences and their media."""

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
from bcn_keras.readers.formats.downloads import Name, downloaded, name_of, pictures_at
from bcn_keras.readers.formats.export import Annotation, Export
from bcn_keras.readers.formats.markup import read_xml
from bcn_keras.readers.formats.sheets import (
    Header,
    Sheet,
    SheetRow,
    read_sheet,
    sheet_of,
    tables_at,
    way_to,
)
from bcn_keras.readers.layouts import ranks
from bcn_keras.readers.layouts.layout import Location
from bcn_keras.readers.lists.paths import is_url
from bcn_keras.readers.lists.tabular import is_heading
from bcn_keras.readers.lists.text import NoLabelsError, parsing_as, read_text
from bcn_keras.readers.walk import is_picture_name

LAYOUT = "Darwin Core occurrences"
DESCRIPTOR = "meta.xml"
OCCURRENCES = "gbifID|occurrenceID species|scientificName"
MEDIA = "gbifID|coreid|id|occurrenceID identifier|accessURI"
PARTS = (DESCRIPTOR, "occurrence.txt", "multimedia.txt")
KEYS = ("gbifID", "coreid", "id", "occurrenceID")
RANKS = ("kingdom", "phylum", "class", "order", "family", "genus")
GUESSED = re.compile("machine|predict|automat", re.IGNORECASE)


def find(location: Location) -> list[Export]:
    if location.options.path_column not in (None, "gbifID"):
        return []
    exports = []
    for table in filter(None, map(_occurrences, _candidates(location))):
        if export := _export(location, table):
            exports += unless_class_folders(location, export, _label_column(table))
    return exports


def _candidates(location: Location) -> list[Path]:
    """An archive's table of occurrences, whichever part of it was given, or else any table."""
    files = location.files if location.path.is_dir() else [location.path]
    archives = sorted({file.parent for file in files if file.name.lower() in PARTS})
    tables = [_file_of(folder, "Occurrence", "occurrence.txt") for folder in archives]
    return [file for file in tables if file.is_file()] or tables_at(location)


def _occurrences(file: Path) -> Sheet | None:
    """One to which somebody has added their own paths or labels is a table like any other."""
    table = _sheet(file, OCCURRENCES, "Occurrence")
    if not (table and table.header.has("species|scientificName")) or "label" in table.header:
        return None
    return None if any(is_heading(name, "path") for name in table.header.names) else table


def _label_column(table: Sheet) -> str:
    """GBIF's `scientificName` has authors and subspecies, and may be of any rank."""
    return "species" if "species" in table.header else "scientificName"


def _export(location: Location, table: Sheet) -> Export | None:
    occurrences = {key: row for row in table.rows if (key := row.get(*KEYS))}
    files = _files(location, occurrences, _addresses(table, occurrences))
    if not files:
        _say_none_found(location, table)
        return None
    if lacking := len(occurrences) - len(files):
        log.info("%d occurrences of %s have no picture here.", lacking, table.file)
    column = _label_column(table)
    annotations = [
        Annotation(
            row.place,
            path,
            row.get(column),
            rows=(row,),
            is_confirmed=not GUESSED.search(row.get("identificationVerificationStatus")),
            lineage=ranks.lineage_of([row.get(rank) for rank in RANKS]),
            time=row.get("eventDate"),
            site=row.get("locationID", "locality"),
            event=key,
        )
        for row in table.rows
        for key in [row.get(*KEYS)]
        for path in files.get(key, ())
    ]
    return Export(LAYOUT, table.file, annotations)


def _say_none_found(location: Location, table: Sheet) -> None:
    """The folder's other files, or a column that somebody has added, may still give labels."""
    problem = (
        f"{table.file} holds {LAYOUT}, but no picture under {location.locator.root} is named "
        "after one. Download each as GBIFID.jpg or GBIFID_2.jpg, or under the name that its "
        "address ends in. If they lie elsewhere, give --image_root."
    )
    cells = (cell for row in table.rows[:1] for cell in row.cells if not is_url(cell))
    if any(map(is_picture_name, cells)):
        return
    if location.path.is_file():
        raise NoLabelsError(problem)
    log.info("%s", problem)


def _addresses(table: Sheet, occurrences: dict[str, SheetRow]) -> list[tuple[str, str]]:
    """(occurrence, address) for each of their media."""
    pairs = [
        (key, address)
        for key, row in occurrences.items()
        for address in re.split(r"\s*[|;]\s*", row.get("associatedMedia"))
    ]
    file = _file_of(table.file.parent, "Multimedia", "multimedia.txt")
    if file.is_file() and (media := _sheet(file, MEDIA, "Multimedia")):
        pairs += [(row.get(*KEYS), row.get("accessURI", "identifier")) for row in media.rows]
    return [
        (key, address) for key, address in dict.fromkeys(pairs) if key in occurrences and address
    ]


def _files(
    location: Location, occurrences: dict[str, SheetRow], addresses: list[tuple[str, str]]
) -> dict[str, list[str]]:
    """Each occurrence's pictures, which are named after it or after their own addresses."""
    pictures = pictures_at(location)
    ids = (
        {key: name_of(row.get(name)) for key, row in occurrences.items() if row.get(name)}
        for name in (*KEYS, "catalogNumber")
    )
    by_id = downloaded(pictures, ids, _ids_in)
    ends = {str(i): address.split("?")[0].split("/") for i, (_, address) in enumerate(addresses)}
    namings = (
        {i: name_of(parts[-1], "".join(parts[-2:-1])) for i, parts in ends.items()},
        {i: name_of(parts[-1]) for i, parts in ends.items()},
        {i: name_of("".join(parts[-2:-1])) for i, parts in ends.items()},  # photos/123/large.jpg
    )
    by_address = defaultdict[str, list[str]](list)
    for i, files in downloaded(pictures, namings).items():
        by_address[addresses[int(i)][0]] += files
    return max(by_id, by_address, key=len)


def _ids_in(path: str) -> set[Name]:
    """As in 4011.jpg, 4011_2.jpg, 4011/a.jpg and Sitta_europaea_4011223344.jpg."""
    *_, folder, name = path.split(os.sep)
    _, stem = name_of(name)
    ids = {stem, re.sub(r"[ _-]\(?\d{1,2}\)?$", "", stem), folder, *re.findall(r"\d{7,}", stem)}
    return set(map(name_of, ids))


def _sheet(file: Path, columns: str, row_type: str) -> Sheet | None:
    """By its header, or else as the descriptor says. Between tabs, a quote is a plain character."""
    if way_to(file, columns) is not None:
        is_text = file.suffix.lower() != ".xlsx"
        unquoted = sheet_of(file, functools.partial(_tabbed, file), columns) if is_text else None
        return unquoted or read_sheet(file, columns)
    description = _description(file.parent, row_type)
    if description is not None and _file_of(file.parent, row_type, "") == file:
        with parsing_as(LAYOUT, file.with_name(DESCRIPTOR), "Download the archive again."):
            return _as_described(file, description)
    return None


def _tabbed(file: Path) -> Iterator[tuple[int, list[str]]]:
    for line, text in enumerate(read_text(file).split("\n"), start=1):
        if text.strip():
            yield line, [_unwrapped(cell.strip()) for cell in text.split("\t")]


def _unwrapped(cell: str) -> str:
    """A spreadsheet that saves the file again puts quotes around some cells."""
    return cell[1:-1].replace('""', '"') if len(cell) > 1 and cell[0] == cell[-1] == '"' else cell


def _description(folder: Path, row_type: str) -> Element | None:
    file = folder / DESCRIPTOR
    if not (file.is_file() and b"rowType" in file.read_bytes()):  # Other tools use the name too.
        return None
    tables = read_xml(file)
    return next((x for x in tables if x.get("rowType", "").endswith(f"/{row_type}")), None)


def _file_of(folder: Path, row_type: str, otherwise: str) -> Path:
    description = _description(folder, row_type)
    name = None if description is None else description.findtext("{*}files/{*}location")
    return folder / (name or otherwise).strip()


def _as_described(file: Path, description: Element) -> Sheet:
    """The key's column may be a term's as well, so each row gets its cell once more in front."""
    terms = {
        int(field.attrib["index"]): re.split("[/#]", field.attrib["term"])[-1]
        for field in description.iterfind("{*}field[@index]")
    }
    keys = (*description.iterfind("{*}id"), *description.iterfind("{*}coreid"))
    key = int(keys[0].attrib["index"]) if keys else 0
    quote = description.get("fieldsEnclosedBy", '"')
    reader = csv.reader(
        io.StringIO(read_text(file)),
        delimiter=description.get("fieldsTerminatedBy", ",").replace("\\t", "\t"),
        quotechar=quote or None,
        quoting=csv.QUOTE_MINIMAL if quote else csv.QUOTE_NONE,
    )
    try:
        lines = [(reader.line_num, [cell.strip() for cell in cells]) for cells in reader if cells]
    except csv.Error as error:
        raise ValueError(f"line {reader.line_num} of {file.name} is not as it says") from error
    width = max(len(cells) for _, cells in lines)
    header = Header(["coreid", *(terms.get(i, "") for i in range(width))])
    body = lines[int(description.get("ignoreHeaderLines", 0)) :]
    rows = [SheetRow(header, ["".join(x[key : key + 1]), *x], line) for line, x in body]
    return Sheet(file, header, rows)
