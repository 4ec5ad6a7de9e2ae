"""Runs workloads in processes of their own, and keeps each result so that none is run twice."""

import json
import os
import statistics
import subprocess
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

from bcn_keras.common.console import log, table
from bcn_keras.common.errors import UserError
from bcn_keras.common.files import write_json

# PyTorch hands large tensors back to the kernel after each use, which can halve its speed on a
# virtual machine. The peers get glibc's setting against that, and this package runs without.
KEEP_HEAP = {"MALLOC_MMAP_MAX_": 0, "MALLOC_TRIM_THRESHOLD_": 2**34}
MAX_ERROR_CHARACTERS = 3000


def measure(result: Path, command: Sequence[object], **environment: object) -> dict[str, float]:
    """Runs a command, unless its result is stored already, and returns its figures.

    Args:
        result: The JSON file that keeps the figures.
        command: The program and its arguments.
        **environment: More environment variables for it.

    Returns:
        Its wall-clock `seconds` and its memory's `peak_gb`, with the figures on the last line of
        its output if that is a JSON object.

    Raises:
        UserError: If the command fails.
    """
    if not result.exists():
        log.info("Measuring %s", result.stem)
        write_json(result, _run(result.stem, command, environment))
    return json.loads(result.read_text())


def _run(name: str, command: Sequence[object], environment: dict[str, object]) -> dict[str, float]:
    """Runs the command of the measurement `name`, and returns its costs and its figures."""
    variables = os.environ | {variable: str(value) for variable, value in environment.items()}
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as errors:
        start = time.perf_counter()
        process = subprocess.Popen(
            list(map(str, command)), stdout=output, stderr=errors, env=variables
        )
        _, status, usage = os.wait4(process.pid, 0)
        costs = {"seconds": time.perf_counter() - start, "peak_gb": usage.ru_maxrss / 2**20}
        if status:
            errors.seek(0)
            raise UserError(f"{name} failed:\n{errors.read()[-MAX_ERROR_CHARACTERS:]}")
        output.seek(0)
        last_line = output.read().splitlines()[-1]
    if last_line.startswith("{"):
        return costs | json.loads(last_line)
    return costs


def without_costs(figures: dict[str, float]) -> dict[str, float]:
    """Returns the figures that a workload gave, without the two that `measure` adds."""
    return {name: value for name, value in figures.items() if name not in ("seconds", "peak_gb")}


def median_and_range(values: Sequence[float], digits: int = 1) -> str:
    """Formats the median of the values, and their range if there are several."""
    median = f"{statistics.median(values):.{digits}f}"
    if len(values) == 1:
        return median
    return f"{median} ({min(values):.{digits}f}–{max(values):.{digits}f})"


def percent_table(columns: dict[str, dict[str, float]]) -> str:
    """Formats fractions as a table of percentages.

    Args:
        columns: Maps each column's heading to its fractions, which are keyed by the rows' titles.
    """
    rows = [("%", *columns)]
    first_column = next(iter(columns.values()))
    for title in first_column:
        cells = [f"{100 * column[title]:.1f}" for column in columns.values()]
        rows.append((title, *cells))
    return table(rows)
