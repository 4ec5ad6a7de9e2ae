"""Hugging Face's parquet files, which hold the pictures themselves and their classes' names."""

import contextlib
import json
import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from bcn_keras.common.cache import cache_entry, cached_folder
from bcn_keras.common.console import progress, some
from bcn_keras.common.errors import UserError, first_line
from bcn_keras.common.stamps import stamp
from bcn_keras.dataset.grouping import SITES, SUBJECTS, heading_among, restates_class
from bcn_keras.dataset.names import split_on_the_way
from bcn_keras.readers.formats.export import Annotation, Export, which_field
from bcn_keras.readers.formats.sheets import SheetRow
from bcn_keras.readers.layouts.layout import Location
from bcn_keras.readers.lists.tabular import is_heading
from bcn_keras.readers.walk import is_picture_name

LAYOUT = "Hugging Face parquet"
SUFFIX = ".parquet"
SHARD = re.compile(r"-\d+-of-\d+.*")
ROWS_AT_ONCE = 64


def find(location: Location) -> list[Export]:
    """A shard's name or folder gives its split, as in data/train-00000-of-00004.parquet."""
    path = location.path
    files, root = (location.files, path) if path.is_dir() else ([path], path.parent)
    exports, folders = [], defaultdict(set)
    for file in (each for each in files if each.name.lower().endswith(SUFFIX)):
        names = (SHARD.sub("", file.stem), *file.relative_to(root).parts[:-1])
        split = split_on_the_way(names) if path.is_dir() else None
        if export := _export(file, split or ""):
            exports.append(export)
            folders[split].add(file.parent)
    for own in folders.values():
        if len(own) > 1:
            raise UserError(
                f"{path} holds several versions of a set: {some(sorted(own))}. Give one as --data."
            )
    return exports


def unpack(file: Path) -> Path:
    """The folder in the cache with its pictures, each named after its row."""

    def fill(folder: Path) -> None:
        with _opened(file) as table:
            column = _picture_column(table)
            batches = table.iter_batches(ROWS_AT_ONCE, columns=[column])
            pictures = (each for batch in batches for each in batch[0].to_pylist())
            counted = progress("Unpacking", table.metadata.num_rows, iterable=pictures)
            for number, picture in enumerate(counted):
                if picture and picture["bytes"]:
                    (folder / _name(number, picture["path"])).write_bytes(picture["bytes"])

    return cached_folder(cache_entry("unpacked", stamp(str(file))), fill)


@contextlib.contextmanager
def _opened(file: Path) -> Iterator[Any]:
    import pyarrow.parquet  # Here, so that --help need not wait for it.

    try:
        with pyarrow.parquet.ParquetFile(file) as table:
            yield table
    except (pyarrow.ArrowException, OSError, ValueError, AttributeError, TypeError) as error:
        raise UserError(
            f"{file} cannot be read as parquet: {first_line(error)}. Download it again."
        ) from None


def _picture_column(table: Any) -> str | None:
    def is_picture(kind: Any) -> bool:
        return {kind.field(i).name for i in range(kind.num_fields)} == {"bytes", "path"}

    names = [field.name for field in table.schema_arrow if is_picture(field.type)]
    return "image" if "image" in names else next(iter(names), None)


def _name(number: int, written: str | None) -> str:
    name = re.sub(r"[^\w.-]", "_", re.split(r"[\\/]", written or "")[-1])[-50:]
    return f"{number:06d}-{name}" if is_picture_name(name) else f"{number:06d}.jpg"


def _export(file: Path, split: str) -> Export | None:
    with _opened(file) as table:
        if (column := _picture_column(table)) is None:
            return None
        schema = table.schema_arrow
        plain = [x.name for x in schema if not x.type.num_fields and "binary" not in str(x.type)]
        rows = table.read([*plain, f"{column}.path"]).to_pylist()
        info = json.loads((schema.metadata or {}).get(b"huggingface", "{}")).get("info", {})
        features = info.get("features", {})
        classes = {
            name: features[name]["names"] for name in plain if "names" in features.get(name, ())
        }
    fields = [x for x in plain if x in ("label", "labels")] or [*classes]
    fields = fields or [name for name in plain if is_heading(name, "label")]
    site, subject = (heading_among({*plain} - {*fields}, kinds) for kinds in (SITES, SUBJECTS))
    others = [name for name in plain if name not in (*fields, site, subject)]
    folder, annotations = unpack(file), []
    for number, cells in enumerate(rows):
        written = (cells[column] or {}).get("path")
        path = folder / _name(number, written)
        # The labels of a test split may be secret, and are then -1.
        cells = {name: None if x == -1 else x for name, x in cells.items()}
        for name, names in classes.items():
            cells[name] = names[cells[name]] if cells[name] in range(len(names)) else None
        row = SheetRow.of(cells)
        found = str(path) if path.is_file() else written or ""
        annotations.append(
            Annotation(
                *(f"row {number}", found, row.get(*fields), [row]),
                split=split,
                site=row.get(*filter(None, [site])),
                event=row.get(*filter(None, [subject])),
                further=tuple((name, cell) for name in others if (cell := row.get(name))),
            )
        )
    values = {name: {each.get(name) for each in annotations} - {""} for name in fields or plain}
    doubt = None if len(fields) == 1 else which_field(file, values)
    if restates_class((x.label, x.event) for x in annotations):
        annotations = [x._replace(event="") for x in annotations]
    return Export(LAYOUT, file, annotations, doubt, archive=file)
