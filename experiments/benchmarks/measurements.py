"""Runs workloads in processes of their own, and keeps each result so that none is run twice."""

import json
import os
import statistics
import subprocess
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

from bcn_keras.common.console import log
from bcn_keras.common.errors import UserError
from bcn_keras.common.files import write_json

# PyTorch hands large tensors back to the kernel after each use, which can halve its speed on a
# virtual machine. The peers get glibc's setting against that, and this package runs without.
KEEP_HEAP = {"MALLOC_MMAP_MAX_": 0, "MALLOC_TRIM_THRESHOLD_": 2**34}


def measure(result: Path, command: Sequence[object], **environment: object) -> dict[str, float]:
    """The figures on the command's last line, with its wall-clock `seconds` and `peak_gb`."""
    if not result.exists():
        log.info("Measuring %s", result.stem)
        variables = os.environ | {name: str(value) for name, value in environment.items()}
        with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as errors:
            start = time.perf_counter()
            process = subprocess.Popen(
                list(map(str, command)), stdout=output, stderr=errors, env=variables
            )
            _, status, usage = os.wait4(process.pid, 0)
            cost = {"seconds": time.perf_counter() - start, "peak_gb": usage.ru_maxrss / 2**20}
            output.seek(0), errors.seek(0)
            if status:
                raise UserError(f"{result.stem} failed:\n{errors.read()[-3000:]}")
            last = output.read().splitlines()[-1]
        write_json(result, cost | (json.loads(last) if last.startswith("{") else {}))
    return json.loads(result.read_text())


def median_and_range(values: Sequence[float], digits: int = 1) -> str:
    median = f"{statistics.median(values):.{digits}f}"
    return f"{median} ({min(values):.{digits}f}–{max(values):.{digits}f})" if values[1:] else median
