"""Class folders, at any depth, with or without folders for the splits."""

from collections import Counter, defaultdict
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

from bcn_keras.console import caveat, log, some
from bcn_keras.dataset.layouts import ranks
from bcn_keras.dataset.layouts.layout import Location, Reading
from bcn_keras.dataset.names import is_container, is_storage, splits_among
from bcn_keras.dataset.table import SPLIT_NAMES, Record, class_name
from bcn_keras.dataset.walk import is_picture_name, name_passed_over

Folders = tuple[str, ...]  # The names on the way to a picture.


class Place(NamedTuple):
    """A folder of pictures: its split, and the names that are left to say its class."""

    split: str
    folders: Folders


def read(location: Location) -> Reading | None:
    name_passed_over(location.files, location.path)
    pictures = _pictures(location)
    whole = _places(pictures)
    places = _cut_to_classes(whole, location.options.class_depth)
    names = _labels(places)
    is_unlabelled = len(set(names.values())) == 1 and all(map(is_container, names.values()))
    if not places or (is_unlabelled and not location.options.class_depth):
        return None
    has_splits = any(place.split != "train" or place.folders != at for at, place in whole.items())
    outside = [Path(*at, path.name) for at in pictures if at not in places for path in pictures[at]]
    if outside:
        where = "a class folder of train/, val/ or test/" if has_splits else "a class folder"
        caveat(f"Left out, since they are not in {where}: {some(outside)}.")
    if location.options.class_depth is None:
        _name_the_other_reading(whole, places, names)
    records = [
        Record(str(path), names[at], place.split, lineage=lineage)
        for at, place in places.items()
        for lineage in [ranks.of_folders(place.folders)]
        for path in pictures[at]
    ]
    return Reading(
        "class folders" + " with folders for the splits" * has_splits, records, ("class_depth",)
    )


def labels(location: Location) -> dict[str, str]:
    """The class that `read` would give each picture."""
    pictures = _pictures(location)
    places = _cut_to_classes(_places(pictures), location.options.class_depth)
    return {str(path): label for at, label in _labels(places).items() for path in pictures[at]}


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


def _cut_to_classes(places: dict[Folders, Place], depth: int | None) -> dict[Folders, Place]:
    """Takes off the folders inside a class, such as images/ and day1/."""
    if depth:
        return {at: Place(split, folders[:depth]) for at, (split, folders) in places.items()}
    while True:
        every = {place.folders for place in places.values()}
        with_classes = {folders[:-1] for folders in every if not is_storage(folders[-1])} | {()}
        cut = {f: f if f[:-1] in with_classes else f[:-1] for f in every}
        # In embryo/day1 and embryo/day2 the days are all that there is to tell apart.
        if set(cut.values()) == every or len(set(cut.values())) < min(len(every), 2):
            return places
        places = {at: Place(split, cut[folders]) for at, (split, folders) in places.items()}


def _labels(places: dict[Folders, Place]) -> dict[Folders, str]:
    """Folders of one name under different parents are different classes, named by their paths."""
    spelt = {at: Place(s, tuple(map(class_name, folders))) for at, (s, folders) in places.items()}
    namesakes = Counter((folders[-1], split) for split, folders in set(spelt.values()))
    shared = {name for (name, _), count in namesakes.items() if count > 1}
    return {at: "/".join(f) if f[-1] in shared else f[-1] for at, (_, f) in spelt.items()}


def _name_the_other_reading(
    whole: dict[Folders, Place], places: dict[Folders, Place], labels: dict[Folders, str]
) -> None:
    if cut := next((at for at in places if places[at] != whole[at]), None):
        log.info(
            "Folders such as %s are read as parts of a class, here %s. --class_depth=%d makes "
            "classes of them.",
            *("/".join(whole[cut].folders), labels[cut], len(whole[cut].folders)),
        )
    nested = [at for at, place in places.items() if len(place.folders) > 1]
    namesakes = [at for at in nested if "/" in labels[at]]
    if namesakes or len({places[at].folders[:-1] for at in places}) > 1:
        folders = places[(namesakes or nested)[0]].folders
        (log.warning if namesakes else log.info)(
            "Folders such as %s are read as classes of their own. If the class is %s, give "
            "--class_depth=%d.",
            *("/".join(folders), folders[-2], len(folders) - 1),
        )
