"""Finds the cores and GPUs without loading TensorFlow, and spreads work over the cores."""

import collections
import contextlib
import functools
import os
import shutil
import subprocess
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

import joblib
from threadpoolctl import threadpool_limits

Item = TypeVar("Item")
Result = TypeVar("Result")


@functools.cache
def cores() -> int:
    """Returns how many cores this process may use, under its affinity and its container's quota."""
    return joblib.cpu_count()


@functools.cache
def nvidia_gpus() -> list[str]:
    """Names the GPUs that the driver lists, whether or not TensorFlow can use them."""
    if os.getenv("CUDA_VISIBLE_DEVICES") in ("", "-1") or not shutil.which("nvidia-smi"):
        return []
    query = ["nvidia-smi", "--query-gpu=name", "--format=csv,noheader"]
    listed = subprocess.run(query, capture_output=True, text=True, check=False)
    return listed.stdout.splitlines() if listed.returncode == 0 else []


def in_parallel(
    work: Callable[[Item], Result], items: Iterable[Item], ahead: int = 0
) -> Iterator[Result]:
    """Yields `work(item)` for each item in order, computed by a thread for each core.

    It starts two items for each core before their results are needed, or `ahead` if that is more.
    """
    pool = ThreadPoolExecutor(cores())
    started = collections.deque[Future[Result]]()
    ahead = max(ahead, 2 * cores())
    try:
        for item in items:
            started.append(pool.submit(work, item))
            if len(started) > ahead:
                yield started.popleft().result()
        while started:
            yield started.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


class _SharedBlasLimit:
    """A context that holds BLAS to one thread, and that several threads may be inside at once.

    The limit belongs to the whole process, so the first to enter sets it and the last lifts it.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._users = 0
        self._limit = contextlib.ExitStack()

    def __enter__(self) -> None:
        with self._lock:
            if not self._users:
                self._limit.enter_context(threadpool_limits(1, "blas"))
            self._users += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                self._limit.close()


ONE_BLAS_THREAD = _SharedBlasLimit()
