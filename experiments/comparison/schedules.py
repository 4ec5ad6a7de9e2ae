"""Chooses a variant's learning rate and epochs on the validation split."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Self

from bcn_keras.common.console import log
from bcn_keras.common.errors import UserError
from bcn_keras.common.options import Flags
from bcn_keras.training.recipe.resolving import resolve_recipe
from experiments.comparison.runs import Runs

RATE_FACTOR = 3
MAX_RATE_STEPS = 6
MAX_DOUBLINGS = 4
# The share of the validation error that another rate must gain, and that twice the epochs must.
MIN_RATE_GAIN = 0.01
MIN_EPOCHS_GAIN = 0.03


@dataclasses.dataclass(frozen=True)
class Schedule:
    """A stage's learning rate and epochs, with the names of the flags that set them.

    Attributes:
        has_converged: Whether twice the epochs were tried, and gained too little.
    """

    rate_flag: str
    rate: float
    epochs_flag: str
    epochs: int
    has_converged: bool = dataclasses.field(default=False, compare=False)

    @property
    def flags(self) -> Flags:
        """The flags of `train` that give a job this schedule."""
        return {self.rate_flag: self.rate, self.epochs_flag: self.epochs}

    def scaled(self, rate_steps: int = 0, doublings: int = 0) -> Self:
        """Returns the schedule with its rate and its epochs multiplied.

        Args:
            rate_steps: The power of `RATE_FACTOR` for the rate, which is rounded to two digits.
            doublings: The power of two for the epochs.
        """
        rate = float(f"{self.rate * RATE_FACTOR**rate_steps:.2g}")
        return dataclasses.replace(self, rate=rate, epochs=self.epochs * 2**doublings)


def tune_schedules(given: Flags, runs: Runs) -> list[Schedule]:
    """Returns the best schedule for each of the head stage and the backbone's that a variant has.

    The head's is chosen first, as if that stage were the only one.
    """
    recipe = resolve_recipe(runs.request(given))
    schedules = []
    head_flags: Flags = {}

    head = recipe.head_stage
    if head:
        rate = head.head_learning_rate or head.learning_rate
        start = Schedule("head_learning_rate", rate, head.EPOCHS, head.num_epochs)
        head_schedule = _tune(start, given | {"epochs": 0, "adapter_rank": 0}, runs)
        schedules.append(head_schedule)
        head_flags = head_schedule.flags

    backbone = recipe.adapters or recipe.full_stage
    if backbone:
        start = Schedule(
            "learning_rate", backbone.learning_rate, backbone.EPOCHS, backbone.num_epochs
        )
        schedules.append(_tune(start, given | head_flags | {"seed": recipe.seed}, runs))
    return schedules


def _tune(start: Schedule, given: Flags, runs: Runs) -> Schedule:
    """Chooses a stage's rate and then its epochs, in a job with the other flags as `given`."""

    @functools.cache
    def error_of(schedule: Schedule) -> float:
        error = runs.validation_error(given | schedule.flags)
        log.info("Rate %g, %d epochs: error %.4f", schedule.rate, schedule.epochs, error)
        return error

    return best_epochs(best_rate(start, error_of), error_of)


def best_rate(start: Schedule, error_of: Callable[[Schedule], float]) -> Schedule:
    """Walks from `start` to a rate that neither of its neighbours beats.

    Raises:
        UserError: If the error is infinite at every rate on the way.
    """

    def error_at(steps: int) -> float:
        return error_of(start.scaled(steps))

    direction = 1 if _gains(error_at(1), error_at(0), MIN_RATE_GAIN) else -1

    def is_worth_leaving(steps: int) -> bool:
        if math.isinf(error_at(steps)):
            return True
        return _gains(error_at(steps + direction), error_at(steps), MIN_RATE_GAIN)

    steps = 0
    while abs(steps) < MAX_RATE_STEPS and is_worth_leaving(steps):
        steps += direction
    if math.isinf(error_at(steps)):
        raise UserError(f"It diverges at every rate down to {start.scaled(steps).rate:g}.")
    return start.scaled(steps)


def best_epochs(schedule: Schedule, error_of: Callable[[Schedule], float]) -> Schedule:
    """Doubles the epochs for as long as that gains, up to `MAX_DOUBLINGS` times."""
    for _ in range(MAX_DOUBLINGS):
        longer = schedule.scaled(doublings=1)
        if not _gains(error_of(longer), error_of(schedule), MIN_EPOCHS_GAIN):
            return dataclasses.replace(schedule, has_converged=True)
        schedule = longer
    return schedule


def _gains(error: float, before: float, share: float) -> bool:
    """Returns whether `error` is lower than the error `before` by more than this share of that."""
    return error < (1 - share) * before
