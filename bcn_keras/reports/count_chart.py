"""The chart of the `count` command: a bar and a number for every class, all on one scale."""

import math
from collections import defaultdict
from typing import Any, NamedTuple

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from bcn_keras.reports.drawing import escape_maths
from bcn_keras.reports.plots import BLUE, ORANGE

MAX_LINES = 1000  # Past that, the parts and then the classes with no count are left to the table.
LINES_PER_COLUMN = 40  # At least. A larger chart grows both ways.
MAX_NAME_LENGTH = 36
# In inches.
LINE_HEIGHT = 0.2
NAMES_WIDTH, BARS_WIDTH, NUMBERS_WIDTH = 2.7, 2.6, 1.3
TOP_MARGIN, BOTTOM_MARGIN = 0.6, 0.8

CountRow = dict[str, Any]


class _Line(NamedTuple):
    """A line of the chart. A class's line is a heading where lines for its parts follow."""

    name: str
    row: CountRow
    is_heading: bool = False


def count_chart(totals: list[CountRow], rows: list[CountRow], by: list[str], noun: str) -> Figure:
    """Draws each class's count, the commonest first, followed by its count in each part.

    Args:
        totals: A row for each class over the whole season.
        rows: The rows that the `count` command writes.
        by: The columns that divide those into parts, if any.
        noun: What is counted, in the plural.
    """
    has_intervals = totals[0]["low"] is not None
    title = f"Corrected counts of {noun}" if has_intervals else f"The plain tally of {noun}"
    if by and len(totals) + len(rows) > MAX_LINES:
        title += f". The table has each {' and '.join(by)}"
        by = []
    counted = [row for row in totals if row["count"] or row["predicted"]]
    if len(totals) > MAX_LINES and 0 < len(counted) < len(totals):
        title += f". The other {len(totals) - len(counted):,} classes have none"
        totals = counted

    figure = _draw_columns(_blocks(totals, rows, by))
    figure.suptitle(escape_maths(title), y=1 - 0.15 / figure.get_figheight())
    if has_intervals:
        figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="lower center", ncols=2)
    return figure


def _blocks(totals: list[CountRow], rows: list[CountRow], by: list[str]) -> list[list[_Line]]:
    """Returns the lines of each class."""
    parts = defaultdict(list)
    for row in rows if by else ():
        parts[row["label"]].append(_Line(", ".join(row[name] or "(none)" for name in by), row))
    ranked = sorted(totals, key=lambda row: -row["count"])
    return [[_Line(row["label"], row, bool(by)), *parts[row["label"]]] for row in ranked]


def _draw_columns(blocks: list[list[_Line]]) -> Figure:
    """Draws the blocks in columns. The layout is fixed, since Matplotlib's own is slow."""
    num_columns = math.ceil(math.sqrt(sum(map(len, blocks)) / LINES_PER_COLUMN))
    per_column = math.ceil(len(blocks) / num_columns)
    columns = [
        [line for block in blocks[start : start + per_column] for line in block]
        for start in range(0, len(blocks), per_column)
    ]
    num_lines = len(columns[0])
    column_width = NAMES_WIDTH + BARS_WIDTH + NUMBERS_WIDTH
    width = len(columns) * column_width
    height = TOP_MARGIN + num_lines * LINE_HEIGHT + BOTTOM_MARGIN
    rows = [line.row for block in blocks for line in block]
    largest = max(max(row["count"], row["predicted"], row["high"] or 0) for row in rows)

    figure = Figure(figsize=(width, height))
    for number, lines in enumerate(columns):
        left = number * column_width + NAMES_WIDTH
        place = (
            left / width,
            BOTTOM_MARGIN / height,
            BARS_WIDTH / width,
            num_lines * LINE_HEIGHT / height,
        )
        axes = figure.add_axes(
            place, xlim=(0, 1.02 * max(largest, 1)), ylim=(num_lines - 0.5, -0.5)
        )
        _draw_lines(axes, lines)
    return figure


def _draw_lines(axes: Axes, lines: list[_Line]) -> None:
    """Draws each count as a bar and a number, with its interval and plain tally if it has them."""

    def column(name: str) -> list[Any]:
        return [line.row[name] for line in lines]

    positions = range(len(lines))
    has_intervals = lines[0].row["low"] is not None
    axes.hlines(positions, 0, column("count"), BLUE, alpha=0.6, linewidth=10)
    if has_intervals:
        axes.hlines(positions, column("low"), column("high"), "black", label="90% interval")
        tallies = column("predicted")
        axes.plot(tallies, positions, "|", color=ORANGE, markeredgewidth=2, label="the plain tally")
    for position, (name, row, is_heading) in enumerate(lines):
        style: dict[str, Any] = {
            "transform": axes.get_yaxis_transform(),
            "verticalalignment": "center",
            "fontsize": 9,
            "fontweight": "bold" if is_heading else "normal",
        }
        interval = f" ({row['low']:,}–{row['high']:,})" if has_intervals else ""
        axes.text(-0.02, position, _shortened(name), horizontalalignment="right", **style)
        axes.text(1.02, position, f"{row['count']:,}{interval}", **style)
    axes.set_yticks([])
    axes.xaxis.set_major_locator(MaxNLocator(4, integer=True))
    axes.spines[["top", "right"]].set_visible(False)


def _shortened(text: str) -> str:
    """Returns a user's text as a label, with the middle of a long one cut out."""
    half = MAX_NAME_LENGTH // 2
    return escape_maths(
        text if len(text) <= MAX_NAME_LENGTH else f"{text[: half - 1]}…{text[-half:]}"
    )
