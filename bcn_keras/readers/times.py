"""The times that a list gives its pictures, however a tool or a spreadsheet has spelt them."""

import contextlib
import datetime
import re
from collections.abc import Iterable

import dateutil.parser

from bcn_keras.readers.questions import QuestionError, flag

# The parser fills in what a cell lacks, so a whole date comes out the same from both.
DEFAULTS = datetime.datetime(2000, 1, 1), datetime.datetime(2004, 3, 3)


def has_clock(cell: str) -> bool:
    return bool(re.search(r"\d:\d\d|T\d{4}", cell))


def read_times(cells: Iterable[str], order: str | None = None) -> dict[str, datetime.datetime]:
    """Reads those of one column's cells that hold a date.

    Together they usually tell if the day comes first. Otherwise `order` must: `dmy` or `mdy`.
    """
    distinct = set(cells) - {""}
    times = {cell: time for cell in distinct if (time := _year_first(cell))}
    others = sorted(distinct - times.keys())
    by_month, by_day = ({c: t for c in others if (t := _spelt(c, x))} for x in (False, True))
    unclear = [cell for cell in by_month if by_month[cell] != by_day.get(cell)]
    clear = {cell: time for cell, time in by_month.items() if by_day.get(cell) == time}
    firsts = (re.match(r"(\d\d?)[./-]\d", cell) for cell, time in clear.items() if time.day > 12)
    orders = {int(first[1]) > 12 for first in firsts if first}
    if order:
        orders = {order == "dmy"}
    if unclear and len(orders) != 1:
        example = unclear[0]
        raise QuestionError(
            f"In dates such as {example}, the day or the month could come first.",
            {
                flag("date_order", name): [f"{read[example]:%Y-%m-%d}"]
                for name, read in (("dmy", by_day), ("mdy", by_month))
                if example in read
            },
        )
    return times | (by_day if True in orders else by_month)


def _year_first(cell: str) -> datetime.datetime | None:
    with contextlib.suppress(ValueError):
        if re.match(r"\d{4}([-:/]?)\d\d\1\d\d($|[ T])", cell):
            return datetime.datetime.fromisoformat(re.sub("[:/]", "-", cell[:10]) + cell[10:])
    return None


def _spelt(cell: str, day_first: bool) -> datetime.datetime | None:
    day_first &= not cell[:4].isdecimal()
    with contextlib.suppress(ValueError, OverflowError):
        one, other = (
            dateutil.parser.parse(cell, default=each, dayfirst=day_first, ignoretz=True)
            for each in DEFAULTS
        )
        return one if one == other else None
    return None
