"""The entry point for `--data`: it picks the reader for the layout, and builds a `Dataset`."""

import os
from collections.abc import Collection, Sequence
from pathlib import Path

import numpy as np

from bcn_keras.common.console import log, some
from bcn_keras.common.errors import UserError
from bcn_keras.common.files import printable
from bcn_keras.dataset.grouping import grouped_by_columns
from bcn_keras.dataset.names import non_class_kind
from bcn_keras.dataset.table import Dataset, Record
from bcn_keras.readers import formats
from bcn_keras.readers.detections import labelled_animals
from bcn_keras.readers.formats import keywords, parquet
from bcn_keras.readers.layouts import folders, label_files, manifest, packed, tfds
from bcn_keras.readers.layouts.benchmarks import BENCHMARKS, Benchmark
from bcn_keras.readers.layouts.class_numbers import with_named_classes
from bcn_keras.readers.layouts.layout import LAYOUT_FLAGS, Location, OnConflict, Reading
from bcn_keras.readers.lists.paths import Locator, picture_folder
from bcn_keras.readers.lists.text import NoLabelsError
from bcn_keras.readers.long_tail import cut_long_tail
from bcn_keras.readers.non_classes import without_non_classes
from bcn_keras.readers.options import DataOptions
from bcn_keras.readers.questions import QuestionError, format_choices

MAX_CLASSES_SHOWN = 8
LAYOUT_ADVICE = "Make a folder for each class, or give a table of paths and labels."


class NotDownloadedError(UserError):
    """A benchmark is missing from the place where its recipe looks."""

    def __init__(self, benchmark: Benchmark, path: Path) -> None:
        super().__init__(
            f"{benchmark.name} is not in {path}. Download {benchmark.download}, and unpack them "
            "there. If you have it elsewhere, give --data=FOLDER."
        )
        self.benchmark = benchmark


def read_dataset(
    options: DataOptions,
    on_conflict: OnConflict | None = None,
    classes: Collection[str] = (),
    for_training: bool = False,
) -> Dataset:
    """Lists the labelled pictures of `options.data`, and logs how it read them.

    Args:
        options: The user's flags.
        on_conflict: Takes the rows that give a picture a second label or split. Without it, such
            a picture counts as a bad row.
        classes: A run's classes. They count as labels even with a name such as "unsure".
        for_training: Whether to refuse data that has only one class.

    Raises:
        QuestionError: If the user must choose how the data is read.
        UserError: If it cannot be read.
    """
    reading = _read_data(options, on_conflict, classes)
    labelled = without_non_classes([record for record in reading.records if record.label], classes)
    num_unlabelled = len(reading.records) - len(labelled)
    if reading.lacks_groups and options.find_groups and not reading.question:
        labelled = grouped_by_columns(labelled)
    dataset = Dataset.from_records(labelled_animals(labelled, options))
    if for_training:
        _require_several_classes(options, reading, dataset.class_names)
    _require_no_question(options, reading, dataset.class_names)

    layout = reading.layout
    if options.imbalance_ratio > 1 and dataset.counts().any():
        dataset = cut_long_tail(dataset, options)
        layout += ", cut to a long tail"
    summary = _summarise(dataset, num_unlabelled)
    log.info("%s", printable(f"Read {options.data} as {layout}.\n{summary}"))
    _log_other_readings(reading, dataset.class_names)
    _warn_of_unused_flags(options, reading)
    return dataset


def _require_several_classes(
    options: DataOptions, reading: Reading, class_names: Sequence[str]
) -> None:
    """Refuses a single class, and offers any other readings that give more."""
    if len(class_names) != 1:
        return
    problem = f"--data={options.data} has only one class, {class_names[0]}."
    choices = {**(reading.choices or {}), **reading.others()}
    with_several = {flags: classes for flags, classes in choices.items() if len(classes) > 1}
    if with_several:
        raise QuestionError(problem, with_several)
    raise UserError(f"{problem} {LAYOUT_ADVICE}")


def _require_no_question(
    options: DataOptions, reading: Reading, class_names: Sequence[str]
) -> None:
    """Asks the user if the classes look like splits, dates or sites, or the reader is in doubt."""
    if reading.choices:
        kind = non_class_kind(class_names)
        if kind:
            problem = f"The classes of {options.data} look like {kind}. {LAYOUT_ADVICE}"
            raise QuestionError(problem, reading.choices)
    if reading.question:
        raise QuestionError(reading.question, reading.choices or {})


def _summarise(dataset: Dataset, num_unlabelled: int) -> str:
    """Describes the splits, and the first few classes with their training pictures."""
    counts = dataset.counts()
    if not counts.any():  # No picture is for training, so all of them are counted.
        counts = np.bincount(dataset.labels)
    classes = [
        f"{name} ({count:,})" for name, count in zip(dataset.class_names, counts, strict=True)
    ]
    sizes = dataset.describe().removesuffix(".")
    if num_unlabelled:
        sizes += f", and {num_unlabelled:,} unlabelled"
    return f"{sizes}.\nClasses: {some(classes, MAX_CLASSES_SHOWN)}."


def _log_other_readings(reading: Reading, class_names: Sequence[str]) -> None:
    """Logs the flags that would give other classes than `class_names`."""
    choices = reading.choices or {}
    others = {flags: classes for flags, classes in choices.items() if classes != set(class_names)}
    if others:
        log.info("%s", printable(f"It can also be read otherwise:{format_choices(others)}"))


def _warn_of_unused_flags(options: DataOptions, reading: Reading) -> None:
    """Names the flags that the user has set, but that this layout does not read."""
    given = [name for name in LAYOUT_FLAGS if getattr(options, name) != getattr(DataOptions, name)]
    unused = [f"--{name}" for name in given if name not in reading.flags]
    if unused:
        log.warning("No effect on data in this layout: %s.", ", ".join(unused))


def _read_data(
    options: DataOptions, on_conflict: OnConflict | None, classes: Collection[str]
) -> Reading:
    """Reads a set of TensorFlow Datasets, a file or a folder. An archive is unpacked first."""
    if not options.data:
        raise UserError("--data is missing. Give it a folder of class folders, or a CSV file.")
    if options.data.startswith(tfds.PREFIX):
        records = tfds.read_tfds(options.data.removeprefix(tfds.PREFIX))
        return Reading("a set of TensorFlow Datasets", records)

    path = Path(options.data).expanduser().absolute()
    source = packed.unpacked_path(path)
    image_root = None
    if options.image_root:
        image_root = str(packed.unpacked_path(Path(options.image_root).expanduser()))
    locator = Locator(picture_folder(image_root, source if source.is_dir() else source.parent))
    location = Location(source, options, on_conflict, locator, classes=classes)
    archive = packed.find_archive(path)
    return _read_archive(location, archive) if archive else _read_location(location)


def _read_archive(location: Location, archive: Path) -> Reading:
    """Reads a location in an unpacked archive, and records where in it each picture lies."""
    folder = packed.unpack(archive)
    with packed.errors_naming(archive, folder):
        reading = _read_location(location)
    records = [
        record._replace(archive=(str(archive), os.path.relpath(record.path, folder)))
        if Path(record.path).is_relative_to(folder)
        else record
        for record in reading.records
    ]
    return reading._replace(records=records)


def with_unpacked_paths(records: Sequence[Record]) -> list[Record]:
    """Points the records that came from an archive or a TFDS set to where their pictures are now.

    An archive that still exists is unpacked into the cache for that.
    """
    cache_folders = {}
    shard_paths: dict[tuple[str, ...], str] = {}
    for source in {record.archive[0] for record in records if record.archive}:
        if source.startswith(tfds.PREFIX):
            listed = tfds.read_tfds(source.removeprefix(tfds.PREFIX))
            shard_paths |= {record.archive: record.path for record in listed}
        elif os.path.isfile(source):
            unpack = packed.unpack if packed.is_archive(Path(source)) else parquet.unpack
            cache_folders[source] = unpack(Path(source))

    def current_path(record: Record) -> str:
        if record.archive and record.archive[0] in cache_folders:
            return str(cache_folders[record.archive[0]] / record.archive[1])
        return shard_paths.get(record.archive, record.path)

    return [
        record._replace(path=current_path(record)) if record.archive else record
        for record in records
    ]


def _read_location(location: Location) -> Reading:
    """Reads a file or a folder, or raises an error that says what is missing."""
    path = location.path
    if path.is_file():
        return formats.read(location) or manifest.read(location)
    if path.is_dir():
        reading = _read_folder(location)
        if reading and reading.records:
            return with_named_classes(location, reading)
    for benchmark in BENCHMARKS:
        if path.parts[-2:] == ("data", benchmark.folder):
            raise NotDownloadedError(benchmark, path)
    problem = "holds no class folders with pictures" if path.is_dir() else "does not exist"
    raise UserError(
        f"--data={location.options.data} {problem}. Give a folder with one subfolder of pictures "
        "for each class, or a CSV file."
    )


def _read_folder(location: Location) -> Reading | None:
    """Tries the readers in turn, and returns the first reading.

    Each reader returns `None` for what is not its layout.
    """
    options = location.options
    if options.class_depth == 0:
        raise UserError("--class_depth=0 names no folder. Give 1 or more, or -1.")
    if options.keywords:
        return keywords.read(location)
    if options.class_depth:
        return folders.read(location)
    benchmark_readers = [benchmark.read for benchmark in BENCHMARKS]
    for read in [*benchmark_readers, formats.read]:
        reading = read(location)
        if reading and reading.records:
            return reading
    try:
        return label_files.read(location) or _read_keywords_or_folders(location)
    except NoLabelsError as refusal:
        if options.label_column or options.path_column:  # The user has asked for a table.
            raise
        reading = _read_keywords_or_folders(location)
        if not reading:
            raise
        named = with_named_classes(location, reading)
        if named is reading:  # Otherwise the table was that of the names.
            log.warning("Not read: %s", refusal)
        return named


def _read_keywords_or_folders(location: Location) -> Reading | None:
    return keywords.read(location) or folders.read(location)
