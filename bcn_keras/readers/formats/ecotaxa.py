"""EcoTaxa's TSV export of plankton and particles: one table, or one for each sample or taxon."""

from bcn_keras.readers.formats.export import Annotation, Export
from bcn_keras.readers.formats.sheets import Sheet, SheetRow, sheets_among, tables_at
from bcn_keras.readers.layouts import ranks
from bcn_keras.readers.layouts.layout import Location

LAYOUT = "an export of EcoTaxa"
COLUMNS = "img_file_name|object_id object_annotation_category|object_annotation_status|img_rank"
TYPES = ("[t]", "[f]")  # A second row may say which columns hold text, and which numbers.
STATUS = "object_annotation_status"


def find(location: Location) -> list[Export]:
    sheets = sheets_among(tables_at(location), COLUMNS)
    return [_export(sheet, is_one_of_several=len(sheets) > 1) for sheet in sheets]


def _export(sheet: Sheet, is_one_of_several: bool) -> Export:
    sample = sheet.file.stem.removeprefix("ecotaxa_") if is_one_of_several else ""
    rows = (row for row in sheet.rows if row.get("img_file_name", "object_id").lower() not in TYPES)
    return Export(LAYOUT, sheet.file, [_object(row, sample) for row in rows])


def _object(row: SheetRow, sample: str) -> Annotation:
    """Its sample, such as a net's haul, is its site. It may have several pictures."""
    return Annotation(
        row.place,
        row.get("img_file_name", "object_id"),
        row.get("object_annotation_category"),
        rows=(row,),
        is_confirmed=STATUS not in row.header or row.get(STATUS).lower() in ("validated", "v"),
        lineage=ranks.lineage_of(row.get("object_annotation_hierarchy").split(">")[:-1]),
        time=_time(row.get("object_date"), row.get("object_time")),
        site=row.get("sample_id") or sample,
        event=row.get("object_id"),
    )


def _time(date: str, clock: str) -> str:
    """It writes 20240531 and 091500, and a spreadsheet drops the first zero."""
    if clock.isdecimal():
        clock = "{}{}:{}{}:{}{}".format(*clock.zfill(6))
    if len(date) == 8 and date.isdecimal():
        date = f"{date[:4]}-{date[4:6]}-{date[6:]}"
    return date and f"{date} {clock}".strip()
