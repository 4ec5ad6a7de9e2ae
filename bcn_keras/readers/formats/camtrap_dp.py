"""Camtrap DP (camtrap-dp.tdwg.org): tables of deployments, media and observations."""

import bisect
import dataclasses
import datetime
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from bcn_keras.common.errors import UserError
from bcn_keras.dataset.lineages import Lineage
from bcn_keras.dataset.table import class_name
from bcn_keras.readers.formats.downloads import name_of, one_file_each
from bcn_keras.readers.formats.export import Annotation, Export
from bcn_keras.readers.formats.sheets import (
    Sheet,
    SheetRow,
    sheet_beside,
    sheets_among,
    tables_at,
    way_to,
)
from bcn_keras.readers.layouts import ranks
from bcn_keras.readers.layouts.layout import Location
from bcn_keras.readers.lists.paths import is_url
from bcn_keras.readers.lists.text import parsing_as, read_json
from bcn_keras.readers.times import read_times

LAYOUT = "a Camtrap DP package"
DESCRIPTOR = "datapackage.json"
MEDIA = "mediaID filePath"
OBSERVATIONS = "observationID|mediaID observationType|scientificName"
DEPLOYMENTS = "deploymentID deploymentStart|start|locationID|locationName"
BOX = ("bboxX", "bboxY", "bboxWidth", "bboxHeight")
TYPES_THAT_ARE_CLASSES = ("blank", "human", "vehicle")


def find(location: Location) -> list[Export]:
    """From the folder, its descriptor or any of its tables."""
    path, files = location.path, tables_at(location)
    tables = sheets_among(files, MEDIA)
    if not tables and path.is_file():
        is_part = path.name.lower() in (DESCRIPTOR, "deployments.csv")
        if is_part or any(way_to(file, OBSERVATIONS) is not None for file in files):
            tables = sheets_among(tables_at(dataclasses.replace(location, path=path.parent)), MEDIA)
    if not (tables or location.options.path_column):
        for alone in sheets_among(files, f"{OBSERVATIONS} mediaID observationLevel"):
            raise UserError(f"{alone.file} is part of {LAYOUT}. Put a sound media.csv beside it.")
    return [export for media in tables if (export := _package(location, media))]


def _package(location: Location, media: Sheet) -> Export | None:
    given = sheets_among(tables_at(location), OBSERVATIONS) if location.path.is_file() else []
    beside = (sheet_beside(media.file, start, OBSERVATIONS) for start in ("observations", ""))
    observations = given[0] if given else next(filter(None, beside), None)
    if not (observations or media.header.has("filePublic|fileMediatype")):
        return None
    deployments = sheet_beside(media.file, "deployment", DEPLOYMENTS)
    annotations = _annotations(
        _pictures(location, media, deployments.by("deploymentID") if deployments else {}),
        observations.rows if observations else [],
        _lineages(media.file),
    )
    if observations:
        return Export(LAYOUT, observations.file, list(annotations))
    doubt = UserError(f"{media.file} is part of {LAYOUT}. Put a sound observations.csv beside it.")
    return Export(LAYOUT, media.file, list(annotations), doubt)


def _pictures(
    location: Location, media: Sheet, deployments: dict[str, list[SheetRow]]
) -> dict[str, Annotation | None]:
    """By `mediaID`, with `None` for a video or a sound."""
    remote = {row.get("mediaID"): row for row in media.rows if is_url(row.get("filePath"))}
    namings = (
        {key: name_of(row.get(name), row.get(folder)) for key, row in remote.items()}
        for name in ("mediaID", "filePath", "fileName")
        for folder in ("deploymentID", "")
    )
    files = one_file_each(location, namings) if remote else {}

    def picture(row: SheetRow) -> Annotation | None:
        if row.get("fileMediatype").startswith(("video", "audio")):
            return None
        deployment = deployments.get(row.get("deploymentID"), [])[:1]
        site = "".join(each.get("locationName", "locationID") for each in deployment)
        return Annotation(
            f"{row.place} of {media.file.name}",
            files.get(row.get("mediaID")) or row.get("filePath"),
            rows=(row, *deployment),
            time=row.get("timestamp"),
            site=site or row.get("deploymentID"),
            event=row.get("eventID", "sequenceID"),
        )

    return {row.get("mediaID") or row.place: picture(row) for row in media.rows}


def _annotations(
    media: dict[str, Annotation | None], observations: list[SheetRow], lineages: dict[str, Lineage]
) -> Iterator[Annotation]:
    """What a person said of a picture itself goes before what one said of its whole event."""
    pictures = {key: each for key, each in media.items() if each}
    own = defaultdict(list)
    for row in observations:
        own[key := row.get("mediaID")].append(row)
        if key and key not in media:
            yield Annotation(row.place, "", problem=f"the media have no mediaID {key}")
    pictures = {key: _in_event(picture, own[key]) for key, picture in pictures.items()}
    of_events = _of_events(pictures, own[""])
    for key, picture in pictures.items():
        picture, said = _in_event(picture, of_events[key]), (own[key], of_events[key])
        confirmed = ([x for x in rows if _label(x) and _is_by_a_person(x)] for rows in said)
        rows = next(filter(None, confirmed), own[key])
        for row in rows:
            yield picture._replace(
                place=row.place,
                label=_label(row),
                rows=(row, *picture.rows),
                is_confirmed=_is_by_a_person(row),
                lineage=lineages.get(_label(row), ()),
            ).with_box([row.get(name) for name in BOX], "corner and size")
        if not rows:
            yield picture


def _in_event(picture: Annotation, observations: list[SheetRow]) -> Annotation:
    events = (picture.event, *(row.get("eventID") for row in observations))
    return picture._replace(event=next(filter(None, events), ""))


def _of_events(
    pictures: dict[str, Annotation], observations: list[SheetRow]
) -> dict[str, list[SheetRow]]:
    """An event holds its deployment's media from its start to its end, and those with its id."""
    ends = (row.get(name) for row in observations for name in ("eventStart", "eventEnd"))
    times = read_times([*ends, *(x.time for x in pictures.values())] if observations else [])
    times = {cell: x.replace(tzinfo=x.tzinfo or datetime.UTC) for cell, x in times.items()}
    by_event, timelines = defaultdict(list), defaultdict(list)
    for key, picture in pictures.items():
        by_event[picture.event].append(key)
        if picture.time in times:
            timelines[picture.get("deploymentID")].append((times[picture.time], key))
    for timeline in timelines.values():
        timeline.sort()
    found = defaultdict(list)
    for row in observations:
        event, timeline = row.get("eventID", "sequenceID"), timelines[row.get("deploymentID")]
        keys = set(by_event[event] if event else ())
        start, end = times.get(row.get("eventStart")), times.get(row.get("eventEnd"))
        if start and end:
            first = bisect.bisect_left(timeline, start, key=lambda each: each[0])
            last = bisect.bisect_right(timeline, end, key=lambda each: each[0])
            keys |= {key for _, key in timeline[first:last]}
        for key in keys:
            found[key].append(row)
    return found


def _label(observation: SheetRow) -> str:
    kind = observation.get("observationType").lower()
    if kind in TYPES_THAT_ARE_CLASSES:
        return kind
    return "" if kind in ("unknown", "unclassified") else observation.get("scientificName")


def _is_by_a_person(observation: SheetRow) -> bool:
    return observation.get("classificationMethod").lower() != "machine"


def _lineages(table: Path) -> dict[str, Lineage]:
    """From the descriptor, which lies beside the tables or above their folder."""
    places = (folder / DESCRIPTOR for folder in table.parents[:2])
    if not (descriptor := next(filter(Path.is_file, places), None)):
        return {}
    lineages = {}
    with parsing_as(LAYOUT, descriptor, "Export it again.", fault="its taxa are incomplete"):
        for taxon in read_json(descriptor).get("taxonomic") or ():
            name = class_name(taxon.get("scientificName") or "")
            is_species = "species" in str(taxon.get("taxonRank"))
            genus = {"genus": name.partition(" ")[0]} if is_species else {}
            lineages[name] = ranks.of_category(genus | taxon)
    return lineages
