"""Checks that each flagfile learns, by a short run on real photos with the file's own rates."""

import json
import sys
from pathlib import Path
from typing import NamedTuple

from bcn_keras.common.console import table
from bcn_keras.common.errors import UserError
from bcn_keras.common.files import remove
from bcn_keras.common.spreadsheets import writing_rows
from bcn_keras.readers.options import DataOptions
from bcn_keras.readers.reading import read_dataset
from experiments.benchmarks.measurements import measure

EXPERIMENTS = Path(__file__).parents[1]


class ShortRun(NamedTuple):
    """The data and the flags that cut a flagfile's job down.

    Attributes:
        source: The data, under the folder of the data sets.
        flags: The flags that follow the flagfile's, separated by spaces.
        classes: How many of the set's classes it keeps, spread evenly, or 0 for all.
    """

    source: str
    flags: str
    classes: int = 0


TUNED = ShortRun("birds", "--image_size=112 --epochs=4 --cache_features")
BRIEF = ShortRun("birds", "--image_size=112 --epochs=1 --cache_features", classes=8)
FROZEN = ShortRun("birds", "--image_size=112 --epochs=0 --cache_features --augmentation=none")
RESNEXT = FROZEN._replace(classes=8)  # On a CPU, a step through ResNeXt takes over half a minute.
SATELLITE = "satellite/long_tail.csv"
SCRATCH = ShortRun(SATELLITE, "--image_size=32 --epochs=8 --batch_size=32")
REBALANCED = SCRATCH._replace(flags=f"{SCRATCH.flags} --rebalance_epochs=3 --cache_features")
MODERN = ShortRun(
    "birds",
    "--image_size=56 --head_epochs=20 --epochs=1 --batch_size=32 --precision=float32 "
    "--cache_features",
    classes=4,
)
SHORT_RUNS = {
    "cub": TUNED,
    "variants/cub_ce": TUNED,
    "variants/cub_lrbp": FROZEN,
    "variants/cub_bilinear": FROZEN,
    "inat": SCRATCH,
    "variants/cub_fc": ShortRun(
        "birds", "--head_epochs=3 --epochs=0 --cache_features --augmentation=none", classes=5
    ),
    "dtd": ShortRun(SATELLITE, "--image_size=64 --epochs=1 --cache_features"),
    "variants/cub_pc": BRIEF,
    "variants/cub_gaspp": BRIEF,
    "variants/cub_isqrt_cov": BRIEF,
    "inat_modern": MODERN,
    "aircraft_modern": MODERN,
    "variants/cub_fisher": FROZEN,
    "variants/cub_maclaurin": FROZEN,
    "variants/cub_tensor_sketch": FROZEN,
    "aircraft": BRIEF,
    "cars": BRIEF._replace(source="cars/all.csv"),
    "variants/inat_ce": SCRATCH,
    "variants/inat_pc": SCRATCH,
    "variants/inat_cb_focal": SCRATCH,
    "variants/inat_ldam": SCRATCH,
    "variants/inat_identity": SCRATCH,
    "variants/inat_crt": REBALANCED,
    "variants/inat_lws": REBALANCED,
    "variants/cub_resnext50": RESNEXT._replace(
        flags=f"{RESNEXT.flags} --weights=hf://timm/resnext50_32x4d.a1h_in1k"
    ),
    "variants/cub_resnext101": RESNEXT,
    "variants/inat_resnet152": SCRATCH,
}


def compare(data: Path, output: Path) -> str:
    """Returns the table of each flagfile's accuracy after its short run.

    A run that fails says why in its row, and is tried again the next time.
    """
    rows = [("Flagfile", "Data", "Flags", "Balanced accuracy", "Chance")]
    for name, run in SHORT_RUNS.items():
        source = f"{run.source}, {run.classes} classes" if run.classes else run.source
        try:
            figures = _measure_run(name, run, data, output / "recipes")
            outcome = f"{100 * figures['accuracy']:.1f}"
            chance = f"{100 / figures['classes']:.1f}"
        except UserError as error:
            outcome = str(error).splitlines()[-1]
            chance = ""
        rows.append((f"`{name}`", source, f"`{run.flags}`", outcome, chance))
    return table(rows)


def _measure_run(name: str, run: ShortRun, data: Path, folder: Path) -> dict[str, float]:
    """Makes the short run of the flagfile `name`, and keeps only its figures in `folder`."""
    workdir = folder / Path(name).name
    flags = [f"--flagfile={EXPERIMENTS / name}.flags", *run.flags.split()]
    flags.append(f"--data={_prepare_data(run, data, folder)}")
    figures = measure(
        workdir.with_suffix(".json"), [sys.executable, "-m", __name__, workdir, *flags]
    )
    remove(workdir)  # The models and their checkpoints would take 15 GB.
    return figures


def _prepare_data(run: ShortRun, data: Path, folder: Path) -> Path:
    """Returns a short run's `--data`. If it keeps some classes only, that is a list in `folder`."""
    if not run.classes:
        return data / run.source
    file = folder / f"{Path(run.source).parts[0]}_{run.classes}.csv"
    if not file.exists():
        dataset = read_dataset(DataOptions(data=str(data / run.source)))
        stride = len(dataset.class_names) // run.classes
        kept = dataset.class_names[::stride][: run.classes]
        with writing_rows(file, ["path", "label", "split"]) as write:
            for row in dataset.records():
                if row.label in kept:
                    write([row.path, row.label, row.split])
    return file


def _train(workdir: str, *arguments: str) -> None:
    """Trains with the flags in `arguments`, and prints the run's figures as JSON."""
    import bcn_keras
    from bcn_keras.cli import flags
    from bcn_keras.training.recipe.options import TrainOptions

    try:
        run = bcn_keras.fit(**flags.parse(TrainOptions, [*arguments, f"--workdir={workdir}"]))
    except UserError as error:
        sys.exit(str(error))
    assert run
    figures = {
        "accuracy": run.metrics["balanced_accuracy"],
        "classes": len(run.class_names),
        "losses": [epoch["loss"] for epoch in run.record.history],
    }
    print(json.dumps(figures))


if __name__ == "__main__":
    _train(*sys.argv[1:])
