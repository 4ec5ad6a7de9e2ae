"""Trains a list of variants over several seeds, and writes a table and plots.

python -m experiments.compare --variants=experiments/claims/bcn.txt --data=DATA --output=FOLDER

In the list, `name: --flag=value ...` is a variant, and a flag alone on a line holds for them all.
A variant's --flagfile comes before those, and its other flags after. Flags of `train` that are
given here come last. Finished runs are kept, so the command resumes.
"""

from typing import Any

from bcn_keras.cli import command
from bcn_keras.common.console import showing_progress
from bcn_keras.common.runtime import Deferred
from bcn_keras.training.recipe.options import TrainOptions
from experiments.comparison.options import CompareOptions


def _main(given: dict[str, Any]) -> None:
    """Runs the comparison. The flags of `train` among those given hold for every variant."""
    shared = {name: value for name, value in given.items() if name in TrainOptions.flags()}
    with showing_progress(True):
        Deferred("experiments.comparison.variants").compare(CompareOptions.of(given), shared)


if __name__ == "__main__":
    command.run(_main, CompareOptions, __doc__)
