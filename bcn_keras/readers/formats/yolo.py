"""YOLO, as Darknet, Ultralytics and Roboflow keep it: a text file of boxes for each picture."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import yaml

from bcn_keras.common.console import caveat
from bcn_keras.common.errors import UserError, first_line
from bcn_keras.dataset.names import split_of, split_on_the_way
from bcn_keras.readers.formats.class_folders import unless_class_folders
from bcn_keras.readers.formats.export import Annotation, Export
from bcn_keras.readers.formats.sheets import SheetRow
from bcn_keras.readers.layouts.layout import Location
from bcn_keras.readers.lists.paths import Locator
from bcn_keras.readers.lists.text import parsing_as, read_lines, read_text
from bcn_keras.readers.walk import find_files, is_picture_name

LAYOUT = "a YOLO set"
MEND = "It needs names, as a list or by their numbers."
NAME_LISTS = ("classes.txt", ".names", "_darknet.labels")  # How their names end.
SETTINGS = (".yaml", ".yml")
LINE = re.compile(r"\d+(\.0*)?(\s+-?[01]?[.,]?\d+(e-?\d+)?){4}(\s.*)?", re.IGNORECASE)
SAMPLE = 50  # Text files that are opened to tell boxes from captions.


def find(location: Location) -> list[Export]:
    """From the folder, its data.yaml or its list of names."""
    path = location.path
    if path.is_file() and not path.name.lower().endswith((*SETTINGS, *NAME_LISTS)):
        return []
    settings = _settings(path) if path.is_file() else None
    root = _root(location, settings or {})
    files = location.files if root == path else list(find_files(root))
    texts = _label_files(files)
    if not _hold_boxes([text for text in texts.values() if text]):
        if settings and path.suffix.lower() in SETTINGS:
            raise UserError(
                f"{path} describes {LAYOUT}, but no picture under {root} has a text file of boxes. "
                "Give the folder that holds images/ and labels/ as --image_root."
            )
        return []
    above = sorted(filter(Path.is_file, root.parent.iterdir())) if split_of(root.name) else []
    source, settings = _described([path] if path.is_file() else [*files, *above], root)
    with parsing_as(LAYOUT, source, MEND):
        names, splits = _names(settings), _splits(settings, root, source.parent)
    if not names:
        caveat(f"{root} has no data.yaml or classes.txt, so its classes go by their numbers.")
    named = {picture: _named_split(picture, splits) for picture in texts}
    annotations, names_training = [], "train" in named.values()
    for picture, text in texts.items():
        split = named[picture] or split_on_the_way(picture.relative_to(root).parts[:-1]) or ""
        if split == "train" and names_training:
            split = named[picture]  # A folder such as train_old may hold anything.
        whole = Annotation(picture.name, os.path.abspath(picture), split=split)
        boxes = _boxes(whole, text, root, names, "kpt_shape" in settings) if text else ()
        annotations += list(boxes) or [whole]
    return unless_class_folders(location, Export(LAYOUT, path, annotations), "class")


def _named_split(picture: Path, splits: dict[str, str]) -> str:
    """Gives the split that data.yaml puts a picture or one of its folders in, if it does."""
    places = (os.path.abspath(place) for place in (picture, *picture.parents))
    return next(filter(None, map(splits.get, places)), "")


def _root(location: Location, settings: dict[str, Any]) -> Path:
    path = location.path
    if location.options.image_root or path.is_dir():
        return Path(location.locator.root)
    if path.parent.name.lower() == "labels":
        return path.parent.parent
    named = path.parent / str(settings.get("path") or "")
    return Path(os.path.normpath(named)) if named.is_dir() else path.parent


def _label_files(files: Sequence[Path]) -> dict[Path, Path | None]:
    """Each picture's. It has the same path with labels in place of images, or lies beside it.

    In any other folder, it must be the only one of its name, and so must the picture.
    """
    texts = {str(file).lower(): file for file in files if file.name.lower().endswith(".txt")}

    def of(picture: Path) -> Path | None:
        beside = str(picture.with_suffix(".txt")).lower()
        apart = re.sub(r"(.*[\\/])(?:jpeg)?images([\\/])", r"\1labels\2", beside)
        is_alone = len(namesakes := by_stem[picture.stem.lower()]) == uses[picture.stem] == 1
        return texts.get(apart) or texts.get(beside) or (namesakes[0] if is_alone else None)

    pictures = [file for file in files if is_picture_name(file.name)] if texts else []
    uses, by_stem = Counter(picture.stem for picture in pictures), defaultdict(list)
    for text in texts.values():
        by_stem[text.stem.lower()].append(text)
    return {x: of(x) if x.stem.lower() in by_stem else None for x in pictures}


def _hold_boxes(texts: Sequence[Path]) -> bool:
    filled = [text for text in texts if text.is_file() and text.stat().st_size][:SAMPLE]
    firsts = [line for text in filled for line in _lines(text)[:1]]
    return 2 * sum(bool(LINE.fullmatch(line)) for _, line in firsts) > len(firsts)


def _lines(text: Path) -> list[tuple[int, str]]:
    """They hold only numbers, so any other byte makes a bad line."""
    contents = text.read_bytes().replace(b"\0", b"").lstrip(b"\xef\xbb\xbf\xff\xfe")
    lines = enumerate(contents.decode("latin-1").splitlines(), start=1)
    return [(number, line.strip()) for number, line in lines if line.strip()]


def _settings(file: Path) -> dict[str, Any] | None:
    """Of a data.yaml, or a list of names. `None` for any other file."""
    if file.name.lower().endswith((*NAME_LISTS, "labels.txt")):
        return {"names": read_lines(file)}
    if file.suffix.lower() not in SETTINGS:
        return None
    try:
        # As text, so that a class named no or 007 stays as it is.
        settings = yaml.load(read_text(file), yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError) as error:
        raise UserError(f"{file} is not valid YAML: {first_line(error)}. Mend it.") from None
    return settings if isinstance(settings, dict) and "names" in settings else None


def _described(files: Sequence[Path], root: Path) -> tuple[Path, dict[str, Any]]:
    """The file that names the classes, and what it says."""
    for suffixes in (SETTINGS, NAME_LISTS, ("labels.txt",)):
        named = (file for file in files if file.name.lower().endswith(suffixes))
        found = [(file, settings) for file in named if (settings := _settings(file))]
        for file, settings in found:
            if settings["names"] != found[0][1]["names"]:
                raise UserError(
                    f"{found[0][0]} and {file} name different classes. Give one of them as --data."
                )
        if found:
            return found[0]
    return root, {}


def _names(settings: dict[str, Any]) -> dict[int, str]:
    names = settings.get("names", [])
    if isinstance(names, str):
        raise ValueError(f"its names are {names!r}")
    pairs = names.items() if isinstance(names, dict) else enumerate(names)
    return {int(number): name.strip() for number, name in pairs}


def _splits(settings: dict[str, Any], root: Path, folder: Path) -> dict[str, str]:
    """By the full path of each folder or picture that it names. What is trained on is no test."""
    splits, locator = dict[str, str](), Locator(root)
    for split in ("test", "val", "train"):
        named = settings.get(split) or []
        for name in [named] if isinstance(named, str) else named:
            name = name.replace("\\", "/")
            # Roboflow writes ../train/images for what lies beside the file.
            places = (root / name, folder / name, root / name.removeprefix("../"))
            for place in filter(Path.exists, places):
                listed = read_lines(place) if place.is_file() else []
                found = locator.starting_in(place.parent).locate(place, listed)
                splits |= dict.fromkeys([os.path.abspath(place), *found], split)
    return splits


def _boxes(
    picture: Annotation, text: Path, root: Path, names: dict[int, str], has_keypoints: bool
) -> Iterator[Annotation]:
    """A line has a class, then a box or a polygon's points. A model's ends in its confidence."""
    for line, contents in _lines(text):
        each = picture._replace(place=f"{text.relative_to(root)}, line {line}")
        try:
            number, *numbers = map(float, contents.replace(",", ".").split())
        except ValueError:
            number, numbers = 0, []
        numbers = numbers[:4] if has_keypoints else numbers
        is_guess = len(numbers) % 2 == 1
        points = numbers[: len(numbers) - is_guess]
        if len(points) < 4 or not number.is_integer() or max(points) > 1.1:
            yield each._replace(problem="it is not a class's number and a box in fractions")
        elif names and int(number) not in names:
            yield each._replace(problem=f"no class has the number {number:g}")
        else:
            label = names.get(int(number), f"{number:g}")
            each = each._replace(label=label, rows=[SheetRow.of({"class": label})])
            each = each._replace(is_confirmed=not is_guess)
            across, down = points[::2], points[1::2]
            if len(points) == 4:
                yield each.with_box(points, "centre and size")
            else:
                yield each.with_box([min(across), min(down), max(across), max(down)], "corners")
