"""Reads the boxes in the JSON of MegaDetector, SpeciesNet and PytorchWildlife."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from bcn_keras.common.console import log
from bcn_keras.common.errors import UserError
from bcn_keras.dataset.table import Record
from bcn_keras.images.boxes import box_of
from bcn_keras.readers.formats.export import Export
from bcn_keras.readers.layouts.layout import Location
from bcn_keras.readers.lists.text import NoLabelsError, parsing_as

DEFAULT_MIN_CONFIDENCE = 0.2
BLURRED_FROM = 0.1  # To blur in vain costs little, so people need less confidence than animals.
DEFAULT_CATEGORIES = ("animal", "person", "vehicle")
NOT_ANIMALS = {"person": "person", "human": "person", "vehicle": "vehicle"}
WHOLE_PICTURE = "whole_image_classification"  # SpeciesNet's label for a box that it did not detect.
NOTHING_DETECTED = "nothing was detected"
HOW_TO_MEND = "Each of its images needs a file, and detections with a category, a conf and a bbox."

JsonObject = dict[str, Any]


class DetectorOutput(NamedTuple):
    """The output of any of the detectors, converted to MegaDetector's form.

    Attributes:
        tool: The detector's name.
        images: An object for each picture, with its `file` and its `detections` or `failure`.
        category_names: The names of the categories, by their numbers.
    """

    tool: str
    images: list[JsonObject]
    category_names: dict[str, str]


def find(location: Location) -> list[Export]:
    """Refuses a detector's output as `--data`, since it holds only a machine's guesses."""
    if not location.path.is_file():
        return []
    output = _parse_output(location.document, location.path)
    if output:
        raise NoLabelsError(
            f"{location.path} is {output.tool}'s output, and holds no person's labels. Give it to "
            "predict or review as --images, or to train as --detections beside your labels."
        )
    return []


def read(document: Any, path: Path, min_confidence: float | None) -> list[Record] | None:
    """Returns a record for each box and for each picture that has none, or `None` for other JSON.

    Every record but those of animals has a `problem`.

    Args:
        document: The parsed JSON.
        path: Its file, for messages.
        min_confidence: The confidence threshold for boxes. `None` takes the one that the file
            suggests, or else the default.

    Raises:
        UserError: The file is malformed as a whole, or the detections of every picture are.
    """
    output = _parse_output(document, path)
    if output is None:
        return None
    layout = f"{output.tool}'s output"
    with parsing_as(layout, path, HOW_TO_MEND):
        if min_confidence is None:
            min_confidence = _suggested_threshold(document)
        pictures = list(map(_picture_record, output.images))
    records: list[Record] = []
    faults = []
    for picture, image in zip(pictures, output.images, strict=True):
        try:
            with parsing_as(layout, path, HOW_TO_MEND):
                # The list keeps a fault from leaving some of the picture's boxes behind.
                records += list(_box_records(picture, image, output.category_names, min_confidence))
        except UserError as fault:
            faults.append(fault)
            problem = "its detections are not as a detector writes them"
            records.append(picture._replace(problem=problem))
    if faults and len(faults) == len(pictures):
        raise faults[0]
    log.info(
        "Read %s as %s: %d animals in %d pictures, at --min_confidence=%g.",
        path,
        layout,
        len([record for record in records if not record.problem]),
        len(pictures),
        min_confidence,
    )
    return records


def _suggested_threshold(document: Any) -> float:
    """Returns the confidence threshold that the file calls typical, or else the default."""
    info = document.get("info") if isinstance(document, dict) else None
    detector = (info or {}).get("detector_metadata") or {}
    return _parse_confidence(detector.get("typical_detection_threshold", DEFAULT_MIN_CONFIDENCE))


def _parse_output(document: Any, path: Path) -> DetectorOutput | None:
    """Recognises which detector wrote a document, or returns `None` if none did."""
    if not isinstance(document, dict):
        document = {"images": document}
    with parsing_as("a detector's output", path, HOW_TO_MEND):
        images = _objects_under(document, "images", "detections", "failure")
        if images or (document.get("images") == [] and _is_from_megadetector(document)):
            return _parse_megadetector_form(document, images)

        predictions = _objects_under(document, "predictions", "filepath")
        if predictions:
            images = list(map(_convert_speciesnet, predictions))
            return DetectorOutput("SpeciesNet", images, _category_names(None, default_start=1))

        annotations = _objects_under(document, "annotations", "img_id")
        if annotations and "images" not in document:
            given_names = document.get("categories") or document.get("det_categories")
            names = _category_names(given_names, default_start=0)
            images = list(map(_convert_pytorch_wildlife, annotations))
            return DetectorOutput("PytorchWildlife", images, names)
    return None


def _is_from_megadetector(document: JsonObject) -> bool:
    """Tells its file from COCO's without a look at the images."""
    return "detection_categories" in document or "detector" in (document.get("info") or ())


def _objects_under(document: JsonObject, name: str, *keys: str) -> list[JsonObject]:
    """Returns the list of that name if any object in it has one of the `keys`, or an empty one."""
    items = document.get(name)
    if not isinstance(items, list):
        return []
    return items if any(isinstance(item, dict) and item.keys() & keys for item in items) else []


def _parse_megadetector_form(document: JsonObject, images: list[JsonObject]) -> DetectorOutput:
    """Reads a document in MegaDetector's form, which PytorchWildlife can write too."""
    given_names = document.get("detection_categories")
    detections = (detection for image in images for detection in image.get("detections") or ())
    # PytorchWildlife counts from 0, and writes null for names that it was not given.
    counts_from_zero = not given_names and (
        "detection_categories" in document
        or any(str(detection.get("category")) == "0" for detection in detections)
    )
    if counts_from_zero:
        return DetectorOutput("PytorchWildlife", images, _category_names(None, default_start=0))
    return DetectorOutput("MegaDetector", images, _category_names(given_names, default_start=1))


def _category_names(given: dict[str, str] | list[str] | None, default_start: int) -> dict[str, str]:
    """Returns the names of the categories, by their numbers.

    A given list is numbered from 0. With no names given, the defaults start at `default_start`.
    """
    if not given:
        return {str(number): name for number, name in enumerate(DEFAULT_CATEGORIES, default_start)}
    if isinstance(given, dict):
        return given
    return {str(number): name for number, name in enumerate(given)}


def _convert_speciesnet(prediction: JsonObject) -> JsonObject:
    """Converts one of SpeciesNet's predictions to MegaDetector's form.

    Where only its classifier has run, the picture is taken whole.
    """
    listed = prediction.get("detections")
    failures = prediction.get("failures") or ()
    if listed is None:
        detections = [{"category": "1", "conf": 1, "bbox": ()}]
    else:
        detections = [
            detection for detection in listed or () if detection.get("label") != WHOLE_PICTURE
        ]
    has_failed = "DETECTOR" in failures or (listed is None and failures)
    failure = ", ".join(failures) if has_failed else ""
    return {"file": prediction["filepath"], "detections": detections, "failure": failure}


def _convert_pytorch_wildlife(annotation: JsonObject) -> JsonObject:
    """Converts PytorchWildlife's lists of boxes, categories and confidences to MegaDetector's form.

    Beside a classifier's results, the detector's have the prefix "det_".
    """
    prefix = "det_" if "det_category" in annotation else ""
    categories = annotation[f"{prefix}category"]
    confidences = annotation[f"{prefix}confidence"]
    boxes = annotation["bbox"]
    detections = [
        {"bbox": box, "category": category, "confidence": confidence}
        for box, category, confidence in zip(boxes, categories, confidences, strict=True)
    ]
    return {"file": annotation["img_id"], "detections": detections}


def _picture_record(image: JsonObject) -> Record:
    """Returns the record of a whole picture, with any time, site and event."""
    keys = {"time": "datetime", "site": "location", "event": "seq_id"}
    columns = {name: str(image[key]) for name, key in keys.items() if image.get(key) is not None}
    return Record(
        image["file"].strip(), group=columns.get("event", ""), columns=tuple(columns.items())
    )


def _box_records(
    picture: Record, image: JsonObject, category_names: dict[str, str], min_confidence: float
) -> Iterator[Record]:
    """Yields a record for each confident box of a picture, or one that says why it has none."""
    failure = image.get("failure")
    if failure:
        yield picture._replace(problem=f"the detector failed: {failure}")
        return
    records, people = [], []
    for detection in image["detections"] or ():
        confidence = _confidence_of(detection)
        kind = _kind_of(detection, category_names)
        may_be_person = kind == "person" and confidence >= BLURRED_FROM
        is_confident = kind is not None and confidence >= min_confidence
        if not (is_confident or may_be_person):
            continue
        problem = "" if kind == "animal" else f"a {kind} was detected"
        # Microsoft's own packages write "confidence", and corners in pixels.
        form = "corner and size" if "conf" in detection else "corners"
        try:
            box = box_of(detection["bbox"], form)
        except ValueError as error:
            box = ()
            problem = f"its box is {detection['bbox']}, but {error}"
        if kind == "person" and box:
            people.append(box)
        if is_confident:
            records.append(picture._replace(box=box, problem=problem))
    for record in records or [picture._replace(problem=NOTHING_DETECTED)]:
        yield record._replace(people=tuple(people))


def _kind_of(detection: JsonObject, category_names: dict[str, str]) -> str | None:
    """Returns "animal", "person" or "vehicle". A number that the file does not list is nothing."""
    category = str(detection["category"])
    if category not in category_names and category.lstrip("-").isdecimal():
        return None
    name = str(category_names.get(category, category)).lower()
    return None if name in ("empty", "blank") else NOT_ANIMALS.get(name, "animal")


def _confidence_of(detection: JsonObject) -> float:
    key = "confidence" if "confidence" in detection else "conf"
    return _parse_confidence(detection[key])


def _parse_confidence(value: Any) -> float:
    """Returns a confidence as a number from -1 to 1, or raises `ValueError`.

    MegaDetector marks a box that has been removed as a repeat by making its confidence negative.
    """
    with contextlib.suppress(TypeError, ValueError):
        if -1 <= float(value) <= 1:
            return float(value)
    raise ValueError(f"it has the confidence {value!r}, which is no number from 0 to 1")
