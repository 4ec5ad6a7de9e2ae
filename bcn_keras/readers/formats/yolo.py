"""Reads YOLO as Darknet, Ultralytics and Roboflow keep it: a text file of boxes per picture."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import yaml

from bcn_keras.common.console import caveat
from bcn_keras.common.errors import UserError, first_line
from bcn_keras.dataset.names import split_in_folders, split_of
from bcn_keras.images.boxes import LARGEST_FRACTION
from bcn_keras.readers.formats.class_folders import unless_class_folders
from bcn_keras.readers.formats.export import Annotation, Export
from bcn_keras.readers.formats.fuller_lists import asking_of_fuller_lists
from bcn_keras.readers.formats.sheets import SheetRow
from bcn_keras.readers.layouts.layout import Location
from bcn_keras.readers.lists.paths import Locator
from bcn_keras.readers.lists.text import parsing_as, read_lines, read_text
from bcn_keras.readers.walk import find_files, is_picture_name

LAYOUT = "a YOLO set"
HOW_TO_MEND = "It needs names, as a list or by their numbers."
NAME_LIST_ENDINGS = ("classes.txt", ".names", "_darknet.labels")
YAML_SUFFIXES = (".yaml", ".yml")
BOX_LINE = re.compile(r"\d+(\.0*)?(\s+-?[01]?[.,]?\d+(e-?\d+)?){4}(\s.*)?", re.IGNORECASE)
BYTE_ORDER_MARKS = b"\xef\xbb\xbf\xff\xfe"
MAX_FILES_PROBED = 50  # Text files that are opened to tell boxes from captions.


def find(location: Location) -> list[Export]:
    """Finds a YOLO set, given its folder, its data.yaml or its list of class names.

    Raises:
        UserError: A data.yaml is given, but no picture has a file of boxes.
    """
    path = location.path
    if path.is_file() and not path.name.lower().endswith((*YAML_SUFFIXES, *NAME_LIST_ENDINGS)):
        return []
    given_settings = _read_settings(path) if path.is_file() else None
    root = _find_root(location, given_settings or {})
    files = location.files if root == path else list(find_files(root))
    label_files = _match_label_files(files)
    if not _hold_boxes([file for file in label_files.values() if file]):
        if given_settings and path.suffix.lower() in YAML_SUFFIXES:
            raise UserError(
                f"{path} describes {LAYOUT}, but no picture under {root} has a text file of boxes. "
                "Give the folder that holds images/ and labels/ as --image_root."
            )
        return []
    # The folder of a single split has its settings above it.
    above = sorted(filter(Path.is_file, root.parent.iterdir())) if split_of(root.name) else []
    settings_file, settings = _find_settings([path] if path.is_file() else [*files, *above], root)
    annotations = _read_annotations(label_files, root, settings_file, settings)
    return [
        asking_of_fuller_lists(location, export, "class")
        for export in unless_class_folders(location, Export(LAYOUT, path, annotations), "class")
    ]


def _read_annotations(
    label_files: dict[Path, Path | None], root: Path, settings_file: Path, settings: dict[str, Any]
) -> list[Annotation]:
    """Returns an annotation for each box, and for each picture that has none."""
    with parsing_as(LAYOUT, settings_file, HOW_TO_MEND):
        class_names = _class_names(settings)
        split_by_path = _declared_splits(settings, root, settings_file.parent)
    if not class_names:
        caveat(f"{root} has no data.yaml or classes.txt, so its classes go by their numbers.")
    splits = _assign_splits(list(label_files), root, split_by_path)
    has_keypoints = "kpt_shape" in settings
    annotations = []
    for file, label_file in label_files.items():
        picture = Annotation(file.name, os.path.abspath(file), split=splits[file])
        boxes = []
        if label_file:
            boxes = list(_read_boxes(picture, label_file, root, class_names, has_keypoints))
        annotations += boxes or [picture]
    return annotations


def _assign_splits(
    pictures: list[Path], root: Path, split_by_path: dict[str, str]
) -> dict[Path, str]:
    """Returns each picture's split, as the settings declare it or else as its folders name it."""
    declared = {picture: _declared_split_of(picture, split_by_path) for picture in pictures}
    declares_training = "train" in declared.values()
    splits = {}
    for picture in pictures:
        split = declared[picture] or split_in_folders(picture.relative_to(root).parts[:-1]) or ""
        if split == "train" and declares_training:
            split = declared[picture]  # A folder such as train_old may hold anything.
        splits[picture] = split
    return splits


def _declared_split_of(picture: Path, split_by_path: dict[str, str]) -> str:
    """Returns the split that data.yaml puts a picture or one of its folders in, if it does."""
    paths = (os.path.abspath(path) for path in (picture, *picture.parents))
    return next(filter(None, map(split_by_path.get, paths)), "")


def _find_root(location: Location, settings: dict[str, Any]) -> Path:
    """Returns the folder that holds the set's pictures and label files."""
    path = location.path
    if location.options.image_root or path.is_dir():
        return Path(location.locator.root)
    if path.parent.name.lower() == "labels":
        return path.parent.parent
    declared = path.parent / str(settings.get("path") or "")
    return Path(os.path.normpath(declared)) if declared.is_dir() else path.parent


def _match_label_files(files: Sequence[Path]) -> dict[Path, Path | None]:
    """Returns each picture's text file, or `None` for a picture that has none.

    The file has the picture's path with labels in place of images, or lies beside the picture. In
    any other folder, it must be the only text file of its name, and the picture the only picture.
    """
    texts = {str(file).lower(): file for file in files if file.name.lower().endswith(".txt")}
    if not texts:
        return {}
    pictures = [file for file in files if is_picture_name(file.name)]
    picture_counts = Counter(picture.stem.lower() for picture in pictures)
    texts_by_stem = defaultdict(list)
    for text in texts.values():
        texts_by_stem[text.stem.lower()].append(text)

    def label_file_of(picture: Path) -> Path | None:
        namesakes = texts_by_stem.get(picture.stem.lower())
        if not namesakes:
            return None
        beside = str(picture.with_suffix(".txt")).lower()
        in_labels = re.sub(r"(.*[\\/])(?:jpeg)?images([\\/])", r"\1labels\2", beside)
        usual = texts.get(in_labels) or texts.get(beside)
        if usual:
            return usual
        is_unique = len(namesakes) == 1 and picture_counts[picture.stem.lower()] == 1
        return namesakes[0] if is_unique else None

    return {picture: label_file_of(picture) for picture in pictures}


def _hold_boxes(texts: Sequence[Path]) -> bool:
    """Returns whether most of a sample of the text files start with a box."""
    filled = [text for text in texts if text.is_file() and text.stat().st_size][:MAX_FILES_PROBED]
    first_lines = [line for text in filled for _, line in _numbered_lines(text)[:1]]
    box_lines = [line for line in first_lines if BOX_LINE.fullmatch(line)]
    return 2 * len(box_lines) > len(first_lines)


def _numbered_lines(label_file: Path) -> list[tuple[int, str]]:
    """Returns the lines that are not blank, each after its number.

    The files hold only numbers, so their encoding does not matter: any other byte makes a bad line.
    """
    contents = label_file.read_bytes().replace(b"\0", b"").lstrip(BYTE_ORDER_MARKS)
    lines = enumerate(contents.decode("latin-1").splitlines(), start=1)
    return [(number, line.strip()) for number, line in lines if line.strip()]


def _read_settings(file: Path) -> dict[str, Any] | None:
    """Reads a data.yaml or a list of class names, or returns `None` for any other file."""
    if file.name.lower().endswith((*NAME_LIST_ENDINGS, "labels.txt")):
        return {"names": read_lines(file)}
    if file.suffix.lower() not in YAML_SUFFIXES:
        return None
    try:
        # Every value is read as text, so that a class named no or 007 stays as it is.
        settings = yaml.load(read_text(file), yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError) as error:
        raise UserError(f"{file} is not valid YAML: {first_line(error)}. Mend it.") from None
    return settings if isinstance(settings, dict) and "names" in settings else None


def _find_settings(files: Sequence[Path], root: Path) -> tuple[Path, dict[str, Any]]:
    """Returns the file that names the classes and its settings, or else `root` and no settings.

    Raises:
        UserError: Two files of the same kind name different classes.
    """
    for endings in (YAML_SUFFIXES, NAME_LIST_ENDINGS, ("labels.txt",)):
        candidates = (file for file in files if file.name.lower().endswith(endings))
        found = [(file, settings) for file in candidates if (settings := _read_settings(file))]
        if not found:
            continue
        first_file, first_settings = found[0]
        for file, settings in found[1:]:
            if settings["names"] != first_settings["names"]:
                raise UserError(
                    f"{first_file} and {file} name different classes. Give one of them as --data."
                )
        return first_file, first_settings
    return root, {}


def _class_names(settings: dict[str, Any]) -> dict[int, str]:
    """Returns the names of the classes by their numbers, from a list or a mapping."""
    names = settings.get("names", [])
    if isinstance(names, str):
        raise ValueError(f"its names are {names!r}")
    pairs = names.items() if isinstance(names, dict) else enumerate(names)
    return {int(number): name.strip() for number, name in pairs}


def _declared_splits(settings: dict[str, Any], root: Path, settings_folder: Path) -> dict[str, str]:
    """Returns the split of each folder or picture that the settings name, by its full path.

    What is trained on is no test, so training wins where a path is named twice.
    """
    splits: dict[str, str] = {}
    locator = Locator(root)
    for split in ("test", "val", "train"):
        entries = settings.get(split) or []
        if isinstance(entries, str):
            entries = [entries]
        for entry in entries:
            name = entry.replace("\\", "/")
            # Roboflow writes ../train/images for what lies beside the file.
            candidates = (root / name, settings_folder / name, root / name.removeprefix("../"))
            for path in filter(Path.exists, candidates):
                listed = read_lines(path) if path.is_file() else []
                pictures = locator.starting_in(path.parent).locate(path, listed)
                splits |= dict.fromkeys([os.path.abspath(path), *pictures], split)
    return splits


def _read_boxes(
    picture: Annotation,
    label_file: Path,
    root: Path,
    class_names: dict[int, str],
    has_keypoints: bool,
) -> Iterator[Annotation]:
    """Yields the picture with the label and box of each line in its file, or with a problem."""
    for number, line in _numbered_lines(label_file):
        placed = picture._replace(place=f"{label_file.relative_to(root)}, line {number}")
        yield _parse_line(placed, line, class_names, has_keypoints)


def _parse_line(
    picture: Annotation, line: str, class_names: dict[int, str], has_keypoints: bool
) -> Annotation:
    """Gives a picture the label and box of one line.

    A line has a class's number, then a box or a polygon's points. A model's line ends in its
    confidence.
    """
    malformed = "it is not a class's number and a box in fractions"
    try:
        class_number, *numbers = map(float, line.replace(",", ".").split())
    except ValueError:
        return picture._replace(problem=malformed)
    if has_keypoints:
        numbers = numbers[:4]
    has_confidence = len(numbers) % 2 == 1
    coordinates = numbers[:-1] if has_confidence else numbers
    if len(coordinates) < 4 or not class_number.is_integer() or max(coordinates) > LARGEST_FRACTION:
        return picture._replace(problem=malformed)
    if class_names and int(class_number) not in class_names:
        return picture._replace(problem=f"no class has the number {class_number:g}")

    label = class_names.get(int(class_number), f"{class_number:g}")
    labelled = picture._replace(
        label=label, rows=[SheetRow.from_fields({"class": label})], is_confirmed=not has_confidence
    )
    if len(coordinates) == 4:
        return labelled.with_box(coordinates, "centre and size")
    xs, ys = coordinates[::2], coordinates[1::2]
    return labelled.with_box([min(xs), min(ys), max(xs), max(ys)], "corners")
