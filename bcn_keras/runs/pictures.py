"""The table of pictures that a run stores: what it learnt from, was tested on, and was told."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from bcn_keras.data.dataset import Dataset, Record
from bcn_keras.data.identity import followed
from bcn_keras.data.sources import unpacked
from bcn_keras.errors import UserError, first_line
from bcn_keras.files import write_text
from bcn_keras.runs.record import PICTURES


def write(folder: Path, pictures: Dataset) -> None:
    lines = (json.dumps(record._asdict()) + "\n" for record in pictures.records())
    write_text(folder / PICTURES, "".join(lines))


def read(folder: Path, hints: Sequence[str | None] = ()) -> list[Record]:
    """With the paths that they have now, if they have moved with the run or into one of `hints`."""
    file = folder / PICTURES
    try:
        lines = map(json.loads, file.read_bytes().splitlines())
        records = [Record(**{name: _frozen(x) for name, x in line.items()}) for line in lines]
    except (OSError, AttributeError, TypeError, ValueError) as error:
        raise UserError(
            f"{file} cannot be read: {first_line(error)}. Copy the whole run folder again."
        ) from None
    return followed(unpacked(records), [*_folders(hints), *folder.absolute().parents, Path.cwd()])


def _frozen(value: Any) -> Any:
    return tuple(map(_frozen, value)) if isinstance(value, list) else value


def _folders(hints: Sequence[str | None]) -> Iterator[Path]:
    for hint in filter(None, hints):
        path = Path(hint).expanduser().absolute()
        yield path if path.is_dir() else path.parent
