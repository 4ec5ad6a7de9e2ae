"""Measures this package beside what users would run instead. Run nothing else meanwhile.

python -m experiments.benchmarks --data=FOLDER --peer_python=.peers/bin/python
"""

from pathlib import Path
from typing import Any, Literal

from bcn_keras.cli import command
from bcn_keras.common.console import log
from bcn_keras.common.errors import UserError
from bcn_keras.common.options import Options, option
from experiments.benchmarks import (
    answering,
    duplicates,
    end_to_end,
    large_jobs,
    recipes,
    scale,
    season,
    speed,
    students,
    trust,
)

TABLES_WITHOUT_DATA = ("layers", "scale", "duplicates")


class BenchmarkOptions(Options):
    """The flags of `experiments.benchmarks`."""

    TITLE = "Benchmarks"

    data: str = option("", "A folder that holds the data sets. See docs/benchmarks.md.")
    peer_python: str = option(".peers/bin/python", "The Python that has requirements-peers.txt.")
    output: str = option("runs/benchmarks", "Keeps each measurement, so that the command resumes.")
    only: Literal[
        "all",
        "accuracy",
        "students",
        "thorough",
        "trust",
        "season",
        "speed",
        "input",
        "busy",
        "many_classes",
        "answering",
        "layers",
        "scale",
        "duplicates",
        "recipes",
    ] = option("all", "Which table to make.")
    repeats: int = option(3, "How often each side of a speed table runs.", 1)


def _main(given: dict[str, Any]) -> None:
    """Makes and prints the tables that the flags ask for."""
    options = BenchmarkOptions.of(given)
    data = Path(options.data)
    output = Path(options.output).absolute()
    if options.only not in TABLES_WITHOUT_DATA and not (data / "grocery").is_dir():
        raise UserError(f"--data={options.data} must be the folder of the data sets.")
    output.mkdir(parents=True, exist_ok=True)
    tables = {
        "layers": lambda: speed.compare_layers(output, options.repeats),
        "scale": lambda: scale.compare(output),
        "duplicates": duplicates.compare,
        "speed": lambda: speed.compare_with_peers(output, options.peer_python, options.repeats),
        "input": lambda: large_jobs.compare_input(
            data, output, options.peer_python, options.repeats
        ),
        "busy": lambda: large_jobs.compare_busy_shares(data, output),
        "many_classes": lambda: large_jobs.compare_large_season(data, output),
        "answering": lambda: answering.compare(data, output, options.repeats),
        "accuracy": lambda: end_to_end.compare(data, output, options.peer_python),
        "students": lambda: students.compare(students.student_column, data, output),
        "thorough": lambda: students.compare(students.thorough_column, data, output),
        "recipes": lambda: recipes.compare(data, output),
        "season": lambda: season.compare(data, output),
        "trust": lambda: trust.compare(data, output),
    }
    for name, make_table in tables.items():
        if options.only in ("all", name):
            log.info("%s\n", make_table())


if __name__ == "__main__":
    command.run(_main, BenchmarkOptions, __doc__)
