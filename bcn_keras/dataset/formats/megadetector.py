"""MegaDetector's JSON: where in each camera-trap picture something is."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from bcn_keras.console import log
from bcn_keras.dataset.lists.text import parsing_as, read_json
from bcn_keras.dataset.table import Record
from bcn_keras.images.boxes import box_of

MIN_CONFIDENCE = 0.2
CATEGORIES = {"1": "animal", "2": "person", "3": "vehicle"}
NOT_ANIMALS = ("person", "vehicle")


def read(path: Path, min_confidence: float | None) -> list[Record] | None:
    """A row for each box, and one for each picture that has none. `None` for other JSON."""
    document = read_json(path)
    whole = document if isinstance(document, dict) else {"images": document}
    images = whole.get("images")
    if not (isinstance(images, list) and any(map(_is_result, images))):
        return None
    mend = "Each of its images needs a file, and detections with a category, a conf and a bbox."
    with parsing_as("MegaDetector's output", path, mend):
        detector = (whole.get("info") or {}).get("detector_metadata") or {}
        if min_confidence is None:
            min_confidence = _share(detector.get("typical_detection_threshold", MIN_CONFIDENCE))
        names = whole.get("detection_categories") or CATEGORIES
        rows = [row for image in images for row in _rows(image, names, min_confidence)]
    log.info(
        "Read %s as MegaDetector's output: %d animals in %d pictures, at --min_confidence=%g.",
        *(path, sum(not row.problem for row in rows), len(images), min_confidence),
    )
    return rows


def _is_result(image: object) -> bool:
    return isinstance(image, dict) and bool({"detections", "failure"} & image.keys())


def _rows(image: dict[str, Any], names: dict[str, str], min_confidence: float) -> Iterator[Record]:
    file = image["file"].strip()
    group = "" if image.get("seq_id") is None else str(image["seq_id"])
    if failure := image.get("failure"):
        yield Record(file, group=group, problem=f"the detector failed: {failure}")
        return
    kept = [each for each in image["detections"] or () if _confidence(each) >= min_confidence]
    if not kept:
        yield Record(file, group=group, problem="nothing was detected")
    for each in kept:
        kind = str(names.get(str(each["category"]), each["category"])).lower()
        problem = f"a {kind} was detected" if kind in NOT_ANIMALS else ""
        try:
            # Microsoft's own package writes "confidence", and corners in pixels.
            box = box_of(each["bbox"], "corner and size" if "conf" in each else "corners")
        except ValueError as error:
            box, problem = (), f"its box is {each['bbox']}, but {error}"
        yield Record(file, box=box, group=group, problem=problem)


def _confidence(detection: dict[str, Any]) -> float:
    return _share(detection["confidence" if "confidence" in detection else "conf"])


def _share(value: Any) -> float:
    with contextlib.suppress(TypeError, ValueError):
        if 0 <= float(value) <= 1:
            return float(value)
    raise ValueError(f"it has the confidence {value!r}, which is no number from 0 to 1")
