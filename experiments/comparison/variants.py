"""Reads a list of variants, and takes each through its tuning and its seeds."""

import shlex
from pathlib import Path

from bcn_keras.cli import flags
from bcn_keras.common.console import log
from bcn_keras.common.errors import UserError
from bcn_keras.common.options import Flags, whole_numbers
from bcn_keras.common.workers import Workers, make_strategy
from bcn_keras.readers.lists.text import read_text
from bcn_keras.training.recipe.options import DeviceOptions, TrainOptions
from bcn_keras.training.recipe.resolving import resolve_recipe
from experiments.comparison.options import CompareOptions
from experiments.comparison.report import Outcome, write_report
from experiments.comparison.runs import Runs
from experiments.comparison.schedules import tuned_schedules


def compare(
    options: CompareOptions, shared: Flags, results: Path | None = None
) -> dict[str, Outcome]:
    """`shared` are flags of `train` for every variant. Comparisons can share their `results`."""
    devices, output = DeviceOptions.of(shared), Path(options.output)
    workers = Workers(make_strategy(devices.strategy, devices.cpu_replicas))
    runs = Runs(results or output / "results", workers, options.tune, options.per_class)
    variants = {name: own | shared for name, own in read_variants(Path(options.variants)).items()}
    for given in variants.values():  # A bad variant is refused before the first one trains.
        resolve_recipe(runs.request(given))

    outcomes = {}
    for name, given in variants.items():
        log.info("%s:", name)
        try:
            outcomes[name] = _outcome(given, runs, options)
        except UserError as error:
            raise UserError(f"{name}: {error}") from None
    write_report(output, outcomes)
    return outcomes


def read_variants(path: Path) -> dict[str, Flags]:
    lines = [line.strip() for line in read_text(path).splitlines()]
    common = [line for line in lines if line.startswith("-")]
    variants = {}
    for line in lines:
        if line and not line.startswith(("-", "#")):
            name, colon, rest = line.partition(":")
            if not colon or name in variants:
                raise UserError(f"{path}: {line!r} must be a new name, a colon, and any flags.")
            own = shlex.split(rest)
            files = [each for each in own if each.startswith("--flagfile=")]
            arguments = files + common + [each for each in own if each not in files]
            variants[name] = flags.parse(TrainOptions, arguments, path.parent)
    if not variants:
        raise UserError(f"{path} lists no variants.")
    return variants


def _outcome(given: Flags, runs: Runs, options: CompareOptions) -> Outcome:
    schedules = tuned_schedules(given, runs) if options.tune else []
    for schedule in schedules:
        given = given | schedule.flags
    results = []
    for seed in whole_numbers("seeds", options.seeds):
        results.append(runs.tested(given | {"seed": seed}))
        log.info("Seed %d: %.1f%%", seed, 100 * results[-1]["balanced_accuracy"])
    return Outcome(given, schedules, results)
