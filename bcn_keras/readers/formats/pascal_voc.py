"""Reads Pascal VOC as LabelImg, CVAT and Roboflow write it: an XML file for each picture."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from xml.etree.ElementTree import Element

from bcn_keras.common.console import log
from bcn_keras.common.errors import UserError
from bcn_keras.dataset.names import is_mask, split_in_folders
from bcn_keras.readers.formats.class_folders import unless_class_folders
from bcn_keras.readers.formats.downloads import FileKey, file_key, pictures_at
from bcn_keras.readers.formats.export import Annotation, Export
from bcn_keras.readers.formats.fuller_lists import asking_of_fuller_lists
from bcn_keras.readers.formats.markup import read_xml
from bcn_keras.readers.formats.sheets import SheetRow
from bcn_keras.readers.layouts.layout import Location
from bcn_keras.readers.lists.columns import parse_yes_no
from bcn_keras.readers.lists.text import read_lines

LAYOUT = "Pascal VOC annotations"
CORNERS = ("xmin", "ymin", "xmax", "ymax")
SPLIT_LISTS = ("trainval", "train", "val", "test")  # A later one wins.
MAX_FILES_PROBED = 20  # XML files that are opened to tell VOC's from a scanner's or a camera's.


def find(location: Location) -> list[Export]:
    """Returns one export for all the VOC files in a folder, if it has any."""
    root = location.path
    if not root.is_dir():
        return []
    files = [file for file in location.files if file.name.lower().endswith(".xml")]
    probed = files[:: 1 + len(files) // MAX_FILES_PROBED]
    if not any(map(_is_voc_file, probed)):
        return []
    splits = _read_split_lists(location.files)
    pictures = defaultdict(list)
    for picture in pictures_at(location):
        pictures[file_key(picture)].append(picture)
    annotations = []
    for file in files:
        annotations += _read_file(file, root, pictures, splits)
    export = Export(LAYOUT, root, _without_scored_difficult(annotations))
    return [
        asking_of_fuller_lists(location, export, "name")
        for export in unless_class_folders(location, export, "name")
    ]


def _without_scored_difficult(annotations: list[Annotation]) -> list[Annotation]:
    """Takes the labels off the `difficult` objects that would be scored, as VOC's rules say.

    Without a test split, the training pictures give the figures too.
    """
    has_tests = any(annotation.split in ("val", "test") for annotation in annotations)
    unscored_splits = ("train", "trainval") if has_tests else ()
    checked = [
        annotation._replace(is_confirmed=False)
        if parse_yes_no(annotation.get("difficult")) and annotation.split not in unscored_splits
        else annotation
        for annotation in annotations
    ]
    num_difficult = sum(1 for annotation in checked if not annotation.is_confirmed)
    if num_difficult:
        log.info("%d objects are marked difficult, and are not scored.", num_difficult)
    return checked


def _is_voc_file(file: Path) -> bool:
    try:
        document = read_xml(file)
    except UserError:
        return False
    has_voc_fields = any(child.tag in ("object", "size") for child in document)
    return document.tag == "annotation" and has_voc_fields


def _read_split_lists(files: Sequence[Path]) -> dict[str, str]:
    """Returns the split of each picture's name, from the lists in ImageSets/Main."""
    lists = [
        file
        for file in files
        if file.parent.name.lower() == "main" and file.suffix.lower() == ".txt"
    ]
    splits: dict[str, str] = {}
    for split in SPLIT_LISTS:
        for file in lists:
            if file.stem.lower() == split:
                splits |= dict.fromkeys(read_lines(file), split)
    return splits


def _read_file(
    file: Path, root: Path, pictures: Mapping[FileKey, list[str]], splits: dict[str, str]
) -> list[Annotation]:
    """Returns an annotation for each object in an XML file, or its bare picture if it has none."""
    relative_path = file.relative_to(root)
    try:
        document = read_xml(file)
    except UserError:
        return [Annotation(str(relative_path), "", problem="it is not valid XML")]
    if document.tag != "annotation":
        return []
    # Pictures are renamed along with their files, and the name inside goes stale.
    written_name = document.findtext("filename", "").strip() or file.stem
    namesakes = pictures.get(file_key(file.stem)) or pictures.get(file_key(written_name), [])
    picture = Annotation(
        place=str(relative_path),
        path=_nearest_picture(namesakes, file) or written_name,
        split=splits.get(file.stem) or split_in_folders(relative_path.parts[:-1]) or "",
    )
    return list(_read_objects(picture, document)) or [picture]


def _nearest_picture(namesakes: Sequence[str], file: Path) -> str:
    """Returns the picture whose folders are most like the file's, or "" if there is no single one.

    Any photo goes before a mask.
    """

    def likeness(picture: str) -> tuple[bool, int]:
        folder = Path(picture).parent
        is_photo = not is_mask(picture)
        differing_folders = set(folder.parts) ^ set(file.absolute().parent.parts)
        return is_photo, -len(differing_folders)

    ranked = sorted(namesakes, key=likeness, reverse=True)
    is_tie = len(ranked) > 1 and likeness(ranked[0]) == likeness(ranked[1])
    return ranked[0] if ranked and not is_tie else ""


def _read_objects(picture: Annotation, document: Element) -> Iterator[Annotation]:
    """Yields the picture with the label and box of each object in its document."""
    sides = (document.findtext(f"size/{name}", "").strip() for name in ("width", "height"))
    size = [int(side) if side.isdecimal() else 0 for side in sides]
    for element in document.findall("object"):
        row = SheetRow.from_fields({field.tag: field.text for field in element if len(field) == 0})
        corners = [element.findtext(f"bndbox/{name}", "").strip() for name in CORNERS]
        labelled = picture._replace(label=row.get("name"), rows=[row])
        yield labelled.with_box(corners, "corners", size)
