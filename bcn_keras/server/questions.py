"""Reads a request of TF Serving's REST API by the rules of its own `json_tensor.cc`."""

import base64
import itertools
import json
from typing import Any, NamedTuple

import numpy as np

from bcn_keras.common.errors import first_line
from bcn_keras.server.limits import MAX_PICTURES, MAX_VALUES
from bcn_keras.server.pictures import SentPicture


class TensorDescription(NamedTuple):
    """An input or output of a signature. A size of -1 in its shape stands for any."""

    name: str
    dtype: str
    shape: list[int]


# Each signature's one input.
INPUTS = {
    "serving_default": TensorDescription("image_bytes", "DT_STRING", [-1]),
    "serving_pixels": TensorDescription("pixels", "DT_UINT8", [-1, -1, -1, 3]),
}
TOO_MANY = f"A request may hold {MAX_PICTURES:,} pictures and {MAX_VALUES:,} values at most."
MAX_LISTS = 0.35 * MAX_VALUES  # One for each pixel of three values, and one for each row.
MARKS_PER_PICTURE = 8  # Quotes and opening braces, in {"image_bytes": {"b64": "…"}}.


class MalformedError(Exception):
    """A request as a whole breaks the API's rules. The message says how."""


class TooManyError(Exception):
    """A request is past the limits of `TOO_MANY`."""


class PredictRequest(NamedTuple):
    """A parsed predict request.

    Attributes:
        pictures: The contents of files, or arrays of pixels.
        in_rows: Whether they came as `instances`, the row format, and not as `inputs`, the columnar
            one. The reply takes the same format.
    """

    pictures: list[SentPicture]
    in_rows: bool


def parse(body: bytearray) -> PredictRequest:
    """Parses a predict request. It empties `body`, whose memory the parsed values need.

    Raises:
        MalformedError: The request breaks the API's rules.
        TooManyError: It holds too many pictures or values.
    """
    request = _load_json(body)
    if not isinstance(request, dict) or len(request.keys() & {"instances", "inputs"}) != 1:
        raise MalformedError("Give either 'instances' or 'inputs'.")
    signature = _signature_name(request)
    input_name = INPUTS[signature].name
    in_rows = "instances" in request
    if in_rows:
        values = _values_from_rows(request["instances"], input_name)
    else:
        values = _values_from_column(request["inputs"], input_name)
    if len(values) > MAX_PICTURES:
        raise TooManyError

    if signature == "serving_default":
        return PredictRequest([_file_contents(value) for value in values], in_rows)
    arrays = [_pixel_array(value) for value in values]
    if len({array.shape for array in arrays}) > 1:
        raise MalformedError("All of 'pixels' must have one height and width.")
    return PredictRequest(list(arrays), in_rows)


def _load_json(body: bytearray) -> Any:
    """Parses the JSON in `body`, and empties that.

    The values are counted first, since three bytes of JSON can take sixty once parsed.
    """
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


def _signature_name(request: dict[str, Any]) -> str:
    """Returns the key of `INPUTS` that a request asks for."""
    signature = request.get("signature_name", "")
    if not isinstance(signature, str):
        raise MalformedError("'signature_name' must be a string.")
    if not signature:
        return "serving_default"
    if signature not in INPUTS:
        raise MalformedError(f'Serving signature name: "{signature:.100}" not found.')
    return signature


def _values_from_rows(instances: Any, name: str) -> list[Any]:
    """Returns each picture's value from a request in the row format.

    A signature's only input may be given with its `name` or without, but alike in every row.
    """
    if not isinstance(instances, list):
        raise MalformedError("'instances' must be a list, with an entry for each picture.")
    if not instances:
        raise MalformedError("No values in 'instances' array")
    if not _has_named_inputs(instances[0]):
        return instances
    if not all(isinstance(row, dict) and row.keys() == {name} for row in instances):
        raise MalformedError(f"Each of 'instances' must have the one key '{name}', or none may.")
    return [row[name] for row in instances]


def _values_from_column(inputs: Any, name: str) -> list[Any]:
    """Returns each picture's value from a request in the columnar format."""
    values = inputs.get(name) if _has_named_inputs(inputs) else inputs
    if not isinstance(values, list):
        raise MalformedError(f"'{name}' must be a list, with an entry for each picture.")
    return values


def _has_named_inputs(value: Any) -> bool:
    """Returns whether `value` is a JSON object other than the wrapper of base64 text."""
    return isinstance(value, dict) and value.keys() != {"b64"}


def _file_contents(value: Any) -> bytes:
    """Returns the bytes of one of `image_bytes`.

    A plain string stands for its own bytes, and never for a path or URL.
    """
    if isinstance(value, str):
        return value.encode(errors="replace")
    if not isinstance(value, dict) or _has_named_inputs(value) or not isinstance(value["b64"], str):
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


def _pixel_array(rows: Any) -> np.ndarray:
    """Returns one of `pixels` as an array of uint8, (height, width, 3).

    NumPy never sees the lists: among numbers, one long string would make all as long.
    """
    flatten = itertools.chain.from_iterable
    try:
        pixels = list(flatten(rows))
        has_right_shape = len(set(map(len, rows))) == 1 and set(map(len, pixels)) == {3}
        if has_right_shape and set(map(type, flatten(pixels))) == {int}:
            levels = bytes(flatten(pixels))
            return np.frombuffer(levels, np.uint8).reshape(len(rows), -1, 3)
    except (TypeError, ValueError):
        pass
    raise MalformedError("Each of 'pixels' must be [height, width, 3] integers from 0 to 255.")
