"""Trains each variant in this one process, and keeps its figures but not its model."""

import functools
import hashlib
import json
import shlex
import tempfile
import time
from pathlib import Path
from typing import Any

from bcn_keras.cli import flags
from bcn_keras.console import log
from bcn_keras.dataset.identity import check_pictures
from bcn_keras.dataset.lists.text import read_text
from bcn_keras.dataset.options import DataOptions
from bcn_keras.dataset.reading import read_dataset
from bcn_keras.dataset.table import Dataset
from bcn_keras.errors import UserError
from bcn_keras.files import write_json
from bcn_keras.options import Flags, whole_numbers
from bcn_keras.training.conclusion import conclude
from bcn_keras.training.fitting import fit_classifier
from bcn_keras.training.job import for_fitting, new_record, request_of
from bcn_keras.training.journal import Journal
from bcn_keras.training.options import DeviceOptions, TrainOptions
from bcn_keras.workers import Workers, make_strategy
from experiments.comparison.report import write_report


def compare(variants_file: str, output: str, seeds: str, shared: Flags) -> None:
    if not (variants_file and output):
        raise UserError("Give --variants, a list of variants, and --output, a folder.")
    devices = DeviceOptions.of(shared)
    workers = Workers(make_strategy(devices.strategy, devices.cpu_replicas))
    variants = {name: own | shared for name, own in read_variants(Path(variants_file)).items()}
    for given in variants.values():  # A bad variant is refused before the first one trains.
        request_of(given, workers).with_data(_table(DataOptions.of(given))).recipe()

    results: dict[str, list[dict[str, Any]]] = {name: [] for name in variants}
    for name, given in variants.items():
        for seed in whole_numbers("seeds", seeds):
            try:
                result = _result(given | {"seed": seed}, Path(output, "results"), workers)
            except UserError as error:
                raise UserError(f"{name}, seed {seed}: {error}") from None
            log.info("%s, seed %d: %.1f%%", name, seed, 100 * result["balanced_accuracy"])
            results[name].append(result)
    write_report(Path(output), results)


def read_variants(path: Path) -> dict[str, Flags]:
    lines = [line.strip() for line in read_text(path).splitlines()]
    common = [line for line in lines if line.startswith("-")]
    variants = {}
    for line in lines:
        if line and not line.startswith(("-", "#")):
            name, colon, own = line.partition(":")
            if not colon or name in variants:
                raise UserError(f"{path}: {line!r} must be a new name, a colon, and any flags.")
            variants[name] = flags.parse(TrainOptions, common + shlex.split(own), path.parent)
    if not variants:
        raise UserError(f"{path} lists no variants.")
    return variants


def _result(given: Flags, folder: Path, workers: Workers) -> dict[str, Any]:
    job = repr((sorted(given.items()), _table(DataOptions.of(given)).fingerprint()))
    path = folder / f"{hashlib.sha256(job.encode()).hexdigest()[:16]}.json"
    if not path.exists():
        write_json(path, {"flags": given, **train_variant(given, workers)})
    return json.loads(path.read_text())


def train_variant(given: Flags, workers: Workers) -> dict[str, Any]:
    """Its `seconds` run from loading the backbone to the last step, without the scoring."""
    table = _table(DataOptions.of(given))
    dataset = for_fitting(table)
    request = request_of(given, workers).with_data(dataset)
    with tempfile.TemporaryDirectory() as scratch:
        journal, start = Journal(Path(scratch), workers), time.perf_counter()
        fitted = fit_classifier(request, dataset, journal)
        seconds = time.perf_counter() - start
        *_, scored = conclude(
            fitted, new_record(request, table), table, journal.folder, request.origin
        )
    by_size = (-dataset.counts()).argsort(kind="stable")
    return scored.metrics | {
        "per_class": None,
        "seconds": seconds,
        "losses": [epoch["loss"] for epoch in journal.history],
        "head_bytes": fitted.classifier.head_bytes(),
        "class_norms": fitted.classifier.class_norms()[by_size].tolist(),
    }


@functools.cache
def _table(options: DataOptions) -> Dataset:
    return check_pictures(read_dataset(options), options.strict_pictures)
