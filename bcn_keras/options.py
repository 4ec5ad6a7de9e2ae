"""Settings as frozen dataclasses. Each field is a flag, with its help and its allowed values."""

import dataclasses
import difflib
import math
import numbers
import os
import types
import typing
from collections.abc import Collection
from typing import Any, Literal, TypeVar

from bcn_keras.errors import UserError

T = TypeVar("T")


def option(default: T, help: str, low: float | None = None, high: float | None = None) -> T:
    """A field. A default of `None` means that the help says what happens without a value."""
    return dataclasses.field(default=default, metadata={"help": help, "low": low, "high": high})


def value_type(field: dataclasses.Field) -> Any:
    """The field's type, less `None`."""
    if typing.get_origin(field.type) in (typing.Union, types.UnionType):
        return typing.get_args(field.type)[0]
    return field.type


def choices(field: dataclasses.Field) -> tuple[str, ...]:
    kind = value_type(field)
    return typing.get_args(kind) if typing.get_origin(kind) is Literal else ()


def as_flags(values: dict[str, Any]) -> list[str]:
    """As a command line would give them. An unset value has no flag."""
    return [
        f"--{name}={str(value).lower() if isinstance(value, bool) else value}"
        for name, value in values.items()
        if value is not None
    ]


def whole_numbers(flag: str, text: str) -> list[int]:
    try:
        return [int(part) for part in text.split(",")]
    except ValueError:
        raise UserError(f"--{flag}={text} must be whole numbers with commas between.") from None


def unknown_name(flag: str, value: object, known: Collection[str], more: str = "") -> UserError:
    close = difflib.get_close_matches(str(value).lower(), known, n=1)
    hint = f" Did you mean {close[0]}?" if close else ""
    return UserError(f"--{flag}={value} is not known.{hint} Choose from: {', '.join(known)}{more}.")


def _typed(field: dataclasses.Field, value: Any) -> Any:
    kind = str if choices(field) else value_type(field)
    if kind is str and isinstance(value, list | tuple):
        return ",".join(map(str, value))
    accepted: Any = {str: (str, os.PathLike, int), int: numbers.Integral, float: numbers.Real}
    if not isinstance(value, accepted.get(kind, kind)):
        raise UserError(f"`{field.name}` must be of type {kind.__name__}, not {value!r}.")
    return kind(value)


@dataclasses.dataclass(frozen=True)
class Options:
    """A group of settings that checks each value against its field."""

    MOST_USED: typing.ClassVar[tuple[str, ...]] = ()  # The flags that --help leads with.

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            if value is None or not field.metadata:
                continue
            if choices(field) and value not in choices(field):
                raise unknown_name(field.name, value, choices(field))
            low, high = field.metadata["low"], field.metadata["high"]
            if low is not None and not (math.isfinite(value) and low <= value <= (high or value)):
                bounds = f"from {low:g} to {high:g}" if high else f"{low:g} or more"
                raise UserError(f"--{field.name}={value} is out of range: it must be {bounds}.")

    def values(self) -> dict[str, Any]:
        """Every flag of this group and of the groups inside it."""
        flat = {}
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            flat.update(value.values() if isinstance(value, Options) else {field.name: value})
        return flat

    @classmethod
    def groups(cls) -> dict[str, type["Options"]]:
        """The groups inside this one, by field name."""
        kinds = {field.name: field.type for field in dataclasses.fields(cls) if not field.metadata}
        return typing.cast(dict[str, type[Options]], kinds)

    @classmethod
    def flags(cls) -> list[dataclasses.Field]:
        own = [field for field in dataclasses.fields(cls) if field.metadata]
        return own + [field for group in cls.groups().values() for field in group.flags()]

    @classmethod
    def from_values(cls, values: dict[str, Any]) -> typing.Self:
        """Builds this group from flat values. Those that belong to other groups are left."""
        own = {
            f.name: values[f.name]
            for f in dataclasses.fields(cls)
            if f.metadata and f.name in values
        }
        return cls(
            **own, **{name: group.from_values(values) for name, group in cls.groups().items()}
        )

    @classmethod
    def from_keywords(cls, keywords: dict[str, Any]) -> typing.Self:
        return cls.from_values(cls.given(keywords))

    @classmethod
    def given(cls, keywords: dict[str, Any]) -> dict[str, Any]:
        """A Python caller's keywords as the flags' parser would give them. `None` is not given."""
        fields = {field.name: field for field in cls.flags()}
        for name in keywords.keys() - fields.keys():
            close = difflib.get_close_matches(name, fields, n=1, cutoff=0)
            raise UserError(f"`{name}` is not a keyword here. Did you mean `{close[0]}`?")
        return {k: _typed(fields[k], value) for k, value in keywords.items() if value is not None}

    def updated(self, **values: Any) -> typing.Self:
        current = self.values()
        if unknown := values.keys() - current.keys():
            raise TypeError(f"Unknown settings: {', '.join(sorted(unknown))}")
        return self.from_values(current | values)
