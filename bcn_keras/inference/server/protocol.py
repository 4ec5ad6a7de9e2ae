"""The JSON of TF Serving's REST API, for the signatures that the SavedModel has."""

import base64
import json
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from bcn_keras.dataset.pictures import Picture
from bcn_keras.errors import first_line
from bcn_keras.files import printable
from bcn_keras.inference.decision import Prediction

VERSION = "1"
STATUS = {
    "model_version_status": [
        {
            "version": VERSION,
            "state": "AVAILABLE",
            "status": {"error_code": "OK", "error_message": ""},
        }
    ]
}
# Each signature's one input: its name, type and shape.
INPUTS = {
    "serving_default": ("image_bytes", "DT_STRING", [-1]),
    "serving_pixels": ("pixels", "DT_UINT8", [-1, -1, -1, 3]),
}
RANKED_OUTPUTS = {"labels": "DT_STRING", "scores": "DT_FLOAT"}


class MalformedError(Exception):
    """What is wrong with a request as a whole."""


class Question(NamedTuple):
    pictures: list[Picture]
    in_rows: bool


def metadata(name: str, top_k: int, flags: Sequence[str]) -> dict[str, Any]:
    def tensor(name: str, dtype: str, shape: list[int]) -> dict[str, Any]:
        dimensions = [{"size": str(size), "name": ""} for size in shape]
        described = {"dim": dimensions, "unknown_rank": False}
        return {name: {"dtype": dtype, "tensor_shape": described, "name": f"{name}:0"}}

    outputs: dict[str, Any] = {}
    for output, dtype in RANKED_OUTPUTS.items():
        outputs |= tensor(output, dtype, [-1, top_k])
    for output in flags:
        outputs |= tensor(output, "DT_STRING" if output == "note" else "DT_BOOL", [-1])
    rest = {"outputs": outputs, "method_name": "tensorflow/serving/predict"}
    signatures = {key: {"inputs": tensor(*each), **rest} for key, each in INPUTS.items()}
    return {
        "model_spec": {"name": name, "signature_name": "", "version": VERSION},
        "metadata": {"signature_def": {"signature_def": signatures}},
    }


def parse(body: bytes) -> Question:
    try:
        request = json.loads(body)
    except (ValueError, RecursionError) as error:
        raise MalformedError(f"JSON Parse error: {first_line(error)}") from None
    if not isinstance(request, dict) or len(request.keys() & {"instances", "inputs"}) != 1:
        raise MalformedError("Give either 'instances' or 'inputs'.")
    signature = str(request.get("signature_name") or "serving_default")
    if signature not in INPUTS:
        raise MalformedError(f'Serving signature name: "{signature:.100}" not found.')

    name, in_rows = INPUTS[signature][0], "instances" in request
    values = request["instances"] if in_rows else _unnamed(request["inputs"], name)
    if not isinstance(values, list):
        raise MalformedError(f"'{name}' must be a list, with an entry for each picture.")
    read = _encoded if signature == "serving_default" else _pixels
    return Question([read(_unnamed(value, name)) for value in values], in_rows)


def flag_outputs(knows_novel: bool) -> tuple[str, ...]:
    """Those with one value for each picture."""
    return ("unsure", "valid", *["novel"] * knows_novel, "note")


def reply(
    answers: Sequence[Prediction], in_rows: bool, top_k: int, flags: Sequence[str]
) -> dict[str, Any]:
    rows = [row(answer, top_k, flags) for answer in answers]
    if in_rows:
        return {"predictions": rows}
    return {"outputs": {key: [x[key] for x in rows] for key in (*RANKED_OUTPUTS, *flags)}}


def row(answer: Prediction, top_k: int, flags: Sequence[str]) -> dict[str, Any]:
    values: dict[str, Any] = {
        "unsure": answer.unsure,
        "valid": answer.error is None,
        "novel": bool(answer.novel),
        "note": answer.note or answer.error or "",
    }
    return {
        "labels": list(map(printable, answer.labels or [""] * top_k)),
        "scores": answer.scores or [0.0] * top_k,
        **{name: values[name] for name in flags},
    }


def _unnamed(value: Any, name: str) -> Any:
    """A signature's only input may be given with its name or without."""
    return value[name] if isinstance(value, dict) and name in value else value


def _encoded(value: Any) -> bytes:
    """A plain string stands for its own bytes, as in TF Serving, and never for a path or URL."""
    if isinstance(value, str):
        return value.encode(errors="replace")
    try:
        return base64.b64decode(value["b64"], altchars=b"-_")
    except (KeyError, TypeError, ValueError):
        raise MalformedError("Each of 'image_bytes' must be {\"b64\": base64 text}.") from None


def _pixels(value: Any) -> Image.Image:
    try:
        array = np.array(value)
        if array.shape[2:] == (3,) and array.dtype.kind == "i" and not (array >> 8).any():
            return Image.fromarray(array.astype(np.uint8))
    except ValueError:  # Rows of different lengths.
        pass
    raise MalformedError("Each of 'pixels' must be [height, width, 3] integers from 0 to 255.")
