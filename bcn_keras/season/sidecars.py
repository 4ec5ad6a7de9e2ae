"""`predict --xmp`: labels as keywords in XMP sidecars. All else that a sidecar holds stays."""

import os
import re
import shutil
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from xml.dom import minidom
from xml.parsers.expat import ExpatError

from bcn_keras.console import log, progress, some
from bcn_keras.dataset.formats.markup import MAX_BYTES
from bcn_keras.dataset.formats.xmp import OURS, RDF, SUBJECT, TREES, Field
from bcn_keras.errors import first_line
from bcn_keras.files import NO_ROOM, atomic, printable
from bcn_keras.inference.decision import Prediction

EMPTY = f"""<?xpacket begin="\ufeff" id="W5M0MpCehiHzreSzNTczkc9d"?>
<x:xmpmeta xmlns:x="adobe:ns:meta/"><rdf:RDF xmlns:rdf="{RDF}"/></x:xmpmeta>
<?xpacket end="w"?>"""
NOT_IN_XML = re.compile("[\x00-\x1f\ufffe\uffff]")
RAW_SUFFIXES = (".arw", ".cr2", ".cr3", ".nef", ".orf", ".pef", ".raf", ".rw2")


def write_keywords(answers: Sequence[tuple[str, Prediction]]) -> None:
    """Takes each photo's path and answer. A photo with several boxes gets the labels of all."""
    keywords, skipped = defaultdict[Path, set[str]](set), []
    for path, answer in answers:
        if not answer.error and os.path.isfile(path):
            own = [*answer.labels[: not answer.novel], *["unsure"] * answer.unsure]
            for sidecar in _sidecars(Path(path)):
                keywords[sidecar].update(NOT_IN_XML.sub(" ", printable(each)) for each in own)
    wanted = [(file, sorted(own)) for file, own in keywords.items() if own or file.exists()]
    for sidecar, own in progress("Writing keywords", len(wanted), "sidecars", iterable=wanted):
        try:
            _update(sidecar, own)
        except (OSError, ValueError, LookupError, ExpatError, RecursionError) as error:
            if getattr(error, "errno", None) in NO_ROOM:
                raise
            skipped.append(f"{sidecar} ({first_line(error)})")
    if skipped:
        log.warning("%d sidecars are left as they were: %s.", len(skipped), some(skipped, 3))
    log.info("Wrote keywords to %d sidecars.", len(wanted) - len(skipped))


def _sidecars(photo: Path) -> Iterator[Path]:
    """digiKam reads a.jpg.xmp. Lightroom reads a.xmp, and that only for a raw file."""

    def found(stem: str, suffixes: Sequence[str]) -> Path | None:
        spellings = (photo.with_name(stem + x) for each in suffixes for x in (each, each.upper()))
        return next(filter(Path.exists, spellings), None)

    yield found(photo.name, [".xmp"]) or photo.with_name(f"{photo.name}.xmp")
    if (own := found(photo.stem, [".xmp"])) or found(photo.stem, RAW_SUFFIXES):
        yield own or photo.with_suffix(".xmp")


def _update(sidecar: Path, keywords: list[str]) -> None:
    document = _read(sidecar)
    before = document.toxml()
    earlier = _items(_list(document, OURS))
    users = _items(_list(document, SUBJECT)).keys() - earlier.keys()
    now = [each for each in keywords if each not in users]
    for name in (SUBJECT, OURS):
        _replace(_list(document, name), [*earlier], now)
    for (namespace, name_in_it), marks in TREES.items():
        if document.getElementsByTagNameNS(namespace, name_in_it.partition(":")[2]):
            old, new = ([each.replace(*marks) for each in own] for own in (earlier, now))
            _replace(_list(document, (namespace, name_in_it)), old, new)
    if document.toxml() != before:
        with atomic(sidecar.resolve(), durable=sidecar.exists()) as draft:
            draft.write_bytes(document.toxml("utf-8"))
            if sidecar.exists():
                shutil.copymode(sidecar, draft)


def _read(sidecar: Path) -> minidom.Document:
    if not sidecar.exists():
        return minidom.parseString(EMPTY)
    if not sidecar.is_file() or sidecar.stat().st_size > MAX_BYTES:
        raise ValueError("it is no file of up to 64 MB")
    document = minidom.parseString(sidecar.read_bytes() or EMPTY)
    if not document.getElementsByTagNameNS(RDF, "RDF"):
        raise ValueError("it is not XMP")
    return document


def _list(document: minidom.Document, field: Field) -> minidom.Element:
    """The container of the field's items. It is made if need be."""
    namespace, name = field
    prefix, _, local_name = name.partition(":")
    root = document.getElementsByTagNameNS(RDF, "RDF")[0]
    descriptions = [x for x in root.childNodes if x.localName == "Description"]
    own = (x for each in descriptions for x in each.childNodes if isinstance(x, minidom.Element))
    element = next(
        (x for x in own if (x.namespaceURI, x.localName) == (namespace, local_name)), None
    )
    if element is None:
        if not descriptions:
            descriptions.append(new := _add(root, "Description"))
            new.setAttributeNS(RDF, f"{root.prefix}:about", "")
        if any(x.hasAttributeNS(namespace, local_name) for x in descriptions):
            raise ValueError(f"its {name} is no list")
        element = descriptions[0].appendChild(document.createElementNS(namespace, name))
        element.setAttribute(f"xmlns:{prefix}", namespace)
    if containers := [x for x in element.childNodes if isinstance(x, minidom.Element)]:
        return containers[0]
    if _text(element):
        raise ValueError(f"its {name} is no list")
    return _add(element, "Bag")


def _replace(container: minidom.Element, old: Sequence[str], new: Sequence[str]) -> None:
    items, document = _items(container), container.ownerDocument
    assert document
    for text in items.keys() & {*old} - {*new}:
        container.removeChild(items[text])
    for text in (each for each in new if each not in items):
        _add(container, "li").appendChild(document.createTextNode(text))


def _items(container: minidom.Element) -> dict[str, minidom.Element]:
    return {_text(each): each for each in container.getElementsByTagNameNS(RDF, "li")}


def _text(element: minidom.Element) -> str:
    return "".join(x.data for x in element.childNodes if isinstance(x, minidom.Text)).strip()


def _add(parent: minidom.Element, name: str) -> minidom.Element:
    """An element of RDF's, under the prefix that the document gives that."""
    document = parent.ownerDocument
    assert document
    prefix = document.getElementsByTagNameNS(RDF, "RDF")[0].prefix
    return parent.appendChild(document.createElementNS(RDF, f"{prefix}:{name}" if prefix else name))
