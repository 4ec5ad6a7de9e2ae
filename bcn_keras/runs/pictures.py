"""The table of pictures that a run stores: what it learnt from, was tested on, and was told."""

import json
from pathlib import Path
from typing import Any

from bcn_keras.data.dataset import Dataset, Record
from bcn_keras.errors import UserError, first_line
from bcn_keras.files import write_text
from bcn_keras.runs.record import PICTURES


def write(folder: Path, pictures: Dataset) -> None:
    lines = (json.dumps(record._asdict()) + "\n" for record in pictures.records())
    write_text(folder / PICTURES, "".join(lines))


def read(folder: Path) -> list[Record]:
    file = folder / PICTURES
    try:
        lines = map(json.loads, file.read_bytes().splitlines())
        return [Record(**{name: _frozen(x) for name, x in line.items()}) for line in lines]
    except (OSError, AttributeError, TypeError, ValueError) as error:
        raise UserError(
            f"{file} cannot be read: {first_line(error)}. Copy the whole run folder again."
        ) from None


def _frozen(value: Any) -> Any:
    return tuple(map(_frozen, value)) if isinstance(value, list) else value
