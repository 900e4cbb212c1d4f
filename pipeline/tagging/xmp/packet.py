"""Reading and editing the top-level properties of an XMP packet."""

import re
from collections.abc import Sequence
from copy import deepcopy
from functools import cache

from lxml import etree

NAMESPACES = {
    "darktable": "http://darktable.sf.net/",
    "dc": "http://purl.org/dc/elements/1.1/",
    "digiKam": "http://www.digikam.org/ns/1.0/",
    "lr": "http://ns.adobe.com/lightroom/1.0/",
    "photoshop": "http://ns.adobe.com/photoshop/1.0/",
    "scenePipeline": "urn:scene-pipeline:xmp/",
    "xmp": "http://ns.adobe.com/xap/1.0/",
}
RDF = "http://www.w3.org/1999/02/22-rdf-syntax-ns#"
ABOUT, DESCRIPTION, ITEM = (f"{{{RDF}}}{name}" for name in ("about", "Description", "li"))
ARRAYS = [f"{{{RDF}}}{kind}" for kind in ("Bag", "Seq", "Alt")]
LANGUAGE = "{http://www.w3.org/XML/1998/namespace}lang"
EMPTY = f'<x:xmpmeta xmlns:x="adobe:ns:meta/"><rdf:RDF xmlns:rdf="{RDF}"/></x:xmpmeta>'.encode()
NOT_IN_XML = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")
MAX_BYTES = 16 * 2**20


class BadPacket(ValueError):
    """Data that cannot be edited safely. The message gives the reason."""


@cache
def qualified(name: str) -> str:
    """The property `name`, such as "dc:title", in lxml's form "{namespace}title"."""
    prefix, local = name.split(":")
    return f"{{{NAMESPACES[prefix]}}}{local}"


class Packet:
    """The XMP in `data`. Raises BadPacket if `data` is anything else.

    Attributes:
        descriptions: the rdf:Description elements, whose attributes and children are properties.
        is_changed: whether it has been edited.
    """

    def __init__(self, data: bytes = EMPTY) -> None:
        parser = etree.XMLParser(resolve_entities=False, load_dtd=False, no_network=True)
        data = data if b"\0" in data[:4] else data.rstrip(b"\0")  # padding, unless it is UTF-16
        try:
            self._tree = etree.fromstring(data, parser).getroottree()
        except etree.XMLSyntaxError as error:
            raise BadPacket(f"it cannot be parsed ({error.msg})") from None
        if self._tree.docinfo.doctype:
            raise BadPacket("it has a DOCTYPE, which XMP does not allow")
        root = self._tree.getroot()
        self._rdf = root.find(f"{{{RDF}}}RDF") if root.tag.startswith("{adobe:ns:meta/}") else root
        if self._rdf is None or self._rdf.tag != f"{{{RDF}}}RDF":
            raise BadPacket("it is not XMP")
        self.descriptions = self._rdf.findall("*") or [etree.SubElement(self._rdf, DESCRIPTION)]
        self.descriptions[0].set(ABOUT, self.descriptions[0].get(ABOUT, ""))
        self.is_changed = False

    def __bytes__(self) -> bytes:
        etree.indent(self._tree, " ")
        encoding = self._tree.docinfo.encoding
        return etree.tostring(self._tree, encoding=encoding, xml_declaration=True)

    def names(self) -> set[str]:
        """The qualified names of its properties."""
        children = {child.tag for child in self._rdf.iterfind("*/*")}
        return children.union(*(each.attrib for each in self.descriptions)) - {ABOUT}

    def values(self, name: str) -> list[str]:
        """The items of the array `name`. A simple value counts as one item."""
        texts = [each.get(qualified(name), "") for each in self.descriptions]
        for element in self._elements(name):
            texts += [item.text or "" for item in element.findall(f"*/{ITEM}") or [element]]
        return [text.strip() for text in texts if text.strip()]

    def put(self, name: str, values: Sequence[str], array: str | None = "Bag") -> None:
        """Make `values` the items of `name`. A property with no item left is removed.

        Args:
            name: the property.
            values: its texts. Items that it has already keep their place and their qualifiers.
            array: "Bag", "Seq" or "Alt" for a property that is new, or None for a simple value.
        """
        values = [text for value in values if (text := NOT_IN_XML.sub("", value).strip())]
        if (missing := dict.fromkeys(values)).keys() == set(self.values(name)):
            return
        self.is_changed = True
        for description in self.descriptions:
            description.attrib.pop(qualified(name), None)
        target = None
        for element in self._elements(name):
            items = next(element.iterchildren(ARRAYS), None)
            if items is None and (len(element) or element.attrib) and not element.get(LANGUAGE):
                raise BadPacket(f"its {name} is not a list of text")
            for item in element.findall(f"*/{ITEM}"):
                missing.pop(text := (item.text or "").strip(), None)
                if text and text not in values:
                    item.getparent().remove(item)
            if items is not None and (len(items) or missing):
                target = items
            else:
                element.getparent().remove(element)
        if missing and target is None:
            prefix = name.partition(":")[0]  # declared here, so that it cannot clash
            namespace = {prefix: NAMESPACES[prefix]}
            element = etree.SubElement(self.descriptions[0], qualified(name), nsmap=namespace)
            target = etree.SubElement(element, f"{{{RDF}}}{array}") if array else element
        for text in missing:
            language = {LANGUAGE: "x-default"} if array == "Alt" else {}
            (etree.SubElement(target, ITEM, language) if array else target).text = text  # type: ignore

    def fill_from(self, other: "Packet", skipped: str) -> None:
        """Copy the properties that only `other` has, except for names that match `skipped`."""
        for description in map(deepcopy, other.descriptions):
            unwanted = self.names() | {name for name in other.names() if re.search(skipped, name)}
            for name in unwanted:
                description.attrib.pop(name, None)
            description[:] = [each for each in description.findall("*") if each.tag not in unwanted]
            description.set(ABOUT, self.descriptions[0].get(ABOUT))  # all must agree on it
            if len(description) or len(description.attrib) > 1:
                etree.cleanup_namespaces(description)
                self._rdf.append(description)
                self.descriptions.append(description)
                self.is_changed = True

    def _elements(self, name: str) -> list[etree._Element]:
        return [found for each in self.descriptions for found in each.iterchildren(qualified(name))]
