"""Kills a training job at random moments, and compares its weights with an undisturbed one's.

python -m experiments.kills FOLDER 20 --data=photos --recipe=none --epochs=2 ...

A third of the kills come at any time from the job's start, and the others soon after it has saved
a checkpoint, so that they spread over the stages. It saves at every step, so many hit a write.
"""

import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path

import numpy as np

MAX_WEIGHT_DIFFERENCE = 1e-5
SECONDS_BETWEEN_POLLS = 0.005


def survive(folder: Path, kills: int, flags: Sequence[str]) -> tuple[float, list[str]]:
    """Trains a job twice, once undisturbed and once with kills and restarts, and compares them.

    Args:
        folder: Gets the two run folders.
        kills: How often the second job is killed.
        flags: The job's flags of `train`.

    Returns:
        The largest difference between the two last checkpoints, and the name of the newest
        checkpoint at each kill.

    Raises:
        RuntimeError: If the second job ends before a kill, or fails after the last one.
    """
    undisturbed = folder / "whole"
    disturbed = folder / "cut"
    start_up, intervals = _time_job(undisturbed, flags)
    # So short that the steps cannot run out before the kills do.
    longest_pause = float(np.median(intervals)) * len(intervals) / kills

    rng = np.random.default_rng(0)
    reached = []
    for number in range(kills):
        job = _start_job(disturbed, flags)
        if number % 3 == 2:
            time.sleep(rng.uniform(0, start_up))
        else:
            _await_checkpoint(job, disturbed)
            time.sleep(rng.uniform(0, longest_pause))
        job.kill()
        if job.wait() >= 0:  # A signal gives a negative status.
            raise RuntimeError(f"The job ended with status {job.returncode} before kill {number}.")
        reached.append(_newest_checkpoint(disturbed).stem)
    if _start_job(disturbed, flags).wait() != 0:
        raise RuntimeError("The last start failed.")
    return _largest_difference(undisturbed, disturbed), reached


def _start_job(run: Path, flags: Sequence[str]) -> subprocess.Popen:
    """Starts or resumes a `train` that saves a checkpoint at every step."""
    command = [sys.executable, "-m", "bcn_keras.train", *flags]
    command += ["--checkpoint_minutes=0", "--keep_checkpoints", f"--workdir={run}"]
    return subprocess.Popen(command, stdout=subprocess.DEVNULL)


def _time_job(run: Path, flags: Sequence[str]) -> tuple[float, list[float]]:
    """Runs a job to its end. Returns the seconds to its first checkpoint, and after each one."""
    began = time.monotonic()
    job = _start_job(run, flags)
    _await_checkpoint(job, run)
    start_up = time.monotonic() - began
    intervals = []
    while job.poll() is None:
        intervals.append(_await_checkpoint(job, run))
    return start_up, intervals


def _newest_checkpoint(run: Path) -> Path:
    """Returns the file of a run's newest checkpoint, or the path `none` if it has none."""
    return max(run.glob("checkpoints/[0-9]*.npz"), default=Path("none"))


def _await_checkpoint(job: subprocess.Popen, run: Path) -> float:
    """Waits until the job saves a new checkpoint or ends, and returns the seconds that it took."""
    began = time.monotonic()
    before = _newest_checkpoint(run)
    while job.poll() is None and _newest_checkpoint(run) == before:
        time.sleep(SECONDS_BETWEEN_POLLS)
    return time.monotonic() - began


def _largest_difference(first_run: Path, second_run: Path) -> float:
    """Returns the largest difference between any numbers of two runs' newest checkpoints."""
    with (
        np.load(_newest_checkpoint(first_run)) as first,
        np.load(_newest_checkpoint(second_run)) as second,
    ):
        names = set(first) - {"history"}
        return max(float(np.abs(second[name] - first[name]).max()) for name in names)


if __name__ == "__main__":
    difference, checkpoints = survive(Path(sys.argv[1]), int(sys.argv[2]), sys.argv[3:])
    print(f"Killed after {', '.join(checkpoints)}.")
    print(f"The weights differ by {difference:.1e} at most.")
    if difference > MAX_WEIGHT_DIFFERENCE:
        sys.exit(1)
