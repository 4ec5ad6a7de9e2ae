"""Gathers the pictures of concurrent requests, for one worker."""

import asyncio
from collections.abc import Callable, Sequence
from typing import Generic, TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")


class Batcher(Generic[Item, Result]):
    """Each batch is up to `size` of what came during the last, so a lone request need not wait."""

    def __init__(self, work: Callable[[list[Item]], Sequence[Result]], size: int) -> None:
        self.work, self.size = work, size
        self._waiting: list[tuple[Item, asyncio.Future[Result]]] = []
        self._worker: asyncio.Task[None] | None = None

    async def __call__(self, items: Sequence[Item]) -> list[Result]:
        results = [asyncio.get_running_loop().create_future() for _ in items]
        self._waiting += zip(items, results, strict=True)
        if not self._worker or self._worker.done():
            self._worker = asyncio.create_task(self._work_off())
        return await asyncio.gather(*results)

    async def _work_off(self) -> None:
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
