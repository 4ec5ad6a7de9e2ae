"""Finds the cores, the memory and the GPUs, without loading TensorFlow."""

import functools
import os
import shutil
import subprocess
from collections.abc import Iterator
from pathlib import Path
from typing import Literal

import joblib
import psutil

from bcn_keras.common.options import Options, option

OWN_CGROUPS = Path("/proc/self/cgroup")
CGROUP_ROOT = Path("/sys/fs/cgroup")


@functools.cache
def cores() -> int:
    """Returns how many cores this process may use, under its affinity and its container's quota."""
    return joblib.cpu_count()


def memory_bytes() -> int:
    """Returns the main memory that this process may use, under a container's or Slurm's limit."""
    limits = [file.read_text().strip() for file in _memory_limit_files() if file.is_file()]
    return min([psutil.virtual_memory().total, *(int(text) for text in limits if text != "max")])


def _memory_limit_files() -> Iterator[Path]:
    """Yields where Linux keeps the limits of this process's control group, and of those above."""
    for line in OWN_CGROUPS.read_text().splitlines() if OWN_CGROUPS.exists() else []:
        _, controllers, group = line.split(":", maxsplit=2)
        own_folder = Path(group.lstrip("/"))
        for folder in (own_folder, *own_folder.parents):
            if not controllers:  # Version 2 has one tree for all the controllers.
                yield CGROUP_ROOT / folder / "memory.max"
            elif "memory" in controllers.split(","):
                yield CGROUP_ROOT / "memory" / folder / "memory.limit_in_bytes"


@functools.cache
def nvidia_gpus() -> list[str]:
    """Names the GPUs that the driver lists, whether or not TensorFlow can use them."""
    if os.getenv("CUDA_VISIBLE_DEVICES") in ("", "-1") or not shutil.which("nvidia-smi"):
        return []
    query = ["nvidia-smi", "--query-gpu=name", "--format=csv,noheader"]
    listed = subprocess.run(query, capture_output=True, text=True, check=False)
    return listed.stdout.splitlines() if listed.returncode == 0 else []


class DeviceOptions(Options):
    """The devices that a job runs on."""

    TITLE = "Hardware"

    strategy: Literal["auto", "single", "mirrored", "multi_worker"] = option(
        "auto",
        "auto is mirrored where there are several GPUs or CPU replicas. multi_worker spans the "
        "machines that TF_CONFIG names.",
    )
    cpu_replicas: int = option(1, "Splits the CPU into this many logical devices.", 1, 64)
