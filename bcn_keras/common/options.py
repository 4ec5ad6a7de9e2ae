"""Typed options. Each field of an `Options` class is a flag, or a part with flags of its own.

A part may be absent, or be one of several kinds, so a tree of options holds exactly the flags that
something reads. Any other flag is idle, and the types tell what it would need.
"""

import dataclasses
import difflib
import functools
import math
import numbers
import os
import types
import typing
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from typing import Any, ClassVar, Literal, NamedTuple, Self, TypeVar

from bcn_keras.common.errors import UserError

T = TypeVar("T")

Flags = dict[str, Any]

# The types that a Python caller may give for a flag of each type.
CONVERTIBLE_TYPES: dict[type, Any] = {
    str: (str, os.PathLike, int),
    int: numbers.Integral,
    float: numbers.Real,
}


class Flag(NamedTuple):
    """An option, as a command line and `--help` need to know it.

    Attributes:
        kind: The type of its value.
        title: The heading that it stands under in `--help`.
        choices: The values that it may take. It is empty if there is no such list.
        low: Its least value.
        high: Its greatest value, which is checked only if there is a `low` too.
    """

    name: str
    kind: type
    default: Any
    title: str
    help: str
    choices: tuple[str, ...] = ()
    low: float | None = None
    high: float | None = None

    def checked(self, value: Any) -> Any:
        """Returns `value` as the flag's own type, or raises `UserError` if it does not fit."""
        if self.kind is str and isinstance(value, list | tuple):
            value = ",".join(map(str, value))
        if not isinstance(value, CONVERTIBLE_TYPES.get(self.kind, self.kind)):
            raise UserError(f"`{self.name}` must be of type {self.kind.__name__}, not {value!r}.")
        value = self.kind(value)
        if self.choices and value not in self.choices:
            raise unknown_name(self.name, value, self.choices)
        self._check_range(value)
        return value

    def _check_range(self, value: float) -> None:
        if self.low is None:
            return
        if not (math.isfinite(value) and self.low <= value <= (self.high or math.inf)):
            bounds = f"from {self.low:g} to {self.high:g}" if self.high else f"{self.low:g} or more"
            raise UserError(f"--{self.name}={value} is out of range: it must be {bounds}.")


def option(default: T, help: str, low: float | None = None, high: float | None = None) -> T:
    """Declares a field that is a flag, with its help and any range from `low` to `high`.

    A default of `None` means that the help says what happens without a value.
    """
    return dataclasses.field(default=default, metadata={"help": help, "low": low, "high": high})


def part(kind: type["Options"]) -> Any:
    """Declares a field that holds more options. It is `None` where their `SWITCH` is off."""
    return dataclasses.field(default_factory=lambda: _part(kind, {}), metadata={"part": kind})


def choice(kinds: Mapping[str, Any], default: str, help: str, flag: str = "") -> Any:
    """Declares a field whose flag picks one of several classes of options.

    Args:
        kinds: The class for each value of the flag, or `None` for a value that picks none.
        default: The flag's default value.
        help: The flag's help.
        flag: The flag's name, if that is not the field's.
    """
    metadata = {"kinds": kinds, "default": default, "help": help, "flag": flag}
    return dataclasses.field(default_factory=kinds[default] or type(None), metadata=metadata)


@typing.dataclass_transform(frozen_default=True)
class Options:
    """The base of frozen dataclasses whose fields are `option`s, `part`s and `choice`s.

    Attributes:
        TITLE: The heading of its flags in `--help`. Without one they stand under their owner's.
        SWITCH: The flag that turns it on, where it is an optional part.
        MOST_USED: The flags that `--help` leads with.
    """

    TITLE: ClassVar[str] = ""
    SWITCH: ClassVar[str] = ""
    MOST_USED: ClassVar[tuple[str, ...]] = ()

    def __init_subclass__(cls) -> None:
        dataclasses.dataclass(frozen=True)(cls)

    @classmethod
    @functools.cache
    def flags(cls, title: str = "") -> dict[str, Flag]:
        """Returns every flag that it or any of its parts could take, by name.

        `title` is its owner's, which it takes if it has no `TITLE`.
        """
        title = cls.TITLE or title
        flags = {}
        parts: list[type[Options]] = []
        for name, field in _fields(cls):
            metadata = field.metadata
            if "part" in metadata:
                parts.append(metadata["part"])
            elif "kinds" in metadata:
                flags[name] = Flag(
                    name=name,
                    kind=str,
                    default=metadata["default"],
                    title=title,
                    help=metadata["help"],
                    choices=tuple(metadata["kinds"]),
                )
                parts += filter(None, metadata["kinds"].values())
            else:
                kind, choices = _value_type(field.type)
                flags[name] = Flag(name, kind, field.default, title, choices=choices, **metadata)
        for part_class in parts:
            for name, flag in part_class.flags(title).items():
                flags.setdefault(name, flag)
        return flags

    @classmethod
    def given(cls, keywords: Flags) -> Flags:
        """Checks and returns a user's flags or keywords. `None` counts as not given.

        Raises:
            UserError: If a name is unknown, or a value does not fit.
        """
        flags = cls.flags()
        unknown = keywords.keys() - flags.keys()
        if unknown:
            name = next(iter(unknown))
            close = difflib.get_close_matches(name, flags, n=1, cutoff=0)
            raise UserError(f"`{name}` is not a keyword here. Did you mean `{close[0]}`?")
        return {
            name: flags[name].checked(value)
            for name, value in keywords.items()
            if value is not None
        }

    @classmethod
    def from_keywords(cls, keywords: Flags) -> Self:
        """Checks a user's keywords, and builds the tree from them."""
        return cls.of(cls.given(keywords))

    @classmethod
    def of(cls, values: Mapping[str, Any]) -> Self:
        """Builds the tree from flat values. Each part takes its own, and leaves the others."""
        arguments = {}
        for name, field in _fields(cls):
            metadata = field.metadata
            if "part" in metadata:
                arguments[field.name] = _part(metadata["part"], values)
            elif "kinds" in metadata:
                chosen = metadata["kinds"][values.get(name, metadata["default"])]
                arguments[field.name] = None if chosen is None else chosen.of(values)
            elif name in values:
                arguments[field.name] = values[name]
        return cls(**arguments)

    def values(self) -> Flags:
        """Returns the flat values of the flags that it reads, from which `of` builds it again."""
        flat: Flags = {}
        for name, field in _fields(type(self)):
            value = getattr(self, field.name)
            metadata = field.metadata
            if "kinds" in metadata:
                flat[name] = _name_of_choice(metadata["kinds"], value)
            elif "part" not in metadata:
                flat[name] = value
            elif value is None:
                switch = metadata["part"].flags()[metadata["part"].SWITCH]
                flat[switch.name] = switch.kind(0)  # Off is `False` or zero.
            if isinstance(value, Options):
                flat |= value.values()
        unread = self.unread()
        return {name: value for name, value in flat.items() if name not in unread}

    def unread(self) -> dict[str, str]:
        """Maps each flag that plays no part under the others' values to what it would need.

        A subclass overrides this where the types alone do not tell.
        """
        return {}

    def needs(self) -> dict[str, str]:
        """Maps each flag that some part has not taken to what the nearest such part would need."""
        switches_by_flag = defaultdict(list)
        needs_of_parts: dict[str, str] = {}
        for name, field in _fields(type(self)):
            value = getattr(self, field.name)
            for switch, part_class in _absent_parts(name, field, value).items():
                for flag in part_class.flags():
                    switches_by_flag[flag].append(switch)
            if isinstance(value, Options):
                needs_of_parts |= value.needs()
        needs = {flag: " or ".join(switches) for flag, switches in switches_by_flag.items()}
        return needs | self.unread() | needs_of_parts


def _fields(kind: Any) -> Iterator[tuple[str, dataclasses.Field]]:
    """Yields (flag name, field) for each field of a class that flags fill."""
    for field in dataclasses.fields(kind):
        if field.metadata:
            yield field.metadata.get("flag") or field.name, field


def _name_of_choice(kinds: Mapping[str, Any], value: Options | None) -> str:
    """Returns the value of a `choice`'s flag that picks the class of `value`."""
    chosen = None if value is None else type(value)
    return next(name for name, kind in kinds.items() if kind is chosen)


def _absent_parts(name: str, field: dataclasses.Field, value: Any) -> dict[str, type[Options]]:
    """Returns the parts that a field could hold but does not, by the flag that would bring each."""
    if "part" in field.metadata and value is None:
        part_class = field.metadata["part"]
        return {f"--{part_class.SWITCH}": part_class}
    return {
        f"--{name}={key}": kind
        for key, kind in field.metadata.get("kinds", {}).items()
        if kind and kind is not type(value)
    }


def _part(kind: type[Options], values: Mapping[str, Any]) -> Options | None:
    """Builds a part from flat values, or returns `None` if they leave its switch off."""
    is_on = not kind.SWITCH or values.get(kind.SWITCH, getattr(kind, kind.SWITCH))
    return kind.of(values) if is_on else None


def _value_type(annotation: Any) -> tuple[type, tuple[str, ...]]:
    """Returns an annotation's type less `None`, and its choices if it is a `Literal`."""
    if typing.get_origin(annotation) in (typing.Union, types.UnionType):
        annotation = typing.get_args(annotation)[0]
    if typing.get_origin(annotation) is Literal:
        return str, typing.get_args(annotation)
    return annotation, ()


def as_flags(values: dict[str, Any]) -> list[str]:
    """Writes values as a command line would give them. An unset value has no flag."""
    return [
        f"--{name}={str(value).lower() if isinstance(value, bool) else value}"
        for name, value in values.items()
        if value is not None
    ]


def whole_numbers(flag: str, text: str) -> list[int]:
    """Parses a flag's list of whole numbers, such as "20,100", or raises `UserError`."""
    try:
        return [int(part) for part in text.split(",")]
    except ValueError:
        raise UserError(f"--{flag}={text} must be whole numbers with commas between.") from None


def unknown_name(flag: str, value: object, known: Collection[str], more: str = "") -> UserError:
    """Returns the error for a flag's value that is not `known`. `more` follows the choices."""
    close = difflib.get_close_matches(str(value).lower(), known, n=1)
    hint = f" Did you mean {close[0]}?" if close else ""
    return UserError(f"--{flag}={value} is not known.{hint} Choose from: {', '.join(known)}{more}.")
