"""COCO's JSON, with the sites, sequences and times that COCO Camera Traps adds."""

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any

from bcn_keras.common.errors import UserError
from bcn_keras.readers.formats.class_folders import unless_class_folders
from bcn_keras.readers.formats.export import Annotation, Export
from bcn_keras.readers.formats.sheets import SheetRow
from bcn_keras.readers.layouts import ranks
from bcn_keras.readers.layouts.layout import MAX_IN_A_FOLDER, Location
from bcn_keras.readers.lists.text import parsing_as

MEND = (
    "It needs images with an id and a file_name, categories with an id and a name, and "
    "annotations that join those ids."
)


def find(location: Location) -> list[Export]:
    document = location.document if location.path.is_file() else None
    if not (isinstance(document, dict) and "images" in document):
        return []
    with parsing_as("COCO", location.path, MEND):
        return [Export("COCO annotations", location.path, list(_annotations(document)))]


def find_in_folder(location: Location) -> list[Export]:
    """For `--images`. As `--data`, a folder's files are each offered to `find`."""
    files = (
        [x for x in location.files if x.suffix.lower() == ".json"] if location.path.is_dir() else []
    )
    exports = []
    for file in files if len(files) <= MAX_IN_A_FOLDER else ():
        with contextlib.suppress(UserError):  # Such as a detector's output, or notes.
            exports += find(dataclasses.replace(location, path=file))
    annotated = (x for x in exports if any(each.label or each.site for each in x.annotations))
    return [each for x in annotated for each in unless_class_folders(location, x, "name")]


def _annotations(document: dict[str, Any]) -> Iterator[Annotation]:
    # Collections mix 7 and "7" as ids.
    images = {str(image["id"]): _picture(SheetRow.of(image)) for image in document["images"]}
    categories = {
        str(each["id"]): (SheetRow.of(each), ranks.of_category(each))
        for each in document.get("categories") or ()
    }
    annotated = set()
    for number, each in enumerate(document.get("annotations") or (), start=1):
        place = f"annotation {each.get('id', number)}"
        image, category = str(each.get("image_id")), str(each.get("category_id"))
        if image not in images or category not in categories:
            lacking = f"category {category}" if image in images else f"image {image}"
            yield Annotation(place, "", problem=f"there is no {lacking}")
            continue
        annotated.add(image)
        picture, (row, lineage) = images[image], categories[category]
        size = [float(picture.get(name) or 0) for name in ("width", "height")]
        box = each.get("bbox") or each.get("bbox_relative") or ()
        yield picture._replace(
            place=place,
            label=row.get("name"),
            rows=(*picture.rows, row),
            is_confirmed=not 0 < float(each.get("score") or 1) < 1,  # As a model's results have.
            lineage=lineage,
        ).with_box(box if any(box) else (), "corner and size", size)  # Zeros stand in for none.
    yield from (picture for key, picture in images.items() if key not in annotated)


def _picture(image: SheetRow) -> Annotation:
    """Outside camera traps, `date_captured` is often when the set was exported."""
    is_of_a_trap = image.header.has("location|seq_id")
    return Annotation(
        f"image {image.get('id')}",
        image.get("file_name"),
        rows=(image,),
        time=image.get("datetime") or image.get("date_captured") * is_of_a_trap,
        site=image.get("location"),
        event=image.get("seq_id"),
    )
