"""Checks and serialisation of the arguments that layers and losses take."""

import inspect
from collections.abc import Collection
from typing import Any

import keras

register = keras.saving.register_keras_serializable(package="bcn_keras")


def require(holds: bool, name: str, expected: str, received: Any) -> None:
    """Raises a `ValueError` that says what the argument `name` must be, unless `holds`."""
    if not holds:
        raise ValueError(f"`{name}` must be {expected}. Received: {name}={received!r}")


def require_choice(name: str, received: Any, choices: Collection[str]) -> None:
    """Raises a `ValueError` unless the argument `name` is one of `choices`."""
    require(received in choices, name, f"one of {', '.join(map(repr, choices))}", received)


def require_positive(**arguments: float) -> None:
    """Raises a `ValueError` unless every argument is above zero."""
    for name, received in arguments.items():
        require(received > 0, name, "positive", received)


def require_non_negative(**arguments: float) -> None:
    """Raises a `ValueError` unless every argument is zero or more."""
    for name, received in arguments.items():
        require(received >= 0, name, "zero or more", received)


def named_arguments(instance: object) -> dict[str, Any]:
    """Returns the constructor's arguments, read back from the attributes of the same names."""
    parameters = inspect.signature(type(instance)).parameters.values()
    return {p.name: getattr(instance, p.name) for p in parameters if p.kind != p.VAR_KEYWORD}
