"""Reads EcoTaxa's TSV export of plankton and particles: one table, or one per sample or taxon."""

from bcn_keras.common.console import log
from bcn_keras.readers.formats.export import Annotation, Export
from bcn_keras.readers.formats.sheets import Sheet, SheetRow, sheets_among, tables_at
from bcn_keras.readers.layouts import ranks
from bcn_keras.readers.layouts.layout import Location

LAYOUT = "an export of EcoTaxa"
COLUMNS = "img_file_name|object_id object_annotation_category|object_annotation_status|img_rank"
TYPE_MARKS = ("[t]", "[f]")  # A second row may say which columns hold text, and which numbers.
STATUS_COLUMN = "object_annotation_status"


def find(location: Location) -> list[Export]:
    """Returns an export for each of EcoTaxa's tables."""
    sheets = sheets_among(tables_at(location), COLUMNS)
    return [_to_export(sheet, is_one_of_several=len(sheets) > 1) for sheet in sheets]


def _to_export(sheet: Sheet, is_one_of_several: bool) -> Export:
    """Reads one table. Among several, its name stands in for the sample of rows that have none."""
    default_sample = sheet.file.stem.removeprefix("ecotaxa_") if is_one_of_several else ""
    rows = [row for row in sheet.rows if _path_of(row).lower() not in TYPE_MARKS]
    annotations = [_annotate(row, default_sample) for row in _of_first_rank(rows)]
    return Export(LAYOUT, sheet.file, annotations)


def _of_first_rank(rows: list[SheetRow]) -> list[SheetRow]:
    """Keeps each object's main picture. Those of a higher `img_rank` are masks or other views."""

    def rank_of(row: SheetRow) -> int:
        return int(row.get("img_rank")) if row.get("img_rank").isdecimal() else 0

    first_ranks: dict[str, int] = {}
    for row in sorted(rows, key=rank_of):
        first_ranks.setdefault(row.get("object_id", "img_file_name"), rank_of(row))
    kept = [
        row for row in rows if rank_of(row) == first_ranks[row.get("object_id", "img_file_name")]
    ]
    if len(kept) < len(rows):
        log.info("Passed over %d further pictures of objects, by img_rank.", len(rows) - len(kept))
    return kept


def _path_of(row: SheetRow) -> str:
    return row.get("img_file_name", "object_id")


def _annotate(row: SheetRow, default_sample: str) -> Annotation:
    """Returns the annotation of one picture of an object.

    The sample, such as a net's haul, is the site, and the object is the event.
    """
    is_validated = row.get(STATUS_COLUMN).lower() in ("validated", "v")
    return Annotation(
        place=row.place,
        path=_path_of(row),
        label=row.get("object_annotation_category"),
        rows=(row,),
        is_confirmed=is_validated or STATUS_COLUMN not in row.header,
        lineage=ranks.lineage_of(row.get("object_annotation_hierarchy").split(">")[:-1]),
        time=_format_time(row.get("object_date"), row.get("object_time")),
        site=row.get("sample_id") or default_sample,
        event=row.get("object_id"),
    )


def _format_time(date: str, clock: str) -> str:
    """Turns EcoTaxa's 20240531 and 091500 into "2024-05-31 09:15:00"."""
    if not date:
        return ""
    if clock.isdecimal():
        digits = clock.zfill(6)  # A spreadsheet drops the leading zeros.
        clock = f"{digits[:2]}:{digits[2:4]}:{digits[4:6]}"
    if len(date) == 8 and date.isdecimal():
        date = f"{date[:4]}-{date[4:6]}-{date[6:]}"
    return f"{date} {clock}".strip()
