"""A command line and `--help`, from a command's `Options`."""

import difflib
import re
import textwrap
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from absl import flags

from bcn_keras.common.errors import UserError
from bcn_keras.common.options import Flag, Options
from bcn_keras.readers.lists.text import read_text

DEFINERS = {bool: flags.DEFINE_bool, int: flags.DEFINE_integer, float: flags.DEFINE_float}


def parse(
    options: type[Options], arguments: Sequence[str], folder: Path = Path()
) -> dict[str, Any]:
    """The values that the arguments and their flagfiles set. Where one is set twice, the last."""
    values = flags.FlagValues()
    for flag in options.flags().values():
        define = DEFINERS.get(flag.kind, flags.DEFINE_string)
        define(flag.name, flag.default, flag.help, flag_values=values)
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
    return options.given({name: values[name].value for name in values if values[name].present})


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
        joined = [re.sub(r"^(-[\w-]+)(\s*=\s*|\s+)", r"\1=", line) for line in lines]
        yield from _expanded(joined, path.parent, (*within, path.resolve()))


def by_title(options: type[Options]) -> dict[str, list[Flag]]:
    groups = defaultdict(list)
    for flag in options.flags().values():
        groups[flag.title].append(flag)
    return groups


def describe_flag(flag: Flag) -> str:
    names = f" One of: {', '.join(flag.choices)}." if flag.choices else ""
    default = str(flag.default).lower() if flag.default not in (None, "") else ""
    return flag.help + names + (f" Default: {default}." if default else "")


def help_text(options: type[Options], summary: str) -> str:
    lines = [summary.strip(), "", "--flagfile=FILE reads flags from a file, one on each line."]
    first = {"What most people need": [options.flags()[name] for name in options.MOST_USED]}
    for title, group in ((first if options.MOST_USED else {}) | by_title(options)).items():
        lines += ["", f"{title}:"]
        for flag in group:
            name, indent = f"  --{flag.name:<21} ", " " * 26
            lines += textwrap.wrap(
                describe_flag(flag), 100, initial_indent=name, subsequent_indent=indent
            )
    return "\n".join(lines)
