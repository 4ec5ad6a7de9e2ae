"""What every format's reader gives, and the way from there to records."""

import dataclasses
import itertools
import os
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from bcn_keras.console import caveat, log, some
from bcn_keras.dataset.formats.sheets import Row
from bcn_keras.dataset.formats.sites import grouped_by_site
from bcn_keras.dataset.layouts import ranks
from bcn_keras.dataset.layouts.entries import Entry, to_records
from bcn_keras.dataset.layouts.layout import TABLE_FLAGS, Location, Reading
from bcn_keras.dataset.lineages import Lineage
from bcn_keras.dataset.lists.text import NoLabelsError
from bcn_keras.dataset.names import is_storage, split_of
from bcn_keras.dataset.options import DataOptions
from bcn_keras.dataset.table import Record
from bcn_keras.errors import UserError
from bcn_keras.images.boxes import Box, box_of

Branch = tuple[str, ...]  # A name in a tree, after those above it.

PURE_FOLDERS = 0.9  # The share of pictures with their folder's commonest label, in class folders.


class Annotation(NamedTuple):
    """One thing that an export says of a picture. It may say several, or nothing but the path.

    Attributes:
        place: Where it says so, such as "line 3".
        path: Of the picture, as it is written or as the reader has found it.
        rows: All the cells that bear on it. The user's column flags choose among these.
        is_confirmed: Not if the label is only a machine's guess.
        event: The burst, sequence or specimen that the picture is one of.
        problem: Why this row is skipped.
    """

    place: str
    path: str
    label: str = ""
    rows: Sequence[Row] = ()
    is_confirmed: bool = True
    lineage: Lineage = ()
    box: Box = ()
    split: str = ""
    time: str = ""
    site: str = ""
    event: str = ""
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
        question: Why the labels cannot be told without a flag, if so.
        archive: Where the pictures were unpacked from, if they were.
    """

    layout: str
    source: Path
    annotations: list[Annotation]
    question: str = ""
    archive: Path | None = None

    def has(self, name: str) -> bool:
        return any(name in row.header for each in self.annotations for row in each.rows)

    def columns(self) -> list[str]:
        headers = dict.fromkeys(row.header for each in self.annotations for row in each.rows)
        return list(dict.fromkeys(name for header in headers for name in header.names))


def to_reading(location: Location, exports: Sequence[Export]) -> Reading:
    """The labelled pictures and the unlabelled, of one export or of a folder's several."""
    options, records, sources = location.options, list[Record](), dict[str, Path]()
    for export in exports:
        if export.question and not options.label_column:
            raise UserError(f"{export.source} {export.question}")
        own = _records(_at(location, export), export)
        if shared := next((each.path for each in own if each.path in sources), None):
            raise UserError(
                f"{sources[shared]} and {export.source} both list {shared}. Give one as --data."
            )
        sources |= dict.fromkeys((each.path for each in own), export.source)
        records += own
    layout = exports[0].layout
    if options.label_column:
        layout += f", with labels in {options.label_column!r}"
    if not any(each.label for each in records):
        if location.found_in:
            raise NoLabelsError(f"{location.path} gives no picture a label.")
        raise UserError(
            f"{location.path}, read as {layout}, gives no picture a label that a person has "
            "confirmed. Label some, and export it again."
            + " If its folders are the classes, give --class_depth=1."
            * location.path.is_dir()
        )
    # One split's file cannot tell whether the others share its sites.
    if not (options.group_column or location.split or any(x.has("group") for x in exports)):
        records = grouped_by_site(records)
    return Reading(layout, records, TABLE_FLAGS)


def to_listing(location: Location, export: Export) -> list[Record]:
    """Each picture or box once, whatever its label, with its event and all its cells."""
    location, listed = _at(location, export), dict[tuple[str, Box], Record]()
    for each in _as_flagged(export, location.options):
        cells = (x for row in each.rows[::-1] for x in zip(row.header.names, row.cells))  # noqa: B905
        columns = (*{name: cell for name, cell in cells if name and cell}.items(), *_facts(each))
        record = Record(each.path, "", "train", each.event, box=each.box, columns=columns)
        listed.setdefault((each.path, each.box), record._replace(problem=each.problem))
    paths = location.locator.locate(export.source, [path for path, _ in listed])
    return [each._replace(path=path) for each, path in zip(listed.values(), paths, strict=True)]


def _at(location: Location, export: Export) -> Location:
    """A table's paths start beside it, however deep in the folder it lies."""
    if not location.path.is_dir():
        return location
    locator, folder = location.locator, export.source.parent
    if export.source.is_file() and not location.options.image_root:
        locator = locator.starting_in(folder)
    return dataclasses.replace(location, path=export.source, locator=locator)


def _records(location: Location, export: Export) -> list[Record]:
    entries: dict[tuple[str, Box], Entry] = {}
    skipped = []
    for each in _as_flagged(export, location.options):
        if each.problem:
            skipped.append(f"{each.place} ({each.problem})")
            continue
        own = [each.label] if each.label and each.is_confirmed else []
        record = Record(
            each.path, "", each.split, each.event, "", each.lineage, each.box, _facts(each)
        )
        first = entries.get(key := (each.path, each.box))
        if first and first.labels:
            entries[key] = first._replace(labels=sorted({*first.labels, *own}))
        else:
            entries[key] = Entry(each.place, own, record)
    if skipped and not entries:
        raise UserError(f"{export.source} has no row that can be read: {some(skipped, 3)}.")
    if skipped:
        caveat(f"Skipped in {export.source}: {some(skipped)}.")
    if not any(entry.labels for entry in entries.values()):
        start = location.locator.start
        return [Record(os.path.join(start, path)) for path in {path for path, _ in entries}]
    records = to_records(location, list(entries.values()))
    if archive := export.archive:
        return [x._replace(archive=(str(archive), os.path.basename(x.path))) for x in records]
    return records


def _as_flagged(export: Export, options: DataOptions) -> list[Annotation]:
    """With what the user's flags choose. A picture that has boxes is not also there as a whole."""
    parents = options.parent_columns.split(",") if options.parent_columns else []
    named = [("split_column", options.split_column), ("group_column", options.group_column)]
    for flag, name in (*named, *(("parent_columns", each) for each in parents)):
        if name and not export.has(name):
            raise UserError(f"{export.source} has no column for --{flag}={name}.")
    annotations = [_flagged(each, options) for each in export.annotations]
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


def _flagged(each: Annotation, options: DataOptions) -> Annotation:
    label = each.get(options.label_column) if options.label_column else each.label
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
    facts = (("time", annotation.time), ("site", annotation.site), ("event", annotation.event))
    return tuple(fact for fact in facts if fact[1])


def names_of(branches: Collection[Branch]) -> dict[Branch, str]:
    """Each one's last name, or its whole path where another ends in the same."""
    leaves = Counter(branch[-1] for branch in set(branches))
    return {each: "/".join(each) if leaves[each[-1]] > 1 else each[-1] for each in branches}


def lie_in_class_folders(labels: Iterable[tuple[str, str]]) -> bool:
    """Takes (path, label) pairs. Whether there are several folders, and each has its one label."""
    tallies = defaultdict[str, Counter[str]](Counter)
    for path, label in labels:
        if label:
            tallies[os.path.basename(os.path.dirname(path))][label] += 1
    named = [own for name, own in tallies.items() if not (is_storage(name) or split_of(name))]
    pure = sum(max(own.values()) for own in named)
    return len(named) > 1 and pure >= PURE_FOLDERS * sum(own.total() for own in tallies.values())


def unless_class_folders(location: Location, export: Export, label: str) -> list[Export]:
    """People sort pictures into class folders, and keep the files that came with them."""
    is_open = location.path.is_dir() and not location.options.label_column
    if is_open and lie_in_class_folders((each.path, each.label) for each in export.annotations):
        log.info(
            "The folders give the labels. --label_column=%s reads them as %s.", label, export.layout
        )
        return []
    return [export]
