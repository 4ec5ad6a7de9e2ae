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


class Flag(NamedTuple):
    """What a command line and `--help` need to know of an option."""

    name: str
    kind: type
    default: Any
    title: str
    help: str
    choices: tuple[str, ...] = ()
    low: float | None = None
    high: float | None = None

    def checked(self, value: Any) -> Any:
        """`value` as the flag's own type. One that does not fit raises `UserError`."""
        if self.kind is str and isinstance(value, list | tuple):
            value = ",".join(map(str, value))
        accepted: Any = {str: (str, os.PathLike, int), int: numbers.Integral, float: numbers.Real}
        if not isinstance(value, accepted.get(self.kind, self.kind)):
            raise UserError(f"`{self.name}` must be of type {self.kind.__name__}, not {value!r}.")
        value, low, high = self.kind(value), self.low, self.high
        if self.choices and value not in self.choices:
            raise unknown_name(self.name, value, self.choices)
        if low is not None and not (math.isfinite(value) and low <= value <= (high or value)):
            bounds = f"from {low:g} to {high:g}" if high else f"{low:g} or more"
            raise UserError(f"--{self.name}={value} is out of range: it must be {bounds}.")
        return value


def option(default: T, help: str, low: float | None = None, high: float | None = None) -> T:
    """A flag. A default of `None` means that the help says what happens without a value."""
    return dataclasses.field(default=default, metadata={"help": help, "low": low, "high": high})


def part(kind: type["Options"]) -> Any:
    """A field that holds more options. It is `None` where their `SWITCH` is off."""
    return dataclasses.field(default_factory=lambda: _part(kind, {}), metadata={"part": kind})


def choice(kinds: Mapping[str, Any], default: str, help: str, flag: str = "") -> Any:
    """A field whose flag picks a class from the registry `kinds`, or `None`."""
    metadata = {"kinds": kinds, "default": default, "help": help, "flag": flag}
    return dataclasses.field(default_factory=kinds[default] or type(None), metadata=metadata)


@typing.dataclass_transform(frozen_default=True)
class Options:
    """The base of frozen dataclasses whose fields are `option`s, `part`s and `choice`s.

    Attributes:
        TITLE: Of its flags in `--help`. Without one they stand under their owner's.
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
        """All that it or any of its parts could take, by name."""
        own, inner, title = {}, list[type[Options]](), cls.TITLE or title
        for name, field in _fields(cls):
            about = field.metadata
            if "part" in about:
                inner.append(about["part"])
            elif kinds := about.get("kinds"):
                own[name] = Flag(name, str, about["default"], title, about["help"], (*kinds,))
                inner += filter(None, kinds.values())
            else:
                kind, choices = _value_type(field.type)
                own[name] = Flag(name, kind, field.default, title, choices=choices, **about)
        for each in inner:
            own |= {name: flag for name, flag in each.flags(title).items() if name not in own}
        return own

    @classmethod
    def given(cls, keywords: Flags) -> Flags:
        """A user's flags or keywords, each checked. `None` counts as not given."""
        flags = cls.flags()
        for name in keywords.keys() - flags.keys():
            close = difflib.get_close_matches(name, flags, n=1, cutoff=0)
            raise UserError(f"`{name}` is not a keyword here. Did you mean `{close[0]}`?")
        return {k: flags[k].checked(value) for k, value in keywords.items() if value is not None}

    @classmethod
    def from_keywords(cls, keywords: Flags) -> Self:
        return cls.of(cls.given(keywords))

    @classmethod
    def of(cls, values: Mapping[str, Any]) -> Self:
        """Builds the tree from flat values. Each part takes its own, and leaves the others."""
        own = {}
        for name, field in _fields(cls):
            if "part" in field.metadata:
                own[field.name] = _part(field.metadata["part"], values)
            elif kinds := field.metadata.get("kinds"):
                kind = kinds[values.get(name, field.metadata["default"])]
                own[field.name] = kind and kind.of(values)
            elif name in values:
                own[field.name] = values[name]
        return cls(**own)

    def values(self) -> Flags:
        """The flags that play a part in it. `of` builds the same job from them."""
        flat: Flags = {}
        for name, field in _fields(type(self)):
            value, optional = getattr(self, field.name), field.metadata.get("part")
            if kinds := field.metadata.get("kinds"):
                flat[name] = next(k for k, kind in kinds.items() if kind is (value and type(value)))
            elif not optional:
                flat[name] = value
            elif value is None:
                flat[optional.SWITCH] = optional.flags()[optional.SWITCH].kind(0)
            flat |= value.values() if isinstance(value, Options) else {}
        unread = self.unread()
        return {name: value for name, value in flat.items() if name not in unread}

    def unread(self) -> dict[str, str]:
        """Those of its flags that play no part under the others' values, with what each needs."""
        return {}

    def needs(self) -> dict[str, str]:
        """Each flag that some part has not taken, and what the nearest such part would need."""
        switches = defaultdict(list)
        nearer: dict[str, str] = {}
        for name, field in _fields(type(self)):
            value, optional = getattr(self, field.name), field.metadata.get("part")
            absent = {f"--{optional.SWITCH}": optional} if optional and value is None else {}
            for key, kind in field.metadata.get("kinds", {}).items():
                absent |= {f"--{name}={key}": kind} if kind and kind is not type(value) else {}
            for switch, kind in absent.items():
                for flag in kind.flags():
                    switches[flag].append(switch)
            nearer |= value.needs() if isinstance(value, Options) else {}
        return {flag: " or ".join(each) for flag, each in switches.items()} | self.unread() | nearer


def _fields(kind: Any) -> Iterator[tuple[str, dataclasses.Field]]:
    """Those that flags fill, each after its flag's name."""
    return ((x.metadata.get("flag") or x.name, x) for x in dataclasses.fields(kind) if x.metadata)


def _part(kind: type[Options], values: Mapping[str, Any]) -> Options | None:
    is_on = not kind.SWITCH or values.get(kind.SWITCH, getattr(kind, kind.SWITCH))
    return kind.of(values) if is_on else None


def _value_type(annotation: Any) -> tuple[type, tuple[str, ...]]:
    """The type less `None`, and a `Literal`'s values."""
    if typing.get_origin(annotation) in (typing.Union, types.UnionType):
        annotation = typing.get_args(annotation)[0]
    is_literal = typing.get_origin(annotation) is Literal
    return (str, typing.get_args(annotation)) if is_literal else (annotation, ())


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
