"""Reads Hugging Face's parquet files, which hold the pictures and the names of their classes."""

import contextlib
import json
import re
from collections import defaultdict
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from bcn_keras.common.cache import cache_entry, cached_folder
from bcn_keras.common.console import progress, some
from bcn_keras.common.errors import UserError, first_line
from bcn_keras.common.stamps import stamp
from bcn_keras.dataset.grouping import SITES, SUBJECTS, heading_among, restates_class
from bcn_keras.dataset.names import split_in_folders
from bcn_keras.readers.formats.export import Annotation, Export, label_field_question
from bcn_keras.readers.formats.sheets import SheetRow
from bcn_keras.readers.layouts import ranks
from bcn_keras.readers.layouts.layout import Location
from bcn_keras.readers.lists.binomials import put_genus_before_epithets
from bcn_keras.readers.lists.columns import TAXON_NAMES
from bcn_keras.readers.lists.tabular import header_key, is_heading
from bcn_keras.readers.walk import is_picture_name

LAYOUT = "Hugging Face parquet"
SUFFIX = ".parquet"
SHARD_NUMBER = re.compile(r"-\d+-of-\d+.*")
ROWS_PER_BATCH = 64


def find(location: Location) -> list[Export]:
    """Returns an export for each parquet file that holds pictures, and unpacks those.

    In a folder, a shard's name or folder gives its split, as in data/train-00000-of-00004.parquet.

    Raises:
        UserError: The shards of one split lie in several folders.
    """
    path = location.path
    files = location.files if path.is_dir() else [path]
    exports = []
    folders_by_split = defaultdict(set)
    for file in files:
        if not file.name.lower().endswith(SUFFIX):
            continue
        split = _split_of_shard(file, path) if path.is_dir() else ""
        export = _read_shard(file, split, location.classes)
        if export:
            exports.append(export)
            folders_by_split[split].add(file.parent)
    for folders in folders_by_split.values():
        if len(folders) > 1:
            versions = some(sorted(folders))
            raise UserError(
                f"{path} holds several versions of a set: {versions}. Give one as --data."
            )
    return exports


def unpack(file: Path) -> Path:
    """Returns the folder in the cache that holds a file's pictures, each named after its row."""

    def fill(folder: Path) -> None:
        with _open_parquet(file) as table:
            column = _find_picture_column(table)
            batches = table.iter_batches(ROWS_PER_BATCH, columns=[column])
            pictures = (picture for batch in batches for picture in batch[0].to_pylist())
            counted = progress("Unpacking", table.metadata.num_rows, iterable=pictures)
            for number, picture in enumerate(counted):
                if picture and picture["bytes"]:
                    (folder / _unpacked_name(number, picture["path"])).write_bytes(picture["bytes"])

    return cached_folder(cache_entry("unpacked", stamp(str(file))), fill)


def _split_of_shard(file: Path, root: Path) -> str:
    """Returns the split that a shard's name or its folders give, or an empty string."""
    names = (SHARD_NUMBER.sub("", file.stem), *file.relative_to(root).parts[:-1])
    return split_in_folders(names) or ""


@contextlib.contextmanager
def _open_parquet(file: Path) -> Iterator[Any]:
    """Opens a parquet file, and turns the errors of reading it into a `UserError`."""
    import pyarrow.parquet  # It is imported here, so that --help need not wait for it.

    try:
        with pyarrow.parquet.ParquetFile(file) as table:
            yield table
    except (pyarrow.ArrowException, OSError, ValueError, AttributeError, TypeError) as error:
        raise UserError(
            f"{file} cannot be read as parquet: {first_line(error)}. Download it again."
        ) from None


def _find_picture_column(table: Any) -> str | None:
    """Returns the column of pictures, if there is one. Among several, `image` comes first."""

    def is_picture(arrow_type: Any) -> bool:
        return {arrow_type.field(i).name for i in range(arrow_type.num_fields)} == {"bytes", "path"}

    names = [field.name for field in table.schema_arrow if is_picture(field.type)]
    return "image" if "image" in names else next(iter(names), None)


def _unpacked_name(row_number: int, written_path: str | None) -> str:
    """Returns a safe name for a row's picture: its number, and the end of any name that it had."""
    basename = re.split(r"[\\/]", written_path or "")[-1]
    name = re.sub(r"[^\w.-]", "_", basename)[-50:]
    return f"{row_number:06d}-{name}" if is_picture_name(name) else f"{row_number:06d}.jpg"


def _read_shard(file: Path, split: str, classes: Collection[str]) -> Export | None:
    """Reads one parquet file and unpacks its pictures, or returns `None` if it has none."""
    with _open_parquet(file) as table:
        picture_column = _find_picture_column(table)
        if picture_column is None:
            return None
        columns = _plain_columns(table.schema_arrow)
        rows = table.read([*columns, f"{picture_column}.path"]).to_pylist()
        class_names = _read_class_names(table.schema_arrow, columns)
    label_columns = _likely_label_columns(columns, class_names)
    site_column = heading_among(set(columns) - set(label_columns), SITES)
    subject_column = heading_among(set(columns) - set(label_columns), SUBJECTS)
    rank_columns = ranks.rank_headings(columns, label_columns[0] if label_columns else "")
    used_columns = (*label_columns, site_column, subject_column)
    extra_columns = [name for name in columns if name not in used_columns]

    decoded_rows = [_decode_row(cells, columns, class_names) for cells in rows]
    put_genus_before_epithets(columns, [row.cells for row in decoded_rows], classes)

    folder = unpack(file)
    annotations = []
    for number, (cells, row) in enumerate(zip(rows, decoded_rows, strict=True)):
        written_path = (cells[picture_column] or {}).get("path")
        unpacked = folder / _unpacked_name(number, written_path)
        path = str(unpacked) if unpacked.is_file() else written_path
        annotation = Annotation(
            place=f"row {number}",
            path=path or "",
            label=row.get(*label_columns),
            rows=[row],
            lineage=ranks.lineage_of([row.get(rank) for rank in rank_columns]),
            split=split,
            site=row.get(site_column) if site_column else "",
            event=row.get(subject_column) if subject_column else "",
            extra_cells=tuple((name, cell) for name in extra_columns if (cell := row.get(name))),
        )
        annotations.append(annotation)

    question = None
    if len(label_columns) != 1:
        values = {
            name: {annotation.get(name) for annotation in annotations} - {""}
            for name in label_columns or columns
        }
        question = label_field_question(file, values)
    if restates_class((annotation.label, annotation.event) for annotation in annotations):
        annotations = [annotation._replace(event="") for annotation in annotations]
    return Export(LAYOUT, file, annotations, label_error=question, archive=file)


def _plain_columns(schema: Any) -> list[str]:
    """Returns the names of the columns that are neither nested nor binary."""
    return [
        field.name
        for field in schema
        if not field.type.num_fields and "binary" not in str(field.type)
    ]


def _read_class_names(schema: Any, columns: list[str]) -> dict[str, list[str]]:
    """Returns the class names of each column that Hugging Face's metadata gives any for."""
    metadata = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
    features = metadata.get("info", {}).get("features", {})
    return {name: features[name]["names"] for name in columns if "names" in features.get(name, ())}


def _likely_label_columns(columns: list[str], class_names: dict[str, list[str]]) -> list[str]:
    """Returns `label` or `labels`, or else the columns with class names, or a label's heading.

    Beside other ranks, `class` is one too.
    """
    rank_keys = ranks.rank_headings(columns)
    unranked = [name for name in columns if header_key(name) not in rank_keys]
    return (
        [name for name in columns if name in ("label", "labels")]
        or list(class_names)
        or [name for name in unranked if is_heading(name, "label")]
        or [name for name in unranked if header_key(name) in TAXON_NAMES.split()]
        or [name for name in columns if is_heading(name, "label")]
    )


def _decode_row(
    cells: dict[str, Any], columns: list[str], class_names: dict[str, list[str]]
) -> SheetRow:
    """Returns a row's `columns`, with the names of classes in place of their numbers."""
    # The labels of a test split may be secret, and are then -1.
    decoded = {column: None if cells[column] == -1 else cells[column] for column in columns}
    for column, names in class_names.items():
        number: Any = decoded[column]
        decoded[column] = names[number] if number in range(len(names)) else None
    return SheetRow.from_fields(
        {
            name: value if isinstance(value, str | int | float) else ""
            for name, value in decoded.items()
        }
    )
