"""Batching of the pictures of concurrent requests, for one worker."""

import asyncio
from collections.abc import Callable, Sequence
from typing import Generic, TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")


class Batcher(Generic[Item, Result]):
    """Gathers the items of concurrent callers into batches, and works on one batch at a time.

    A batch holds what came during the last one, so a lone request need not wait.

    Args:
        work: Returns a result for each item of a batch. It runs in a thread.
        size: The most items in a batch.
    """

    def __init__(self, work: Callable[[list[Item]], Sequence[Result]], size: int) -> None:
        self.work = work
        self.size = size
        self._waiting: list[tuple[Item, asyncio.Future[Result]]] = []
        self._worker: asyncio.Task[None] | None = None

    async def __call__(self, items: Sequence[Item]) -> list[Result]:
        """Queues the items, and returns their results in order."""
        futures = [asyncio.get_running_loop().create_future() for _ in items]
        self._waiting += zip(items, futures, strict=True)
        if not self._worker or self._worker.done():
            self._worker = asyncio.create_task(self._drain_queue())
        return await asyncio.gather(*futures)

    async def _drain_queue(self) -> None:
        """Works on batches until none is waiting. It skips the futures that were cancelled."""
        while self._waiting:
            batch, self._waiting = self._waiting[: self.size], self._waiting[self.size :]
            try:
                results = await asyncio.to_thread(self.work, [item for item, _ in batch])
            except Exception as error:  # Each request of the batch reports it.
                for _, future in batch:
                    if not future.done():
                        future.set_exception(error)
            else:
                for (_, future), result in zip(batch, results, strict=True):
                    if not future.done():
                        future.set_result(result)
