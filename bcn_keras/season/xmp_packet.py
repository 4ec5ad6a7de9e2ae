"""Edits the lists of an XMP packet, so that all else in it stays as it is."""

from collections.abc import Collection, Iterable
from xml.dom import minidom

from bcn_keras.readers.formats.xmp import RDF, XmpField

EMPTY_PACKET = f"""<?xpacket begin="\ufeff" id="W5M0MpCehiHzreSzNTczkc9d"?>
<x:xmpmeta xmlns:x="adobe:ns:meta/"><rdf:RDF xmlns:rdf="{RDF}"/></x:xmpmeta>
<?xpacket end="w"?>"""
# minidom writes tabs and line breaks as they are, and a parser then reads spaces or other line
# breaks. So they pass through it as placeholders that no XML can hold, and come out as references.
TO_PLACEHOLDERS_IN_ATTRIBUTES = str.maketrans("\t\n\r", "\x01\x02\x03")
TO_PLACEHOLDERS_IN_TEXT = str.maketrans("\r", "\x03")
PLACEHOLDERS_TO_REFERENCES = str.maketrans({"\x01": "&#x9;", "\x02": "&#xA;", "\x03": "&#xD;"})


class Packet:
    """An XMP document, whose lists of texts can be read and changed.

    Args:
        contents: The document's XML. If that is empty, the packet starts with no fields.

    Raises:
        ValueError: If the XML is not XMP. The methods raise it for a field that is no list.
    """

    def __init__(self, contents: bytes) -> None:
        self.document = minidom.parseString(contents or EMPTY_PACKET)
        roots = self.document.getElementsByTagNameNS(RDF, "RDF")
        if not roots:
            raise ValueError("it is not XMP")
        self.root: minidom.Element = roots[0]
        self._protect_white_space()

    def to_bytes(self) -> bytes:
        """Returns the document in UTF-8."""
        return self.document.toxml("utf-8").decode().translate(PLACEHOLDERS_TO_REFERENCES).encode()

    def has(self, field: XmpField) -> bool:
        """Returns whether the packet has the field, even an empty one."""
        return self._find_field(field) is not None

    def items(self, field: XmpField) -> set[str]:
        """Returns the texts in a list, which are none if the field is missing."""
        return {_text_of(item) for item in self._item_elements(field)}

    def edit(self, field: XmpField, remove: Collection[str], add: Iterable[str]) -> None:
        """Takes some texts out of a list, and puts others at its end unless it has them."""
        for item in self._item_elements(field):
            if _text_of(item) in remove and item.parentNode:
                item.parentNode.removeChild(item)
        for text in sorted(set(add) - self.items(field)):
            item = self._append_rdf_element(self._item_container(field), "li")
            item.appendChild(self.document.createTextNode(text))

    def replace(self, field: XmpField, texts: set[str]) -> None:
        """Makes a list hold just these texts."""
        self.edit(field, self.items(field) - texts, texts)

    def _protect_white_space(self) -> None:
        """Puts placeholders for the tabs and line breaks that would not survive being written."""
        for element in self.document.getElementsByTagName("*"):
            for attribute in element.attributes.values():
                attribute.value = attribute.value.translate(TO_PLACEHOLDERS_IN_ATTRIBUTES)
            for node in element.childNodes:
                if isinstance(node, minidom.Text):
                    node.data = node.data.translate(TO_PLACEHOLDERS_IN_TEXT)

    def _descriptions(self) -> list[minidom.Element]:
        return [child for child in _child_elements(self.root) if child.localName == "Description"]

    def _find_field(self, field: XmpField) -> minidom.Element | None:
        """Returns a field's element, or `None` if the packet does not have it."""
        namespace, name = field
        local_name = name.partition(":")[2]
        for description in self._descriptions():
            if description.hasAttributeNS(namespace, local_name):
                raise ValueError(f"its {name} is no list")
            for child in _child_elements(description):
                if (child.namespaceURI, child.localName) == (namespace, local_name):
                    if _text_of(child):
                        raise ValueError(f"its {name} is no list")
                    return child
        return None

    def _item_elements(self, field: XmpField) -> list[minidom.Element]:
        element = self._find_field(field)
        return list(element.getElementsByTagNameNS(RDF, "li")) if element else []

    def _item_container(self, field: XmpField) -> minidom.Element:
        """Returns the element that holds a field's items. It is made if need be."""
        element = self._find_field(field)
        if element is None:
            element = self._add_field(field)
        containers = _child_elements(element)
        return containers[0] if containers else self._append_rdf_element(element, "Bag")

    def _add_field(self, field: XmpField) -> minidom.Element:
        """Adds an empty field to the first description, which is made if there is none."""
        if not self._descriptions():
            description = self._append_rdf_element(self.root, "Description")
            description.setAttributeNS(RDF, f"{self.root.prefix}:about", "")
        namespace, name = field
        prefix = name.partition(":")[0]
        element = self.document.createElementNS(namespace, name)
        element.setAttribute(f"xmlns:{prefix}", namespace)
        self._descriptions()[0].appendChild(element)
        return element

    def _append_rdf_element(self, parent: minidom.Element, name: str) -> minidom.Element:
        """Adds an element in the RDF namespace, under the prefix that the document uses for it."""
        name = f"{self.root.prefix}:{name}" if self.root.prefix else name
        return parent.appendChild(self.document.createElementNS(RDF, name))


def _child_elements(element: minidom.Element) -> list[minidom.Element]:
    return [node for node in element.childNodes if isinstance(node, minidom.Element)]


def _text_of(element: minidom.Element) -> str:
    """Returns the text directly inside an element, without that of its children."""
    texts = (node.data for node in element.childNodes if isinstance(node, minidom.Text))
    return "".join(texts).strip()
