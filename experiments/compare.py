"""Trains a list of variants over several seeds, and writes a table and plots.

python -m experiments.compare --variants=experiments/claims/bcn.txt --data=DATA --output=FOLDER

In the list, `name: --flag=value ...` is a variant, and a flag alone on a line holds for them all.
Flags of `train` that are given here come last. Finished runs are kept, so the command resumes.
"""

from typing import Any

from bcn_keras.cli import command
from bcn_keras.console import showing_progress
from bcn_keras.options import Options, option, part
from bcn_keras.runtime import loading_tensorflow
from bcn_keras.training.options import TrainOptions


class CompareOptions(Options):
    TITLE = "Comparison"

    variants: str = option("", "The list of variants.")
    output: str = option("", "The folder for table.md, accuracy.png, norms.png and the results.")
    seeds: str = option("0,1,2", "The seeds of each variant.")
    job: TrainOptions = part(TrainOptions)


def _main(given: dict[str, Any]) -> None:
    with loading_tensorflow():
        from experiments.comparison.runs import compare
    options = CompareOptions.of(given)
    shared = {name: value for name, value in given.items() if name in TrainOptions.flags()}
    with showing_progress(True):
        compare(options.variants, options.output, options.seeds, shared)


if __name__ == "__main__":
    command.run(_main, CompareOptions, __doc__)
