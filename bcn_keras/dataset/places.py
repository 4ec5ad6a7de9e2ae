"""A picture's place: its value in some column, which new pictures may not share.

It is often a site, but may be a day, a camera or anything else. Beside a table's own columns, the
photos' EXIF and folders give three more.
"""

import dataclasses
import os
import re
from collections import Counter, defaultdict
from pathlib import Path
from typing import NamedTuple

import numpy as np

from bcn_keras.common.parallel import in_parallel
from bcn_keras.dataset.grouping import SITES, heading_among
from bcn_keras.dataset.names import split_of
from bcn_keras.dataset.splits import Splits
from bcn_keras.dataset.table import Dataset, class_name
from bcn_keras.images.exif import camera_of, time_taken

DAY = "EXIF day"
CAMERA = "EXIF camera"
FOLDER = "picture's folder"
# It is cut from a date, since the day is what pictures share.
TIME_OF_DAY = re.compile(r"(?<=\d)[ T]\d\d?:\d\d.*")


class Places(NamedTuple):
    """The column that gives a run's places, if it has one.

    Attributes:
        column: A heading of the data's table, or `DAY`, `CAMERA` or `FOLDER`.
        holds_out_column: Whether its values must be held out in place of the data's own groups,
            since the model has proven worse at new ones.
    """

    column: str | None = None
    holds_out_column: bool = False

    def grouped(self, pictures: Dataset) -> Dataset:
        """Gives the pictures in the groups that are to be held out together."""
        if self.column and self.holds_out_column:
            return grouped_by_place(pictures, self.column)
        return pictures


NO_PLACES = Places()


def columns_of(pictures: Dataset) -> list[str]:
    """Lists every column that could give the pictures' places."""
    return [*_headings(pictures), DAY, CAMERA, FOLDER]


def site_column(pictures: Dataset) -> str | None:
    """Finds the column whose heading says that it holds sites."""
    return heading_among(_headings(pictures), SITES)


def places_of(pictures: Dataset, column: str) -> np.ndarray:
    """Gives each picture's value in the column. It is empty where it is not known."""
    if column == DAY:
        times = in_parallel(time_taken, pictures.paths)
        places = [time.date().isoformat() if time else "" for time in times]
    elif column == CAMERA:
        places = list(in_parallel(camera_of, pictures.paths))
    elif column == FOLDER:
        places = _folders(pictures)
    else:
        places = [TIME_OF_DAY.sub("", dict(cells).get(column, "")) for cells in pictures.columns]
    return np.array(places, object)


def grouped_by_place(pictures: Dataset, column: str) -> Dataset:
    """Makes a group of each place. A unit that spans several goes to its commonest."""
    places = commonest_in_unit(places_of(pictures, column), Splits.of(pictures).units)
    return dataclasses.replace(pictures, groups=np.where(places == "", pictures.groups, places))


def without_places(pictures: Dataset, column: str) -> Dataset:
    """Gives the pictures whose group is their place the group of their event, if they have one."""
    if not pictures.groups.any():
        return pictures
    is_place = pictures.groups == places_of(pictures, column)
    groups = np.where(is_place, places_of(pictures, "event"), pictures.groups)
    return dataclasses.replace(pictures, groups=groups)


def place_numbers(places: np.ndarray, units: np.ndarray) -> np.ndarray:
    """Numbers the pictures' places. Where a place is unknown, the picture's unit counts as one."""
    numbers = np.unique(places, return_inverse=True)[1]
    return np.where(places == "", len(places) + units, numbers)


def commonest_in_unit(values: np.ndarray, units: np.ndarray) -> np.ndarray:
    """Replaces each picture's value with the commonest in its unit."""
    tallies = defaultdict[int, Counter](Counter)
    for unit, value in zip(units.tolist(), values.tolist(), strict=True):
        tallies[unit][value] += 1
    commonest = {unit: tally.most_common(1)[0][0] for unit, tally in tallies.items()}
    return np.array([commonest[unit] for unit in units.tolist()], values.dtype)


def classes_of_one_place(pictures: Dataset, places: np.ndarray) -> list[str]:
    """Names the classes all of whose pictures are known to come from a single place."""
    by_class = defaultdict(set)
    for label, place in zip(pictures.labels.tolist(), places, strict=True):
        by_class[pictures.class_names[label]].add(place)
    return sorted(name for name, seen in by_class.items() if len(seen) == 1 and "" not in seen)


def _headings(pictures: Dataset) -> list[str]:
    return list(dict.fromkeys(heading for cells in pictures.columns for heading, _ in cells))


def _folders(pictures: Dataset) -> list[str]:
    """Returns each picture's folder, less the parts that name its class or split."""
    names = [*pictures.class_names, ""]  # The label -1 takes the last.
    labels = (names[label] for label in pictures.labels)
    pairs = list(zip(map(os.path.dirname, pictures.paths), labels, strict=True))
    places = {}
    for folder, label in set(pairs):
        parts = Path(folder).parts
        kept = [part for part in parts if class_name(part) != label and not split_of(part)]
        places[folder, label] = str(Path(*kept))
    return [places[pair] for pair in pairs]
