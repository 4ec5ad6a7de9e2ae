"""Parses users' XML files, and reports their faults as user errors."""

from pathlib import Path
from xml.etree import ElementTree

from bcn_keras.common.errors import UserError, first_line

MAX_XML_BYTES = 2**26


def read_xml(path: Path) -> ElementTree.Element:
    """Returns the root of an XML file, or raises `UserError` if it is missing, huge or invalid."""
    if not path.is_file() or path.stat().st_size > MAX_XML_BYTES:
        raise UserError(f"{path} is no XML file of up to 64 MB.")
    return parse_xml(path.read_bytes(), path)


def parse_xml(contents: bytes, path: Path) -> ElementTree.Element:
    """Returns the root of an XML document, or raises a `UserError` that names its `path`."""
    try:
        return ElementTree.fromstring(contents.lstrip())
    except (ElementTree.ParseError, ValueError, LookupError) as error:
        raise UserError(f"{path} is not valid XML: {first_line(error)}.") from None
