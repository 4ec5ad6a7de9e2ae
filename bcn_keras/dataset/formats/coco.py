"""COCO's JSON, as camera-trap collections and iNaturalist's competitions use it."""

from collections import defaultdict
from typing import Any

from bcn_keras.dataset.layouts import ranks
from bcn_keras.dataset.layouts.entries import Entry, to_records
from bcn_keras.dataset.layouts.layout import Location, Reading
from bcn_keras.dataset.lists.text import NoLabelsError, parsing_as
from bcn_keras.dataset.table import Record

MEND = (
    "It needs images with an id and a file_name, categories with an id and a name, and "
    "annotations that join those ids."
)


def read(location: Location) -> Reading | None:
    """The pictures of one sequence are a group."""
    document = location.document
    if not (isinstance(document, dict) and "images" in document):
        return None
    if not document.get("annotations"):
        raise NoLabelsError(f"{location.path} looks like COCO, but has no annotations.")
    with parsing_as("COCO", location.path, MEND):
        entries = _entries(document)
    return Reading("COCO annotations", to_records(location, entries), ("image_root",))


def _entries(document: dict[str, Any]) -> list[Entry]:
    # Collections mix 7 and "7" as ids.
    names = {str(row["id"]): row["name"] for row in document["categories"]}
    lineages = {str(row["name"]): ranks.of_category(row) for row in document["categories"]}
    labels = defaultdict(set)
    for row in document["annotations"]:
        name = names[str(row["category_id"])]
        labels[str(row["image_id"])].add("" if name is None else str(name))
    entries = []
    for image in document["images"]:
        own = sorted(labels[str(image["id"])])
        record = Record(
            image["file_name"].strip(),
            split=str(image.get("split") or ""),
            group="" if image.get("seq_id") is None else str(image["seq_id"]),
            lineage=lineages.get(min(own, default=""), ()),
        )
        entries.append(Entry(f"image {image['id']}", own, record))
    return entries
