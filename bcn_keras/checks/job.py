"""The `check_data` command's job."""

from collections import Counter
from collections.abc import Callable
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from bcn_keras.checks import likeness
from bcn_keras.checks.findings import (
    FINDINGS,
    Finding,
    copies,
    flat_pictures,
    similar_names,
    untrained_classes,
)
from bcn_keras.checks.options import CheckOptions
from bcn_keras.checks.outliers import outliers
from bcn_keras.common.console import log, some, table
from bcn_keras.common.errors import UserError
from bcn_keras.common.outputs import claimed, replacing, require_replaceable
from bcn_keras.common.spreadsheets import writing_rows
from bcn_keras.dataset.directions import centred_directions
from bcn_keras.dataset.identity import sort_out
from bcn_keras.dataset.table import Dataset, Record
from bcn_keras.readers.reading import read_dataset
from bcn_keras.reports import drawing

SPLITS = ("train", "val", "test")
HEADER = ("label", *SPLITS)
MAX_NAMED = 100  # More names would not be legible.


def check_data(options: CheckOptions, vectors_of: Callable[[Dataset], np.ndarray]) -> list[Finding]:
    """The findings, the gravest kind first. They are written only if there is an `output`.

    `vectors_of` gives a frozen backbone's vector of each picture.
    """
    output = Path(options.output).expanduser()
    findings_file = output if output.suffix.lower() == ".csv" else output / "findings.csv"
    counts_file = findings_file.with_name("counts.csv")
    files = [findings_file, counts_file, counts_file.with_suffix(".png")]
    if options.output:
        if findings_file == counts_file:
            raise UserError(f"--output={output} is the name of the class counts. Give another.")
        require_replaceable(files, [options.dataset.data])
    found: list[Finding] = []

    def on_conflict(record: Record, detail: str) -> None:
        found.append(Finding("listed_twice", *record[:3], detail=detail))

    listed = sort_out(read_dataset(options.dataset, on_conflict))
    dataset = listed.usable()
    if len(listed.class_names) == 1:
        log.warning("There is only one class, and train needs two. Are the labels elsewhere?")
    unusable = np.flatnonzero(~listed.is_usable).tolist()
    found += (Finding.at("damaged", listed, row, detail=listed.problems[row]) for row in unusable)
    found += (
        *copies(dataset),
        *similar_names(dataset),
        *untrained_classes(dataset),
        *flat_pictures(dataset),
    )
    kinds = [kind for kind in FINDINGS if not kind.startswith(("near", "likely", "outlier"))]
    if len(dataset) > 1 and options.compare_pictures:
        vectors, kinds = vectors_of(dataset), list(FINDINGS)
        directions = centred_directions(vectors)
        found += likeness.near_duplicates(dataset, directions)
        found += likeness.wrong_labels(dataset, directions)
        explained = {each.path for each in found if each.kind in ("flat", "likely_wrong_label")}
        found += (each for each in outliers(dataset, vectors) if each.path not in explained)

    found.sort(key=lambda finding: kinds.index(finding.kind))
    tally = Counter(finding.kind for finding in found)
    rows = [("Finding", "Count"), *((FINDINGS[kind], f"{tally[kind]:,}") for kind in kinds)]
    log.info("%s", table(rows))
    if options.output:
        with claimed(findings_file), replacing(*files):
            with writing_rows(findings_file, Finding._fields) as write:
                for finding in found:
                    write(finding)
            _write_counts(counts_file, dataset)
        log.info("Wrote %s.", findings_file)
    if unusable and options.dataset.strict_pictures:
        paths = some([listed.paths[row] for row in unusable])
        raise UserError(f"{len(unusable):,} pictures cannot be read: {paths}.")
    return found


def _write_counts(path: Path, dataset: Dataset) -> None:
    """Writes the CSV file, largest class first, and a PNG beside it."""
    order = np.argsort(-dataset.counts(), kind="stable")
    names = [dataset.class_names[i] for i in order]
    counts = np.array([np.bincount(dataset.split(s).labels, minlength=len(order)) for s in SPLITS])
    with writing_rows(path, HEADER) as write:
        for row in zip(names, *counts[:, order], strict=True):
            write(row)
    drawing.save(_plot(names, counts[:, order]), path.with_suffix(".png"))


def _plot(names: list[str], counts: np.ndarray) -> Figure:
    figure = Figure(figsize=(12, 5), layout="constrained")
    axes, edges = figure.subplots(), np.arange(len(names) + 1) + 0.5
    for split, sizes in zip(SPLITS, counts, strict=True):
        if sizes.any():
            axes.stairs(sizes, edges, fill=split == "train", label=split)
    if len(names) <= MAX_NAMED:
        labels = [drawing.literal(name[:30]) for name in names]
        axes.set_xticks(edges[:-1] + 0.5, labels, rotation=90, fontsize=7)
    axes.set(xlabel="Classes, largest first", ylabel="Pictures", xlim=edges[[0, -1]])
    if counts.max() > 50 * max(np.median(counts[0]), 1):
        axes.set_yscale("log")
    if counts.any():
        axes.legend()
    return figure
