"""Each table of docs/claims.md: its list of variants, its data and its size."""

import json
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

import bcn_keras
from bcn_keras.common.console import log, table
from bcn_keras.common.files import write_text
from bcn_keras.common.options import Flags
from bcn_keras.common.spreadsheets import writing_rows
from bcn_keras.readers.options import DataOptions
from experiments.comparison.options import CompareOptions
from experiments.comparison.report import Outcomes, percent
from experiments.comparison.runs import divided
from experiments.comparison.variants import compare

LISTS = Path(__file__).parent
# Training pictures of each bird. With these, two cores need under five hours.
FOR_HEADS, FOR_BACKBONES = 16, 5
DECOMPOSED = "Full bilinear, root before pooling"
RANKS, REDUCED_DIMS, SEEDS = (2, 4, 8, 16), (25, 50, 100, 200), (0, 1, 2)


def heads(data: Path, output: Path) -> None:
    outcomes = _compare("heads.txt", output / "heads", data / "birds", {}, per_class=FOR_HEADS)
    _co_decompose(outcomes[DECOMPOSED].flags, output / "decomposition")


def long_tail(data: Path, output: Path) -> None:
    _compare("bcn.txt", output / "long_tail", data / "grocery/long_tail.csv", {})


def balanced(data: Path, output: Path) -> None:
    birds, few = data / "birds", FOR_BACKBONES
    _compare("end_to_end.txt", output / "frozen", birds, {"epochs": 0}, per_class=few)
    _compare("end_to_end.txt", output / "trained", birds, {}, per_class=few, seeds="0")


def _compare(variants: str, folder: Path, data: Path, shared: Flags, **own: Any) -> Outcomes:
    options = CompareOptions(str(LISTS / variants), str(folder), tune=True, **own)
    return compare(options, shared | {"data": str(data)}, folder.with_name("results"))


def _co_decompose(flags: Flags, folder: Path) -> None:
    """Through `train` and `compress`, on the pictures that the heads were compared on."""
    pictures = divided(DataOptions.of(flags), validates=True, per_class=FOR_HEADS)
    with writing_rows(listing := folder / "pictures.csv", ["path", "label", "split"]) as write:
        for each in pictures.take(pictures.splits != "val").records():
            write([each.path, each.label, each.split])
    seeds = [_points(flags | {"data": listing, "seed": seed}, folder) for seed in SEEDS]

    def accuracy(rank: int | None, dim: int | None) -> str:
        own = (x for each in seeds for x in each if (x["rank"], x["reduced_dim"]) == (rank, dim))
        return percent(np.array([point["balanced_accuracy"] for point in own]))

    rows = [[f"r = {rank}", *(accuracy(rank, dim) for dim in REDUCED_DIMS)] for rank in RANKS]
    text = table([["", *(f"m = {dim}" for dim in REDUCED_DIMS)], *rows])
    write_text(folder / "table.md", text := f"{text}\n\nFull: {accuracy(None, None)}\n")
    log.info("%s", text)


def _points(flags: Flags, folder: Path) -> list[dict[str, Any]]:
    if not (kept := folder / f"seed_{flags['seed']}.json").exists():
        with tempfile.TemporaryDirectory() as scratch:
            run = bcn_keras.fit(**flags | {"workdir": Path(scratch, "full")}, progress=False)
            assert run
            grid = {"rank": RANKS, "reduced_dim": REDUCED_DIMS}
            small = run.compress(Path(scratch, "small"), progress=False, **grid)
            write_text(kept, (small.folder / "compression.json").read_text())
    return json.loads(kept.read_text())
