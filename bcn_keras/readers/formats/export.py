"""What every format's reader gives, and the way from there to records."""

import dataclasses
import itertools
import os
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
from bcn_keras.readers.formats.downloads import name_of
from bcn_keras.readers.formats.sheets import SheetRow
from bcn_keras.readers.layouts import ranks
from bcn_keras.readers.layouts.entries import LabelledRow, to_records
from bcn_keras.readers.layouts.layout import TABLE_FLAGS, Location, Reading
from bcn_keras.readers.lists.columns import could_be_labels, is_marked
from bcn_keras.readers.lists.text import NoLabelsError
from bcn_keras.readers.options import DataOptions
from bcn_keras.readers.questions import Choices, QuestionError, flag
from bcn_keras.readers.walk import is_picture_name

Branch = tuple[str, ...]  # A name in a tree, after those above it.


class Annotation(NamedTuple):
    """One thing that an export says of a picture. It may say several, or nothing but the path.

    Attributes:
        place: Where it says so, such as "line 3".
        path: Of the picture, as it is written or as the reader has found it.
        rows: All the cells that bear on it. The user's column flags choose among these.
        is_confirmed: Not if the label is only a machine's guess.
        event: The burst, sequence or specimen that the picture is one of.
        further: Cells that may say what else pictures share, as (heading, cell).
        problem: Why this row is skipped.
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
    further: tuple[tuple[str, str], ...] = ()
    problem: str = ""

    def get(self, name: str) -> str:
        return next(filter(None, (row.get(name) for row in self.rows)), "")

    def with_box(
        self, numbers: Sequence[str | float], form: str, size: Sequence[float] = ()
    ) -> "Annotation":
        """Given the picture's `size`, pixels become fractions, which suit a smaller copy too."""
        try:
            box = box_of(numbers, form)
        except ValueError as error:
            return self._replace(problem=f"its box is {list(numbers)}, but {error}")
        if box and size and min(size) > 0 and max(box) > 1:
            box = tuple(round(min(x / size[i % 2], 1), 6) for i, x in enumerate(box))
        return self._replace(box=box)


class Export(NamedTuple):
    """One file of annotations, or one folder of files that each annotate a picture.

    Attributes:
        layout: In words that can follow "as".
        doubt: What stops the reading of its labels, unless `--label_column` says where they are.
        archive: Where the pictures were unpacked from, if they were.
    """

    layout: str
    source: Path
    annotations: list[Annotation]
    doubt: UserError | None = None
    archive: Path | None = None

    def has(self, name: str) -> bool:
        return any(name in row.header for each in self.annotations for row in each.rows)

    def columns(self) -> list[str]:
        headers = dict.fromkeys(row.header for each in self.annotations for row in each.rows)
        return list(dict.fromkeys(name for header in headers for name in header.names))


def which_field(source: Path, fields: Mapping[str, Collection[str]]) -> UserError:
    """Takes those that could hold the labels, each with its values."""
    if not fields:
        return UserError(f"{source} has no field of labels. Name one with --label_column.")
    choices = {flag("label_column", name): values for name, values in fields.items()}
    return QuestionError(f"{source} does not say which field holds the labels.", choices)


def to_reading(location: Location, exports: Sequence[Export]) -> Reading:
    """The labelled pictures and the unlabelled, of one export or of a folder's several."""
    options, sources = location.options, dict[str, Path]()
    records, unlabelled = list[Record](), list[str]()
    listed = exports
    if not options.split_column:
        exports = _in_known_splits(location, exports)
    for export in exports:
        if export.doubt and not options.label_column:
            raise export.doubt
        own, others = _records(_at(location, export), export)
        if shared := next((each.path for each in own if each.path in sources), None):
            problem = f"{sources[shared]} and {export.source} both list {shared}."
            raise _which_file(location, exports, problem)
        sources |= dict.fromkeys((each.path for each in own), export.source)
        records += own
        unlabelled += others
    layout = exports[0].layout
    if options.label_column:
        layout += f", with labels in {options.label_column!r}"
    if not records:
        other = " If its folders are the classes, give --class_depth=1." * location.path.is_dir()
        raise (NoLabelsError if location.found_in else UserError)(
            f"{location.path}, read as {layout}, gives no picture a label that a person has "
            f"confirmed. Label some, and export it again.{other}"
        )
    if unlabelled := unlabelled + _unlisted(location, listed):
        names = [each.removeprefix(location.locator.root + os.sep) for each in unlabelled]
        caveat(f"Left out, since no person has given them a label: {some(names, 6)}.")
    # One split's file cannot tell whether the others share its sites.
    has_groups = options.group_column or any(export.has("group") for export in exports)
    if options.find_groups and not (has_groups or location.split):
        records = grouped_by_site(records)
    reading = Reading(layout, [*records, *map(Record, unlabelled)], TABLE_FLAGS)
    return reading._replace(others=lambda: _other_fields(exports))


def _in_known_splits(location: Location, exports: Sequence[Export]) -> Sequence[Export]:
    """Where the export says which pictures are for training, leaves out those in no split.

    They may be further tests, such as altered copies of the test pictures.
    """
    if not any(split_of(x.split) == "train" for export in exports for x in export.annotations):
        return exports

    def is_stray(annotation: Annotation) -> bool:
        return bool(annotation.label) and not (annotation.split or annotation.get("split"))

    strays = [(x, export) for export in exports for x in export.annotations if is_stray(x)]
    if strays:
        files = dict.fromkeys(str(export.archive or x.path) for x, export in strays)
        names = [name.removeprefix(location.locator.root + os.sep) for name in files]
        caveat(
            f"Left out {len({x.path for x, _ in strays}):,} pictures, since they are in none of "
            f"the splits train, val and test: {some(names)}."
        )
    return [
        export._replace(annotations=[x for x in export.annotations if not is_stray(x)])
        for export in exports
    ]


def _which_file(location: Location, exports: Sequence[Export], problem: str) -> UserError:
    classes = {x.source: {y.label for y in _as_flagged(x, location.options)} for x in exports}
    return QuestionError(problem, {location.flag_for(x): own - {""} for x, own in classes.items()})


def _other_fields(exports: Sequence[Export]) -> Choices:
    confirmed = [each for x in exports for each in x.annotations if each.is_confirmed]
    fields = {name: [each.get(name) for each in confirmed] for name in exports[0].columns()}
    likely = {name: cells for name, cells in fields.items() if could_be_labels(name, cells)}
    return {flag("label_column", name): {*cells} - {""} for name, cells in likely.items()}


def _unlisted(location: Location, exports: Sequence[Export]) -> list[str]:
    """The folder's pictures whose names no export has."""
    if not location.path.is_dir() or location.options.image_root:
        return []
    names = {name_of(each.path) for export in exports for each in export.annotations}
    pictures = (file for file in location.files if is_picture_name(file.name))
    return [str(file) for file in pictures if name_of(file.name) not in names]


def to_listing(location: Location, export: Export) -> list[Record]:
    """Each picture or box once, whatever its label, with its event and all its cells."""
    location, listed = _at(location, export), dict[tuple[str, Box], Record]()
    annotations = _as_flagged(export, location.options)
    _name_bad_rows(export, [each for each in annotations if not each.path])
    for each in (each for each in annotations if each.path):
        cells = {name: cell for row in reversed(each.rows) for name, cell in row.items()}
        columns = (*cells.items(), *_facts(each))
        record = Record(each.path, group=each.event, box=each.box, columns=columns)
        listed.setdefault((each.path, each.box), record._replace(problem=each.problem))
    paths = location.locator.locate(export.source, [path for path, _ in listed])
    found = [each._replace(path=path) for each, path in zip(listed.values(), paths, strict=True)]
    return _with_archive(found, export)


def _with_archive(records: list[Record], export: Export) -> list[Record]:
    if not export.archive:
        return records
    return [x._replace(archive=(str(export.archive), os.path.basename(x.path))) for x in records]


def _name_bad_rows(export: Export, annotations: Sequence[Annotation]) -> None:
    if bad := [f"{each.place}: {each.problem}" for each in annotations if each.problem]:
        caveat(f"Skipping bad rows of {export.source}: {some(bad, 10)}.")


def _at(location: Location, export: Export) -> Location:
    """A table's paths start beside it, however deep in the folder it lies."""
    locator = location.locator
    if location.path.is_dir() and export.source.is_file() and not location.options.image_root:
        locator = locator.starting_in(export.source.parent)
    return dataclasses.replace(location, path=export.source, locator=locator)


def _records(location: Location, export: Export) -> tuple[list[Record], list[str]]:
    """The labelled pictures and boxes, and the paths of the pictures that have no label."""
    annotations = _as_flagged(export, location.options)
    sound = [each for each in annotations if not each.problem]
    said = defaultdict(list)
    for each in sound:
        if each.label and each.is_confirmed and location.is_class(each.label):
            said[each.path, each.box].append(each)
    unlabelled = sorted({each.path for each in sound} - {path for path, _ in said})
    if not said:
        _name_bad_rows(export, annotations)
        return [], unlabelled
    entries = [*map(_entry, said.values()), *(_entry([x]) for x in annotations if x.problem)]
    return _with_archive(to_records(location, entries), export), unlabelled


def _entry(annotations: Sequence[Annotation]) -> LabelledRow:
    """Of all that is said of one picture or box."""
    first = annotations[0]
    record = Record(
        first.path,
        split=first.split,
        group=first.event,
        lineage=first.lineage,
        box=first.box,
        columns=(*first.further, *_facts(first)),
        problem=first.problem,
    )
    return LabelledRow(
        first.place, sorted({each.label for each in annotations if each.label}), record
    )


def _as_flagged(export: Export, options: DataOptions) -> list[Annotation]:
    """With what the user's flags choose. A picture that has boxes is not also there as a whole."""
    parents = options.parent_columns.split(",") if options.parent_columns else []
    named = [("split_column", options.split_column), ("group_column", options.group_column)]
    for option, name in (*named, *(("parent_columns", each) for each in parents)):
        if name and not export.has(name):
            raise UserError(f"{export.source} has no column for --{option}={name}.")
    annotations = [
        _flagged(each, label, options)
        for each in export.annotations
        for label in _labels(each, options.label_column)
    ]
    if parents:
        parents.sort(key=lambda name: len({each.get(name) for each in annotations}))
        lineages = (ranks.lineage_of(list(map(each.get, parents))) for each in annotations)
        annotations = [x._replace(lineage=y) for x, y in zip(annotations, lineages, strict=True)]
    elif options.label_column:  # The species' parents are not those of a sex or an age.
        claims = Counter(label for label, _ in {(x.label, x.lineage) for x in annotations})
        annotations = [x if claims[x.label] == 1 else x._replace(lineage=()) for x in annotations]
    boxed = {each.path for each in annotations if each.box and each.is_confirmed}
    whole = {each.path for each in annotations if each.label and each.is_confirmed} - boxed
    return [
        each
        for each in annotations
        if each.problem or each.path not in (whole if each.box else boxed)
    ]


def _labels(each: Annotation, column: str | None) -> list[str]:
    """Several columns are one of yes and no for each class."""
    if column and "," in column:
        return [name for name in column.split(",") if is_marked(each.get(name))] or [""]
    return [each.get(column) if column else each.label]


def _flagged(each: Annotation, label: str, options: DataOptions) -> Annotation:
    path = each.path
    if options.path_column:
        named = "/".join(filter(None, map(each.get, options.path_column.split(","))))
        path = path if path.endswith(f"/{named}") else named
    problems = (each.problem, *(row.problem for row in each.rows[:1]))
    return each._replace(
        path=path,
        label=label,
        lineage=tuple(itertools.takewhile(label.__ne__, each.lineage)),
        box=each.box if options.boxes else (),
        split=each.get(options.split_column or "split") or each.split,
        event=each.get(options.group_column or "group") or each.event,
        problem=next(filter(None, problems), "" if path else "it names no picture"),
    )


def _facts(annotation: Annotation) -> tuple[tuple[str, str], ...]:
    """Under the names that they have in every format."""
    facts = (
        ("time", annotation.time),
        ("site", class_name(annotation.site)),
        ("event", annotation.event),
    )
    return tuple(fact for fact in facts if fact[1])


def names_of(branches: Collection[Branch]) -> dict[Branch, str]:
    """Each one's last name, or its whole path where another ends in the same."""
    leaves = Counter(branch[-1] for branch in set(branches))
    return {each: "/".join(each) if leaves[each[-1]] > 1 else each[-1] for each in branches}
