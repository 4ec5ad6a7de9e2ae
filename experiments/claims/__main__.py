"""Makes the tables and plots of docs/claims.md. Finished runs are kept, so the command resumes.

python -m experiments.claims --data=FOLDER
"""

from pathlib import Path
from typing import Any, Literal

from bcn_keras.cli import command
from bcn_keras.errors import UserError
from bcn_keras.options import Options, option
from bcn_keras.runtime import Deferred

LISTS = Path(__file__).parent
# Training pictures of each bird. With these, two cores need under five hours.
FOR_HEADS, FOR_BACKBONES = 16, 8


class ClaimOptions(Options):
    TITLE = "Claims"

    data: str = option("", "A folder that holds the data sets. See docs/benchmarks.md.")
    output: str = option("runs/claims", "The folder for the tables, the plots and the results.")
    only: Literal["all", "heads", "long_tail", "balanced"] = option("all", "Which part to make.")


def _main(given: dict[str, Any]) -> None:
    options = ClaimOptions.of(given)
    data, output = Path(options.data).absolute(), Path(options.output)
    if not (data / "birds").is_dir():
        raise UserError(f"--data={options.data} must be the folder of the data sets.")
    comparison = Deferred("experiments.comparison.variants")

    def compare(variants: str, name: str, source: str, shared: dict[str, Any], **own: Any) -> Any:
        own |= {"variants": str(LISTS / variants), "output": str(output / name), "tune": True}
        shared = shared | {"data": str(data / source)}
        return comparison.compare(comparison.CompareOptions(**own), shared, output / "results")

    if options.only in ("all", "heads"):
        compare("heads.txt", "heads", "birds", {}, per_class=FOR_HEADS)
    if options.only in ("all", "long_tail"):
        compare("bcn.txt", "long_tail", "grocery/long_tail.csv", {})
    if options.only in ("all", "balanced"):
        few = {"per_class": FOR_BACKBONES}
        compare("end_to_end.txt", "frozen", "birds", {"epochs": 0}, **few)
        compare("end_to_end.txt", "trained", "birds", {}, seeds="0", **few)


if __name__ == "__main__":
    command.run(_main, ClaimOptions, __doc__)
