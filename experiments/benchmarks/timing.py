"""What every workload shares. It needs nothing outside the standard library."""

import json
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

BATCH = 16
SIZE = 224
CLASSES = 1000  # As timm's classifier has.
ADAPTER_RANK = 8
PASSES = 12  # Over the camera-sized photos.
RESNETS = ("resnet18", "resnet50")
STUDENT = "mobilenet_v3"
TRANSFORMERS = {
    "dinov2_small": "facebook/dinov2-small",
    "siglip2_base": "google/siglip2-base-patch16-224",
}


def seconds_per_call(work: Callable[[], object], budget: float = 3.0) -> float:
    """The median over at least three calls, after two that warm up."""
    work(), work()
    times: list[float] = []
    while len(times) < 3 or sum(times) < budget:
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def serve(*workloads: Callable[..., Any]) -> None:
    """Runs the workload that the command line names, and prints its figures as JSON."""
    name, *arguments = sys.argv[1:]
    print(json.dumps({work.__name__: work for work in workloads}[name](*arguments)))
