"""The settings, the timer and the entry point that the workloads share.

The peers' environment imports this module too, so it needs nothing of this package.
"""

import json
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

import psutil

BATCH_SIZE = 16
IMAGE_SIZE = 224
NUM_CLASSES = 1000  # As timm's classifier has.
ADAPTER_RANK = 8
INPUT_BATCH_SIZE = 64
INPUT_SECONDS = 6
RESNETS = ("resnet18", "resnet50")
STUDENT = "mobilenet_v3"
TRANSFORMERS = {
    "dinov2_small": "facebook/dinov2-small",
    "siglip2_base": "google/siglip2-base-patch16-224",
}
INAT_CLASSES = 8142
GPU_BATCH_SIZES = (64, 128, 256, 512)  # A replica's share of `inat.flags`'s batch.
GPU_STEPS_PER_CALL = 10  # The host waits for the device only after so many.

WARM_UP_CALLS = 2
MIN_TIMED_CALLS = 3


def seconds_per_call(work: Callable[[], object], min_seconds: float = 3.0) -> float:
    """Returns the median time of `work` after a warm-up, over calls that fill `min_seconds`."""
    for _ in range(WARM_UP_CALLS):
        work()
    times: list[float] = []
    while len(times) < MIN_TIMED_CALLS or sum(times) < min_seconds:
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def input_costs(batches: Iterator[object]) -> dict[str, float]:
    """Returns the pictures a second of endless batches, and the processor's time for each picture.

    That time is of this process and its children. The first batches, which may have been waiting,
    are not timed.
    """
    job = psutil.Process()

    def processor_seconds() -> float:
        return sum(sum(process.cpu_times()[:2]) for process in [job, *job.children(recursive=True)])

    for _ in range(2 * WARM_UP_CALLS):
        next(batches)
    began, used, pictures = time.perf_counter(), processor_seconds(), 0
    # An even number of batches, since a loader's two processes deliver theirs together.
    while time.perf_counter() - began < INPUT_SECONDS or pictures % (2 * INPUT_BATCH_SIZE):
        next(batches)
        pictures += INPUT_BATCH_SIZE
    return {
        "pictures_per_second": pictures / (time.perf_counter() - began),
        "milliseconds": 1000 * (processor_seconds() - used) / pictures,
    }


def run_workload(*workloads: Callable[..., Any]) -> None:
    """Runs the one of the `workloads` that the command line names, and prints its figures as JSON.

    The rest of the command line gives the workload's arguments.
    """
    name, *arguments = sys.argv[1:]
    by_name = {workload.__name__: workload for workload in workloads}
    print(json.dumps(by_name[name](*arguments)))
