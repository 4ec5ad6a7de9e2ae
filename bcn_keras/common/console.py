"""The messages, warnings and progress bars by which a running job informs its user."""

import contextlib
import contextvars
import logging
import sys
from collections.abc import Iterator, Sequence
from typing import Any

from tqdm import tqdm

SECONDS_PER_UNIT = {"days": 24 * 3600, "hours": 3600, "minutes": 60}

log = logging.getLogger("bcn_keras")
_shows_progress = contextvars.ContextVar("shows_progress", default=False)
_caveats = contextvars.ContextVar[list[str]]("caveats")


def caveat(message: str) -> None:
    """Logs a warning that bears on a job's figures, and keeps it to be stored beside them."""
    log.warning("%s", message)
    _caveats.get([]).append(message)


def caveats() -> list[str]:
    """Returns the distinct caveats of the running job, in order."""
    return list(dict.fromkeys(_caveats.get([])))


@contextlib.contextmanager
def collecting_caveats() -> Iterator[None]:
    """Starts an empty list of caveats, which lasts until the block ends."""
    before = _caveats.set([])
    try:
        yield
    finally:
        _caveats.reset(before)


@contextlib.contextmanager
def in_silence() -> Iterator[None]:
    """Drops all messages and caveats inside the block, for work that may be thrown away."""
    reject_all = logging.Filter("nothing")  # It passes only a logger of that name.
    log.addFilter(reject_all)
    try:
        with collecting_caveats():
            yield
    finally:
        log.removeFilter(reject_all)


@contextlib.contextmanager
def showing_progress(shown: bool) -> Iterator[None]:
    """Turns progress bars on or off inside the block."""
    before = _shows_progress.set(shown)
    try:
        yield
    finally:
        _shows_progress.reset(before)


def progress(description: str | None, total: int, unit: str = "pictures", **options: Any) -> tqdm:
    """Returns a progress bar with the time left. Any further `options` go to tqdm.

    Quick work shows none, nor does work with no description. A log file gets a line now and then.
    """
    return tqdm(
        desc=description,
        total=total,
        unit=f" {unit}",
        mininterval=0.2 if sys.stderr.isatty() else 30,
        maxinterval=60,
        disable=not (description and _shows_progress.get()),
        **{"delay": 1, **options},
    )


def interject(message: str, *values: object) -> None:
    """Logs a message on a line of its own, while a progress bar is drawn."""
    with tqdm.external_write_mode():
        log.info(message, *values)


def some(names: Sequence[object], shown: int = 5) -> str:
    """Lists the first few of `names` for a message, and says how many more there are."""
    rest = f" and {len(names) - shown} more" if len(names) > shown else ""
    return ", ".join(map(str, names[:shown])) + rest


def duration_in_words(seconds: float) -> str:
    """Returns a duration in rough words, such as "about 3 hours"."""
    for unit, length in SECONDS_PER_UNIT.items():
        if seconds >= 2 * length:
            return f"about {seconds / length:,.0f} {unit}"
    return "under two minutes"


def table(rows: Sequence[Sequence[object]]) -> str:
    """Returns a Markdown table, aligned for a terminal. The first row is the header."""
    cells = [[str(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, row, widths))} |" for row in cells)
