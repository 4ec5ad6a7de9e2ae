"""What gets one answer: a picture or box, or all those of a group or a burst."""

import datetime
import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping

from bcn_keras.common.console import log, progress, some
from bcn_keras.common.hardware import in_parallel
from bcn_keras.dataset.table import Record
from bcn_keras.images.exif import time_taken
from bcn_keras.readers.lists.tabular import header_key
from bcn_keras.readers.times import has_clock, read_times
from bcn_keras.season.options import SubjectOptions

Subject = list[Record]

TIME_HEADINGS = ("time", "datetime", "timestamp")
CLOCK_ALONE = re.compile(r"\d\d?:\d\d(:[\d.]+)? ?([ap]\.?m\.?)?", re.IGNORECASE)
DATE_AT_MIDNIGHT = re.compile("[ T]00:00(:00)?$")  # As a spreadsheet's cell of a date is read.


def subjects_among(pictures: list[Record], options: SubjectOptions) -> list[Subject]:
    if options.burst_seconds is not None:
        return _bursts(pictures, options.burst_seconds, options.date_order)
    return _groups(pictures) if options.per_group else [[each] for each in pictures]


def label_among(labels: Mapping[str, str], subject: Subject) -> str | None:
    """Gives the commonest label of a subject's pictures, or `None` if they have none.

    An empty label is a discard. A burst is discarded only if every frame of it is.
    """
    given = Counter(labels[picture.key] for picture in subject if labels.get(picture.key))
    if given:
        return given.most_common(1)[0][0]
    readable = [picture for picture in subject if not picture.problem]
    return "" if readable and all(picture.key in labels for picture in readable) else None


def without_discards(subjects: Iterable[Subject], labels: Mapping[str, str]) -> list[Subject]:
    """Takes the discarded frames out of each burst that has others, so that they have no say."""
    return [
        subject
        if label_among(labels, subject) == ""
        else [picture for picture in subject if labels.get(picture.key) != ""] or subject
        for subject in subjects
    ]


def group_of(picture: Record) -> str:
    return picture.group or os.path.dirname(picture.path) or "."


def times_of(
    pictures: Iterable[Record], otherwise: str, date_order: str | None, needs_clock: bool = True
) -> dict[str, datetime.datetime | None]:
    """Gives each path's time by its list, where a wrong clock may have been mended, or by EXIF.

    A warning names the photos that have none, and says what is done `otherwise`.
    """
    cells = {picture.path: _time_cell(picture) for picture in pictures}
    usable = (cell for cell in cells.values() if has_clock(cell) or not needs_clock)
    listed = read_times(usable, date_order)
    paths = [path for path, cell in cells.items() if cell not in listed]
    found = progress("Reading the times", len(paths), iterable=in_parallel(time_taken, paths))
    times = dict(zip(paths, found, strict=True))
    times |= {path: listed[x].replace(tzinfo=None) for path, x in cells.items() if x in listed}
    if timeless := [path for path in paths if not times[path]]:
        log.warning(
            "%d photos do not say when they were taken, so %s: %s.",
            *(len(timeless), otherwise, some(timeless, 3)),
        )
    return times


def _time_cell(picture: Record) -> str:
    """Gives a picture's date and time as its list has them, in one column or in two."""
    cells = {header_key(heading): cell for heading, cell in picture.columns}
    time = next(filter(None, map(cells.get, TIME_HEADINGS)), "")
    date = cells.get("date", "")
    if date and (not time or CLOCK_ALONE.fullmatch(time)):
        return f"{DATE_AT_MIDNIGHT.sub('', date)} {time}" if time else date
    return time


def _groups(pictures: list[Record]) -> list[Subject]:
    """Where a list names groups, a picture that has none stands alone."""
    has_names = any(each.group for each in pictures)
    groups = defaultdict(list)
    for each in pictures:
        groups[each if has_names and not each.group else group_of(each)].append(each)
    if len(groups) == 1 and not has_names:
        log.warning(
            "All the pictures lie in one folder, so --per_group gives one answer. "
            "--burst_seconds goes by their times."
        )
    return list(groups.values())


def _camera_of(picture: Record) -> tuple[str, str]:
    """An export may keep the pictures of all its sites in one folder."""
    return os.path.dirname(picture.path), dict(picture.columns).get("site", "")


def _bursts(pictures: list[Record], seconds: float, date_order: str | None) -> list[Subject]:
    """Each in the order of its times, and named after its first photo."""
    times = times_of(pictures, "each stands alone", date_order)
    timed = [(_camera_of(x), time, x) for x in pictures if (time := times[x.path])]
    firsts = {each.path: each.path for each in pictures}
    bursts: dict[str, Subject] = {path: [] for path in firsts}
    before = None
    for camera, time, each in sorted(timed):
        if before and before[0] == camera and (time - before[1]).total_seconds() <= seconds:
            firsts[each.path] = firsts[before[2].path]
        before = camera, time, each
    for each in sorted(pictures, key=lambda x: (times[x.path] or datetime.datetime.min, x.path)):
        bursts[firsts[each.path]].append(each._replace(group=firsts[each.path]))
    return list(filter(None, bursts.values()))
