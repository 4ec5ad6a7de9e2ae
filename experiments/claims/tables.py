"""Makes each table of docs/claims.md from its list of variants, its data and its size."""

import functools
import json
import tempfile
from collections import defaultdict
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
from experiments.comparison.report import Outcomes, format_percent
from experiments.comparison.runs import read_splits
from experiments.comparison.variants import compare

VARIANT_LISTS = Path(__file__).parent
# Training pictures of each bird. With these, two cores need under five hours.
PER_CLASS_FOR_HEADS = 16
PER_CLASS_FOR_BACKBONES = 5

DECOMPOSED_VARIANT = "Full bilinear, root before pooling"
RANKS = (2, 4, 8, 16)
REDUCED_DIMS = (25, 50, 100, 200)
SEEDS = (0, 1, 2)


def compare_heads(data: Path, output: Path) -> None:
    """Compares the heads of the low-rank bilinear poster, and co-decomposes the full one."""
    outcomes = _compare(
        "heads.txt", output / "heads", data / "birds", shared={}, per_class=PER_CLASS_FOR_HEADS
    )
    _co_decompose(outcomes[DECOMPOSED_VARIANT].flags, output / "decomposition")


def compare_on_long_tail(data: Path, output: Path) -> None:
    """Compares BCN with the other methods for a long tail."""
    _compare("bcn.txt", output / "long_tail", data / "grocery/long_tail.csv", shared={})


def compare_on_balanced_set(data: Path, output: Path) -> None:
    """Compares BCN with its baselines on a frozen backbone, and with one seed on a trained one."""
    compare_on_birds = functools.partial(
        _compare, "end_to_end.txt", data=data / "birds", per_class=PER_CLASS_FOR_BACKBONES
    )
    compare_on_birds(output / "frozen", shared={"epochs": 0})
    compare_on_birds(output / "trained", shared={}, seeds="0")


def _compare(variants: str, folder: Path, data: Path, shared: Flags, **options: Any) -> Outcomes:
    """Tunes and compares a list's variants. All the comparisons keep their results in one folder.

    Args:
        variants: The list's file name.
        folder: The folder for the table and the plots.
        data: The pictures.
        shared: Flags of `train` for every variant.
        **options: Further fields of `CompareOptions`.
    """
    compare_options = CompareOptions(
        variants=str(VARIANT_LISTS / variants), output=str(folder), tune=True, **options
    )
    return compare(compare_options, shared | {"data": str(data)}, folder.with_name("results"))


def _co_decompose(flags: Flags, folder: Path) -> None:
    """Writes the table of a full bilinear head's accuracy at each rank and reduced dimension.

    It goes through `train` and `compress`, on the pictures that the heads were compared on.
    """
    pictures = read_splits(DataOptions.of(flags), with_val=True, per_class=PER_CLASS_FOR_HEADS)
    listing = folder / "pictures.csv"
    with writing_rows(listing, ["path", "label", "split"]) as write:
        for record in pictures.take(pictures.splits != "val").records():
            write([record.path, record.label, record.split])

    accuracies = defaultdict(list)  # Each seed's, by rank and reduced dimension.
    for seed in SEEDS:
        for head in _train_and_compress(flags | {"data": listing, "seed": seed}, folder):
            accuracies[head["rank"], head["reduced_dim"]].append(head["balanced_accuracy"])

    def cell(rank: int | None, reduced_dim: int | None) -> str:
        return format_percent(np.array(accuracies[rank, reduced_dim]))

    rows = [["", *(f"m = {dim}" for dim in REDUCED_DIMS)]]
    for rank in RANKS:
        rows.append([f"r = {rank}", *(cell(rank, dim) for dim in REDUCED_DIMS)])
    text = f"{table(rows)}\n\nFull: {cell(None, None)}\n"
    write_text(folder / "table.md", text)
    log.info("%s", text)


def _train_and_compress(flags: Flags, folder: Path) -> list[dict[str, Any]]:
    """Returns the figures of a full bilinear head and of each low-rank head made from it.

    They are kept in `folder`, and the models are not. The full head has no rank or dimension.
    """
    result = folder / f"seed_{flags['seed']}.json"
    if not result.exists():
        with tempfile.TemporaryDirectory() as scratch:
            full = bcn_keras.fit(**flags | {"workdir": Path(scratch, "full")}, progress=False)
            assert full
            small = full.compress(
                Path(scratch, "small"), progress=False, rank=RANKS, reduced_dim=REDUCED_DIMS
            )
            write_text(result, (small.folder / "compression.json").read_text())
    return json.loads(result.read_text())
