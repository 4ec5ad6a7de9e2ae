"""The pictures that a run was trained and tested on."""

import json
import shutil
from pathlib import Path

from bcn_keras.data.index import Index, Record
from bcn_keras.data.settings import DataSettings
from bcn_keras.data.sources import read_index
from bcn_keras.errors import UserError, first_line
from bcn_keras.files import write_text
from bcn_keras.runs.run import Run

PICTURES = "pictures.jsonl"


def write(folder: Path, index: Index) -> None:
    """For a run whose `--data` does not tell all, so that it outlasts the runs and files before."""
    lines = (json.dumps(record._asdict()) + "\n" for record in index.records())
    write_text(folder / PICTURES, "".join(lines))


def copy(run: Run, folder: Path) -> None:
    if (run.folder / PICTURES).exists():
        shutil.copy(run.folder / PICTURES, folder)


def read(run: Run) -> Index:
    flags, file = run.record.flags, run.folder / PICTURES
    if not (flags.get("add_to") or flags.get("corrections")):
        return read_index(DataSettings.of_run(flags))
    try:
        rows = [Record(**json.loads(line)) for line in file.read_bytes().splitlines()]
    except (OSError, TypeError, ValueError) as error:
        raise UserError(f"{file} cannot be read: {first_line(error)}.") from None
    return Index.from_records(
        row._replace(lineage=(*row.lineage,), box=(*row.box,)) for row in rows
    )
