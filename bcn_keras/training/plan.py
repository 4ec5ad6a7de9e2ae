"""A job's flags while a recipe completes them."""

import dataclasses
from typing import Any

from bcn_keras.training.settings import TrainSettings


@dataclasses.dataclass(frozen=True)
class Plan:
    """The flags that the user gave, and those that the recipe has filled in so far."""

    given: dict[str, Any]
    filled: dict[str, Any] = dataclasses.field(default_factory=dict)

    @property
    def settings(self) -> TrainSettings:
        return self.trying({})

    @property
    def is_automatic(self) -> bool:
        return self.settings.recipe != "none"

    def fill(self, **values: Any) -> "Plan":
        """What is set already stays."""
        taken = self.given.keys() | self.filled.keys()
        return Plan(self.given, self.filled | {k: v for k, v in values.items() if k not in taken})

    def trying(self, values: dict[str, Any]) -> TrainSettings:
        """The settings with `values` in place of the recipe's, but never of the user's."""
        return TrainSettings.from_values(self.filled | values | self.given)
