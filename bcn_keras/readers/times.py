"""The times that a list gives its pictures, however a tool or a spreadsheet has spelt them."""

import contextlib
import datetime
import re
from collections.abc import Iterable

import dateutil.parser

from bcn_keras.readers.questions import QuestionError, format_flag

# The parser fills in what a cell lacks, so only a whole date comes out the same from both.
PARSER_DEFAULTS = datetime.datetime(2000, 1, 1), datetime.datetime(2004, 3, 3)

TimesByCell = dict[str, datetime.datetime]


def has_time_of_day(cell: str) -> bool:
    """Returns whether a cell holds a time of day."""
    return bool(re.search(r"\d:\d\d|T\d{4}", cell))


def read_times(cells: Iterable[str], order: str | None = None) -> TimesByCell:
    """Parses the cells of one column, and leaves out those that hold no whole date.

    Args:
        cells: The column. Together its dates usually tell whether the day comes first.
        order: `dmy` or `mdy`. It overrules what the dates tell.

    Raises:
        QuestionError: If a date can be read in two ways, and nothing settles which is meant.
    """
    distinct = set(cells) - {""}
    year_first = {cell: time for cell in distinct if (time := _parse_year_first(cell))}
    others = sorted(distinct - year_first.keys())
    month_first = {cell: time for cell in others if (time := _parse(cell, day_first=False))}
    day_first = {cell: time for cell in others if (time := _parse(cell, day_first=True))}

    ambiguous = [cell for cell, time in month_first.items() if day_first.get(cell) != time]
    unambiguous = {cell: time for cell, time in month_first.items() if day_first.get(cell) == time}
    orders = {order} if order else _orders_shown_by(unambiguous)
    if ambiguous and len(orders) != 1:
        example = ambiguous[0]
        choices = {
            format_flag("date_order", name): [f"{times[example]:%Y-%m-%d}"]
            for name, times in (("dmy", day_first), ("mdy", month_first))
            if example in times
        }
        raise QuestionError(
            f"In dates such as {example}, the day or the month could come first.", choices
        )
    return year_first | (day_first if "dmy" in orders else month_first)


def _orders_shown_by(times: TimesByCell) -> set[str]:
    """Returns the orders, `dmy` or `mdy`, of the numeric dates whose day cannot be a month."""
    orders = set()
    for cell, time in times.items():
        match = re.match(r"(\d\d?)[./-]\d", cell)
        if match and time.day > 12:
            orders.add("dmy" if int(match[1]) > 12 else "mdy")
    return orders


def _parse_year_first(cell: str) -> datetime.datetime | None:
    """Parses a date in the manner of ISO 8601 or EXIF. Returns `None` for any other cell."""
    with contextlib.suppress(ValueError):
        if re.match(r"\d{4}([-:/]?)\d\d\1\d\d($|[ T])", cell):
            return datetime.datetime.fromisoformat(re.sub("[:/]", "-", cell[:10]) + cell[10:])
    return None


def _parse(cell: str, day_first: bool) -> datetime.datetime | None:
    """Parses a date in any spelling. Returns `None` unless it has a year, a month and a day."""
    if cell[:4].isdecimal():  # A leading year is followed by the month.
        day_first = False
    with contextlib.suppress(ValueError, OverflowError):
        first, second = (
            dateutil.parser.parse(cell, default=default, dayfirst=day_first, ignoretz=True)
            for default in PARSER_DEFAULTS
        )
        return first if first == second else None
    return None
