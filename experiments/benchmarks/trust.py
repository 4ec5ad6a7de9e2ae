"""Novel pictures, bursts and the review's picks, on the runs of the accuracy table."""

import sys
from pathlib import Path

from bcn_keras.common.console import table
from experiments.benchmarks.end_to_end import DATA_SETS, run_ours, write_manifest
from experiments.benchmarks.measurements import measure

# The list that has the pool, the labels of a round, and the review's rounds.
POOLS = {"cars": ("cars/all.csv", 25, 4), "plankton": ("plankton/large.csv", 250, 4)}


def compare(data: Path, output: Path) -> str:
    manifests = {
        name: write_manifest(data, name, output) for name in DATA_SETS if name != "satellite"
    }

    def figures(name: str, workload: str, *arguments: object) -> dict[str, float]:
        run = output / f"{name}-auto"
        run_ours(manifests[name], "auto")
        command = [sys.executable, "-m", "experiments.benchmarks.trust_workloads", workload, run]
        stored, cache = output / f"{name}.{workload}.json", run.with_suffix(".cache")
        measured = measure(stored, [*command, *arguments], BCN_KERAS_CACHE=cache)
        return {key: value for key, value in measured.items() if key not in ("seconds", "peak_gb")}

    answers = {
        name: figures(
            name, "strangers", *(path for other, path in manifests.items() if other != name)
        )
        | figures(name, "withheld")
        for name in manifests
    }
    picks = {
        name: figures(name, "picks", data / pool, *sizes) for name, (pool, *sizes) in POOLS.items()
    }
    return "\n\n".join(map(_table, (answers, *({name: each} for name, each in picks.items()))))


def _table(columns: dict[str, dict[str, float]]) -> str:
    keys = next(iter(columns.values()))
    rows = [(key, *(f"{100 * each[key]:.1f}" for each in columns.values())) for key in keys]
    return table([("%", *columns), *rows])
