"""Makes the tables and plots of docs/claims.md. Finished runs are kept, so the command resumes.

python -m experiments.claims --data=FOLDER
"""

from pathlib import Path
from typing import Any, Literal

from bcn_keras.cli import command
from bcn_keras.common.errors import UserError
from bcn_keras.common.options import Options, option
from bcn_keras.common.runtime import Deferred

tables = Deferred("experiments.claims.tables")


class ClaimOptions(Options):
    """The flags of `experiments.claims`."""

    TITLE = "Claims"

    data: str = option("", "A folder that holds the data sets. See docs/benchmarks.md.")
    output: str = option("runs/claims", "The folder for the tables, the plots and the results.")
    only: Literal["all", "heads", "long_tail", "balanced"] = option("all", "Which part to make.")


def _main(given: dict[str, Any]) -> None:
    """Makes the parts that the flags ask for."""
    options = ClaimOptions.of(given)
    data = Path(options.data).absolute()
    output = Path(options.output)
    if not (data / "birds").is_dir():
        raise UserError(f"--data={options.data} must be the folder of the data sets.")
    parts = {
        "heads": tables.compare_heads,
        "long_tail": tables.compare_on_long_tail,
        "balanced": tables.compare_on_balanced_set,
    }
    for name, make_part in parts.items():
        if options.only in ("all", name):
            make_part(data, output)


if __name__ == "__main__":
    command.run(_main, ClaimOptions, __doc__)
