"""Parses a command line and writes `--help`, from a command's `Options`."""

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
from bcn_keras.readers.lists.text import read_lines

DEFINERS = {bool: flags.DEFINE_bool, int: flags.DEFINE_integer, float: flags.DEFINE_float}


def parse(
    options: type[Options], arguments: Sequence[str], folder: Path = Path()
) -> dict[str, Any]:
    """Returns the values that the arguments and their flagfiles set. Of two values the last wins.

    Args:
        options: The command's options.
        arguments: The command line, without the program's name.
        folder: The folder that a flagfile's relative path starts from.

    Raises:
        UserError: If a flag is unknown or has a bad value.
    """
    values = flags.FlagValues()
    for flag in options.flags().values():
        define = DEFINERS.get(flag.kind, flags.DEFINE_string)
        define(flag.name, flag.default, flag.help, flag_values=values)
    try:
        stray = values(["", *_expand_flagfiles(arguments, folder, including=())])[1:]
    except flags.UnrecognizedFlagError as error:
        close = difflib.get_close_matches(error.flagname, list(values), n=1)
        hint = f"Did you mean --{close[0]}?" if close else "--help lists the flags."
        raise UserError(f"--{error.flagname} is not a flag of this command. {hint}") from None
    except flags.Error as error:
        raise UserError(f"{str(error).removeprefix('flag ')}.") from None
    if stray:
        raise UserError(f"{stray[0]!r} is not a flag. Flags look like --name=value.")
    return options.given({name: values[name].value for name in values if values[name].present})


def _expand_flagfiles(
    arguments: Sequence[str], folder: Path, including: tuple[Path, ...]
) -> Iterator[str]:
    """Yields the arguments, with each `--flagfile` replaced by the flags in that file.

    Unlike absl, it finds a flagfile that another includes relative to that one. `including` holds
    the flagfiles that led here, by which a cycle is found.
    """
    remaining = iter(arguments)
    for argument in remaining:
        name, equals, value = argument.partition("=")
        if name not in ("--flagfile", "-flagfile"):
            yield argument
            continue
        path = folder / Path(value if equals else next(remaining, "")).expanduser()
        if not path.is_file():
            raise UserError(f"--flagfile={path} does not exist.")
        if path.resolve() in including:
            raise UserError(f"--flagfile={path} includes itself.")
        yield from _expand_flagfiles(
            _read_flagfile(path), path.parent, (*including, path.resolve())
        )


def _read_flagfile(path: Path) -> list[str]:
    """Returns a flagfile's arguments, without its comments and empty lines."""
    lines = [line for line in read_lines(path) if not line.startswith(("#", "//"))]
    # People type "--name value" and "--name = value" too.
    return [re.sub(r"^(-[\w-]+)(\s*=\s*|\s+)", r"\1=", line) for line in lines]


def by_title(options: type[Options]) -> dict[str, list[Flag]]:
    """Groups a command's flags by the title that they stand under in `--help`."""
    groups = defaultdict(list)
    for flag in options.flags().values():
        groups[flag.title].append(flag)
    return groups


def describe_flag(flag: Flag) -> str:
    """Returns a flag's help, followed by its choices and its default."""
    text = flag.help
    if flag.choices:
        text += f" One of: {', '.join(flag.choices)}."
    if flag.default not in (None, ""):
        text += f" Default: {str(flag.default).lower()}."
    return text


def help_text(options: type[Options], summary: str) -> str:
    """Returns a command's `--help`: its summary, its most used flags, and then all by title."""
    sections = {}
    if options.MOST_USED:
        sections["What most people need"] = [options.flags()[name] for name in options.MOST_USED]
    sections.update(by_title(options))
    lines = [summary.strip(), "", "--flagfile=FILE reads flags from a file, one on each line."]
    for title, group in sections.items():
        lines += ["", f"{title}:"]
        for flag in group:
            lines += textwrap.wrap(
                describe_flag(flag),
                width=100,
                initial_indent=f"  --{flag.name:<21} ",
                subsequent_indent=" " * 26,
            )
    return "\n".join(lines)
