"""Readers for users' text and JSON files, whose errors say what to mend."""

import contextlib
import gzip
import json
import math
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import charset_normalizer

from bcn_keras.common.console import log
from bcn_keras.common.errors import UserError, first_line

MAX_BYTES = 2 * 1024**3
ENCODINGS = ["utf_8", "utf_16", "utf_32", "cp1252"]


class NoLabelsError(UserError):
    """A file is no list of labelled pictures at all, as against one with a fault in it."""


def read_text(path: Path) -> str:
    """Reads a file in UTF-8, or in what Excel and Notepad save otherwise.

    Every line of the result ends in a line feed alone.
    """
    # These settings keep the library from judging the language: the first that fits wins.
    match = charset_normalizer.from_bytes(
        _read_bytes(path),
        steps=1,
        chunk_size=1,
        threshold=math.inf,
        cp_isolation=ENCODINGS,
        preemptive_behaviour=False,
    ).best()
    advice = 'save it as UTF-8 ("CSV UTF-8" in a spreadsheet)'
    if match is None or "\0" in str(match):
        raise UserError(f"{path} is not text in a known encoding. If it is a list, {advice}.")
    if match.encoding == "cp1252":
        log.info("%s is read as Windows-1252. If its names look wrong, %s.", path, advice)
    return str(match).replace("\r\n", "\n").replace("\r", "\n")


def _read_bytes(path: Path) -> bytes:
    """Returns a file's contents, which are unpacked if its name ends in .gz."""
    too_large = UserError(f"{path} is over the limit of 2 GB for a list of pictures.")
    if path.stat().st_size > MAX_BYTES:
        raise too_large
    if path.suffix.lower() != ".gz":
        return path.read_bytes()
    try:
        with gzip.open(path) as file:
            if file.seek(MAX_BYTES + 1) > MAX_BYTES:  # To seek keeps nothing in memory.
                raise too_large
            file.rewind()
            return file.read()
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise UserError(f"{path} cannot be unpacked: {first_line(error)}.") from None


def read_lines(path: Path) -> list[str]:
    """Returns the lines that are not blank, stripped."""
    return [line.strip() for line in read_text(path).splitlines() if line.strip()]


def read_json(path: Path) -> Any:
    """Returns the contents of a JSON file."""
    return parse_json(read_text(path), path)


def parse_json(text: str, path: Path, start_line: int = 1) -> Any:
    """Parses JSON that starts on `start_line` of `path`. An error names the file and line."""
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        line = start_line + error.lineno - 1
        raise UserError(f"{path}, line {line} is not valid JSON: {error.msg}. Mend it.") from None
    except RecursionError:
        raise UserError(f"{path} is nested too deeply to be a list of pictures.") from None


@contextlib.contextmanager
def parsing_as(layout: str, path: Path, mend: str, fault: str = "") -> Iterator[None]:
    """Turns a missing file, or a missing or mistyped field, into a `UserError`.

    Args:
        layout: What `path` looks like, in words.
        path: The file or folder that is being parsed.
        mend: A sentence that tells the user what to do.
        fault: What to say is wrong, before the error's own words.
    """
    try:
        yield
    except UserError:
        raise
    except (FileNotFoundError, LookupError, TypeError, ValueError, AttributeError) as error:
        if isinstance(error, FileNotFoundError):
            problem = f"{error.filename} is missing"
        elif fault:
            problem = f"{fault} ({first_line(error)})"
        elif isinstance(error, KeyError):
            problem = f"it lacks {error}"
        else:
            problem = first_line(error)
        raise UserError(f"{path} looks like {layout}, but {problem}. {mend}") from None
