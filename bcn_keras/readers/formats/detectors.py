"""The JSON of MegaDetector, SpeciesNet and PytorchWildlife: where in each picture something is."""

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

MIN_CONFIDENCE = 0.2
KINDS = ("animal", "person", "vehicle")
NOT_ANIMALS = {"person": "person", "human": "person", "vehicle": "vehicle"}
WHOLE_PICTURE = "whole_image_classification"  # What SpeciesNet calls a box that it did not detect.
MEND = "Each of its images needs a file, and detections with a category, a conf and a bbox."

Image = dict[str, Any]  # As MegaDetector writes one.


class DetectorOutput(NamedTuple):
    """`names` are those of the categories, by their numbers."""

    tool: str
    images: list[Image]
    names: dict[str, str]


def find(location: Location) -> list[Export]:
    """As `--data` it is refused: all that it holds is a machine's guesses."""
    if location.path.is_file() and (output := _output(location.document, location.path)):
        raise NoLabelsError(
            f"{location.path} is {output.tool}'s output, and holds no person's labels. Give it to "
            "predict or review as --images."
        )
    return []


def read(document: Any, path: Path, min_confidence: float | None) -> list[Record] | None:
    """A row for each box, and one for each picture that has none. `None` for other JSON."""
    if (output := _output(document, path)) is None:
        return None
    layout, rows, faults = f"{output.tool}'s output", [], []
    with parsing_as(layout, path, MEND):
        if min_confidence is None:
            info = document.get("info") if isinstance(document, dict) else None
            detector = (info or {}).get("detector_metadata") or {}
            min_confidence = _confidence(
                detector.get("typical_detection_threshold", MIN_CONFIDENCE)
            )
        pictures = list(map(_picture, output.images))
    for picture, image in zip(pictures, output.images, strict=True):
        try:
            with parsing_as(layout, path, MEND):
                rows += list(_rows(picture, image, output.names, min_confidence))
        except UserError as fault:
            faults.append(fault)
            rows.append(
                picture._replace(problem="its detections are not as a detector writes them")
            )
    if len(faults) == len(pictures):
        raise faults[0]
    log.info(
        "Read %s as %s: %d animals in %d pictures, at --min_confidence=%g.",
        *(path, layout, sum(not row.problem for row in rows), len(pictures), min_confidence),
    )
    return rows


def _output(document: Any, path: Path) -> DetectorOutput | None:
    whole = document if isinstance(document, dict) else {"images": document}
    with parsing_as("a detector's output", path, MEND):
        if images := _listed(whole, "images", "detections", "failure"):
            names = whole.get("detection_categories")
            found = (x for image in images for x in image.get("detections") or ())
            # PytorchWildlife counts from 0, and writes null for names that it was not given.
            is_from_0 = not names and (
                "detection_categories" in whole or any(str(x.get("category")) == "0" for x in found)
            )
            tool = "PytorchWildlife" if is_from_0 else "MegaDetector"
            return DetectorOutput(tool, images, _names(names, 0 if is_from_0 else 1))
        if predictions := _listed(whole, "predictions", "filepath"):
            return DetectorOutput(
                "SpeciesNet", list(map(_of_speciesnet, predictions)), _names(None, 1)
            )
        if "images" not in whole and (annotations := _listed(whole, "annotations", "img_id")):
            names = _names(whole.get("categories") or whole.get("det_categories"), 0)
            return DetectorOutput(
                "PytorchWildlife", list(map(_of_pytorch_wildlife, annotations)), names
            )
    return None


def _listed(document: dict[str, Any], name: str, *keys: str) -> list[Image]:
    """The list of that name, if any object in it has one of the `keys`."""
    objects = document.get(name)
    if not isinstance(objects, list):
        return []
    return objects if any(isinstance(x, dict) and x.keys() & keys for x in objects) else []


def _names(given: dict[str, str] | list[str] | None, first: int) -> dict[str, str]:
    if given and isinstance(given, dict):
        return given
    return {str(number): name for number, name in enumerate(given or KINDS, 0 if given else first)}


def _of_speciesnet(prediction: Image) -> Image:
    """Where only its classifier has run, the picture is taken whole."""
    every = prediction.get("detections")
    found = [each for each in every or () if each.get("label") != WHOLE_PICTURE]
    failures = prediction.get("failures") or ()
    if every is None:
        found = [{"category": "1", "conf": 1, "bbox": ()}]
    is_failed = "DETECTOR" in failures or (every is None and failures)
    failure = ", ".join(failures) if is_failed else ""
    return {"file": prediction["filepath"], "detections": found, "failure": failure}


def _of_pytorch_wildlife(annotation: Image) -> Image:
    """Its own form has a list of boxes, one of categories and one of confidences."""
    prefix = "det_" if "det_category" in annotation else ""  # Beside a classifier's.
    categories, confidences = annotation[f"{prefix}category"], annotation[f"{prefix}confidence"]
    found = [
        {"bbox": box, "category": category, "confidence": confidence}
        for box, category, confidence in zip(
            annotation["bbox"], categories, confidences, strict=True
        )
    ]
    return {"file": annotation["img_id"], "detections": found}


def _picture(image: Image) -> Record:
    facts = {"time": "datetime", "site": "location", "event": "seq_id"}
    columns = {name: str(image[key]) for name, key in facts.items() if image.get(key) is not None}
    return Record(
        image["file"].strip(), group=columns.get("event", ""), columns=(*columns.items(),)
    )


def _rows(
    picture: Record, image: Image, names: dict[str, str], min_confidence: float
) -> Iterator[Record]:
    if failure := image.get("failure"):
        yield picture._replace(problem=f"the detector failed: {failure}")
        return
    kept = [
        each
        for each in image["detections"] or ()
        if _confidence(each["confidence" if "confidence" in each else "conf"]) >= min_confidence
    ]
    if not kept:
        yield picture._replace(problem="nothing was detected")
    for each in kept:
        kind = NOT_ANIMALS.get(str(names.get(str(each["category"]), each["category"])).lower())
        problem = f"a {kind} was detected" if kind else ""
        try:
            # Microsoft's own packages write "confidence", and corners in pixels.
            box = box_of(each["bbox"], "corner and size" if "conf" in each else "corners")
        except ValueError as error:
            box, problem = (), f"its box is {each['bbox']}, but {error}"
        yield picture._replace(box=box, problem=problem)


def _confidence(value: Any) -> float:
    """MegaDetector marks a box that has been removed, as a repeat, by making it negative."""
    with contextlib.suppress(TypeError, ValueError):
        if -1 <= float(value) <= 1:
            return float(value)
    raise ValueError(f"it has the confidence {value!r}, which is no number from 0 to 1")
