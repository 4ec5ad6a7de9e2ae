"""A download from Wildlife Insights: images.csv, with deployments.csv and any sequences.csv."""

from collections.abc import Iterator
from pathlib import PurePosixPath

from bcn_keras.readers.formats.downloads import name_of, one_file_each
from bcn_keras.readers.formats.export import Annotation, Export
from bcn_keras.readers.formats.sheets import Sheet, SheetRow, sheet_beside, sheets_among, tables_at
from bcn_keras.readers.layouts import ranks
from bcn_keras.readers.layouts.layout import Location
from bcn_keras.readers.lists.paths import is_url

LAYOUT = "a download from Wildlife Insights"
IMAGES = "location filename|image_id common_name|wi_taxon_id|identified_by"
SEQUENCES = "sequence_id identified_by|is_blank common_name|wi_taxon_id"
DEPLOYMENTS = "deployment_id placename"
RANKS = ("class", "order", "family", "genus")
NO_LABELS = ("no cv result", "cv needed", "cv failed", "unknown", "unknown species", "animal")
VIDEOS = (".mp4", ".avi", ".mov")


def find(location: Location) -> list[Export]:
    """A large download has several tables of images."""
    files, path = tables_at(location), location.path
    tables = sheets_among(files, IMAGES)
    if not tables and path.is_file() and sheets_among(files, SEQUENCES):
        tables = sheets_among(sorted(path.parent.glob("images*.csv")), IMAGES)
    # Elsewhere a location is the name of a place.
    return [
        Export(LAYOUT, images.file, list(_annotations(location, images)))
        for images in tables
        if "wi_taxon_id" in images.header or any(is_url(x.get("location")) for x in images.rows)
    ]


def _annotations(location: Location, images: Sheet) -> Iterator[Annotation]:
    """In a project of sequences, what was said of a sequence holds for each of its pictures."""
    table = sheet_beside(images.file, "sequences", SEQUENCES)
    sequences = table.by("sequence_id") if table else {}
    table = sheet_beside(images.file, "deployments", DEPLOYMENTS)
    deployments = table.by("deployment_id") if table else {}
    files = _files(location, {_address(row): row for row in images.rows})
    for image in images.rows:
        if image.get("filename").lower().endswith(VIDEOS):
            continue
        deployment = deployments.get(image.get("deployment_id"), [])[:1]
        site = "".join(each.get("placename") for each in deployment)
        stored_in = PurePosixPath(_address(image)).parent
        site = site or image.get("deployment_id")
        for said in sequences.get(image.get("sequence_id"), [image]):
            yield Annotation(
                image.place,
                files.get(_address(image), _address(image)),
                _label(said),
                rows=(_with_binomial(said), image, *deployment),
                is_confirmed=said.get("identified_by").lower() != "computer vision",
                lineage=ranks.lineage_of([said.get(rank) for rank in RANKS]),
                time=image.get("timestamp"),
                site=site or stored_in.name * (stored_in.parent.name == "deployment"),
                event=image.get("sequence_id"),
            )


def _address(image: SheetRow) -> str:
    return image.get("location", "image_id", "filename").replace("\\", "/")


def _files(location: Location, images: dict[str, SheetRow]) -> dict[str, str]:
    """A download has the names in the addresses, and the cards have the cameras' own."""
    namings = [
        {x: name_of(x, PurePosixPath(x).parent.name) for x in images},
        {x: name_of(x) for x in images},
        *(
            {x: name_of(row.get(name), row.get(folder)) for x, row in images.items()}
            for name in ("image_id", "filename")
            for folder in ("deployment_id", "")
        ),
    ]
    return one_file_each(location, namings)


def _with_binomial(row: SheetRow) -> SheetRow:
    """The column `species` holds only the second word of a name, which other genera use too."""
    genus, species = row.get("genus"), row.get("species")
    if not (genus and species) or species.startswith(f"{genus} "):
        return row
    cells = list(row.cells)
    cells[row.header.positions["species"]] = f"{genus} {species}"
    return row._replace(cells=cells)


def _label(row: SheetRow) -> str:
    if row.is_true("is_blank"):
        return "Blank"
    label = _with_binomial(row).get("common_name", "species", *reversed(RANKS))
    return "" if label.lower() in NO_LABELS else label
