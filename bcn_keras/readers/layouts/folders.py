"""The reader for class folders, at any depth, with or without folders for the splits."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

from bcn_keras.common.console import caveat, in_silence, log, some
from bcn_keras.dataset.names import (
    is_container,
    is_storage,
    non_class_kind,
    splits_among,
)
from bcn_keras.dataset.table import SPLIT_NAMES, Record, class_name
from bcn_keras.readers.layouts import ranks
from bcn_keras.readers.layouts.layout import Location, Reading
from bcn_keras.readers.lists.paths import shared_start
from bcn_keras.readers.questions import Choices, format_flag
from bcn_keras.readers.sorted_mark import question_if_model_sorted
from bcn_keras.readers.walk import is_picture_name, log_skipped_files

Folders = tuple[str, ...]  # The names of the folders between --data and a picture.
INNERMOST = -1  # As --class_depth: the folders above the classes are subjects or sites.


class ClassPath(NamedTuple):
    """A folder of pictures as its split, and the folders' names that are left to give its class."""

    split: str
    folders: Folders


ClassPaths = dict[Folders, ClassPath]


def read(location: Location) -> Reading | None:
    """Reads a folder of class folders. Returns `None` if it has none."""
    log_skipped_files(location.files, location.path)
    depth = location.options.class_depth
    pictures = _pictures_by_folder(location)
    unlabelled = [folder for folder in pictures if not all(map(location.is_class, folder))]
    class_paths = _separate_splits(pictures.keys() - unlabelled)
    templates = _record_templates(class_paths, depth)
    labels = {template.label for template in templates.values()}
    is_only_a_container = len(labels) == 1 and all(map(is_container, labels))
    if not labels or (is_only_a_container and not depth):
        return None

    has_splits = any(path.folders != folder for folder, path in class_paths.items())
    _report_left_out(pictures, class_paths, unlabelled, has_splits)
    records = [
        template._replace(path=str(path))
        for folder, template in templates.items()
        for path in pictures[folder]
    ]
    records += [Record(str(path)) for folder in unlabelled for path in pictures[folder]]
    layout = _describe_layout(templates.values(), has_splits)
    if depth:
        return Reading(layout, records, flags=("class_depth",))
    question = _find_question(location, pictures, labels)
    choices = _depth_choices(class_paths)
    return Reading(layout, records, flags=("class_depth",), choices=choices, question=question)


def likely_readings(location: Location) -> tuple[dict[str, Record], Choices]:
    """Reads the class folders in silence, so that another source of labels can be compared.

    Returns:
        Each picture's record by its path, and the depths at which the folders look like classes.
    """
    with in_silence():
        reading = read(location)
    if not reading:
        return {}, {}
    likely = {
        flags: classes
        for flags, classes in (reading.choices or {}).items()
        if len(classes) > 1 and not non_class_kind(classes)
    }
    return {record.path: record for record in reading.records}, likely


def _report_left_out(
    pictures: dict[Folders, list[Path]],
    class_paths: ClassPaths,
    unlabelled: list[Folders],
    has_splits: bool,
) -> None:
    """Names the folders of unlabelled pictures, and the pictures outside any class folder."""
    if unlabelled:
        names = some([Path(*folder) for folder in unlabelled])
        caveat(f"Left out as unlabelled: the pictures in {names}.")
    elsewhere = sorted(pictures.keys() - class_paths.keys() - set(unlabelled))
    strays = [Path(*folder, path.name) for folder in elsewhere for path in pictures[folder]]
    if strays:
        where = "a class folder of train/, val/ or test/" if has_splits else "a class folder"
        caveat(f"Left out, since they are not in {where}: {some(strays)}.")


def _describe_layout(templates: Collection[Record], has_splits: bool) -> str:
    layout = "class folders"
    if has_splits:
        layout += " with folders for the splits"
    groups = sorted({template.group for template in templates} - {""})
    if groups:
        layout += f", in the groups {some(groups, 3)}"
    return layout


def _find_question(
    location: Location, pictures: dict[Folders, list[Path]], labels: set[str]
) -> str:
    """Returns what the user must settle before the folders count as classes, or an empty text.

    That is so if a model has sorted them, or if the folders above them may be subjects. A few
    classes of the same name under different parents get only a warning.
    """
    namesakes = sorted(label for label in labels if "/" in label)
    has_numbered_parents = any(re.search(r"\d.*/", name) for name in namesakes)
    may_be_subjects = has_numbered_parents or 2 * len(namesakes) > len(labels)
    if namesakes and not may_be_subjects:
        log.warning("Folders of one name are read as different classes: %s.", some(namesakes))
    question = question_if_model_sorted(location.path, [paths[0] for paths in pictures.values()])
    if may_be_subjects and not question:
        return f"The same folders lie inside several others in {location.options.data}."
    return question


def _depth_choices(class_paths: ClassPaths) -> Choices:
    """Returns a `--class_depth` for each way to divide the pictures.

    Depths that give a single class are offered only if there are no others.
    """
    deepest = max(len(path.folders) for path in class_paths.values())
    depths: dict[frozenset[str], int] = {}
    for depth in (*range(1, deepest + 1), INNERMOST):
        templates = _record_templates(class_paths, depth).values()
        depths.setdefault(frozenset(template.label for template in templates), depth)
    dividing = {labels: depth for labels, depth in depths.items() if len(labels) > 1}
    return {
        format_flag("class_depth", depth): labels for labels, depth in (dividing or depths).items()
    }


def _pictures_by_folder(location: Location) -> dict[Folders, list[Path]]:
    root_depth = len(location.path.parts)
    pictures = defaultdict(list)
    for path in location.files:
        if is_picture_name(path.name):
            pictures[path.parts[root_depth:-1]].append(path)
    return pictures


def _find_split_level(folders: Collection[Folders]) -> tuple[int, dict[str, str]]:
    """Returns how deep the splits' folders lie, and the split that each of their names means.

    There are no names if the pictures have no folders for the splits.
    """
    for depth in range(max(map(len, folders), default=0)):
        names = [folder[depth] for folder in folders if len(folder) > depth]
        splits = splits_among(set(names))
        has_only_wrappers_above = len({folder[:depth] for folder in folders if folder}) == 1
        if has_only_wrappers_above and any(_starts_with_split(path[depth:]) for path in folders):
            return depth, splits
        in_splits = [
            folder for folder in folders if len(folder) > max(depth, 1) and folder[depth] in splits
        ]
        if len(set(splits.values())) > 1 and 2 * len(in_splits) >= len(names):
            return depth, splits
    return 0, {}


def _starts_with_split(folder: Folders) -> bool:
    """Returns whether a path starts with a split's plain name, and has another name below it.

    A folder named "train" with no class folders inside is a class: one of vehicles, say.
    """
    return len(set(folder)) > 1 and folder[0].lower() in SPLIT_NAMES


def _separate_splits(folders: Collection[Folders]) -> ClassPaths:
    """Takes the splits' folders out of the paths, with any wrapper around them.

    A doubled one, as in train/train, goes too. Folders that can have no class are left out.
    """
    depth, splits = _find_split_level(folders)
    if not splits:
        return {folder: ClassPath("train", folder) for folder in folders if folder}
    deep_enough = [folder for folder in folders if len(folder) > depth]
    in_splits = [folder for folder in deep_enough if folder[depth] in splits]
    not_doubled = {
        folder[depth] for folder in in_splits if folder[depth + 1 : depth + 2] != (folder[depth],)
    }
    # Folders above the splits stay if they differ, as in cat/train and dog/train.
    kept_levels = [i for i in range(depth) if len({folder[i] for folder in in_splits}) > 1]
    class_paths = {}
    for folder in in_splits:
        split_name = folder[depth]
        above = tuple(folder[i] for i in kept_levels)
        below = folder[depth + 1 :] if split_name in not_doubled else folder[depth + 2 :]
        if above or below:
            class_paths[folder] = ClassPath(splits[split_name], above + below)
    if "train" not in splits.values() and not kept_levels:
        # The class folders beside test/ are then for training.
        for folder in deep_enough:
            if folder[depth] not in splits:
                class_paths[folder] = ClassPath("train", folder[depth:])
    return class_paths


def _cut_to_classes(class_paths: ClassPaths, depth: int | None) -> ClassPaths:
    """Takes off the folders inside a class: those below `depth`, or such as images/ and day1/."""
    if depth and depth != INNERMOST:
        return {
            folder: ClassPath(path.split, path.folders[:depth])
            for folder, path in class_paths.items()
        }
    while True:
        current = {path.folders for path in class_paths.values()}
        class_parents = {names[:-1] for names in current if not is_storage(names[-1])} | {()}
        shortened = {
            names: names if names[:-1] in class_parents else names[:-1] for names in current
        }
        remaining = set(shortened.values())
        # In embryo/day1 and embryo/day2 the days are all that there is to tell apart.
        if remaining == current or len(remaining) < min(len(current), 2):
            return class_paths
        class_paths = {
            folder: ClassPath(path.split, shortened[path.folders])
            for folder, path in class_paths.items()
        }


def _find_namesakes(class_paths: ClassPaths) -> set[str]:
    """Returns the names that several class folders of one split have."""
    distinct = set(class_paths.values())
    uses = Counter((class_name(path.folders[-1]), path.split) for path in distinct)
    return {name for (name, _), count in uses.items() if count > 1}


def _separate_groups(
    class_paths: ClassPaths, depth: int | None
) -> tuple[ClassPaths, dict[Folders, str]]:
    """Takes the folders of subjects or sites out of the paths.

    Returns:
        The paths without them, and each folder's group, which is the outermost of them.
    """
    num_wrappers = len(shared_start(path.folders[:-1] for path in class_paths.values()))
    without_groups = {}
    groups = {}
    for folder, path in class_paths.items():
        *parents, class_folder = path.folders
        subjects = [
            name for name in parents[num_wrappers:] if depth == INNERMOST or is_storage(name)
        ]
        other_parents = [name for name in parents if name not in subjects]
        without_groups[folder] = ClassPath(path.split, (*other_parents, class_folder))
        groups[folder] = subjects[0] if subjects else ""
    return without_groups, groups


def _record_templates(class_paths: ClassPaths, depth: int | None) -> dict[Folders, Record]:
    """Returns, for each folder, the record that its pictures share but for the path.

    Folders of one name are one class if only subjects or sites keep them apart, which are then the
    groups. Under any other parents they are different classes, named by their paths.
    """
    class_paths = _cut_to_classes(class_paths, depth)
    groups: dict[Folders, str] = {}
    if depth == INNERMOST or _find_namesakes(class_paths):
        class_paths, groups = _separate_groups(class_paths, depth)
    namesakes = _find_namesakes(class_paths)
    templates = {}
    for folder, (split, names) in class_paths.items():
        label = class_name(names[-1])
        if label in namesakes:
            label = class_name("/".join(names))
        templates[folder] = Record(
            path="",
            label=label,
            split=split,
            group=groups.get(folder, ""),
            lineage=ranks.lineage_of_folders(names),
        )
    return templates
