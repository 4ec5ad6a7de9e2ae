"""The questions that a reader asks the user where it would otherwise have to guess."""

import dataclasses
from collections.abc import Collection, Mapping

from bcn_keras.common.console import some
from bcn_keras.common.errors import UserError
from bcn_keras.common.shell import quoted, split_words
from bcn_keras.readers.options import DataOptions

# For each way to read the data: the flags that select it, and the classes that it gives.
Choices = Mapping[str, Collection[str]]


class QuestionError(UserError):
    """An error that offers flags to choose from: several readings fit, or no likely one does.

    Attributes:
        problem: The message without the list of choices.
        choices: The readings on offer.
    """

    def __init__(self, problem: str, choices: Choices) -> None:
        offer = format_choices(choices)
        super().__init__(f"{problem} If one of these is right, add its flag:{offer}")
        self.problem = problem
        self.choices = choices


def format_choices(choices: Choices) -> str:
    """Returns an indented line for each choice, with a line break before each."""
    return "".join(
        f"\n  {flags}   gives {some(sorted(classes))}" for flags, classes in choices.items()
    )


def format_flag(name: str, value: object) -> str:
    """Returns `--name=value`, quoted so that it can be pasted into a shell."""
    return f"--{name}={quoted(str(value))}"


def parse_flags(flags: str) -> dict[str, str]:
    """Returns the values in one choice's flags, by the flags' names."""
    return dict(word.removeprefix("--").split("=", 1) for word in split_words(flags))


def with_choice(options: DataOptions, choice: str) -> DataOptions:
    """Returns `options` with the flags of one answer to a question."""
    known = DataOptions.flags()
    values = {name: known[name].kind(text) for name, text in parse_flags(choice).items()}
    return dataclasses.replace(options, **values)
