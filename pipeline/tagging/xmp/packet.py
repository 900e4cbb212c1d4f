"""Reading and editing the lists of text in an XMP packet.

Edits are spliced into the original text, so every other byte stays as it was. A DOM would not do:
minidom writes an attribute's line breaks unescaped, and the next reader takes them for spaces.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple
from xml.parsers import expat
from xml.sax.saxutils import escape, quoteattr

RDF = "http://www.w3.org/1999/02/22-rdf-syntax-ns#"
EMPTY_PACKET = f"""<?xml version="1.0" encoding="UTF-8"?>
<x:xmpmeta xmlns:x="adobe:ns:meta/">
 <rdf:RDF xmlns:rdf="{RDF}">
 </rdf:RDF>
</x:xmpmeta>
""".encode()

_ATTRIBUTE = re.compile(rb"""\s+([^\s=]+)\s*=\s*(?:"[^"]*"|'[^']*')""")
_START_TAG = re.compile(rb"<([^\s/>]+)(?:%s)*\s*/?>" % _ATTRIBUTE.pattern)
_DECLARED_ENCODING = re.compile(rb"""<\?xml[^>]*encoding\s*=\s*["']([\w.-]+)""")

_Edit = tuple[int, int, bytes]  # start, end and replacement


class BadPacket(ValueError):
    """Data that cannot be edited safely. The message gives the reason."""


class Property(NamedTuple):
    """A top-level property: its namespace and name, and the prefix and array type to write."""

    namespace: str
    name: str
    prefix: str
    array: str = "Bag"


@dataclass(eq=False)
class _Element:
    name: tuple[str, ...]  # namespace and local name
    attributes: dict[tuple[str, ...], tuple[str, str]]  # name -> (name as written, value)
    tag: re.Match[bytes]
    content_end: int = 0
    end: int = 0
    text: str = ""
    children: list["_Element"] = field(default_factory=list)

    @property
    def prefix(self) -> str:
        return "".join(self.tag[1].decode().rpartition(":")[:2])


class Packet:
    """The XMP in `data`, in any encoding. Raises BadPacket if it is something else."""

    def __init__(self, data: bytes) -> None:
        self._encoding = _encoding(data)
        try:
            self._xml = data.decode(self._encoding).encode()
            root = _parse(self._xml.rstrip(b"\0 \t\r\n"))
        except (UnicodeError, LookupError, expat.ExpatError) as error:
            raise BadPacket(f"it cannot be parsed ({error})") from None
        candidates = root.children if root.name[0] == "adobe:ns:meta/" else [root]
        found = [element for element in candidates if element.name == (RDF, "RDF")]
        if len(found) != 1:
            raise BadPacket("it is not XMP")
        self._rdf = found[0]

    def values(self, prop: Property) -> list[str]:
        """The items of the array `prop`. A simple value counts as one item."""
        values = []
        for description in self._rdf.children:
            if prop[:2] in description.attributes:
                values.append(description.attributes[prop[:2]][1])
            for element in description.children:
                if element.name == prop[:2]:
                    array = _array(element)
                    values += [item.text for item in (array.children if array else [element])]
        return [value.strip() for value in values if value.strip()]

    def with_values(self, wanted: Mapping[Property, Sequence[str]]) -> bytes:
        """The packet with each property holding its `wanted` items. An emptied one is removed."""
        edits: list[_Edit] = []
        dropped: set[_Element] = set()
        new = {}
        for prop, values in wanted.items():
            if set(values) != set(self.values(prop)):
                edits += self._remove_attributes(prop)
                if missing := self._edit_arrays(prop, values, edits, dropped):
                    new[prop] = missing
        for description in self._rdf.children:
            gone = [element for element in description.children if element in dropped]
            is_bare = set(description.attributes) <= {(RDF, "about")}
            if gone and gone == description.children and is_bare:
                gone = [description]
            edits += [self._removal(element) for element in gone]
        if new:
            edits.append(self._addition(self._rdf, self._description(new)))
        xml = self._xml
        for start, end, replacement in sorted(edits, reverse=True):
            xml = xml[:start] + replacement + xml[end:]
        return xml.decode().encode(self._encoding, "xmlcharrefreplace")

    def _edit_arrays(
        self, prop: Property, values: Sequence[str], edits: list[_Edit], dropped: set[_Element]
    ) -> list[str]:
        """Extends `edits` and `dropped`. Returns the values that no existing array can take."""
        arrays = []
        for element in (e for d in self._rdf.children for e in d.children if e.name == prop[:2]):
            array = _array(element)
            if array and (values or any(_is_qualified(item) for item in array.children)):
                arrays.append(array)
            else:
                dropped.add(element)
        missing = dict.fromkeys(values)
        for item in (item for array in arrays for item in array.children):
            text = item.text.strip()
            missing.pop(text, None)
            if text and text not in values:
                edits.append(self._removal(item))
        if arrays and missing:
            edits.append(self._addition(arrays[0], _items(list(missing), arrays[0].prefix)))
        return [] if arrays else list(missing)

    def _remove_attributes(self, prop: Property) -> Iterator[_Edit]:
        for description in self._rdf.children:
            if prop[:2] in description.attributes:
                written = description.attributes[prop[:2]][0].encode()
                for match in _ATTRIBUTE.finditer(self._xml, *description.tag.span()):
                    if match[1] == written:
                        yield match.start(), match.end(), b""

    def _description(self, properties: Mapping[Property, list[str]]) -> str:
        """A description of its own, as its prefixes then cannot clash with the packet's."""
        key = (RDF, "about")  # all descriptions must agree on it
        about = next((d.attributes[key][1] for d in self._rdf.children if key in d.attributes), "")
        namespaces = {prop.prefix: prop.namespace for prop in properties}
        if self._rdf.prefix != "rdf:":
            namespaces["rdf"] = RDF
        text = f"\n  <rdf:Description rdf:about={quoteattr(about)}"
        text += "".join(f'\n    xmlns:{prefix}="{uri}"' for prefix, uri in namespaces.items()) + ">"
        for prop, values in properties.items():
            text += f"\n   <{prop.prefix}:{prop.name}>\n    <rdf:{prop.array}>"
            text += _items(values, "rdf:")
            text += f"\n    </rdf:{prop.array}>\n   </{prop.prefix}:{prop.name}>"
        return text + "\n  </rdf:Description>"

    def _addition(self, parent: _Element, text: str) -> _Edit:
        if parent.tag[0].endswith(b"/>"):
            return parent.end - 2, parent.end, b">%s</%s>" % (text.encode(), parent.tag[1])
        position = self._before_space(parent.content_end)
        return position, position, text.encode()

    def _removal(self, element: _Element) -> _Edit:
        return self._before_space(element.tag.start()), element.end, b""

    def _before_space(self, position: int) -> int:
        while self._xml[position - 1] in b" \t\r\n":
            position -= 1
        return position


def _items(values: Sequence[str], prefix: str) -> str:
    texts = (escape(value, {"\r": "&#13;"}) for value in values)
    return "".join(f"\n     <{prefix}li>{text}</{prefix}li>" for text in texts)


def _is_qualified(item: _Element) -> bool:
    """An item whose value is not its text. It is never edited."""
    return not item.text.strip() and bool(item.children or item.attributes)


def _array(element: _Element) -> _Element | None:
    """The array in a property's element, or None if it has a simple value."""
    if not element.children and not _is_qualified(element):
        return None
    kinds = [(RDF, name) for name in ("Bag", "Seq", "Alt")]
    if len(element.children) == 1 and element.children[0].name in kinds:
        return element.children[0]
    raise BadPacket(f"its {element.tag[1].decode()} is not a list of text")


def _encoding(data: bytes) -> str:
    """A codec that keeps the byte order mark as a character, so that it is written back."""
    for name in ("utf-32-le", "utf-32-be", "utf-16-le", "utf-16-be"):
        if data.startswith(("\ufeff".encode(name), "<".encode(name))):
            return name
    declared = _DECLARED_ENCODING.match(data)
    name = declared[1].decode() if declared else "utf-8"
    return "utf-8" if name.lower().startswith("utf") else name


def _parse(xml: bytes) -> _Element:
    parser = expat.ParserCreate("utf-8", namespace_separator="\x01")
    parser.namespace_prefixes = True
    parser.buffer_text = True
    roots: list[_Element] = []
    stack: list[_Element] = []

    def start(name: str, attributes: dict[str, str]) -> None:
        tag = _START_TAG.match(xml, parser.CurrentByteIndex)
        assert tag  # expat has just accepted it
        element = _Element(tuple(name.split("\x01")[:2]), {}, tag)
        for key, value in attributes.items():
            parts = key.split("\x01")  # namespace, name and prefix, or only a name
            element.attributes[tuple(parts[:2])] = (":".join(parts[:0:-1]), value)
        (stack[-1].children if stack else roots).append(element)
        stack.append(element)

    def end(name: str) -> None:
        element = stack.pop()
        if element.tag[0].endswith(b"/>"):
            element.end = element.tag.end()
        else:
            element.content_end = parser.CurrentByteIndex
            element.end = xml.index(b">", element.content_end) + 1

    def text(data: str) -> None:
        if not stack[-1].children:
            stack[-1].text += data

    def doctype(*_: object) -> None:
        raise BadPacket("it has a DOCTYPE, which XMP does not allow")

    parser.StartElementHandler = start
    parser.EndElementHandler = end
    parser.CharacterDataHandler = text
    parser.StartDoctypeDeclHandler = doctype
    parser.Parse(xml, True)
    return roots[0]
