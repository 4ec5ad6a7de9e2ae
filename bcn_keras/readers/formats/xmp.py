"""A photo's keywords, as digiKam, Lightroom and darktable write them in it or in a sidecar."""

import contextlib
from collections.abc import Sequence
from pathlib import Path
from xml.etree.ElementTree import Element

from bcn_keras.dataset.table import class_name
from bcn_keras.images.decoding import Image
from bcn_keras.readers.formats.export import Branch
from bcn_keras.readers.formats.markup import parse_xml, read_xml

Field = tuple[str, str]  # Its namespace and name.

RDF = "http://www.w3.org/1999/02/22-rdf-syntax-ns#"
SUBJECT = "http://purl.org/dc/elements/1.1/", "dc:subject"
# What `predict --xmp` has added: a model's guesses, and the labels of `--corrections`.
GUESSES = "urn:bcn-keras:xmp/1.0/", "bcnKeras:keywords"
LABELS = "urn:bcn-keras:xmp/1.0/", "bcnKeras:labels"
REJECTED = "urn:bcn-keras:xmp/1.0/", "bcnKeras:rejected"  # Guesses that a person has taken off.
# Where a sidecar has one of these, its program reads that first. Each has a mark between levels,
# and a look-alike that stands in for it within a name.
TREES = {
    ("http://ns.adobe.com/lightroom/1.0/", "lr:hierarchicalSubject"): ("|", "¦"),
    ("http://www.digikam.org/ns/1.0/", "digiKam:TagsList"): ("/", "∕"),
}
# The programs copy these fields' names of places and people among the keywords.
NAMES = ("City", "State", "Country", "Location", "Sublocation", "PersonInImage", "Name")


def keywords_of(photo: Path, sidecars: Sequence[Path]) -> set[Branch]:
    """A person's, from the first of the `sidecars` that has any, or else from the photo."""
    for sidecar in sidecars:
        if sidecar.stat().st_size and (keywords := _keywords(read_xml(sidecar))):
            return keywords
    packet = embedded_packet(photo)
    return _keywords(parse_xml(packet, photo)) if packet else set()


def embedded_packet(photo: Path) -> bytes:
    """Gives the XMP inside a picture, which is empty if it has none."""
    packet: str | bytes = b""
    # Each of Pillow's decoders fails in a way of its own. The check of the pictures names those.
    if photo.is_file():
        with contextlib.suppress(Exception), Image.open(photo) as picture:
            packet = picture.info.get("xmp") or b""
    return (packet.encode() if isinstance(packet, str) else bytes(packet)).strip(b"\0 \r\n")


def pieces_of(keyword: str) -> set[str]:
    """Gives the keywords that darktable makes of one, which it splits at each comma."""
    return set(filter(None, map(class_name, keyword.split(","))))


def _keywords(document: Element) -> set[Branch]:
    """Gives the ends of a person's branches. The programs list a keyword's parents as well."""
    trees = (_items(document, field, mark) for field, (mark, _) in TREES.items())
    flat = _items(document, SUBJECT, "|")
    keywords = next(filter(None, trees), set()) | flat
    for (guess,) in _items(document, GUESSES, "\0"):
        keywords -= _branches_of(guess, flat)
    for (label,) in _items(document, LABELS, "\0"):
        if _whole(label) & keywords or {(piece,) for piece in pieces_of(label)} <= keywords:
            keywords = keywords - _branches_of(label, flat) | {(label,)}

    nested = {name for branch in keywords if len(branch) > 1 for name in branch}
    no_labels = nested | _names(document)
    keywords = {branch for branch in keywords if len(branch) > 1 or branch[0] not in no_labels}
    return keywords - {branch[:depth] for branch in keywords for depth in range(len(branch))}


def _branches_of(keyword: str, flat: set[Branch]) -> set[Branch]:
    """Gives what a keyword of ours may have become, in any of the lists."""
    whole = _whole(keyword)
    return whole if whole & flat else whole | {(piece,) for piece in pieces_of(keyword)}


def _whole(keyword: str) -> set[Branch]:
    in_trees = {(keyword.replace(*marks),) for marks in TREES.values()}
    return in_trees | {_branch(keyword, "|")}


def _branch(text: str, mark: str) -> Branch:
    return tuple(filter(None, map(class_name, text.split(mark))))


def _items(document: Element, field: Field, mark: str) -> set[Branch]:
    namespace, name = field
    items = document.iterfind(f".//{{{namespace}}}{name.partition(':')[2]}//{{{RDF}}}li")
    return set(filter(None, (_branch(item.text or "", mark) for item in items)))


def _names(document: Element) -> set[str]:
    """A field is an element or an attribute."""
    names = set()
    for element in document.iter():
        for tag, values in ((element.tag, element.itertext()), *element.attrib.items()):
            if tag.rpartition("}")[2] in NAMES:
                names |= set(map(class_name, [values] if isinstance(values, str) else values))
    return names
