"""The `check_data` command's job: it runs the checks, and writes the findings and class counts."""

from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from matplotlib.figure import Figure

from bcn_keras.checks import likeness
from bcn_keras.checks.findings import (
    FINDING_TITLES,
    KINDS_FROM_VECTORS,
    Finding,
    find_copies,
    find_damaged_files,
    find_flat_pictures,
    find_similar_names,
    find_untrained_classes,
)
from bcn_keras.checks.options import CheckOptions
from bcn_keras.checks.outliers import find_outliers
from bcn_keras.common.console import log, some, table
from bcn_keras.common.errors import UserError
from bcn_keras.common.outputs import claimed, replacing, require_replaceable
from bcn_keras.common.spreadsheets import writing_rows
from bcn_keras.dataset.directions import centred_directions
from bcn_keras.dataset.identity import inspect_pictures
from bcn_keras.dataset.table import Dataset, Record
from bcn_keras.readers.reading import read_dataset
from bcn_keras.reports import drawing

SPLITS = ("train", "val", "test")
COUNTS_HEADER = ("label", *SPLITS)
MAX_CLASSES_NAMED_IN_PLOT = 100  # More names would not be legible.


class _CheckFiles(NamedTuple):
    """The paths of the three files that `check_data` writes."""

    findings: Path
    counts: Path
    plot: Path


def check_data(options: CheckOptions, vectors_of: Callable[[Dataset], np.ndarray]) -> list[Finding]:
    """Checks a set of labelled pictures, and prints how many faults of each kind it has.

    Args:
        options: The command's flags. Files are written only if there is an `output`.
        vectors_of: A function that gives a frozen backbone's vector of each picture.

    Returns:
        The findings, with the gravest kind first.

    Raises:
        UserError: If `--strict_pictures` is set and a picture cannot be read. The files are written
            all the same.
    """
    files = _checked_output_files(options) if options.output else None

    listed, findings = _read_with_conflicts(options)
    dataset = listed.usable()
    if len(listed.class_names) == 1:
        log.warning("There is only one class, and train needs two. Are the labels elsewhere?")
    damaged = list(find_damaged_files(listed))
    findings += damaged
    findings += find_copies(dataset)
    findings += find_similar_names(dataset)
    findings += find_untrained_classes(dataset)
    findings += find_flat_pictures(dataset)
    if len(dataset) > 1 and options.compare_pictures:
        findings += _compare_pictures(dataset, vectors_of(dataset), findings)
        checked_kinds = list(FINDING_TITLES)
    else:
        checked_kinds = [kind for kind in FINDING_TITLES if kind not in KINDS_FROM_VECTORS]
    findings.sort(key=lambda finding: checked_kinds.index(finding.kind))

    _log_summary(findings, checked_kinds)
    if files:
        _write_files(files, findings, dataset)
    if damaged and options.dataset.strict_pictures:
        paths = some([finding.path for finding in damaged])
        raise UserError(f"{len(damaged):,} pictures cannot be read: {paths}.")
    return findings


def _checked_output_files(options: CheckOptions) -> _CheckFiles:
    """Returns the paths of the output files, once it has checked that they may be written."""
    output = Path(options.output).expanduser()
    findings_file = output if output.suffix.lower() == ".csv" else output / "findings.csv"
    counts_file = findings_file.with_name("counts.csv")
    if findings_file == counts_file:
        raise UserError(f"--output={output} is the name of the class counts. Give another.")
    files = _CheckFiles(findings_file, counts_file, plot=counts_file.with_suffix(".png"))
    require_replaceable(files, [options.dataset.data])
    return files


def _read_with_conflicts(options: CheckOptions) -> tuple[Dataset, list[Finding]]:
    """Reads the data, and decodes each labelled picture once.

    Returns:
        All the listed pictures, and a finding for each that is listed under two labels or splits.
    """
    conflicts = []

    def on_conflict(record: Record, detail: str) -> None:
        conflicts.append(
            Finding("listed_twice", record.path, record.label, record.split, detail=detail)
        )

    listed = inspect_pictures(read_dataset(options.dataset, on_conflict))
    return listed, conflicts


def _compare_pictures(
    dataset: Dataset, vectors: np.ndarray, earlier_findings: Sequence[Finding]
) -> list[Finding]:
    """Finds the near-duplicates, the likely wrong labels and the outliers.

    A picture that is flat, or whose label is likely wrong, is not reported as an outlier too.
    """
    directions = centred_directions(vectors)
    findings = list(likeness.near_duplicates(dataset, directions))
    findings += likeness.wrong_labels(dataset, directions)
    explained_paths = {
        finding.path
        for finding in [*earlier_findings, *findings]
        if finding.kind in ("flat", "likely_wrong_label")
    }
    outliers = find_outliers(dataset, vectors)
    return findings + [outlier for outlier in outliers if outlier.path not in explained_paths]


def _log_summary(findings: Sequence[Finding], checked_kinds: Sequence[str]) -> None:
    """Prints a table of how many findings there are of each kind that was looked for."""
    tally = Counter(finding.kind for finding in findings)
    rows = [(FINDING_TITLES[kind], f"{tally[kind]:,}") for kind in checked_kinds]
    log.info("%s", table([("Finding", "Count"), *rows]))


def _write_files(files: _CheckFiles, findings: Sequence[Finding], dataset: Dataset) -> None:
    with claimed(files.findings), replacing(*files):
        with writing_rows(files.findings, Finding._fields) as write:
            for finding in findings:
                write(finding)
        _write_class_counts(files, dataset)
    log.info("Wrote %s.", files.findings)


def _write_class_counts(files: _CheckFiles, dataset: Dataset) -> None:
    """Writes each class's size by split as a CSV file and a plot, the largest class first."""
    largest_first = np.argsort(-dataset.counts(), kind="stable")
    names = [dataset.class_names[i] for i in largest_first]
    counts_by_split = [
        np.bincount(dataset.split(split).labels, minlength=len(names)) for split in SPLITS
    ]
    counts = np.array(counts_by_split)[:, largest_first]
    with writing_rows(files.counts, COUNTS_HEADER) as write:
        for row in zip(names, *counts, strict=True):
            write(row)
    drawing.save(_plot_class_counts(names, counts), files.plot)


def _plot_class_counts(names: list[str], counts: np.ndarray) -> Figure:
    """Draws `counts`, which are (splits, classes), as a stepped line for each split."""
    figure = Figure(figsize=(12, 5), layout="constrained")
    axes = figure.subplots()
    edges = np.arange(len(names) + 1) + 0.5
    for split, sizes in zip(SPLITS, counts, strict=True):
        if sizes.any():
            axes.stairs(sizes, edges, fill=split == "train", label=split)
    if len(names) <= MAX_CLASSES_NAMED_IN_PLOT:
        labels = [drawing.escape_maths(name[:30]) for name in names]
        axes.set_xticks(edges[:-1] + 0.5, labels, rotation=90, fontsize=7)
    axes.set(xlabel="Classes, largest first", ylabel="Pictures", xlim=edges[[0, -1]])
    median_training_count = max(np.median(counts[0]), 1)
    if counts.max() > 50 * median_training_count:  # A linear scale would hide the small classes.
        axes.set_yscale("log")
    if counts.any():
        axes.legend()
    return figure
