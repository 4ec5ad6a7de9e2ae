"""What a reader asks where it would have to guess."""

import shlex
from collections.abc import Collection, Mapping

from bcn_keras.common.console import some
from bcn_keras.common.errors import UserError

Choices = Mapping[str, Collection[str]]  # The flags that pick each reading, and its classes.


class QuestionError(UserError):
    """Several readings fit the data, or no likely one does."""

    def __init__(self, problem: str, choices: Choices) -> None:
        super().__init__(f"{problem} If one of these is right, add its flag:{listed(choices)}")
        self.problem, self.choices = problem, choices


def listed(choices: Choices) -> str:
    return "".join(f"\n  {flags}   gives {some(sorted(own))}" for flags, own in choices.items())


def flag(name: str, value: object) -> str:
    """Ready to be pasted into a shell."""
    return f"--{name}={shlex.quote(str(value))}"


def values_in(flags: str) -> dict[str, str]:
    """Those of one choice, by their flags' names."""
    return dict(word.removeprefix("--").split("=", 1) for word in shlex.split(flags))
