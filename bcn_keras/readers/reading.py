"""From `--data` to a `Dataset`: the choice among the layouts' readers."""

import os
from collections.abc import Collection, Sequence
from pathlib import Path

import numpy as np

from bcn_keras.common.console import log, some
from bcn_keras.common.errors import UserError
from bcn_keras.common.files import printable
from bcn_keras.dataset.grouping import grouped_by_columns
from bcn_keras.dataset.names import resemblance
from bcn_keras.dataset.table import Dataset, Record, rows_by_class
from bcn_keras.readers import formats
from bcn_keras.readers.formats import keywords, parquet
from bcn_keras.readers.layouts import folders, label_files, manifest, packed, tfds
from bcn_keras.readers.layouts.benchmarks import BENCHMARKS, Benchmark
from bcn_keras.readers.layouts.layout import LAYOUT_FLAGS, Location, OnConflict, Reading
from bcn_keras.readers.lists.paths import Locator, picture_folder
from bcn_keras.readers.lists.text import NoLabelsError
from bcn_keras.readers.options import DataOptions
from bcn_keras.readers.questions import QuestionError, listed

CLASSES_SHOWN = 8
MEND = "Make a folder for each class, or give a table of paths and labels."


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
    """Lists the pictures of `options.data`, and says how it read them. `classes` are a run's."""
    reading = _read_data(options, on_conflict, classes)
    labelled = [record for record in reading.records if record.label]
    if reading.lacks_groups and options.find_groups and not reading.question:
        labelled = grouped_by_columns(labelled)
    dataset, layout = Dataset.from_records(labelled), reading.layout
    choices = reading.choices or {}
    if for_training and len(dataset.class_names) == 1:
        problem = f"--data={options.data} has only one class, {dataset.class_names[0]}."
        others = {x: own for x, own in {**choices, **reading.others()}.items() if len(own) > 1}
        raise QuestionError(problem, others) if others else UserError(f"{problem} {MEND}")
    if choices and (kind := resemblance(dataset.class_names)):
        raise QuestionError(f"The classes of {options.data} look like {kind}. {MEND}", choices)
    if reading.question:
        raise QuestionError(reading.question, choices)
    if options.imbalance_ratio > 1 and dataset.counts().any():
        dataset = cut_long_tail(dataset, options.imbalance_ratio, options.imbalance_seed)
        layout += ", cut to a long tail"
    summary = _summary(dataset, unlabelled=len(reading.records) - len(labelled))
    log.info("%s", printable(f"Read {options.data} as {layout}.\n{summary}"))
    if others := {flags: own for flags, own in choices.items() if own != {*dataset.class_names}}:
        log.info("%s", printable(f"It can also be read otherwise:{listed(others)}"))
    given = [name for name in LAYOUT_FLAGS if getattr(options, name) != getattr(DataOptions, name)]
    if idle := [f"--{name}" for name in given if name not in reading.flags]:
        log.warning("No effect on data in this layout: %s.", ", ".join(idle))
    return dataset


def _summary(dataset: Dataset, unlabelled: int) -> str:
    counts = dataset.counts() if dataset.counts().any() else np.bincount(dataset.labels)
    classes = [f"{name} ({n:,})" for name, n in zip(dataset.class_names, counts, strict=True)]
    sizes = dataset.describe().removesuffix(".")
    rest = f", and {unlabelled:,} unlabelled" if unlabelled else ""
    return f"{sizes}{rest}.\nClasses: {some(classes, CLASSES_SHOWN)}."


def _read_data(
    options: DataOptions, on_conflict: OnConflict | None, classes: Collection[str]
) -> Reading:
    if not options.data:
        raise UserError("--data is missing. Give it a folder of class folders, or a CSV file.")
    if options.data.startswith(tfds.PREFIX):
        records = tfds.read_tfds(options.data.removeprefix(tfds.PREFIX))
        return Reading("a set of TensorFlow Datasets", records)
    path = Path(options.data).expanduser().absolute()
    source = packed.opened(path)
    root = options.image_root and str(packed.opened(Path(options.image_root).expanduser()))
    locator = Locator(picture_folder(root, source if source.is_dir() else source.parent))
    location = Location(source, options, on_conflict, locator, classes=classes)
    if not (archive := packed.holding(path)):
        return _read(location)
    with packed.naming(archive, folder := packed.unpack(archive)):
        reading = _read(location)
    records = [
        each._replace(archive=(str(archive), os.path.relpath(each.path, folder)))
        if Path(each.path).is_relative_to(folder)
        else each
        for each in reading.records
    ]
    return reading._replace(records=records)


def unpacked(records: Sequence[Record]) -> list[Record]:
    """The records with their paths in the cache, once any archive that remains is unpacked."""
    folders = {}
    for source in {each.archive[0] for each in records if each.archive}:
        if source.startswith(tfds.PREFIX):
            folders[source] = Path(tfds.read_tfds(source.removeprefix(tfds.PREFIX))[0].path).parent
        elif os.path.isfile(source):
            kind = packed if packed.is_packed(Path(source)) else parquet
            folders[source] = kind.unpack(Path(source))
    return [
        each._replace(path=str(folders[each.archive[0]] / each.archive[1]))
        if each.archive and each.archive[0] in folders
        else each
        for each in records
    ]


def _read(location: Location) -> Reading:
    path = location.path
    if path.is_file():
        return formats.read(location) or manifest.read(location)
    if path.is_dir() and (reading := _read_folder(location)) and reading.records:
        return reading
    for benchmark in BENCHMARKS:
        if path.parts[-2:] == ("data", benchmark.folder):
            raise NotDownloadedError(benchmark, path)
    problem = "holds no class folders with pictures" if path.is_dir() else "does not exist"
    raise UserError(
        f"--data={location.options.data} {problem}. Give a folder with one subfolder of pictures "
        "for each class, or a CSV file."
    )


def _read_folder(location: Location) -> Reading | None:
    """The first reader that gives a reading wins. Each gives `None` for what is not its layout."""
    options = location.options
    if options.class_depth == 0:
        raise UserError("--class_depth=0 names no folder. Give 1 or more, or -1.")
    if options.keywords or options.class_depth:
        return (keywords if options.keywords else folders).read(location)
    for read in (*(benchmark.read for benchmark in BENCHMARKS), formats.read):
        if (reading := read(location)) and reading.records:
            return reading
    try:
        return label_files.read(location) or keywords.read(location) or folders.read(location)
    except NoLabelsError as refusal:
        is_asked = options.label_column or options.path_column
        if is_asked or not (reading := keywords.read(location) or folders.read(location)):
            raise
        log.warning("Not read: %s", refusal)
        return reading


def cut_long_tail(dataset: Dataset, ratio: float, seed: int) -> Dataset:
    """Thins the training split, and leaves the other splits whole.

    Classes are ranked by size, ties at random. Rank i of C keeps at most
    N_max · ratio^(-i / (C - 1)) pictures, and at least one.
    """
    rng = np.random.default_rng(seed)
    train = np.flatnonzero(dataset.splits == "train")
    classes = rows_by_class(dataset.labels[train])
    ranked = sorted((classes[i] for i in rng.permutation(len(classes))), key=len, reverse=True)
    limits = len(ranked[0]) * ratio ** -np.linspace(0, 1, len(ranked))
    kept = dataset.splits != "train"
    for rows, limit in zip(ranked, limits, strict=True):
        kept[train[rng.permutation(rows)[: max(1, round(limit))]]] = True
    return dataset.take(kept)
