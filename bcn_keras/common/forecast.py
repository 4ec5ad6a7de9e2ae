"""Measures the pace of a piece of work, and tells the user how long the rest should take."""

import time
from collections.abc import Iterable, Iterator

from bcn_keras.common.console import duration_in_words, interject
from bcn_keras.common.parallel import Item

SECONDS_PER_MEASUREMENT = 10
LONG_WAIT_SECONDS = 120  # A shorter wait is not announced unasked.


class Pace:
    """The time that each item of some work takes, such as a picture or a training step.

    Args:
        warm_up: How many of the first items are not timed, since they wait for a model to load.

    Attributes:
        done: How many items are done, with those of the warm-up.
    """

    def __init__(self, warm_up: int = 1) -> None:
        self._warm_up = warm_up
        self.done = 0
        self._began = 0.0
        self._latest = 0.0

    def tick(self) -> None:
        """Notes that one more item is done."""
        self.done += 1
        self._latest = time.perf_counter()
        if self.done <= self._warm_up:
            self._began = self._latest

    def timing(self, items: Iterable[Item]) -> Iterator[Item]:
        """Yields the `items`, and ticks as each arrives."""
        for item in items:
            self.tick()
            yield item

    @property
    def seconds_timed(self) -> float:
        """The time from the end of the warm-up to the latest item."""
        return self._latest - self._began

    @property
    def seconds_per_item(self) -> float:
        """The mean time of the items after the warm-up, or zero if there were none."""
        return self.seconds_timed / max(self.done - self._warm_up, 1)


class Forecast:
    """Watches running work, and announces its remaining time once if that is long.

    The pace is measured again and again until then, since cached items may come first.

    Attributes:
        remaining: How many items are still to do.
    """

    def __init__(self, work: str, items: int) -> None:
        self.remaining = items
        self._work = work
        self._pace = Pace()
        self._has_spoken = False

    def tick(self) -> float | None:
        """Notes that one more item is done. Returns the seconds left if it has just said them."""
        self.remaining -= 1
        self._pace.tick()
        if self._has_spoken or self._pace.seconds_timed < SECONDS_PER_MEASUREMENT:
            return None
        seconds = self.remaining * self._pace.seconds_per_item
        if seconds < LONG_WAIT_SECONDS:
            self._pace = Pace()
            self._pace.tick()
            return None
        self._has_spoken = True
        announce_time(self._work, seconds)
        return seconds


def announce_time(work: str, seconds: float) -> None:
    """Tells the user how long some `work` should take."""
    interject("%s should take %s.", work, duration_in_words(seconds))
