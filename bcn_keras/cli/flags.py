"""absl flags made from a settings dataclass."""

import dataclasses
import difflib
import re
import textwrap
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from absl import flags

from bcn_keras.data.sources.text import read_text
from bcn_keras.errors import UserError
from bcn_keras.options import Options, choices, value_type

DEFINERS = {bool: flags.DEFINE_bool, int: flags.DEFINE_integer, float: flags.DEFINE_float}


def parse(
    settings: type[Options], arguments: Sequence[str], folder: Path = Path()
) -> dict[str, Any]:
    """The values that the arguments and their flagfiles set. Where one is set twice, the last."""
    values = flags.FlagValues()
    for field in settings.flags():
        define = DEFINERS.get(value_type(field), flags.DEFINE_string)
        define(field.name, field.default, field.metadata["help"], flag_values=values)
    try:
        stray = values(["", *_expanded(arguments, folder, ())])[1:]
    except flags.UnrecognizedFlagError as error:
        close = difflib.get_close_matches(error.flagname, list(values), n=1)
        hint = f"Did you mean --{close[0]}?" if close else "--help lists the flags."
        raise UserError(f"--{error.flagname} is not a flag of this command. {hint}") from None
    except flags.Error as error:
        raise UserError(f"{str(error).removeprefix('flag ')}.") from None
    if stray:
        raise UserError(f"{stray[0]!r} is not a flag. Flags look like --name=value.")
    return {name: values[name].value for name in values if values[name].present}


def _expanded(arguments: Sequence[str], folder: Path, within: tuple[Path, ...]) -> Iterator[str]:
    """Unlike absl, finds a flagfile that another includes relative to that one."""
    remaining = iter(arguments)
    for argument in remaining:
        name, equals, value = argument.partition("=")
        if name not in ("--flagfile", "-flagfile"):
            yield argument
            continue
        path = folder / Path(value if equals else next(remaining, "")).expanduser()
        if not path.is_file():
            raise UserError(f"--flagfile={path} does not exist.")
        if path.resolve() in within:
            raise UserError(f"--flagfile={path} includes itself.")
        lines = [line.strip() for line in read_text(path).splitlines()]
        lines = [line for line in lines if line and not line.startswith(("#", "//"))]
        # As people type them: "--name value" and "--name = value" too.
        settings = [re.sub(r"^(-[\w-]+)(\s*=\s*|\s+)", r"\1=", line) for line in lines]
        yield from _expanded(settings, path.parent, (*within, path.resolve()))


def groups(settings: type[Options]) -> dict[str, list[dataclasses.Field]]:
    """The flags under the titles of their dataclasses."""
    found = {str(settings.__doc__): [f for f in dataclasses.fields(settings) if f.metadata]}
    for group in settings.groups().values():
        found |= groups(group)
    return found


def describe(field: dataclasses.Field) -> str:
    names = f" One of: {', '.join(choices(field))}." if choices(field) else ""
    default = str(field.default).lower() if field.default not in (None, "") else ""
    return field.metadata["help"] + names + (f" Default: {default}." if default else "")


def help_text(settings: type[Options], summary: str) -> str:
    lines = [summary.strip(), "", "--flagfile=FILE reads flags from a file, one on each line."]
    by_name = {field.name: field for field in settings.flags()}
    first = {"What most people need": [by_name[name] for name in settings.MOST_USED]}
    for title, fields in ((first if settings.MOST_USED else {}) | groups(settings)).items():
        lines += ["", f"{title}:"]
        for field in fields:
            name, indent = f"  --{field.name:<21} ", " " * 26
            lines += textwrap.wrap(
                describe(field), 100, initial_indent=name, subsequent_indent=indent
            )
    return "\n".join(lines)
