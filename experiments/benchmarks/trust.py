"""Measures novelty detection, bursts and the review's picks, on the runs of the accuracy table."""

import sys
from pathlib import Path
from typing import NamedTuple

from experiments.benchmarks.end_to_end import DATA_SETS, run_ours, write_manifest
from experiments.benchmarks.measurements import measure, percent_table, without_costs


class ReviewPlan(NamedTuple):
    """The size of a simulated review.

    Attributes:
        pool: The list that has the pictures to pick from, under the folder of the data sets.
    """

    pool: str
    labels_per_round: int
    rounds: int


REVIEWS = {
    "cars": ReviewPlan("cars/all.csv", labels_per_round=25, rounds=4),
    "plankton": ReviewPlan("plankton/large.csv", labels_per_round=250, rounds=4),
}


def compare(data: Path, output: Path) -> str:
    """Returns the table of novel pictures and bursts, and a table for each review."""
    manifests = {
        name: write_manifest(data, name, output) for name in DATA_SETS if name != "satellite"
    }

    def measure_workload(name: str, workload: str, *arguments: object) -> dict[str, float]:
        """Returns a workload's figures on the set's `auto` run, which it trains if need be."""
        run = output / f"{name}-auto"
        run_ours(manifests[name], "auto")
        module = "experiments.benchmarks.trust_workloads"
        command = [sys.executable, "-m", module, workload, run, *arguments]
        result = output / f"{name}.{workload}.json"
        return without_costs(measure(result, command, BCN_KERAS_CACHE=run.with_suffix(".cache")))

    columns = {}
    for name in manifests:
        other_sets = [manifest for other, manifest in manifests.items() if other != name]
        columns[name] = measure_workload(name, "strangers", *other_sets)
        columns[name] |= measure_workload(name, "withheld")
    tables = [percent_table(columns)]

    for name, plan in REVIEWS.items():
        pool = data / plan.pool
        accuracies = measure_workload(name, "picks", pool, plan.labels_per_round, plan.rounds)
        tables.append(percent_table({name: accuracies}))
    return "\n\n".join(tables)
