"""Groups pictures into subjects. A subject gets one answer: a picture, box, group or burst."""

import datetime
import itertools
import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from bcn_keras.common.console import log, progress, some
from bcn_keras.common.parallel import in_parallel
from bcn_keras.dataset.table import Record
from bcn_keras.images.exif import time_taken
from bcn_keras.readers.lists.tabular import header_key
from bcn_keras.readers.times import has_time_of_day, read_times
from bcn_keras.season.options import SubjectOptions

Subject = list[Record]

TIME_HEADINGS = ("time", "datetime", "timestamp")
TIME_OF_DAY = re.compile(r"\d\d?:\d\d(:[\d.]+)? ?([ap]\.?m\.?)?", re.IGNORECASE)
MIDNIGHT_SUFFIX = re.compile("[ T]00:00(:00)?$")  # A spreadsheet's date is read with this time.


def group_into_subjects(pictures: list[Record], options: SubjectOptions) -> list[Subject]:
    """Groups pictures into bursts or groups if the options ask for it, or leaves each alone."""
    if options.burst_seconds is not None:
        return _split_into_bursts(pictures, options.burst_seconds, options.date_order)
    if options.per_group:
        return _split_into_groups(pictures)
    return [[picture] for picture in pictures]


def pictures_of(subjects: Iterable[Subject]) -> list[Record]:
    """Returns the pictures of all the subjects, in order."""
    return [picture for subject in subjects for picture in subject]


def majority_label(labels: Mapping[str, str], subject: Subject) -> str | None:
    """Returns the commonest label of a subject's pictures, or `None` if they have none.

    `labels` are held by the pictures' keys, and an empty one is a discard. A burst is discarded
    only if every readable frame of it is.
    """
    votes = Counter(labels[picture.key] for picture in subject if labels.get(picture.key))
    if votes:
        label, _ = votes.most_common(1)[0]
        return label
    readable = [picture for picture in subject if not picture.problem]
    if readable and all(picture.key in labels for picture in readable):
        return ""
    return None


def without_discards(subjects: Iterable[Subject], labels: Mapping[str, str]) -> list[Subject]:
    """Takes the discarded frames out of each burst that has others, so that they have no say.

    A subject that is discarded as a whole keeps its frames.
    """
    trimmed_subjects = []
    for subject in subjects:
        kept_frames = [picture for picture in subject if labels.get(picture.key) != ""]
        if kept_frames and majority_label(labels, subject) != "":
            trimmed_subjects.append(kept_frames)
        else:
            trimmed_subjects.append(subject)
    return trimmed_subjects


def group_of(picture: Record) -> str:
    """Returns the name of a picture's group, or else its folder."""
    return picture.group or os.path.dirname(picture.path) or "."


def read_capture_times(
    pictures: Iterable[Record], consequence: str, date_order: str | None, needs_clock: bool = True
) -> dict[str, datetime.datetime | None]:
    """Returns when each photo was taken, by path, and warns of those that do not say.

    The time in a picture's list goes before its EXIF, since a wrong clock may have been mended
    there.

    Args:
        pictures: The pictures, with the columns of their list.
        consequence: What becomes of photos with no time, as a clause for the warning.
        date_order: The value of `--date_order`.
        needs_clock: Whether to pass over a listed date that has no time of day.
    """
    cells = {picture.path: _listed_time(picture) for picture in pictures}
    usable_cells = (cell for cell in cells.values() if has_time_of_day(cell) or not needs_clock)
    parsed_cells = read_times(usable_cells, date_order)

    unlisted_paths = [path for path, cell in cells.items() if cell not in parsed_cells]
    exif_times = progress(
        "Reading the times", len(unlisted_paths), iterable=in_parallel(time_taken, unlisted_paths)
    )
    times = dict(zip(unlisted_paths, exif_times, strict=True))
    for path, cell in cells.items():
        if cell in parsed_cells:
            times[path] = parsed_cells[cell].replace(tzinfo=None)

    timeless_paths = [path for path in unlisted_paths if not times[path]]
    if timeless_paths:
        log.warning(
            "%d photos do not say when they were taken, so %s: %s.",
            len(timeless_paths),
            consequence,
            some(timeless_paths, 3),
        )
    return times


def _listed_time(picture: Record) -> str:
    """Returns a picture's date and time as its list has them, in one column or in two."""
    cells = {header_key(heading): cell for heading, cell in picture.columns}
    time = next((cells[heading] for heading in TIME_HEADINGS if cells.get(heading)), "")
    date = cells.get("date", "")
    if not time:
        return date
    if date and TIME_OF_DAY.fullmatch(time):
        return f"{MIDNIGHT_SUFFIX.sub('', date)} {time}"
    return time


def _split_into_groups(pictures: list[Record]) -> list[Subject]:
    """Groups pictures as their list names them, or by folder if it names no group.

    Where a list names groups, a picture that has none stands alone.
    """
    has_named_groups = any(picture.group for picture in pictures)
    groups: dict[Record | str, Subject] = defaultdict(list)
    for picture in pictures:
        if has_named_groups and not picture.group:
            groups[picture].append(picture)
        else:
            groups[group_of(picture)].append(picture)
    if len(groups) == 1 and not has_named_groups:
        log.warning(
            "All the pictures lie in one folder, so --per_group gives one answer. "
            "--burst_seconds goes by their times."
        )
    return list(groups.values())


class _Shot(NamedTuple):
    """A photo with its camera and time. Shots sort by camera, and then by time."""

    camera: tuple[str, str]
    time: datetime.datetime
    path: str


def _camera_of(picture: Record) -> tuple[str, str]:
    """Returns a picture's folder and site, since an export may keep all its sites in one folder."""
    return os.path.dirname(picture.path), dict(picture.columns).get("site", "")


def _split_into_bursts(
    pictures: list[Record], seconds: float, date_order: str | None
) -> list[Subject]:
    """Groups the photos of each camera that follow each other within `seconds`.

    Each burst is in the order of its times, and its `group` is the path of its first photo.
    """
    times = read_capture_times(pictures, "each stands alone", date_order)
    shots = []
    for picture in pictures:
        time = times[picture.path]
        if time:
            shots.append(_Shot(_camera_of(picture), time, picture.path))

    first_path_of = {picture.path: picture.path for picture in pictures}
    for previous, shot in itertools.pairwise(sorted(shots)):
        pause = (shot.time - previous.time).total_seconds()
        if shot.camera == previous.camera and pause <= seconds:
            first_path_of[shot.path] = first_path_of[previous.path]

    def time_and_path(picture: Record) -> tuple[datetime.datetime, str]:
        return times[picture.path] or datetime.datetime.min, picture.path

    # The bursts keep the order in which their first photos were listed.
    bursts: dict[str, Subject] = {path: [] for path in first_path_of}
    for picture in sorted(pictures, key=time_and_path):
        first_path = first_path_of[picture.path]
        bursts[first_path].append(picture._replace(group=first_path))
    return [burst for burst in bursts.values() if burst]
