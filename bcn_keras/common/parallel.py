"""Spreads work over threads or processes, and gives its results in order."""

import collections
import contextlib
import functools
import itertools
import multiprocessing
import os
import signal
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import BrokenExecutor, Future, ThreadPoolExecutor
from typing import TypeVar

import psutil
from joblib.externals import loky
from threadpoolctl import threadpool_limits

from bcn_keras.common.errors import UserError
from bcn_keras.common.hardware import cores

Item = TypeVar("Item")
Result = TypeVar("Result")

FILE_THREADS = 32  # They mostly wait, above all on a network's file system.
MAX_ITEMS_PER_TASK = 16
MIN_ITEMS_FOR_PROCESSES = 2000  # With fewer, to start them takes longer than it saves.
IDLE_PROCESS_SECONDS = 60
MAX_SECONDS_TO_GATHER = 0.5  # For `in_lists`, where results are to be shown or stored as they come.


def in_parallel(
    work: Callable[[Item], Result], items: Iterable[Item], threads: int = 0
) -> Iterator[Result]:
    """Yields `work(item)` for each item in order, computed by a thread for each core.

    Args:
        work: It gains from threads as far as it runs outside Python's global lock.
        items: Up to two for each thread are started before their results are needed.
        threads: The number of threads, if that is not to be the number of cores.
    """
    threads = threads or cores()
    with ThreadPoolExecutor(threads) as pool:
        yield from _in_order(lambda item: pool.submit(work, item), items, ahead=2 * threads)


def for_each_file(work: Callable[[Item], Result], files: Sequence[Item]) -> list[Result]:
    """Returns `work(file)` for each file, with many calls of the file system open at once."""
    if len(files) <= 1:
        return list(map(work, files))
    shares = in_lists(files, size=len(files) // FILE_THREADS + 1)
    with ThreadPoolExecutor(FILE_THREADS) as pool:
        results = pool.map(lambda share: list(map(work, share)), shares)
        return list(itertools.chain.from_iterable(results))


def in_processes(
    work: Callable[[list[Item]], list[Result]], items: Sequence[Item], job_size: int = 0
) -> Iterator[Result]:
    """Yields a result for each item in order, computed by a process for each core.

    So Python's global lock sets no limit to the speed. A small job gets threads instead.

    Args:
        work: Takes a few items, and returns their results. It must be something that pickles.
        items: The items.
        job_size: The number of items in the whole job, if these are only some of them.

    Raises:
        UserError: If a process is killed.
    """
    if not items:
        return
    items_per_task = min(len(items) // (4 * cores()) + 1, MAX_ITEMS_PER_TASK)
    tasks = in_lists(items, items_per_task)
    can_start_processes = cores() > 1 and not multiprocessing.current_process().daemon
    if not can_start_processes or max(job_size, len(items)) < MIN_ITEMS_FOR_PROCESSES:
        yield from itertools.chain.from_iterable(in_parallel(work, tasks))
        return
    submit = functools.partial(_process_pool().submit, _call_in_folder, os.getcwd(), work)
    try:
        yield from itertools.chain.from_iterable(_in_order(submit, tasks, ahead=4 * cores()))
    except BrokenExecutor:
        _process_pool.cache_clear()
        raise UserError(
            "A process that reads pictures has been killed, perhaps for lack of memory. Run the "
            "same command again. What has been computed is kept."
        ) from None


def in_lists(
    items: Iterable[Item], size: int, seconds: float | None = None
) -> Iterator[list[Item]]:
    """Yields the items in lists of `size`. The last may be shorter.

    With `seconds`, a list also ends once it has taken so long to fill, so that items which come
    slowly do not wait for each other.
    """
    taken: list[Item] = []
    began = time.monotonic()
    for item in items:
        taken.append(item)
        if len(taken) == size or (seconds and time.monotonic() - began > seconds):
            yield taken
            taken, began = [], time.monotonic()
    if taken:
        yield taken


def _in_order(
    submit: Callable[[Item], Future[Result]], items: Iterable[Item], ahead: int
) -> Iterator[Result]:
    """Submits the items, no more than `ahead` of them in advance, and yields their results."""
    started = collections.deque[Future[Result]]()
    try:
        for item in items:
            started.append(submit(item))
            if len(started) > ahead or (len(started) > 1 and started[0].done()):
                yield started.popleft().result()
        while started:
            yield started.popleft().result()
    finally:
        for future in started:
            future.cancel()


@functools.cache
def _process_pool() -> loky.ProcessPoolExecutor:
    """Returns the one pool of processes. Unlike Python's own, it runs no user's script again."""
    return loky.ProcessPoolExecutor(
        cores(),
        timeout=IDLE_PROCESS_SECONDS,
        initializer=_follow_parent,
        initargs=(os.getpid(),),
        env={"OPENBLAS_NUM_THREADS": "1"},
    )


def _follow_parent(parent: int) -> None:
    """Leaves Ctrl-C and SIGTERM to the parent, and ends this process when the parent has gone."""

    def watch() -> None:
        with contextlib.suppress(psutil.NoSuchProcess):
            process = psutil.Process(parent)
            while process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                time.sleep(1)
        os._exit(1)

    for stop_signal in (signal.SIGINT, signal.SIGTERM):
        signal.signal(stop_signal, signal.SIG_IGN)
    threading.Thread(target=watch, daemon=True).start()


def _call_in_folder(folder: str, work: Callable[[Item], Result], item: Item) -> Result:
    """Calls `work` in the caller's working directory, which may change while a pool lasts."""
    os.chdir(folder)
    return work(item)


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
