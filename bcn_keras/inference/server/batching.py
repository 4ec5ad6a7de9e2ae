"""Gathers the pictures of concurrent requests, for one worker."""

import asyncio
from collections.abc import Callable, Sequence
from typing import Generic, TypeVar

from bcn_keras.dataset.pictures import Picture

Result = TypeVar("Result")


class BusyError(Exception):
    """The queue has no room for a request."""


class Batcher(Generic[Result]):
    """Each batch is what came during the one before, so a lone request waits for nothing."""

    def __init__(self, work: Callable[[list[Picture]], Sequence[Result]], limit: int) -> None:
        self.work, self.limit = work, limit
        self._waiting: list[tuple[Picture, asyncio.Future[Result]]] = []
        self._unanswered = 0
        self._worker: asyncio.Task[None] | None = None

    async def __call__(self, pictures: Sequence[Picture]) -> list[Result]:
        if self._unanswered + len(pictures) > self.limit:
            raise BusyError
        results = [asyncio.get_running_loop().create_future() for _ in pictures]
        self._waiting += zip(pictures, results, strict=True)
        self._unanswered += len(pictures)
        if not self._worker or self._worker.done():
            self._worker = asyncio.create_task(self._work_off())
        return await asyncio.gather(*results)

    async def _work_off(self) -> None:
        while self._waiting:
            batch, self._waiting = self._waiting, []
            try:
                results = await asyncio.to_thread(self.work, [picture for picture, _ in batch])
            except Exception as error:  # Each request of the batch reports it.
                for _, future in batch:
                    if not future.done():
                        future.set_exception(error)
            else:
                for (_, future), result in zip(batch, results, strict=True):
                    if not future.done():
                        future.set_result(result)
            self._unanswered -= len(batch)
