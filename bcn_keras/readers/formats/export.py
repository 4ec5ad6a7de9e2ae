"""The common form that every format is read into, and its conversion to records."""

import dataclasses
import itertools
import os
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from bcn_keras.common.console import caveat, some
from bcn_keras.common.errors import UserError
from bcn_keras.dataset.grouping import grouped_by_site
from bcn_keras.dataset.lineages import Lineage
from bcn_keras.dataset.names import split_of
from bcn_keras.dataset.table import Record, class_name
from bcn_keras.images.boxes import Box, box_of
from bcn_keras.readers.formats.downloads import file_key
from bcn_keras.readers.formats.sheets import SheetRow
from bcn_keras.readers.layouts import packed, ranks
from bcn_keras.readers.layouts.entries import LabelledRow, to_records
from bcn_keras.readers.layouts.layout import TABLE_FLAGS, Location, Reading
from bcn_keras.readers.lists.columns import could_be_labels, parse_yes_no
from bcn_keras.readers.lists.text import NoLabelsError
from bcn_keras.readers.options import DataOptions
from bcn_keras.readers.questions import Choices, QuestionError, format_flag
from bcn_keras.readers.walk import is_picture_name

Branch = tuple[str, ...]  # The names from the root of a tree to a node, such as ("Bird", "Tit").


class Annotation(NamedTuple):
    """A single statement of an export about a picture.

    A picture may have several annotations, and an annotation may hold nothing but the path.

    Attributes:
        place: Where the export makes the statement, such as "line 3".
        path: The picture's path, as it is written or as the reader has found it.
        rows: All the rows that bear on it. The user's column flags choose among their cells.
        is_confirmed: False if the label is only a machine's guess.
        event: The burst, sequence or specimen that the picture belongs to.
        extra_cells: Cells that may say what else pictures share, as (heading, cell).
        problem: Why the annotation is skipped, if it is.
    """

    place: str
    path: str
    label: str = ""
    rows: Sequence[SheetRow] = ()
    is_confirmed: bool = True
    lineage: Lineage = ()
    box: Box = ()
    split: str = ""
    time: str = ""
    site: str = ""
    event: str = ""
    extra_cells: tuple[tuple[str, str], ...] = ()
    problem: str = ""

    def get(self, column: str) -> str:
        """Returns the first filled cell that its rows have in a column, or an empty string."""
        return next(filter(None, (row.get(column) for row in self.rows)), "")

    def with_box(
        self, numbers: Sequence[str | float], form: str, size: Sequence[float] = ()
    ) -> "Annotation":
        """Returns a copy with a box, or with a `problem` if the numbers make no box.

        Args:
            numbers: The box's four numbers.
            form: What the numbers mean, as `box_of` takes it.
            size: The picture's width and height, if they are known. Pixels then become fractions,
                which suit a smaller copy of the picture too.
        """
        try:
            box = box_of(numbers, form)
        except ValueError as error:
            return self._replace(problem=f"its box is {list(numbers)}, but {error}")
        if box and size and min(size) > 0 and max(box) > 1:
            box = tuple(round(min(pixels / size[i % 2], 1), 6) for i, pixels in enumerate(box))
        return self._replace(box=box)


class Export(NamedTuple):
    """A file of annotations, or a folder of files that each annotate a picture.

    Attributes:
        layout: The format, in words that can follow "as".
        source: The file or folder.
        label_error: The error that reading its labels raises, unless `--label_column` says where
            they are. Its pictures can still be listed.
        archive: The file that the pictures were unpacked from, if they were.
        label_separator: What stands between several labels in one cell, if the format has those.
    """

    layout: str
    source: Path
    annotations: list[Annotation]
    label_error: UserError | None = None
    archive: Path | None = None
    label_separator: re.Pattern[str] | None = None

    def has_column(self, name: str) -> bool:
        """Returns whether any of its rows has a column of that name."""
        return any(name in row.header for annotation in self.annotations for row in annotation.rows)

    def columns(self) -> list[str]:
        """Returns the names of all its columns, each once, in the order that they appear."""
        rows = (row for annotation in self.annotations for row in annotation.rows)
        headers = dict.fromkeys(row.header for row in rows)
        return list(dict.fromkeys(name for header in headers for name in header.names))


def label_field_question(source: Path, fields: Mapping[str, Collection[str]]) -> UserError:
    """Returns the error that asks the user which field holds the labels.

    Args:
        source: The export's file.
        fields: The fields that could hold the labels, each with its values.
    """
    if not fields:
        return UserError(f"{source} has no field of labels. Name one with --label_column.")
    choices = {format_flag("label_column", name): values for name, values in fields.items()}
    return QuestionError(f"{source} does not say which field holds the labels.", choices)


def name_branches(branches: Collection[Branch]) -> dict[Branch, str]:
    """Names each branch after its leaf, or by its whole path if another has the same leaf."""
    leaves = Counter(branch[-1] for branch in set(branches))
    return {
        branch: "/".join(branch) if leaves[branch[-1]] > 1 else branch[-1] for branch in branches
    }


def to_reading(location: Location, exports: Sequence[Export]) -> Reading:
    """Returns the labelled and unlabelled pictures of one export, or of a folder's several.

    Raises:
        UserError: It is unclear where the labels are, two exports label the same picture, or no
            picture has a label that a person has confirmed.
    """
    options = location.options
    kept = exports if options.split_column else _drop_pictures_in_no_split(location, exports)
    records, unlabelled = _merge_exports(location, kept)
    layout = kept[0].layout
    if options.label_column:
        layout += f", with labels in {options.label_column!r}"
    if not records:
        raise _no_labels_error(location, layout)

    unlabelled += _unlisted_pictures(location, exports)
    if unlabelled:
        names = [_relative_to_root(location, path) for path in unlabelled]
        caveat(f"Left out, since no person has given them a label: {some(names, 6)}.")
    # One split's file cannot tell whether the others share its sites.
    has_groups = options.group_column or any(export.has_column("group") for export in kept)
    if options.find_groups and not (has_groups or location.split):
        records = grouped_by_site(records)
    reading = Reading(layout, [*records, *map(Record, unlabelled)], TABLE_FLAGS)
    return reading._replace(others=lambda: _other_label_fields(kept))


def _drop_pictures_in_no_split(location: Location, exports: Sequence[Export]) -> Sequence[Export]:
    """Leaves out the labelled pictures in no split, if the exports say which are for training.

    They may be further tests, such as altered copies of the test pictures.
    """
    splits = (annotation.split for export in exports for annotation in export.annotations)
    if not any(split_of(split) == "train" for split in splits):
        return exports

    kept_exports = []
    dropped_paths = set()
    dropped_files = []
    for export in exports:
        kept = []
        for annotation in export.annotations:
            if not annotation.label or annotation.split or annotation.get("split"):
                kept.append(annotation)
            else:
                dropped_paths.add(annotation.path)
                dropped_files.append(str(export.archive or annotation.path))
        kept_exports.append(export._replace(annotations=kept))
    if dropped_paths:
        names = [_relative_to_root(location, file) for file in dict.fromkeys(dropped_files)]
        caveat(
            f"Left out {len(dropped_paths):,} pictures, since they are in none of "
            f"the splits train, val and test: {some(names)}."
        )
    return kept_exports


def _relative_to_root(location: Location, path: str) -> str:
    return path.removeprefix(location.locator.root + os.sep)


def _merge_exports(location: Location, exports: Sequence[Export]) -> tuple[list[Record], list[str]]:
    """Returns the records of all the exports, and the paths of their unlabelled pictures."""
    records: list[Record] = []
    unlabelled: list[str] = []
    source_by_path: dict[str, Path] = {}
    for export in exports:
        if export.label_error and not location.options.label_column:
            raise export.label_error
        new_records, new_unlabelled = _read_labels(_location_of(location, export), export)
        paths = [record.path for record in new_records]
        shared = next((path for path in paths if path in source_by_path), None)
        if shared:
            problem = f"{source_by_path[shared]} and {export.source} both list {shared}."
            raise _file_question(location, exports, problem)
        source_by_path |= dict.fromkeys(paths, export.source)
        records += new_records
        unlabelled += new_unlabelled
    return records, unlabelled


def _file_question(location: Location, exports: Sequence[Export], problem: str) -> UserError:
    """Returns the error that asks the user which of several exports to read."""
    choices = {}
    for export in exports:
        labels = {annotation.label for annotation in _apply_flags(export, location.options)}
        choices[location.flag_for(export.source)] = labels - {""}
    return QuestionError(problem, choices)


def _no_labels_error(location: Location, layout: str) -> UserError:
    """Returns the error for exports in which no picture has a confirmed label."""
    message = (
        f"{location.path}, read as {layout}, gives no picture a label that a person has "
        "confirmed. Label some, and export it again."
    )
    if location.path.is_dir():
        message += " If its folders are the classes, give --class_depth=1."
    return NoLabelsError(message) if location.found_in else UserError(message)


def _other_label_fields(exports: Sequence[Export]) -> Choices:
    """Returns a `--label_column` flag for each column that could hold labels, with its values."""
    annotations = (annotation for export in exports for annotation in export.annotations)
    confirmed = [annotation for annotation in annotations if annotation.is_confirmed]
    choices = {}
    for name in exports[0].columns():
        cells = [annotation.get(name) for annotation in confirmed]
        if could_be_labels(name, cells):
            choices[format_flag("label_column", name)] = set(cells) - {""}
    return choices


def _unlisted_pictures(location: Location, exports: Sequence[Export]) -> list[str]:
    """Returns the paths of the folder's pictures whose names are in no export."""
    if not location.path.is_dir() or location.options.image_root:
        return []
    listed = {file_key(annotation.path) for export in exports for annotation in export.annotations}
    pictures = (file for file in location.files if is_picture_name(file.name))
    return [str(file) for file in pictures if file_key(file.name) not in listed]


def to_listing(location: Location, export: Export) -> list[Record]:
    """Lists each picture or box once, whatever its label, with its event and all its cells."""
    location = _location_of(location, export)
    annotations = _apply_flags(export, location.options)
    _report_bad_rows(export, [annotation for annotation in annotations if not annotation.path])
    listed: dict[tuple[str, Box], Record] = {}
    for annotation in annotations:
        if annotation.path:
            listed.setdefault((annotation.path, annotation.box), _unlabelled_record(annotation))
    paths = location.locator.locate(export.source, [path for path, _ in listed])
    located = [
        record._replace(path=path) for record, path in zip(listed.values(), paths, strict=True)
    ]
    return _with_archive(located, export)


def _unlabelled_record(annotation: Annotation) -> Record:
    """Returns a record with all the annotation's cells. If rows share a column, the first wins."""
    cells = {name: cell for row in reversed(annotation.rows) for name, cell in row.items()}
    return Record(
        annotation.path,
        group=annotation.event,
        box=annotation.box,
        columns=(*cells.items(), *_standard_columns(annotation)),
        problem=annotation.problem,
    )


def _with_archive(records: list[Record], export: Export) -> list[Record]:
    """Notes in each record the archive that its picture was unpacked from, if there is one."""
    if not export.archive:
        return records
    top = packed.unpack(export.archive) if packed.is_archive(export.archive) else None

    def name_in_archive(path: str) -> str:
        return os.path.relpath(path, top) if top else os.path.basename(path)

    return [
        record._replace(archive=(str(export.archive), name_in_archive(record.path)))
        for record in records
    ]


def _report_bad_rows(export: Export, annotations: Sequence[Annotation]) -> None:
    faults = [
        f"{annotation.place}: {annotation.problem}"
        for annotation in annotations
        if annotation.problem
    ]
    if faults:
        caveat(f"Skipping bad rows of {export.source}: {some(faults, 10)}.")


def _location_of(location: Location, export: Export) -> Location:
    """Narrows a location to one export. A table's paths start beside it, however deep it lies."""
    locator = location.locator
    if location.path.is_dir() and export.source.is_file() and not location.options.image_root:
        locator = locator.starting_in(export.source.parent)
    return dataclasses.replace(location, path=export.source, locator=locator)


def _read_labels(location: Location, export: Export) -> tuple[list[Record], list[str]]:
    """Returns the labelled pictures and boxes, and the paths of the pictures that have no label."""
    annotations = _apply_flags(export, location.options)
    sound = [annotation for annotation in annotations if not annotation.problem]
    labelled = defaultdict(list)
    for annotation in sound:
        if annotation.label and annotation.is_confirmed and location.is_class(annotation.label):
            labelled[annotation.path, annotation.box].append(annotation)
    unlabelled = sorted({annotation.path for annotation in sound} - {path for path, _ in labelled})
    if not labelled:
        _report_bad_rows(export, annotations)
        return [], unlabelled
    rows = [_labelled_row(of_one_box) for of_one_box in labelled.values()]
    rows += [_labelled_row([annotation]) for annotation in annotations if annotation.problem]
    return _with_archive(to_records(location, rows), export), unlabelled


def _labelled_row(annotations: Sequence[Annotation]) -> LabelledRow:
    """Merges the annotations of one picture or box. All but the labels come from the first."""
    first = annotations[0]
    record = Record(
        first.path,
        split=first.split,
        group=first.event,
        lineage=first.lineage,
        box=first.box,
        columns=(*first.extra_cells, *_standard_columns(first)),
        problem=first.problem,
    )
    labels = sorted({annotation.label for annotation in annotations if annotation.label})
    return LabelledRow(first.place, labels, record)


def _standard_columns(annotation: Annotation) -> tuple[tuple[str, str], ...]:
    """Returns any time, site and event, under the headings that they have in every format."""
    columns = (
        ("time", annotation.time),
        ("site", class_name(annotation.site)),
        ("event", annotation.event),
    )
    return tuple((heading, cell) for heading, cell in columns if cell)


def _apply_flags(export: Export, options: DataOptions) -> list[Annotation]:
    """Returns an export's annotations, with the cells that the user's flags choose."""
    parent_columns = options.parent_columns.split(",") if options.parent_columns else []
    _check_flagged_columns(export, options, parent_columns)
    annotations = [
        _with_flagged_cells(annotation, label, options)
        for annotation in export.annotations
        for cell in _labels_in(annotation, options.label_column)
        for label in (export.label_separator.split(cell) if export.label_separator else [cell])
    ]
    if parent_columns:
        annotations = _with_lineages_from(annotations, parent_columns)
    elif options.label_column:
        annotations = _drop_conflicting_lineages(annotations)
    return _keep_boxes_or_whole_pictures(annotations)


def _check_flagged_columns(export: Export, options: DataOptions, parent_columns: list[str]) -> None:
    """Checks that the export has the columns of splits, groups and parents that flags name."""
    flagged = [("split_column", options.split_column), ("group_column", options.group_column)]
    flagged += [("parent_columns", name) for name in parent_columns]
    for option, name in flagged:
        if name and not export.has_column(name):
            raise UserError(f"{export.source} has no column for --{option}={name}.")


def _labels_in(annotation: Annotation, label_column: str | None) -> list[str]:
    """Returns an annotation's labels, or a single empty one if it has none.

    If `label_column` names several columns, each is a class, and its cells say yes or no.
    """
    if not label_column:
        return [annotation.label]
    if "," not in label_column:
        return [annotation.get(label_column)]
    marked = [name for name in label_column.split(",") if parse_yes_no(annotation.get(name))]
    return marked or [""]


def _with_flagged_cells(annotation: Annotation, label: str, options: DataOptions) -> Annotation:
    """Returns a copy with that label, and the path, box, split and group that the flags choose."""
    path = annotation.path
    if options.path_column:
        flagged_path = "/".join(filter(None, map(annotation.get, options.path_column.split(","))))
        if not path.endswith(f"/{flagged_path}"):
            path = flagged_path
    problem = annotation.problem
    if not problem and annotation.rows:
        problem = annotation.rows[0].problem
    if not problem and not path:
        problem = "it names no picture"
    return annotation._replace(
        path=path,
        label=label,
        lineage=tuple(itertools.takewhile(lambda parent: parent != label, annotation.lineage)),
        box=annotation.box if options.boxes else (),
        split=annotation.get(options.split_column or "split") or annotation.split,
        event=annotation.get(options.group_column or "group") or annotation.event,
        problem=problem,
    )


def _with_lineages_from(annotations: list[Annotation], columns: list[str]) -> list[Annotation]:
    """Reads the lineages from columns, of which the one with the fewest values is the broadest."""

    def count_values(column: str) -> int:
        return len({annotation.get(column) for annotation in annotations})

    broadest_first = sorted(columns, key=count_values)
    return [
        annotation._replace(lineage=ranks.lineage_of(list(map(annotation.get, broadest_first))))
        for annotation in annotations
    ]


def _drop_conflicting_lineages(annotations: list[Annotation]) -> list[Annotation]:
    """Clears the lineages of each label that has several.

    An export's lineages are those of its species, and do not fit labels such as a sex or an age.
    """
    pairs = {(annotation.label, annotation.lineage) for annotation in annotations}
    lineage_counts = Counter(label for label, _ in pairs)
    return [
        annotation if lineage_counts[annotation.label] == 1 else annotation._replace(lineage=())
        for annotation in annotations
    ]


def _keep_boxes_or_whole_pictures(annotations: list[Annotation]) -> list[Annotation]:
    """Keeps a picture from being there both as boxes and as a whole.

    Confirmed boxes replace the whole picture, and a confirmed label of the whole picture replaces
    guessed boxes. Bad rows stay, so that they are reported.
    """
    confirmed = [annotation for annotation in annotations if annotation.is_confirmed]
    boxed_paths = {annotation.path for annotation in confirmed if annotation.box}
    whole_paths = {annotation.path for annotation in confirmed if annotation.label} - boxed_paths
    kept = []
    for annotation in annotations:
        is_replaced = annotation.path in (whole_paths if annotation.box else boxed_paths)
        if annotation.problem or not is_replaced:
            kept.append(annotation)
    return kept
