"""Reads Camtrap DP (camtrap-dp.tdwg.org): tables of deployments, media and observations."""

import bisect
import dataclasses
import datetime
import operator
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from bcn_keras.common.errors import UserError
from bcn_keras.dataset.lineages import Lineage
from bcn_keras.dataset.table import class_name
from bcn_keras.readers.formats.downloads import file_key, match_single_downloads
from bcn_keras.readers.formats.export import Annotation, Export
from bcn_keras.readers.formats.sheets import (
    Sheet,
    SheetRow,
    has_columns,
    sheet_beside,
    sheets_among,
    tables_at,
)
from bcn_keras.readers.layouts import ranks
from bcn_keras.readers.layouts.layout import Location
from bcn_keras.readers.lists.paths import is_url
from bcn_keras.readers.lists.text import parsing_as, read_json
from bcn_keras.readers.times import read_times

LAYOUT = "a Camtrap DP package"
DESCRIPTOR = "datapackage.json"
MEDIA_COLUMNS = "mediaID filePath"
OBSERVATION_COLUMNS = "observationID|mediaID observationType|scientificName"
DEPLOYMENT_COLUMNS = "deploymentID deploymentStart|start|locationID|locationName"
BOX_COLUMNS = ("bboxX", "bboxY", "bboxWidth", "bboxHeight")
TYPES_THAT_ARE_CLASSES = ("blank", "human", "vehicle")


def find(location: Location) -> list[Export]:
    """Finds the packages, given their folder, a descriptor or any of their tables.

    Raises:
        UserError: There is a table of observations, but none of media.
    """
    described = [_read_described(location, file) for file in _descriptors_at(location)]
    if described and all(described):
        return list(filter(None, described))
    files = tables_at(location)
    media_tables = sheets_among(files, MEDIA_COLUMNS)
    if not media_tables and _is_part_of_package(location.path, files):
        folder = dataclasses.replace(location, path=location.path.parent)
        media_tables = sheets_among(tables_at(folder), MEDIA_COLUMNS)
    if not (media_tables or location.options.path_column):
        orphans = sheets_among(files, f"{OBSERVATION_COLUMNS} mediaID observationLevel")
        if orphans:
            raise UserError(
                f"{orphans[0].file} is part of {LAYOUT}. Put a sound media.csv beside it."
            )
    exports = (_read_package(location, media) for media in media_tables)
    return [export for export in exports if export]


def _descriptors_at(location: Location) -> list[Path]:
    files = location.files if location.path.is_dir() else [location.path]
    return [file for file in files if file.name.lower() == DESCRIPTOR]


def _read_described(location: Location, descriptor: Path) -> Export | None:
    """Reads the tables that a descriptor names, or returns `None` unless they are there."""
    try:
        paths = {item["name"]: item.get("path", ()) for item in read_json(descriptor)["resources"]}
        media = _read_resource(descriptor, paths["media"], MEDIA_COLUMNS)
        observations = _read_resource(descriptor, paths["observations"], OBSERVATION_COLUMNS)
        deployments = _read_resource(descriptor, paths.get("deployments", ()), DEPLOYMENT_COLUMNS)
    except (UserError, LookupError, TypeError, AttributeError):  # Other tools use the name too.
        return None
    if not (media and observations):
        return None
    annotations = _read_tables(location, media, observations, deployments, descriptor)
    # The paths of the media start from the descriptor, wherever their table lies.
    is_beside = observations.file.parent == descriptor.parent
    return Export(LAYOUT, observations.file if is_beside else descriptor, annotations)


def _read_resource(descriptor: Path, paths: str | Sequence[str], columns: str) -> Sheet | None:
    """Reads a table, which may lie in several files. None may lie outside the package."""
    names = [paths] if isinstance(paths, str) else paths
    local = (name.rpartition("/")[2] if is_url(name) else name for name in names)
    package = Path(os.path.abspath(descriptor.parent))
    files = [Path(os.path.normpath(package / name)) for name in local]
    if not all(file.is_relative_to(package) and file.is_file() for file in files):
        return None
    parts = sheets_among(files, columns)
    if not parts or len(parts) < len(files):
        return None
    return parts[0]._replace(rows=[row for part in parts for row in part.rows])


def _is_part_of_package(path: Path, tables: list[Path]) -> bool:
    """Returns whether the path is a package's descriptor, deployments or observations."""
    if not path.is_file():
        return False
    if path.name.lower() in (DESCRIPTOR, "deployments.csv"):
        return True
    return any(has_columns(table, OBSERVATION_COLUMNS) for table in tables)


def _read_package(location: Location, media: Sheet) -> Export | None:
    """Reads the package around a table of media, or returns `None` if it belongs to none."""
    observations = _find_observations(location, media)
    if not (observations or media.header.has("filePublic|fileMediatype")):
        return None
    deployments = sheet_beside(media.file, "deployment", DEPLOYMENT_COLUMNS)
    candidates = (folder / DESCRIPTOR for folder in media.file.parents[:2])
    descriptor = next(filter(Path.is_file, candidates), None)
    annotations = _read_tables(location, media, observations, deployments, descriptor)
    if observations:
        return Export(LAYOUT, observations.file, annotations)
    error = UserError(f"{media.file} is part of {LAYOUT}. Put a sound observations.csv beside it.")
    return Export(LAYOUT, media.file, annotations, label_error=error)


def _read_tables(
    location: Location,
    media: Sheet,
    observations: Sheet | None,
    deployments: Sheet | None,
    descriptor: Path | None,
) -> list[Annotation]:
    pictures = _read_media(
        location, media, deployments.group_by("deploymentID") if deployments else {}
    )
    lineages = _read_lineages(descriptor) if descriptor else {}
    return list(_annotate(pictures, observations.rows if observations else [], lineages))


def _find_observations(location: Location, media: Sheet) -> Sheet | None:
    """Returns the table of observations that the user gave, or else one beside the media."""
    if location.path.is_file():
        given = sheets_among(tables_at(location), OBSERVATION_COLUMNS)
        if given:
            return given[0]
    usual = sheet_beside(media.file, "observations", OBSERVATION_COLUMNS)
    return usual or sheet_beside(media.file, "", OBSERVATION_COLUMNS)


def _read_media(
    location: Location, media: Sheet, deployments: dict[str, list[SheetRow]]
) -> dict[str, Annotation | None]:
    """Returns an unlabelled annotation for each `mediaID`, or `None` for a video or a sound."""
    downloads = _find_downloads(location, media)

    def read_picture(row: SheetRow) -> Annotation | None:
        if row.get("fileMediatype").startswith(("video", "audio")):
            return None
        deployment_rows = deployments.get(row.get("deploymentID"), [])[:1]
        site = deployment_rows[0].get("locationName", "locationID") if deployment_rows else ""
        return Annotation(
            place=f"{row.place} of {media.file.name}",
            path=downloads.get(row.get("mediaID")) or row.get("filePath"),
            rows=(row, *deployment_rows),
            time=row.get("timestamp"),
            site=site or row.get("deploymentID"),
            event=row.get("eventID", "sequenceID"),
        )

    return {row.get("mediaID") or row.place: read_picture(row) for row in media.rows}


def _find_downloads(location: Location, media: Sheet) -> dict[str, str]:
    """Returns the local files of the media whose paths are URLs, by `mediaID`."""
    remote = {row.get("mediaID"): row for row in media.rows if is_url(row.get("filePath"))}
    if not remote:
        return {}
    schemes = (
        {media_id: file_key(row.get(name), row.get(folder)) for media_id, row in remote.items()}
        for name in ("mediaID", "filePath", "fileName")
        for folder in ("deploymentID", "")
    )
    return match_single_downloads(location, schemes)


def _annotate(
    media: dict[str, Annotation | None], observations: list[SheetRow], lineages: dict[str, Lineage]
) -> Iterator[Annotation]:
    """Yields each picture once for each observation that applies, or unlabelled if none does.

    What a person said of the picture itself goes before what one said of its whole event. Failing
    both, the picture's other observations apply, such as a machine's guesses.
    """
    by_media = defaultdict(list)
    for row in observations:
        media_id = row.get("mediaID")
        by_media[media_id].append(row)
        if media_id and media_id not in media:
            yield Annotation(row.place, "", problem=f"the media have no mediaID {media_id}")
    pictures = {
        media_id: _with_event(picture, by_media[media_id])
        for media_id, picture in media.items()
        if picture
    }
    # An observation that names no media is of a whole event.
    via_event = _spread_event_observations(pictures, by_media[""])
    for media_id, picture in pictures.items():
        picture = _with_event(picture, via_event[media_id])
        rows = (
            _labelled_by_a_person(by_media[media_id])
            or _labelled_by_a_person(via_event[media_id])
            or by_media[media_id]
        )
        for row in rows:
            yield _with_observation(picture, row, lineages)
        if not rows:
            yield picture


def _with_event(picture: Annotation, observations: list[SheetRow]) -> Annotation:
    """Gives a picture that has no event the first one that its observations name."""
    events = (picture.event, *(row.get("eventID") for row in observations))
    return picture._replace(event=next(filter(None, events), ""))


def _with_observation(
    picture: Annotation, observation: SheetRow, lineages: dict[str, Lineage]
) -> Annotation:
    """Gives a picture the label and box of an observation."""
    label = _label_of(observation)
    labelled = picture._replace(
        place=observation.place,
        label=label,
        rows=(observation, *picture.rows),
        is_confirmed=_is_by_a_person(observation),
        lineage=lineages.get(label, ()),
    )
    numbers = [observation.get(name) for name in BOX_COLUMNS]
    is_point = not any(size.strip("0.,") for size in numbers[2:])
    return labelled if is_point else labelled.with_box(numbers, "corner and size")


def _spread_event_observations(
    pictures: dict[str, Annotation], observations: list[SheetRow]
) -> defaultdict[str, list[SheetRow]]:
    """Returns the observations of whole events that cover each picture, by `mediaID`.

    An event holds the media with its id, and its deployment's media from its start to its end.
    """
    times = _read_event_times(pictures.values(), observations)
    media_by_event = defaultdict(list)
    timelines = defaultdict(list)  # Each deployment's (time, mediaID), in order.
    for media_id, picture in pictures.items():
        media_by_event[picture.event].append(media_id)
        if picture.time in times:
            timelines[picture.get("deploymentID")].append((times[picture.time], media_id))
    for timeline in timelines.values():
        timeline.sort()

    covering = defaultdict(list)
    for row in observations:
        event = row.get("eventID", "sequenceID")
        media_ids = set(media_by_event[event]) if event else set()
        start = times.get(row.get("eventStart"))
        end = times.get(row.get("eventEnd"))
        if start and end:
            timeline = timelines[row.get("deploymentID")]
            first = bisect.bisect_left(timeline, start, key=operator.itemgetter(0))
            stop = bisect.bisect_right(timeline, end, key=operator.itemgetter(0))
            media_ids |= {media_id for _, media_id in timeline[first:stop]}
        for media_id in media_ids:
            covering[media_id].append(row)
    return covering


def _read_event_times(
    pictures: Iterable[Annotation], observations: list[SheetRow]
) -> dict[str, datetime.datetime]:
    """Parses the cells that time the events and the pictures. A time with no zone counts as UTC."""
    cells = [row.get(name) for row in observations for name in ("eventStart", "eventEnd")]
    if observations:  # The pictures' times serve only to place them in events.
        cells += [picture.time for picture in pictures]
    times = read_times(cells)
    return {cell: time.replace(tzinfo=time.tzinfo or datetime.UTC) for cell, time in times.items()}


def _label_of(observation: SheetRow) -> str:
    """Returns the species, a type such as "blank", or an empty string if it is unidentified."""
    kind = observation.get("observationType").lower()
    if kind in TYPES_THAT_ARE_CLASSES:
        return kind
    return "" if kind in ("unknown", "unclassified") else observation.get("scientificName")


def _is_by_a_person(observation: SheetRow) -> bool:
    return observation.get("classificationMethod").lower() != "machine"


def _labelled_by_a_person(observations: list[SheetRow]) -> list[SheetRow]:
    return [row for row in observations if _label_of(row) and _is_by_a_person(row)]


def _read_lineages(descriptor: Path) -> dict[str, Lineage]:
    """Reads the lineage of each taxon."""
    lineages = {}
    with parsing_as(LAYOUT, descriptor, "Export it again.", fault="its taxa are incomplete"):
        for taxon in read_json(descriptor).get("taxonomic") or ():
            name = class_name(taxon.get("scientificName") or "")
            is_species = "species" in str(taxon.get("taxonRank"))
            genus = {"genus": name.partition(" ")[0]} if is_species else {}
            lineages[name] = ranks.lineage_of_category(genus | taxon)
    return lineages
