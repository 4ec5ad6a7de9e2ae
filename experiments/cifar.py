"""Repeats the published table of CIFAR-10-LT. Start it again after a stop, and it goes on.

python -m experiments.cifar runs/cifar [ROW...] [--FLAG...]

Each ROW is one of ce, prior, crt, ldam and bcn, and the flags go to every job.
"""

import json
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

from bcn_keras.common.console import table


class Row(NamedTuple):
    """A method of the table.

    Attributes:
        flagfile: Its recipe under `experiments/`, without the suffix.
        published: The top-1 accuracy in the papers, in percent.
        start: The name of the row whose finished run it starts from, if any.
    """

    name: str
    flagfile: str
    published: str
    start: str = ""


ROWS = (
    Row("ce", "variants/cifar10_lt_ce", "70.4 to 73"),
    Row("prior", "variants/cifar10_lt_prior", "76.4 to 77.3", start="ce"),
    Row("crt", "variants/cifar10_lt_crt", "75.7", start="ce"),
    Row("ldam", "variants/cifar10_lt_ldam", "77.0"),
    Row("bcn", "cifar10_lt", "none"),
)


def accuracy_of(row: Row, output: Path, flags: list[str]) -> float:
    """Trains a row's run, or goes on with it, and returns its top-1 on the whole test split."""
    workdir = output / f"cifar10_lt_{row.name}"
    metrics_file = workdir / "metrics.json"
    if not metrics_file.exists():
        command = [sys.executable, "-m", "bcn_keras.train"]
        command += [f"--flagfile={Path(__file__).parent / row.flagfile}.flags", *flags]
        if row.start:
            command.append(f"--init_from={output / f'cifar10_lt_{row.start}'}")
        subprocess.run([*command, f"--workdir={workdir}"], check=True)
    metrics = json.loads(metrics_file.read_text(encoding="utf-8"))
    return metrics["top1_with_seen"] or metrics["top1"]


def main(output: str, *arguments: str) -> None:
    """Prints the table of the rows that the arguments name, or of all."""
    flags = [argument for argument in arguments if argument.startswith("--")]
    chosen = [row for row in ROWS if row.name in arguments] or ROWS
    lines = [("Method", "Top-1", "Published")]
    for row in chosen:
        lines.append(
            (row.name, f"{100 * accuracy_of(row, Path(output), flags):.1f}", row.published)
        )
    print(table(lines))


if __name__ == "__main__":
    main(*sys.argv[1:])
