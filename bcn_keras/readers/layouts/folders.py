"""Class folders, at any depth, with or without folders for the splits."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

from bcn_keras.common.console import caveat, in_silence, log, some
from bcn_keras.dataset.names import (
    is_container,
    is_storage,
    is_unlabelled,
    resemblance,
    splits_among,
)
from bcn_keras.dataset.table import SPLIT_NAMES, Record, class_name
from bcn_keras.readers.layouts import ranks
from bcn_keras.readers.layouts.layout import Location, Reading
from bcn_keras.readers.lists.paths import shared_start
from bcn_keras.readers.questions import Choices, flag
from bcn_keras.readers.sorted_mark import question_about
from bcn_keras.readers.walk import is_picture_name, name_passed_over

Folders = tuple[str, ...]  # The names on the way to a picture.
INNERMOST = -1  # As --class_depth: the folders above the classes are subjects or sites.


class Place(NamedTuple):
    """A folder of pictures: its split, and the names that are left to say its class."""

    split: str
    folders: Folders


def read(location: Location) -> Reading | None:
    name_passed_over(location.files, location.path)
    pictures, depth = _pictures(location), location.options.class_depth
    unlabelled = [at for at in pictures if any(map(is_unlabelled, at))]
    places = _places(pictures.keys() - unlabelled)
    classes = _classes(places, depth)
    labels = {each.label for each in classes.values()}
    if not labels or (not depth and len(labels) == 1 and all(map(is_container, labels))):
        return None
    has_splits = any(place.folders != at for at, place in places.items())
    if unlabelled:
        caveat(f"Left out as unlabelled: the pictures in {some([Path(*at) for at in unlabelled])}.")
    elsewhere = sorted(pictures.keys() - places.keys() - {*unlabelled})
    if outside := [Path(*at, path.name) for at in elsewhere for path in pictures[at]]:
        where = "a class folder of train/, val/ or test/" if has_splits else "a class folder"
        caveat(f"Left out, since they are not in {where}: {some(outside)}.")
    records = [classes[at]._replace(path=str(path)) for at in classes for path in pictures[at]]
    records += [Record(str(path)) for at in unlabelled for path in pictures[at]]
    layout = "class folders" + " with folders for the splits" * has_splits
    if groups := sorted({each.group for each in classes.values()} - {""}):
        layout += f", in the groups {some(groups, 3)}"
    if depth:
        return Reading(layout, records, ("class_depth",))
    namesakes = sorted(label for label in labels if "/" in label)
    is_numbered = any(re.search(r"\d.*/", name) for name in namesakes)  # As subjects often are.
    is_crossed = is_numbered or 2 * len(namesakes) > len(labels)
    if namesakes and not is_crossed:
        log.warning("Folders of one name are read as different classes: %s.", some(namesakes))
    question = question_about(location.path, [paths[0] for paths in pictures.values()])
    if is_crossed and not question:
        question = f"The same folders lie inside several others in {location.options.data}."
    return Reading(layout, records, ("class_depth",), _choices(places), question)


def likely_readings(location: Location) -> tuple[dict[str, Record], Choices]:
    """Each picture as the folders give it, and the depths at which they look like classes."""
    with in_silence():
        reading = read(location) or Reading("", [])
    choices = (reading.choices or {}).items()
    likely = {flags: own for flags, own in choices if len(own) > 1 and not resemblance(own)}
    return {record.path: record for record in reading.records}, likely


def _choices(places: dict[Folders, Place]) -> Choices:
    """A depth for each way to divide the pictures."""
    deepest = max(len(place.folders) for place in places.values())
    depths: dict[frozenset[str], int] = {}
    for depth in (*range(1, deepest + 1), INNERMOST):
        depths.setdefault(frozenset(x.label for x in _classes(places, depth).values()), depth)
    dividing = {labels: depth for labels, depth in depths.items() if len(labels) > 1}
    return {flag("class_depth", depth): labels for labels, depth in (dividing or depths).items()}


def _pictures(location: Location) -> dict[Folders, list[Path]]:
    pictures, depth = defaultdict(list), len(location.path.parts)
    for path in location.files:
        if is_picture_name(path.name):
            pictures[path.parts[depth:-1]].append(path)
    return pictures


def _split_level(every: Collection[Folders]) -> tuple[int, dict[str, str]]:
    """How deep the splits' folders lie, and which they are."""
    for depth in range(max(map(len, every), default=0)):
        names = [at[depth] for at in every if len(at) > depth]
        splits = splits_among(set(names))
        # A folder named "train" with no class folders inside is a class: one of vehicles, say.
        is_top = len({at[:depth] for at in every if at}) == 1  # But for any wrappers.
        rests = (at[depth:] for at in every)
        if is_top and any(len(set(at)) > 1 and at[0].lower() in SPLIT_NAMES for at in rests):
            return depth, splits
        inside = [at for at in every if len(at) > max(depth, 1) and at[depth] in splits]
        if len(set(splits.values())) > 1 and 2 * len(inside) >= len(names):
            return depth, splits
    return 0, {}


def _places(every: Collection[Folders]) -> dict[Folders, Place]:
    """Takes the splits' folders out, with their doubles and any wrapper around them."""
    depth, splits = _split_level(every)
    if not splits:
        return {at: Place("train", at) for at in every if at}
    inside = [at for at in every if len(at) > depth and at[depth] in splits]
    not_doubled = {at[depth] for at in inside if at[depth + 1 : depth + 2] != (at[depth],)}
    # Folders above the splits stay if they differ, as in cat/train and dog/train.
    outer = [i for i in range(depth) if len({at[i] for at in inside}) > 1]
    places = {}
    for at in inside:
        below = at[depth + (1 if at[depth] in not_doubled else 2) :]
        if folders := (*(at[i] for i in outer), *below):
            places[at] = Place(splits[at[depth]], folders)
    if "train" not in splits.values():  # So the class folders beside test/ are for training.
        beside = (at for at in every if len(at) > depth and at[depth] not in splits)
        places |= {at: Place("train", at[depth:]) for at in beside if not outer}
    return places


def _cut(places: dict[Folders, Place], depth: int | None) -> dict[Folders, Place]:
    """Takes off the folders inside a class, such as images/ and day1/."""
    if depth and depth != INNERMOST:
        return {at: Place(split, folders[:depth]) for at, (split, folders) in places.items()}
    while True:
        every = {place.folders for place in places.values()}
        with_classes = {folders[:-1] for folders in every if not is_storage(folders[-1])} | {()}
        cut = {f: f if f[:-1] in with_classes else f[:-1] for f in every}
        # In embryo/day1 and embryo/day2 the days are all that there is to tell apart.
        if set(cut.values()) == every or len(set(cut.values())) < min(len(every), 2):
            return places
        places = {at: Place(split, cut[folders]) for at, (split, folders) in places.items()}


def _namesakes(places: Collection[Place]) -> set[str]:
    uses = Counter((class_name(folders[-1]), split) for split, folders in set(places))
    return {name for (name, _), count in uses.items() if count > 1}


def _classes(whole: dict[Folders, Place], depth: int | None) -> dict[Folders, Record]:
    """For each folder, the record that its pictures share.

    Folders of one name are one class if only subjects or sites keep them apart, which are then the
    groups. Under any other parents they are different classes, named by their paths.
    """
    places, groups = dict(_cut(whole, depth)), {}
    if depth == INNERMOST or _namesakes(places.values()):
        wrappers = len(shared_start(place.folders[:-1] for place in places.values()))
        for at, (split, (*outer, own)) in list(places.items()):
            subjects = [x for x in outer[wrappers:] if depth == INNERMOST or is_storage(x)]
            groups[at] = "".join(subjects[:1])
            places[at] = Place(split, (*(x for x in outer if x not in subjects), own))
    shared, classes = _namesakes(places.values()), {}
    for at, (split, folders) in places.items():
        label = class_name("/".join(folders) if class_name(folders[-1]) in shared else folders[-1])
        lineage = ranks.of_folders(folders)
        classes[at] = Record("", label, split, groups.get(at, ""), lineage=lineage)
    return classes
