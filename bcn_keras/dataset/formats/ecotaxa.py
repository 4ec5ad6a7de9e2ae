"""EcoTaxa's TSV export of plankton and particles: one table, or one for each sample or taxon."""

from bcn_keras.dataset.formats.export import Annotation, Export
from bcn_keras.dataset.formats.sheets import Row, Sheet, sheets_among, tables_at
from bcn_keras.dataset.layouts import ranks
from bcn_keras.dataset.layouts.layout import Location

LAYOUT = "an export of EcoTaxa"
COLUMNS = "img_file_name|object_id object_annotation_category|object_annotation_status|img_rank"
TYPES = ("[t]", "[f]")  # A second row may say which columns hold text, and which numbers.
STATUS = "object_annotation_status"


def find(location: Location) -> list[Export]:
    return [
        Export(LAYOUT, sheet.file, [_object(x, sheet) for x in sheet.rows if not _is_of_types(x)])
        for sheet in sheets_among(tables_at(location), COLUMNS)
    ]


def _is_of_types(row: Row) -> bool:
    return row.get("img_file_name", "object_id").lower() in TYPES


def _object(row: Row, sheet: Sheet) -> Annotation:
    """Its sample, such as a net's haul, is its site. It may have several pictures."""
    return Annotation(
        row.place,
        row.get("img_file_name", "object_id"),
        row.get("object_annotation_category"),
        rows=(row,),
        is_confirmed=STATUS not in sheet.header or row.get(STATUS).lower() in ("validated", "v"),
        lineage=ranks.lineage_of(row.get("object_annotation_hierarchy").split(">")[:-1]),
        time=_time(row.get("object_date"), row.get("object_time")),
        site=row.get("sample_id") or sheet.file.stem.removeprefix("ecotaxa_"),
        event=row.get("object_id"),
    )


def _time(date: str, clock: str) -> str:
    """It writes 20240531 and 091500, and a spreadsheet drops the first zero."""
    if clock.isdecimal():
        clock = "{}{}:{}{}:{}{}".format(*clock.zfill(6))
    if len(date) == 8 and date.isdecimal():
        date = f"{date[:4]}-{date[4:6]}-{date[6:]}"
    return date and f"{date} {clock}".strip()
