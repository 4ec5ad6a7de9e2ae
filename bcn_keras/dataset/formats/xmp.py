"""A photo's keywords, as digiKam, Lightroom and darktable write them in it or in a sidecar."""

import contextlib
from collections.abc import Sequence
from pathlib import Path
from xml.etree.ElementTree import Element

from bcn_keras.dataset.formats.export import Branch
from bcn_keras.dataset.formats.markup import parse_xml, read_xml
from bcn_keras.dataset.table import class_name
from bcn_keras.images.decoding import Image

Field = tuple[str, str]  # Its namespace and name.

RDF = "http://www.w3.org/1999/02/22-rdf-syntax-ns#"
SUBJECT = "http://purl.org/dc/elements/1.1/", "dc:subject"
OURS = "urn:bcn-keras:xmp/1.0/", "bcnKeras:keywords"  # Those that `predict --xmp` has added.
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
    packet = _embedded(photo).rstrip(b"\0 \n")
    return _keywords(parse_xml(packet, photo)) if packet else set()


def _embedded(photo: Path) -> bytes:
    # Each of Pillow's decoders fails in a way of its own. The check of the pictures names those.
    if photo.is_file():
        with contextlib.suppress(Exception), Image.open(photo) as picture:
            packet = picture.info.get("xmp") or b""
            return packet.encode() if isinstance(packet, str) else bytes(packet)
    return b""


def _keywords(document: Element) -> set[Branch]:
    """Only the ends of the branches, since the programs list a keyword's parents as well."""
    trees = (_items(document, field, mark) for field, (mark, _) in TREES.items())
    keywords = next(filter(None, trees), set())
    flat = _items(document, SUBJECT, "|")
    nested = {name for each in keywords | flat if len(each) > 1 for name in each}
    places_and_people = _names(document)
    keywords = {
        each
        for each in keywords | flat
        if len(each) > 1 or (each[0] not in nested and each[0] not in places_and_people)
    }
    parents = {each[:depth] for each in keywords for depth in range(len(each))}
    guesses = {name for (name,) in _items(document, OURS, "\0")}
    guesses |= {name.replace(*marks) for name in guesses for marks in TREES.values()}
    return {x for x in keywords - parents if not {x[-1], "|".join(x)} & guesses}


def _items(document: Element, field: Field, mark: str) -> set[Branch]:
    namespace, name = field
    items = document.iterfind(f".//{{{namespace}}}{name.partition(':')[2]}//{{{RDF}}}li")
    branches = (tuple(filter(None, map(class_name, (x.text or "").split(mark)))) for x in items)
    return set(filter(None, branches))


def _names(document: Element) -> set[str]:
    """A field is an element or an attribute."""
    names = set()
    for element in document.iter():
        for tag, values in ((element.tag, element.itertext()), *element.attrib.items()):
            if tag.rpartition("}")[2] in NAMES:
                names |= set(map(class_name, [values] if isinstance(values, str) else values))
    return names
