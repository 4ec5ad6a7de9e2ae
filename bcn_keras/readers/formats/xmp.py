"""Reads the keywords that digiKam, Lightroom and darktable write in a photo or its sidecar."""

import contextlib
from collections.abc import Sequence
from pathlib import Path
from xml.etree.ElementTree import Element

from bcn_keras.dataset.table import class_name
from bcn_keras.images.decoding import Image
from bcn_keras.readers.formats.export import Branch
from bcn_keras.readers.formats.machine_tags import with_machine_tags_as_branches
from bcn_keras.readers.formats.markup import parse_xml, read_xml

XmpField = tuple[str, str]  # An XMP field's namespace and prefixed name.

RDF = "http://www.w3.org/1999/02/22-rdf-syntax-ns#"
SUBJECT_FIELD = "http://purl.org/dc/elements/1.1/", "dc:subject"
# These list what `predict --xmp` has added: a model's guesses, and the labels of `--corrections`.
GUESSES_FIELD = "urn:bcn-keras:xmp/1.0/", "bcnKeras:keywords"
LABELS_FIELD = "urn:bcn-keras:xmp/1.0/", "bcnKeras:labels"
REJECTED_FIELD = (
    "urn:bcn-keras:xmp/1.0/",
    "bcnKeras:rejected",
)  # Guesses that a person has taken off.
# Where a sidecar has one of these, its program reads that first. Each has a separator between
# levels, and a look-alike that stands in for the separator within a name.
TREE_FIELDS = {
    ("http://ns.adobe.com/lightroom/1.0/", "lr:hierarchicalSubject"): ("|", "¦"),
    ("http://www.digikam.org/ns/1.0/", "digiKam:TagsList"): ("/", "∕"),
}
# The programs copy these fields' names of places and people among the keywords.
NAME_FIELDS = ("City", "State", "Country", "Location", "Sublocation", "PersonInImage", "Name")
NO_SEPARATOR = "\0"  # XML cannot hold this character, so nothing is split at it.


def keywords_of(photo: Path, sidecars: Sequence[Path]) -> set[Branch]:
    """Returns a person's keywords from the first sidecar that has any, or else from the photo."""
    for sidecar in sidecars:
        if sidecar.stat().st_size == 0:
            continue
        keywords = _human_keywords(read_xml(sidecar))
        if keywords:
            return keywords
    packet = embedded_packet(photo)
    return _human_keywords(parse_xml(packet, photo)) if packet else set()


def embedded_packet(photo: Path) -> bytes:
    """Returns the XMP inside a picture, which is empty if it has none."""
    packet: str | bytes = b""
    # Each of Pillow's decoders fails in a way of its own. The check of the pictures reports those.
    if photo.is_file():
        with contextlib.suppress(Exception), Image.open(photo) as picture:
            packet = picture.info.get("xmp") or b""
    contents = packet.encode() if isinstance(packet, str) else bytes(packet)
    return contents.strip(b"\0 \r\n")


def split_at_commas(keyword: str) -> set[str]:
    """Returns the keywords that darktable makes of one, which it splits at each comma."""
    return set(filter(None, map(class_name, keyword.split(","))))


def _human_keywords(document: Element) -> set[Branch]:
    """Returns the keywords that a person has given, without a model's guesses."""
    trees = (
        _read_field(document, field, separator) for field, (separator, _) in TREE_FIELDS.items()
    )
    first_tree: set[Branch] = next(filter(None, trees), set())
    flat = _read_field(document, SUBJECT_FIELD, "|")
    keywords = first_tree | flat
    for (guess,) in _read_field(document, GUESSES_FIELD, NO_SEPARATOR):
        keywords -= _stored_forms(guess, flat)
    # A corrected label that is still there gets its spelling back, whatever a program made of it.
    for (label,) in _read_field(document, LABELS_FIELD, NO_SEPARATOR):
        if _whole_forms(label) & keywords or _comma_pieces(label) <= keywords:
            keywords = (keywords - _stored_forms(label, flat)) | {(label,)}
    return with_machine_tags_as_branches(_leaves(keywords, _places_and_people(document)))


def _leaves(keywords: set[Branch], places_and_people: set[str]) -> set[Branch]:
    """Returns the ends of the branches, without flat keywords that only repeat another name.

    The programs list a keyword's parents as well, and the names of places and people.
    """
    nested_names = {name for branch in keywords if len(branch) > 1 for name in branch}
    repeated = nested_names | places_and_people
    kept = {branch for branch in keywords if len(branch) > 1 or branch[0] not in repeated}
    parents = {branch[:depth] for branch in kept for depth in range(len(branch))}
    return kept - parents


def _stored_forms(keyword: str, flat: set[Branch]) -> set[Branch]:
    """Returns what a keyword that `predict --xmp` wrote may have become, in any of the lists.

    Its pieces between commas count only if the `flat` list does not have it whole.
    """
    whole = _whole_forms(keyword)
    return whole if whole & flat else whole | _comma_pieces(keyword)


def _whole_forms(keyword: str) -> set[Branch]:
    """Returns how a keyword reads in each of the lists, if it has not been split at commas."""
    in_trees = {
        (keyword.replace(separator, look_alike),) for separator, look_alike in TREE_FIELDS.values()
    }
    return in_trees | {_parse_branch(keyword, "|")}


def _comma_pieces(keyword: str) -> set[Branch]:
    return {(piece,) for piece in split_at_commas(keyword)}


def _parse_branch(text: str, separator: str) -> Branch:
    return tuple(filter(None, map(class_name, text.split(separator))))


def _read_field(document: Element, field: XmpField, separator: str) -> set[Branch]:
    """Returns the items of a field's list, each split into its levels at the separator."""
    namespace, prefixed_name = field
    name = prefixed_name.partition(":")[2]
    items = document.iterfind(f".//{{{namespace}}}{name}//{{{RDF}}}li")
    return set(filter(None, (_parse_branch(item.text or "", separator) for item in items)))


def _places_and_people(document: Element) -> set[str]:
    """Returns the names in the `NAME_FIELDS`, each of which may be an element or an attribute."""
    names: set[str] = set()
    for element in document.iter():
        if _is_name_field(element.tag):
            names.update(map(class_name, element.itertext()))
        for attribute, value in element.attrib.items():
            if _is_name_field(attribute):
                names.add(class_name(value))
    return names


def _is_name_field(tag: str) -> bool:
    return tag.rpartition("}")[2] in NAME_FIELDS
