"""Editing the lists of an XMP packet, so that all else in it stays as it is."""

from collections.abc import Collection, Iterable
from xml.dom import minidom

from bcn_keras.readers.formats.xmp import RDF, Field

EMPTY = f"""<?xpacket begin="\ufeff" id="W5M0MpCehiHzreSzNTczkc9d"?>
<x:xmpmeta xmlns:x="adobe:ns:meta/"><rdf:RDF xmlns:rdf="{RDF}"/></x:xmpmeta>
<?xpacket end="w"?>"""
# minidom writes these as they are, and a parser then reads spaces or other line breaks. So they
# pass through it as characters that no XML can hold, and come out as references.
HIDDEN_IN_ATTRIBUTES = str.maketrans("\t\n\r", "\x01\x02\x03")
HIDDEN_IN_TEXT = str.maketrans("\r", "\x03")
REFERENCES = str.maketrans({"\x01": "&#x9;", "\x02": "&#xA;", "\x03": "&#xD;"})


class Packet:
    """An XMP document, whose lists of texts can be read and changed."""

    def __init__(self, contents: bytes) -> None:
        self.document = minidom.parseString(contents or EMPTY)
        roots = self.document.getElementsByTagNameNS(RDF, "RDF")
        if not roots:
            raise ValueError("it is not XMP")
        self.root: minidom.Element = roots[0]
        for element in self.document.getElementsByTagName("*"):
            for attribute in element.attributes.values():
                attribute.value = attribute.value.translate(HIDDEN_IN_ATTRIBUTES)
            for node in element.childNodes:
                if isinstance(node, minidom.Text):
                    node.data = node.data.translate(HIDDEN_IN_TEXT)

    def to_bytes(self) -> bytes:
        """Gives the document in UTF-8."""
        return self.document.toxml("utf-8").decode().translate(REFERENCES).encode()

    def has(self, field: Field) -> bool:
        """Whether it has the field, be it empty."""
        return self._element(field) is not None

    def items(self, field: Field) -> set[str]:
        """Gives the texts in a list, which are none if the field is missing."""
        return set(map(_text, self._items(field)))

    def edit(self, field: Field, remove: Collection[str], add: Iterable[str]) -> None:
        """Takes some texts out of a list, and puts others at its end unless it has them."""
        for item in self._items(field):
            if _text(item) in remove and item.parentNode:
                item.parentNode.removeChild(item)
        for text in sorted({*add} - self.items(field)):
            item = self._append(self._container(field), "li")
            item.appendChild(self.document.createTextNode(text))

    def replace(self, field: Field, texts: set[str]) -> None:
        """Makes a list hold just these texts."""
        self.edit(field, self.items(field) - texts, texts)

    def _descriptions(self) -> list[minidom.Element]:
        return [child for child in _children(self.root) if child.localName == "Description"]

    def _element(self, field: Field) -> minidom.Element | None:
        namespace, name = field
        local_name = name.partition(":")[2]
        for description in self._descriptions():
            if description.hasAttributeNS(namespace, local_name):
                raise ValueError(f"its {name} is no list")
            for child in _children(description):
                if (child.namespaceURI, child.localName) == (namespace, local_name):
                    if _text(child):
                        raise ValueError(f"its {name} is no list")
                    return child
        return None

    def _items(self, field: Field) -> list[minidom.Element]:
        element = self._element(field)
        return list(element.getElementsByTagNameNS(RDF, "li")) if element else []

    def _container(self, field: Field) -> minidom.Element:
        """Gives the element that holds a field's items. It is made if need be."""
        element = self._element(field)
        if element is None:
            if not self._descriptions():
                description = self._append(self.root, "Description")
                description.setAttributeNS(RDF, f"{self.root.prefix}:about", "")
            namespace, name = field
            element = self.document.createElementNS(namespace, name)
            element.setAttribute(f"xmlns:{name.partition(':')[0]}", namespace)
            self._descriptions()[0].appendChild(element)
        containers = _children(element)
        return containers[0] if containers else self._append(element, "Bag")

    def _append(self, parent: minidom.Element, name: str) -> minidom.Element:
        """Adds an element of RDF's, under the prefix that the document gives that."""
        name = f"{self.root.prefix}:{name}" if self.root.prefix else name
        return parent.appendChild(self.document.createElementNS(RDF, name))


def _children(element: minidom.Element) -> list[minidom.Element]:
    return [node for node in element.childNodes if isinstance(node, minidom.Element)]


def _text(element: minidom.Element) -> str:
    texts = (node.data for node in element.childNodes if isinstance(node, minidom.Text))
    return "".join(texts).strip()
