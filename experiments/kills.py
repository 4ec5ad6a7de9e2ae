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

TOLERANCE = 1e-5


def survive(folder: Path, kills: int, flags: Sequence[str]) -> tuple[float, list[str]]:
    """The largest difference in the last checkpoint, and the newest checkpoint at each kill."""
    command = [sys.executable, "-m", "bcn_keras.train", *flags, "--checkpoint_minutes=0"]
    whole, cut, rng = folder / "whole", folder / "cut", np.random.default_rng(0)

    def start(run: Path) -> subprocess.Popen:
        return subprocess.Popen([*command, f"--workdir={run}"], stdout=subprocess.DEVNULL)

    began, job = time.monotonic(), start(whole)
    _await_checkpoint(job, whole)
    start_up, pauses = time.monotonic() - began, []
    while job.poll() is None:
        pauses.append(_await_checkpoint(job, whole))
    # So short that the steps cannot run out before the kills do.
    longest_pause = float(np.median(pauses)) * len(pauses) / kills

    reached = []
    for number in range(kills):
        job = start(cut)
        if number % 3 == 2:
            time.sleep(rng.uniform(0, start_up))
        else:
            _await_checkpoint(job, cut)
            time.sleep(rng.uniform(0, longest_pause))
        job.kill()
        if job.wait() >= 0:
            raise RuntimeError(f"The job ended with status {job.returncode} before kill {number}.")
        reached.append(_newest(cut).stem)
    if start(cut).wait():
        raise RuntimeError("The last start failed.")

    with np.load(_newest(whole)) as expected, np.load(_newest(cut)) as actual:
        names = set(expected) - {"history"}
        return max(float(np.abs(actual[n] - expected[n]).max()) for n in names), reached


def _newest(run: Path) -> Path:
    return max(run.glob("checkpoints/[0-9]*.npz"), default=Path("none"))


def _await_checkpoint(job: subprocess.Popen, run: Path) -> float:
    began, before = time.monotonic(), _newest(run)
    while job.poll() is None and _newest(run) == before:
        time.sleep(0.005)
    return time.monotonic() - began


if __name__ == "__main__":
    difference, places = survive(Path(sys.argv[1]), int(sys.argv[2]), sys.argv[3:])
    print(f"Killed after {', '.join(places)}.\nThe weights differ by {difference:.1e} at most.")
    sys.exit(difference > TOLERANCE)
