"""Trains each variant in this one process, and keeps its figures but not its model."""

import functools
import hashlib
import json
import shlex
import tempfile
import time
from pathlib import Path
from typing import Any

import keras
import tensorflow as tf

from bcn_keras.cli import flags
from bcn_keras.console import log
from bcn_keras.data.checking import check_pictures
from bcn_keras.data.dataset import Dataset
from bcn_keras.data.settings import DataSettings
from bcn_keras.data.sources import read_dataset
from bcn_keras.data.sources.text import read_text
from bcn_keras.distribute.strategy import make_strategy
from bcn_keras.distribute.workers import Workers
from bcn_keras.errors import UserError
from bcn_keras.files import write_json
from bcn_keras.finetune.journal import Journal
from bcn_keras.options import whole_numbers
from bcn_keras.pipeline.building import Stores
from bcn_keras.pipeline.fitting import fit
from bcn_keras.pipeline.racing import race
from bcn_keras.pipeline.training import conclude, for_fitting, new_record, situation_of
from bcn_keras.recipe.plan import Plan
from bcn_keras.recipe.settings import Job, TrainSettings
from experiments.comparison.report import write_report


def compare(variants_file: str, output: str, seeds: str, shared: dict[str, Any]) -> None:
    if not (variants_file and output):
        raise UserError("Give --variants, a list of variants, and --output, a folder.")
    strategy = make_strategy(TrainSettings.from_values(shared).hardware)
    variants = {name: own | shared for name, own in read_variants(Path(variants_file)).items()}
    for given in variants.values():  # A bad variant is refused before the first one trains.
        _plan(given, _table(DataSettings.from_values(given)), strategy)

    results: dict[str, list[dict[str, Any]]] = {name: [] for name in variants}
    for name, given in variants.items():
        for seed in whole_numbers("seeds", seeds):
            try:
                result = _result(given | {"seed": seed}, Path(output, "results"), strategy)
            except UserError as error:
                raise UserError(f"{name}, seed {seed}: {error}") from None
            log.info("%s, seed %d: %.1f%%", name, seed, 100 * result["balanced_accuracy"])
            results[name].append(result)
    write_report(Path(output), results)


def read_variants(path: Path) -> dict[str, dict[str, Any]]:
    lines = [line.strip() for line in read_text(path).splitlines()]
    common = [line for line in lines if line.startswith("-")]
    variants = {}
    for line in lines:
        if line and not line.startswith(("-", "#")):
            name, colon, own = line.partition(":")
            if not colon or name in variants:
                raise UserError(f"{path}: {line!r} must be a new name, a colon, and any flags.")
            variants[name] = flags.parse(TrainSettings, common + shlex.split(own), path.parent)
    if not variants:
        raise UserError(f"{path} lists no variants.")
    return variants


def _result(
    given: dict[str, Any], folder: Path, strategy: tf.distribute.Strategy
) -> dict[str, Any]:
    dataset = _table(DataSettings.from_values(given))
    job = repr((sorted(given.items()), dataset.fingerprint()))
    path = folder / f"{hashlib.sha256(job.encode()).hexdigest()[:16]}.json"
    if not path.exists():
        write_json(path, {"flags": given, **train_variant(given, strategy)})
    return json.loads(path.read_text())


def _plan(given: dict[str, Any], dataset: Dataset, strategy: tf.distribute.Strategy) -> Plan:
    return Plan.make(given, situation_of(Job.from_values(given), dataset, Workers(strategy)))


def train_variant(
    given: dict[str, Any], strategy: tf.distribute.Strategy | None = None
) -> dict[str, Any]:
    strategy = strategy or tf.distribute.get_strategy()
    table = _table(DataSettings.from_values(given))
    dataset = for_fitting(table)
    plan = _plan(given, dataset, strategy)
    is_changed = any(stage.trains_backbone for stage in plan.stages) or not plan.is_pretrained
    stores = Stores(strategy) if is_changed else _untrained(strategy)
    plan, _ = race(plan, stores, dataset.split("train"))
    store = stores.open(plan)
    keras.utils.set_random_seed(plan.seed)
    start = time.perf_counter()
    with tempfile.TemporaryDirectory() as scratch:
        fitted = fit(plan, dataset, store, journal := Journal(Path(scratch), Workers(strategy)))
    seconds = time.perf_counter() - start
    by_size = (-dataset.counts()).argsort(kind="stable")
    return conclude(fitted, new_record(plan, table), table)[-1].metrics | {
        "per_class": None,
        "seconds": seconds,
        "losses": [epoch["loss"] for epoch in journal.history],
        "head_bytes": fitted.classifier.head_bytes(),
        "class_norms": fitted.classifier.class_norms()[by_size].tolist(),
    }


@functools.cache
def _table(settings: DataSettings) -> Dataset:
    return check_pictures(read_dataset(settings), settings.strict_pictures)


@functools.cache
def _untrained(strategy: tf.distribute.Strategy) -> Stores:
    """Backbones are loaded once for all the variants that leave them as they are."""
    return Stores(strategy)
