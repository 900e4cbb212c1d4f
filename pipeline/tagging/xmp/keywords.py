"""The three XMP keyword fields: which keywords are the user's, and which we may replace.

The sidecar itself records the class and the items that we added to each field. If a photo program
drops that record, the keywords become the user's, so nothing of theirs is ever removed.
"""

import re
from collections.abc import Iterable, Sequence

from pipeline.tagging.xmp.packet import Packet, Property

Keyword = tuple[str, ...]  # its levels, from the top

SUBJECT = Property("http://purl.org/dc/elements/1.1/", "subject", "dc")
HIERARCHY = Property("http://ns.adobe.com/lightroom/1.0/", "hierarchicalSubject", "lr")
TAGS_LIST = Property("http://www.digikam.org/ns/1.0/", "TagsList", "digiKam", "Seq")

NAMESPACE = "urn:scene-pipeline:xmp/"
TAGGED_AS = Property(NAMESPACE, "TaggedAs", "scenePipeline")
ADDED = {
    SUBJECT: Property(NAMESPACE, "AddedSubject", "scenePipeline"),
    HIERARCHY: Property(NAMESPACE, "AddedHierarchicalSubject", "scenePipeline"),
    TAGS_LIST: Property(NAMESPACE, "AddedTagsList", "scenePipeline"),
}


def keyword_of(levels: Iterable[str]) -> Keyword:
    """The `levels` that are not empty, without the characters that XML cannot hold."""
    spaced = (re.sub(r"[\x00-\x1f\x7f]", " ", level).strip() for level in levels)
    return tuple(re.sub("[\ud800-\udfff\ufffe\uffff]", "\ufffd", s) for s in spaced if s)


def has_keywords(packet: Packet) -> bool:
    """Whether `packet` has a keyword, or had one of ours."""
    return any(packet.values(prop) for prop in (*ADDED, TAGGED_AS))


def users_keywords(packet: Packet) -> list[Keyword]:
    """The keywords in any field of `packet` that we did not add."""
    found = [keyword_of(item.split("|")) for item in _users_items(packet, HIERARCHY)]
    listed = _items(TAGS_LIST, found)
    found += [keyword_of(i.split("/")) for i in _users_items(packet, TAGS_LIST) if i not in listed]
    return merged(found, [keyword_of([item]) for item in _users_items(packet, SUBJECT)])


def merged(*sources: Sequence[Keyword]) -> list[Keyword]:
    """The keywords of all `sources`, less flat ones that repeat a level of an earlier source."""
    keywords: dict[Keyword, None] = {}
    for source in sources:
        levels = {(level,) for keyword in keywords for level in keyword}
        keywords |= dict.fromkeys(k for k in source if k and k not in levels)
    return list(keywords)


def retag(packet: Packet, keyword: Keyword, inherited: Sequence[Keyword] = ()) -> bytes:
    """The packet with `keyword` in place of the one that we added before.

    Args:
        packet: The sidecar as it is.
        keyword: The class, or () to add none.
        inherited: The user's keywords from elsewhere, which the sidecar would hide.
    """
    tagged_as = ["/".join(keyword)] if keyword else []
    is_same_class = packet.values(TAGGED_AS) == tagged_as
    users = users_keywords(packet)
    wanted = {TAGGED_AS: tagged_as}
    for field, added in ADDED.items():
        present = packet.values(field)
        ours = [item for item in packet.values(added) if item in present]
        if is_same_class:  # a keyword that the user took off stays off
            wanted[added] = ours
            continue
        theirs = [item for item in present if item not in ours]
        if field == SUBJECT:  # a keyword of the user's may have come to share a level with ours
            theirs += [item for item in _items(field, users) if item in ours]
        if keyword and not present:  # programs read one field only, so a new one must be whole
            theirs += _items(field, users)
        theirs += _items(field, inherited)
        wanted[added] = [item for item in _items(field, [keyword]) if item not in theirs]
        wanted[field] = theirs + wanted[added]
    return packet.with_values(dict(sorted(wanted.items(), key=lambda i: i[0] not in ADDED)))


def _users_items(packet: Packet, field: Property) -> list[str]:
    ours = packet.values(ADDED[field])
    return [item for item in packet.values(field) if item not in ours]


def _items(field: Property, keywords: Sequence[Keyword]) -> list[str]:
    """Neither hierarchy has an escape, so a separator inside a name becomes the other one."""
    if field == SUBJECT:
        return list(dict.fromkeys(level for keyword in keywords for level in keyword))
    separator, substitute = ("|", "/") if field == HIERARCHY else ("/", "|")
    return [separator.join(s.replace(separator, substitute) for s in k) for k in keywords if k]
