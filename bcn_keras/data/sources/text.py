"""Users' text files."""

import math
from pathlib import Path

import charset_normalizer

from bcn_keras.console import log
from bcn_keras.errors import UserError

MAX_BYTES = 2 * 1024**3
ENCODINGS = ["utf_8", "utf_16", "utf_32", "cp1252"]


def read_text(path: Path) -> str:
    """UTF-8, or what Excel and Notepad save otherwise. Every line ends in a line feed alone."""
    require_within_limit(path)
    # These settings keep the library from judging the language: the first that fits wins.
    match = charset_normalizer.from_bytes(
        path.read_bytes(),
        steps=1,
        chunk_size=1,
        threshold=math.inf,
        cp_isolation=ENCODINGS,
        preemptive_behaviour=False,
    ).best()
    mend = 'save it as UTF-8 ("CSV UTF-8" in a spreadsheet)'
    if match is None or "\0" in str(match):
        raise UserError(f"{path} is not text in a known encoding. If it is a list, {mend}.")
    if match.encoding == "cp1252":
        log.info("%s is read as Windows-1252. If its names look wrong, %s.", path, mend)
    return str(match).replace("\r\n", "\n").replace("\r", "\n")


def require_within_limit(path: Path) -> None:
    if path.stat().st_size > MAX_BYTES:
        raise UserError(f"{path} is over the limit of 2 GB for a list of pictures.")
