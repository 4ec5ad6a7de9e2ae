"""Makes the tables and plots of docs/claims.md. Finished runs are kept, so the command resumes.

python -m experiments.claims --data=FOLDER
"""

from pathlib import Path
from typing import Any, Literal, get_args

from bcn_keras.cli import command
from bcn_keras.common.errors import UserError
from bcn_keras.common.options import Options, option
from bcn_keras.common.runtime import Deferred

Part = Literal["all", "heads", "long_tail", "balanced"]


class ClaimOptions(Options):
    TITLE = "Claims"

    data: str = option("", "A folder that holds the data sets. See docs/benchmarks.md.")
    output: str = option("runs/claims", "The folder for the tables, the plots and the results.")
    only: Part = option("all", "Which part to make.")


def _main(given: dict[str, Any]) -> None:
    options = ClaimOptions.of(given)
    data, output = Path(options.data).absolute(), Path(options.output)
    if not (data / "birds").is_dir():
        raise UserError(f"--data={options.data} must be the folder of the data sets.")
    for part in get_args(Part)[1:] if options.only == "all" else [options.only]:
        getattr(Deferred("experiments.claims.tables"), part)(data, output)


if __name__ == "__main__":
    command.run(_main, ClaimOptions, __doc__)
