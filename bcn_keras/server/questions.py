"""Reads a request of TF Serving's REST API by the rules of its own `json_tensor.cc`."""

import base64
import itertools
import json
from typing import Any, NamedTuple

import numpy as np

from bcn_keras.common.errors import first_line
from bcn_keras.server.limits import MAX_PICTURES, MAX_VALUES
from bcn_keras.server.pictures import Sent

# Each signature's one input: its name, type and shape.
INPUTS = {
    "serving_default": ("image_bytes", "DT_STRING", [-1]),
    "serving_pixels": ("pixels", "DT_UINT8", [-1, -1, -1, 3]),
}
TOO_MANY = f"A request may hold {MAX_PICTURES:,} pictures and {MAX_VALUES:,} values at most."
MAX_LISTS = 0.35 * MAX_VALUES  # One for each pixel of three values, and one for each row.
MARKS_PER_PICTURE = 8  # Quotes and opening braces, in {"image_bytes": {"b64": "…"}}.


class MalformedError(Exception):
    """What is wrong with a request as a whole."""


class TooManyError(Exception):
    """A request is past the limits of `TOO_MANY`."""


class Question(NamedTuple):
    pictures: list[Sent]
    in_rows: bool


def parse(body: bytearray) -> Question:
    """It empties `body`, whose room the values need."""
    request = _loaded(body)
    if not isinstance(request, dict) or len(request.keys() & {"instances", "inputs"}) != 1:
        raise MalformedError("Give either 'instances' or 'inputs'.")
    if not isinstance(signature := request.get("signature_name", ""), str):
        raise MalformedError("'signature_name' must be a string.")
    if (signature := signature or "serving_default") not in INPUTS:
        raise MalformedError(f'Serving signature name: "{signature:.100}" not found.')

    name, in_rows = INPUTS[signature][0], "instances" in request
    values = _rows(request["instances"], name) if in_rows else _column(request["inputs"], name)
    if len(values) > MAX_PICTURES:
        raise TooManyError
    if signature == "serving_default":
        return Question(list(map(_encoded, values)), in_rows)
    pictures = list(map(_pixels, values))
    if len({each.shape for each in pictures}) > 1:
        raise MalformedError("All of 'pixels' must have one height and width.")
    return Question([*pictures], in_rows)


def _loaded(body: bytearray) -> Any:
    """The values are counted first, since three bytes of JSON can take sixty once parsed."""
    marks = body.count(b'"') + body.count(b"{")
    if marks > MARKS_PER_PICTURE * (MAX_PICTURES + 2):
        raise TooManyError
    if body.count(b",") > MAX_VALUES or body.count(b"[") > MAX_LISTS:
        raise TooManyError
    try:
        text = body.decode("utf-8-sig")
        body.clear()
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise MalformedError(f"JSON Parse error: {first_line(error)}") from None


def _rows(instances: Any, name: str) -> list[Any]:
    """A signature's only input may be given with its name or without, but alike in every row."""
    if not isinstance(instances, list):
        raise MalformedError("'instances' must be a list, with an entry for each picture.")
    if not instances:
        raise MalformedError("No values in 'instances' array")
    if not _is_named(instances[0]):
        return instances
    if not all(isinstance(row, dict) and row.keys() == {name} for row in instances):
        raise MalformedError(f"Each of 'instances' must have the one key '{name}', or none may.")
    return [row[name] for row in instances]


def _column(inputs: Any, name: str) -> list[Any]:
    values = inputs.get(name) if _is_named(inputs) else inputs
    if not isinstance(values, list):
        raise MalformedError(f"'{name}' must be a list, with an entry for each picture.")
    return values


def _is_named(value: Any) -> bool:
    return isinstance(value, dict) and value.keys() != {"b64"}


def _encoded(value: Any) -> bytes:
    """A plain string stands for its own bytes, and never for a path or URL."""
    if isinstance(value, str):
        return value.encode(errors="replace")
    if not isinstance(value, dict) or _is_named(value) or not isinstance(value["b64"], str):
        raise MalformedError("Each of 'image_bytes' must be {\"b64\": base64 text}.")
    text = value["b64"].encode(errors="replace").translate(None, b" \t\n\v\f\r")
    if not text.endswith(b"="):  # The padding may be left out, but not be wrong.
        text += b"=" * (-len(text) % 4)
    try:
        if len(text) % 4 or text.endswith(b"==="):
            raise ValueError("its length or padding is wrong")
        return base64.b64decode(text, validate=True)
    except ValueError as error:
        raise MalformedError(f"Unable to base64 decode: {first_line(error).lower()}.") from None


def _pixels(rows: Any) -> np.ndarray:
    """NumPy never sees the lists: among numbers, one long string would make all as long."""
    try:
        pixels = list(itertools.chain.from_iterable(rows))
        is_even = len({*map(len, rows)}) == 1 and {*map(len, pixels)} == {3}
        if is_even and {*map(type, itertools.chain.from_iterable(pixels))} == {int}:
            levels = bytes(itertools.chain.from_iterable(pixels))
            return np.frombuffer(levels, np.uint8).reshape(len(rows), -1, 3)
    except (TypeError, ValueError):
        pass
    raise MalformedError("Each of 'pixels' must be [height, width, 3] integers from 0 to 255.")
