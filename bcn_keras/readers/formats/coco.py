"""Reads COCO's JSON, with the sites, sequences and times that COCO Camera Traps adds."""

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any

from bcn_keras.common.errors import UserError
from bcn_keras.readers.formats.class_folders import unless_class_folders
from bcn_keras.readers.formats.export import Annotation, Export
from bcn_keras.readers.formats.sheets import SheetRow
from bcn_keras.readers.layouts import ranks
from bcn_keras.readers.layouts.layout import MAX_LABEL_FILES_PER_FOLDER, Location
from bcn_keras.readers.lists.text import parsing_as

HOW_TO_MEND = (
    "It needs images with an id and a file_name, categories with an id and a name, and "
    "annotations that join those ids."
)


def find(location: Location) -> list[Export]:
    """Returns the export in a COCO file, and none for another file or for a folder."""
    document = location.document if location.path.is_file() else None
    if not (isinstance(document, dict) and "images" in document):
        return []
    with parsing_as("COCO", location.path, HOW_TO_MEND):
        return [Export("COCO annotations", location.path, list(_read_annotations(document)))]


def find_in_folder(location: Location) -> list[Export]:
    """Finds the COCO files with labels or sites in a folder that is given as `--images`.

    `--data` has no need of this, since there each of a folder's files is offered to `find`.
    """
    if not location.path.is_dir():
        return []
    files = [file for file in location.files if file.suffix.lower() == ".json"]
    if len(files) > MAX_LABEL_FILES_PER_FOLDER:
        return []
    candidates = []
    for file in files:
        with contextlib.suppress(UserError):  # The file may be a detector's output, or notes.
            candidates += find(dataclasses.replace(location, path=file))
    exports = []
    for export in candidates:
        if any(annotation.label or annotation.site for annotation in export.annotations):
            exports += unless_class_folders(location, export, "name")
    return exports


def _read_annotations(document: dict[str, Any]) -> Iterator[Annotation]:
    """Yields the document's annotations, and then the pictures that have none."""
    # Ids are compared as text, since collections mix 7 and "7".
    pictures = {
        str(image["id"]): _read_picture(SheetRow.from_fields(image)) for image in document["images"]
    }
    categories = {
        str(category["id"]): (SheetRow.from_fields(category), ranks.lineage_of_category(category))
        for category in document.get("categories") or ()
    }
    # Roboflow gives its project's name as every supercategory, and that may be a class's too.
    own_parents = {lineage for row, lineage in categories.values() if lineage == (row.get("name"),)}
    annotated_ids = set()
    for number, entry in enumerate(document.get("annotations") or (), start=1):
        place = f"annotation {entry.get('id', number)}"
        image_id = str(entry.get("image_id"))
        category_id = str(entry.get("category_id"))
        if image_id not in pictures or category_id not in categories:
            lacking = f"category {category_id}" if image_id in pictures else f"image {image_id}"
            yield Annotation(place, "", problem=f"there is no {lacking}")
            continue
        annotated_ids.add(image_id)
        picture = pictures[image_id]
        category_row, lineage = categories[category_id]
        size = [float(picture.get(name) or 0) for name in ("width", "height")]
        is_guess = 0 < float(entry.get("score") or 1) < 1  # A model's results have such scores.
        labelled = picture._replace(
            place=place,
            label=category_row.get("name"),
            rows=(*picture.rows, category_row),
            is_confirmed=not is_guess,
            lineage=() if lineage in own_parents else lineage,
        )
        box = entry.get("bbox") or entry.get("bbox_relative") or ()
        if not any(box):  # Zeros stand for no box.
            box = ()
        yield labelled.with_box(box, "corner and size", size)
    yield from (picture for image_id, picture in pictures.items() if image_id not in annotated_ids)


def _read_picture(image: SheetRow) -> Annotation:
    """Returns the unlabelled annotation of one of the document's images."""
    time = image.get("datetime")
    # Outside camera traps, `date_captured` is often when the set was exported.
    if not time and image.header.has("location|seq_id"):
        time = image.get("date_captured")
    return Annotation(
        place=f"image {image.get('id')}",
        path=image.get("file_name"),
        rows=(image,),
        time=time,
        site=image.get("location"),
        event=image.get("seq_id"),
    )
