"""A variant's rate and epochs, chosen on the validation split."""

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

RATE_FACTOR, MOST_RATE_STEPS = 3, 6
MOST_DOUBLINGS = 4
# The share of the validation error that another rate must gain, and that twice the epochs must.
RATE_GAIN, EPOCHS_GAIN = 0.01, 0.03


@dataclasses.dataclass(frozen=True)
class Schedule:
    """One stage's."""

    rate_flag: str
    rate: float
    epochs_flag: str
    epochs: int
    has_converged: bool = dataclasses.field(default=False, compare=False)

    @property
    def flags(self) -> Flags:
        return {self.rate_flag: self.rate, self.epochs_flag: self.epochs}

    def scaled(self, rate_steps: int = 0, doublings: int = 0) -> Self:
        rate = float(f"{self.rate * RATE_FACTOR**rate_steps:.2g}")
        return dataclasses.replace(self, rate=rate, epochs=self.epochs * 2**doublings)


def tuned_schedules(given: Flags, runs: Runs) -> list[Schedule]:
    """The head stage's, chosen as if it were the only one, and then the backbone's."""
    recipe, schedules = resolve_recipe(runs.request(given)), []

    def tuned(start: Schedule, others: Flags) -> Schedule:
        @functools.cache
        def error_of(schedule: Schedule) -> float:
            error = runs.validation_error(given | others | schedule.flags)
            log.info("Rate %g, %d epochs: error %.4f", schedule.rate, schedule.epochs, error)
            return error

        return converged(best_rate(start, error_of), error_of)

    if head := recipe.head_stage:
        rate = head.head_learning_rate or head.learning_rate
        start = Schedule("head_learning_rate", rate, head.EPOCHS, head.num_epochs)
        schedules.append(tuned(start, {"epochs": 0, "adapter_rank": 0}))
    if stage := recipe.adapters or recipe.full_stage:
        start = Schedule("learning_rate", stage.learning_rate, stage.EPOCHS, stage.num_epochs)
        head_flags = schedules[0].flags if schedules else {}
        schedules.append(tuned(start, head_flags | {"seed": recipe.seed}))
    return schedules


def best_rate(start: Schedule, error_of: Callable[[Schedule], float]) -> Schedule:
    """Walks from `start` to a rate that neither of its neighbours beats."""

    def error_at(steps: int) -> float:
        return error_of(start.scaled(steps))

    steps, way = 0, 1 if _gains(error_at(1), error_at(0)) else -1
    while abs(steps) < MOST_RATE_STEPS and (
        math.isinf(error_at(steps)) or _gains(error_at(steps + way), error_at(steps))
    ):
        steps += way
    if math.isinf(error_at(steps)):
        raise UserError(f"It diverges at every rate down to {start.scaled(steps).rate:g}.")
    return start.scaled(steps)


def converged(schedule: Schedule, error_of: Callable[[Schedule], float]) -> Schedule:
    """Doubles the epochs for as long as that gains."""
    for _ in range(MOST_DOUBLINGS):
        longer = schedule.scaled(doublings=1)
        if not _gains(error_of(longer), error_of(schedule), EPOCHS_GAIN):
            return dataclasses.replace(schedule, has_converged=True)
        schedule = longer
    return schedule


def _gains(error: float, before: float, share: float = RATE_GAIN) -> bool:
    return error < (1 - share) * before
