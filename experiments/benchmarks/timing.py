"""The settings, the timer and the entry point that the workloads share.

The peers' environment imports this module too, so it needs nothing outside the standard library.
"""

import json
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

BATCH_SIZE = 16
IMAGE_SIZE = 224
NUM_CLASSES = 1000  # As timm's classifier has.
ADAPTER_RANK = 8
PIPELINE_EPOCHS = 12  # How often an input pipeline reads each camera-sized photo.
RESNETS = ("resnet18", "resnet50")
STUDENT = "mobilenet_v3"
TRANSFORMERS = {
    "dinov2_small": "facebook/dinov2-small",
    "siglip2_base": "google/siglip2-base-patch16-224",
}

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


def run_workload(*workloads: Callable[..., Any]) -> None:
    """Runs the one of the `workloads` that the command line names, and prints its figures as JSON.

    The rest of the command line gives the workload's arguments.
    """
    name, *arguments = sys.argv[1:]
    by_name = {workload.__name__: workload for workload in workloads}
    print(json.dumps(by_name[name](*arguments)))
