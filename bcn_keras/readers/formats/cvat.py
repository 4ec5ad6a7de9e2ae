"""Reads "CVAT for images", which is CVAT's own XML: tags of whole pictures, boxes and polygons."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from xml.etree.ElementTree import Element

from bcn_keras.common.errors import UserError
from bcn_keras.dataset.names import split_of
from bcn_keras.readers.formats.class_folders import unless_class_folders
from bcn_keras.readers.formats.export import Annotation, Export
from bcn_keras.readers.formats.markup import read_xml
from bcn_keras.readers.formats.sheets import SheetRow
from bcn_keras.readers.layouts.layout import MAX_LABEL_FILES_PER_FOLDER, Location
from bcn_keras.readers.lists.text import parsing_as

LAYOUT = "an export of CVAT"
HOW_TO_MEND = 'Export it again as "CVAT for images".'


def find(location: Location) -> list[Export]:
    """Returns an export for each of CVAT's files.

    Raises:
        UserError: One holds the tracks of a video.
    """
    exports = []
    for file, document in _documents_at(location):
        if document.find("image") is None:
            raise UserError(f"{file} is CVAT's export of a video. {HOW_TO_MEND}")
        with parsing_as(LAYOUT, file, HOW_TO_MEND):
            images = document.iterfind("image")
            annotations = [annotation for image in images for annotation in _read_image(image)]
        exports += unless_class_folders(location, Export(LAYOUT, file, annotations), "label")
    return exports


def _documents_at(location: Location) -> Iterator[tuple[Path, Element]]:
    files = location.files if location.path.is_dir() else [location.path]
    files = [file for file in files if file.suffix.lower() == ".xml"]
    for file in files if len(files) <= MAX_LABEL_FILES_PER_FOLDER else ():
        # In a folder, another tool's file may be anything.
        is_meant = file == location.path or file.name.lower() == "annotations.xml"
        with contextlib.nullcontext() if is_meant else contextlib.suppress(UserError):
            document = read_xml(file)
            if document.tag == "annotations" and {"image", "track"} & {e.tag for e in document}:
                yield file, document


def _read_image(image: Element) -> list[Annotation]:
    """Returns an annotation for each tag and shape of a picture, or the bare picture."""
    subset = image.get("subset", "")
    name = image.attrib["name"]
    picture = Annotation(f"image {image.get('id', name)}", name, split=split_of(subset) or "")
    size = [float(image.get(side, 0)) for side in ("width", "height")]
    annotations = []
    for shape in image:
        corners = _corners_of(shape)
        if shape.tag != "tag" and not corners:  # Points and lines enclose nothing.
            continue
        fields = {field.get("name", ""): field.text for field in shape.iterfind("attribute")}
        labelled = picture._replace(
            label=shape.attrib["label"].strip(),
            rows=[SheetRow.from_fields({"label": shape.attrib["label"], **fields})],
            is_confirmed=shape.get("source") != "auto",
        )
        annotations.append(labelled.with_box(corners, "corners", size))
    return annotations or [picture]


def _corners_of(shape: Element) -> list[float]:
    """Returns the left, top, right and bottom of a shape, or nothing if it has no area."""

    def numbers(*names: str) -> list[float]:
        return [float(shape.attrib[name]) for name in names]

    match shape.tag:
        case "box":
            return numbers("xtl", "ytl", "xbr", "ybr")
        case "ellipse":
            x, y, x_radius, y_radius = numbers("cx", "cy", "rx", "ry")
            return [x - x_radius, y - y_radius, x + x_radius, y + y_radius]
        case "mask":
            left, top, width, height = numbers("left", "top", "width", "height")
            return [left, top, left + width, top + height]
        case "polygon":
            points = (map(float, point.split(",")) for point in shape.attrib["points"].split(";"))
            xs, ys = zip(*points, strict=True)
            return [min(xs), min(ys), max(xs), max(ys)]
    return []
