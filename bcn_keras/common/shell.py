"""Writes commands that a user can paste into this machine's shell."""

import re
import shlex
import sys

from bcn_keras.common.options import Flags, as_flags

PLAIN_ON_WINDOWS = re.compile(r"[\w.:\\/=+-]+")


def quoted(word: str) -> str:
    """Returns `word` as one argument. cmd.exe keeps single quotes, so Windows gets double ones."""
    if sys.platform != "win32":
        return shlex.quote(word)
    if PLAIN_ON_WINDOWS.fullmatch(word):
        return word
    # Backslashes count double only before a quote.
    escaped = re.sub(r'(\\+)(?="|$)', r"\1\1", word).replace('"', '""')
    return f'"{escaped}"'


def split_words(line: str) -> list[str]:
    """Returns the arguments in a line whose values `quoted` has written."""
    if sys.platform != "win32":
        return shlex.split(line)

    def unquote(match: re.Match[str]) -> str:
        return re.sub(r'(\\+)\1(?="|$)', r"\1", match[1]).replace('""', '"')

    words = re.findall(r'(?:[^\s"]|"[^"]*")+', line)
    return [re.sub(r'"(.*)"$', unquote, word) for word in words]


def shell_flags(flags: Flags) -> str:
    """Returns flags as they are typed."""
    pairs = (flag.split("=", 1) for flag in as_flags(flags))
    return " ".join(f"{name}={quoted(value)}" for name, value in pairs)


def command_line(command: str, flags: Flags) -> str:
    """Returns the line that runs one of this package's commands."""
    return f"python -m bcn_keras.{command} {shell_flags(flags)}"
