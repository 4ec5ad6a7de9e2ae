"""Measures a stage's speed, and how much of its time the device waits for its input."""

import contextlib
import time
from collections.abc import Iterator

from tqdm import tqdm

from bcn_keras.common.console import log
from bcn_keras.training.tuning.step import Stage

MAX_WAITING_SHARE = 0.1
MIN_SECONDS_WAITED = 3  # In all, before that share is worth a warning.


class InputMeter:
    """A stopwatch for the steps since its last `restart`. It warns once of a slow input."""

    def __init__(self, stage: Stage) -> None:
        self._stage = stage
        self._may_warn = stage.pipeline.decodes  # A stage on cached features takes moments anyway.
        self._began = time.perf_counter()
        self._steps = 0
        self._waited = 0.0
        self._waited_in_all = 0.0

    def restart(self) -> None:
        """Forgets the steps so far."""
        self._began = time.perf_counter()
        self._steps = 0
        self._waited = 0.0

    def count_step(self) -> None:
        """Notes that one more step has been taken."""
        self._steps += 1

    @contextlib.contextmanager
    def waiting(self) -> Iterator[None]:
        """Counts the block's time as a wait for input."""
        began = time.perf_counter()
        yield
        seconds = time.perf_counter() - began
        self._waited += seconds
        self._waited_in_all += seconds

    def figures(self) -> dict[str, float]:
        """Returns the pictures a second and the share of time spent waiting, after any step."""
        if not self._steps:
            return {}
        seconds = time.perf_counter() - self._began
        return {
            "pictures_per_second": self._steps * self._stage.spec.batch_size / seconds,
            "input_wait_share": self._waited / seconds,
        }

    def warn_if_starved(self) -> None:
        """Tells the user how to speed the input up, if the device waits for it too long."""
        share = self.figures().get("input_wait_share", 0.0)
        if (
            self._may_warn
            and share > MAX_WAITING_SHARE
            and self._waited_in_all > MIN_SECONDS_WAITED
        ):
            self._may_warn = False
            mends = "more cores or a faster disk"
            if not self._stage.spec.augmenting.shrink_to:
                mends += ", or in a new --workdir train on smaller copies, as with --shrink_to=384"
            with tqdm.external_write_mode():
                log.warning(
                    "Training waits for its input %.0f%% of the time. Give it %s.",
                    100 * share,
                    mends,
                )
