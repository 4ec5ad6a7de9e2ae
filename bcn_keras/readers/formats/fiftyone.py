"""Reads FiftyOne's labels.json, of classifications or detections, beside its folder data/."""

from collections.abc import Iterator
from typing import Any

from bcn_keras.readers.formats.export import Annotation, Export
from bcn_keras.readers.formats.sheets import SheetRow
from bcn_keras.readers.layouts.layout import Location
from bcn_keras.readers.lists.text import parsing_as

LAYOUT = "an export of FiftyOne"
HOW_TO_MEND = "Each of its labels needs a name, or the number of one of its classes."


def find(location: Location) -> list[Export]:
    """Returns the export in a file of FiftyOne's, and none for another file or for a folder."""
    document = location.document if location.path.is_file() else None
    if not (isinstance(document, dict) and isinstance(document.get("labels"), dict)):
        return []
    has_data_folder = (location.path.parent / "data").is_dir()
    if not ("classes" in document or has_data_folder):
        return []
    annotations: list[Annotation] = []
    with parsing_as(LAYOUT, location.path, HOW_TO_MEND):
        for stem, labels in document["labels"].items():
            picture = Annotation(f"sample {stem}", f"data/{stem}" if has_data_folder else stem)
            annotations += list(_annotate(picture, labels, document.get("classes"))) or [picture]
    return [Export(LAYOUT, location.path, annotations)]


def _annotate(picture: Annotation, labels: Any, classes: list[str] | None) -> Iterator[Annotation]:
    """Yields the picture with each of its labels, which may be a name, a number or an object."""
    for label in labels if isinstance(labels, list) else [labels]:
        fields = label if isinstance(label, dict) else {"label": label}
        name = str(fields["label"]).removesuffix(".0")
        if name in ("None", "nan", "-1"):
            continue
        if classes and name.isdecimal() and (name not in classes or name != fields["label"]):
            name = str(classes[int(name)])
        labelled = picture._replace(
            label=name,
            rows=[SheetRow.from_fields({"label": name, **(fields.get("attributes") or {})})],
            is_confirmed=fields.get("confidence") in (None, 1),  # A model's labels have one.
        )
        yield labelled.with_box(fields.get("bounding_box") or (), "corner and size")
