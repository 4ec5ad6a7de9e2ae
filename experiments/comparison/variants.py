"""Reads a list of variants, and takes each through its tuning and its seeds."""

import shlex
from pathlib import Path

from bcn_keras.cli import flags
from bcn_keras.common.console import log
from bcn_keras.common.devices import open_devices
from bcn_keras.common.errors import UserError
from bcn_keras.common.hardware import DeviceOptions
from bcn_keras.common.options import Flags, whole_numbers
from bcn_keras.readers.lists.text import read_text
from bcn_keras.training.recipe.options import TrainOptions
from bcn_keras.training.recipe.resolving import resolve_recipe
from experiments.comparison.options import CompareOptions
from experiments.comparison.report import Outcome, Outcomes, write_report
from experiments.comparison.runs import Runs
from experiments.comparison.schedules import tune_schedules


def compare(options: CompareOptions, shared: Flags, results: Path | None = None) -> Outcomes:
    """Trains every variant, writes the report, and returns each variant's outcome by its name.

    Args:
        options: The variants, and how to compare them.
        shared: Flags of `train` for every variant, which override the variant's own.
        results: The folder that keeps each run's result, which comparisons can share. By default
            it lies in the output folder.
    """
    output = Path(options.output)
    workers = open_devices(DeviceOptions.of(shared))
    runs = Runs(
        results or output / "results", workers, with_val=options.tune, per_class=options.per_class
    )
    listed = read_variants(Path(options.variants))
    variants = {name: given | shared for name, given in listed.items()}
    for given in variants.values():  # A bad variant is refused before the first one trains.
        resolve_recipe(runs.request(given))

    outcomes = {}
    for name, given in variants.items():
        log.info("%s:", name)
        try:
            outcomes[name] = _tune_and_test(given, runs, options)
        except UserError as error:
            raise UserError(f"{name}: {error}") from None
    write_report(output, outcomes)
    return outcomes


def read_variants(path: Path) -> dict[str, Flags]:
    """Reads a list in the format that `experiments.compare` describes, into flags by variant.

    Raises:
        UserError: If a line is malformed, a name is repeated, or there is no variant.
    """
    lines = [line.strip() for line in read_text(path).splitlines()]
    common = [line for line in lines if line.startswith("-")]
    variants = {}
    for line in lines:
        if not line or line.startswith(("-", "#")):
            continue
        name, colon, rest = line.partition(":")
        if not colon or name in variants:
            raise UserError(f"{path}: {line!r} must be a new name, a colon, and any flags.")
        arguments = shlex.split(rest)
        flagfiles = [argument for argument in arguments if argument.startswith("--flagfile=")]
        others = [argument for argument in arguments if argument not in flagfiles]
        variants[name] = flags.parse(TrainOptions, flagfiles + common + others, path.parent)
    if not variants:
        raise UserError(f"{path} lists no variants.")
    return variants


def _tune_and_test(given: Flags, runs: Runs, options: CompareOptions) -> Outcome:
    """Tunes one variant's schedules if the options ask for it, and tests it with each seed."""
    schedules = tune_schedules(given, runs) if options.tune else []
    for schedule in schedules:
        given = given | schedule.flags
    results = []
    for seed in whole_numbers("seeds", options.seeds):
        result = runs.test_result(given | {"seed": seed})
        log.info("Seed %d: %.1f%%", seed, 100 * result["balanced_accuracy"])
        results.append(result)
    return Outcome(given, schedules, results)
