"""Pascal VOC, as LabelImg, CVAT and Roboflow write it: an XML file of objects for each picture."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from xml.etree.ElementTree import Element

from bcn_keras.common.errors import UserError
from bcn_keras.dataset.names import split_on_the_way
from bcn_keras.readers.formats.class_folders import unless_class_folders
from bcn_keras.readers.formats.downloads import name_of, pictures_at
from bcn_keras.readers.formats.export import Annotation, Export
from bcn_keras.readers.formats.markup import read_xml
from bcn_keras.readers.formats.sheets import SheetRow
from bcn_keras.readers.layouts.layout import Location
from bcn_keras.readers.lists.text import read_lines

LAYOUT = "Pascal VOC annotations"
CORNERS = ("xmin", "ymin", "xmax", "ymax")
SPLIT_LISTS = ("trainval", "train", "val", "test")  # A later one wins.
MASKS = re.compile("segmentation|mask|trimap", re.IGNORECASE)
SAMPLE = 20  # XML files that are opened to tell VOC's from a scanner's or a camera's.


def find(location: Location) -> list[Export]:
    root = location.path
    files = [x for x in location.files if x.name.lower().endswith(".xml")] if root.is_dir() else []
    if not any(map(_is_annotation, files[:: 1 + len(files) // SAMPLE])):
        return []
    pictures, splits = defaultdict(list), _splits(location.files)
    for picture in pictures_at(location):
        pictures[name_of(picture)].append(picture)
    annotations = []
    for file in files:
        *folders, _ = (place := file.relative_to(root)).parts
        try:
            document = read_xml(file)
        except UserError:
            annotations.append(Annotation(str(place), "", problem="it is not valid XML"))
            continue
        if document.tag == "annotation":
            # Pictures are renamed along with their files, and the name inside goes stale.
            written = document.findtext("filename", "").strip() or file.stem
            named = pictures.get(name_of(file.stem)) or pictures.get(name_of(written), [])
            split = splits.get(file.stem) or split_on_the_way(folders) or ""
            whole = Annotation(str(place), _nearest(named, file) or written, split=split)
            annotations += list(_objects(whole, document)) or [whole]
    return unless_class_folders(location, Export(LAYOUT, root, annotations), "name")


def _is_annotation(file: Path) -> bool:
    try:
        document = read_xml(file)
    except UserError:
        return False
    return document.tag == "annotation" and any(x.tag in ("object", "size") for x in document)


def _splits(files: Sequence[Path]) -> dict[str, str]:
    """By the pictures' names, from ImageSets/Main."""
    lists = [x for x in files if x.parent.name.lower() == "main" and x.suffix.lower() == ".txt"]
    return {
        line: split
        for split in SPLIT_LISTS
        for file in lists
        if file.stem.lower() == split
        for line in read_lines(file)
    }


def _nearest(pictures: Sequence[str], file: Path) -> str:
    """Of namesakes, the one whose folders are most like the file's. A mask is no photo."""

    def likeness(picture: str) -> tuple[bool, int]:
        folders = Path(picture).parent.parts
        is_photo = not MASKS.search(Path(picture).parent.name)
        return is_photo, -len({*folders} ^ {*file.absolute().parent.parts})

    best = sorted(pictures, key=likeness, reverse=True)[:2]
    return best[0] if len(best) == len({*map(likeness, best)}) > 0 else ""


def _objects(picture: Annotation, document: Element) -> Iterator[Annotation]:
    sides = (document.findtext(f"size/{name}", "").strip() for name in ("width", "height"))
    size = [int(side) if side.isdecimal() else 0 for side in sides]
    for each in document.findall("object"):
        row = SheetRow.of({field.tag: field.text for field in each if not len(field)})
        corners = [each.findtext(f"bndbox/{name}", "").strip() for name in CORNERS]
        yield picture._replace(label=row.get("name"), rows=[row]).with_box(corners, "corners", size)
