"""Reads a download from Wildlife Insights: images.csv, deployments.csv and any sequences.csv."""

from collections.abc import Iterator
from pathlib import PurePosixPath

from bcn_keras.readers.formats.downloads import file_key, match_single_downloads
from bcn_keras.readers.formats.export import Annotation, Export
from bcn_keras.readers.formats.sheets import Sheet, SheetRow, sheet_beside, sheets_among, tables_at
from bcn_keras.readers.layouts import ranks
from bcn_keras.readers.layouts.layout import Location
from bcn_keras.readers.lists.paths import is_url

LAYOUT = "a download from Wildlife Insights"
IMAGE_COLUMNS = "location filename|image_id common_name|wi_taxon_id|identified_by"
SEQUENCE_COLUMNS = "sequence_id identified_by|is_blank common_name|wi_taxon_id"
DEPLOYMENT_COLUMNS = "deployment_id placename"
RANKS = ("class", "order", "family", "genus")
UNIDENTIFIED = ("no cv result", "cv needed", "cv failed", "unknown", "unknown species", "animal")
VIDEO_SUFFIXES = (".mp4", ".avi", ".mov")


def find(location: Location) -> list[Export]:
    """Returns an export for each table of images, of which a large download has several."""
    path = location.path
    files = tables_at(location)
    tables = sheets_among(files, IMAGE_COLUMNS)
    if not tables and path.is_file() and sheets_among(files, SEQUENCE_COLUMNS):
        tables = sheets_among(sorted(path.parent.glob("images*.csv")), IMAGE_COLUMNS)
    return [
        Export(LAYOUT, images.file, list(_read_annotations(location, images)))
        for images in tables
        if _is_from_wildlife_insights(images)
    ]


def _is_from_wildlife_insights(images: Sheet) -> bool:
    """Tells its table from others with such columns, where a `location` is the name of a place."""
    return "wi_taxon_id" in images.header or any(is_url(row.get("location")) for row in images.rows)


def _read_annotations(location: Location, images: Sheet) -> Iterator[Annotation]:
    """Yields an annotation for each identification of each picture.

    In a project of sequences, a sequence's identifications hold for each of its pictures.
    """
    sequence_table = sheet_beside(images.file, "sequences", SEQUENCE_COLUMNS)
    sequences = sequence_table.group_by("sequence_id") if sequence_table else {}
    deployment_table = sheet_beside(images.file, "deployments", DEPLOYMENT_COLUMNS)
    deployments = deployment_table.group_by("deployment_id") if deployment_table else {}
    downloads = _find_downloads(location, {_address_of(row): row for row in images.rows})
    for image in images.rows:
        if image.get("filename").lower().endswith(VIDEO_SUFFIXES):
            continue
        address = _address_of(image)
        deployment_rows = deployments.get(image.get("deployment_id"), [])[:1]
        placename = deployment_rows[0].get("placename") if deployment_rows else ""
        site = placename or image.get("deployment_id") or _deployment_in(address)
        for identification in sequences.get(image.get("sequence_id"), [image]):
            species = identification.get("species")  # Without one, the label may be a parent.
            yield Annotation(
                place=image.place,
                path=downloads.get(address, address),
                label=_label_of(identification),
                rows=(_with_binomial(identification), image, *deployment_rows),
                is_confirmed=identification.get("identified_by").lower() != "computer vision",
                lineage=ranks.lineage_of([identification.get(rank) for rank in RANKS]),
                time=image.get("timestamp"),
                site=site,
                event=image.get("sequence_id"),
                extra_cells=(("species", species),) if species else (),
            )


def _address_of(image: SheetRow) -> str:
    return image.get("location", "image_id", "filename").replace("\\", "/")


def _deployment_in(address: str) -> str:
    """Returns the id in an address that ends in deployment/ID/NAME, or else an empty string."""
    folder = PurePosixPath(address).parent
    return folder.name if folder.parent.name == "deployment" else ""


def _find_downloads(location: Location, images: dict[str, SheetRow]) -> dict[str, str]:
    """Returns the local file of each address.

    Downloaded pictures have the names in their addresses, and those from the memory cards have the
    names that the cameras gave them.
    """
    schemes = [
        {address: file_key(address, PurePosixPath(address).parent.name) for address in images},
        {address: file_key(address) for address in images},
    ]
    schemes += [
        {address: file_key(row.get(name), row.get(folder)) for address, row in images.items()}
        for name in ("image_id", "filename")
        for folder in ("deployment_id", "")
    ]
    return match_single_downloads(location, schemes)


def _with_binomial(row: SheetRow) -> SheetRow:
    """Returns the row with the genus put in front of its species.

    The column `species` holds only the second word of a name, which other genera use too.
    """
    genus, species = row.get("genus"), row.get("species")
    if not (genus and species) or species.startswith(f"{genus} "):
        return row
    cells = list(row.cells)
    cells[row.header.positions["species"]] = f"{genus} {species}"
    return row._replace(cells=cells)


def _label_of(row: SheetRow) -> str:
    """Returns "Blank", the common name or the narrowest taxon, or "" if it is unidentified."""
    if row.is_true("is_blank"):
        return "Blank"
    label = _with_binomial(row).get("common_name", "species", *reversed(RANKS))
    return "" if label.lower() in UNIDENTIFIED else label
