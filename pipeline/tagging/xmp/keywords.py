"""The keywords of a sidecar: which are the user's, and which we may replace.

A keyword is written as in lr:hierarchicalSubject, such as "church|indoor". The sidecar itself
records what we added. If a photo program drops that record, the keywords become the user's.
"""

import re
from collections.abc import Collection, Iterable

from pipeline.tagging.xmp import darktable
from pipeline.tagging.xmp.packet import NOT_IN_XML, Packet, qualified

SUBJECT, HIERARCHY, TAGS_LIST = FIELDS = "dc:subject", "lr:hierarchicalSubject", "digiKam:TagsList"
# The record.
TAGGED_AS = "scenePipeline:TaggedAs"  # the image's names, also those that the user took off
ADDED = "scenePipeline:AddedHierarchicalSubject"  # the keywords that are ours
ADDED_LEVELS = "scenePipeline:AddedSubject"  # the items of dc:subject that are ours
WITHDRAWN = "scenePipeline:Withdrawn"  # our earlier keywords, which darktable may write back
COPIED = "scenePipeline:Copied"  # the user's keywords elsewhere, when they were last read
WRITTEN = "scenePipeline:Written"  # Unix time in microseconds

# Neither hierarchy has an escape, so a separator inside a name becomes the other one.
SWAP_SEPARATORS = str.maketrans("/|", "|/")
WHOLE_COMMA = str.maketrans(",", "\u201a")  # darktable cuts at a comma, but not at this lookalike


def keyword_of(name: str) -> str:
    """The keyword for the class or tag `name`, whose levels are separated by slashes."""
    text = NOT_IN_XML.sub("\ufffd", re.sub(r"[\x00-\x1f\x7f]", " ", name)).translate(WHOLE_COMMA)
    return "|".join(filter(None, map(str.strip, text.translate(SWAP_SEPARATORS).split("|"))))


def users_keywords(*packets: Packet) -> list[str]:
    """The keywords of `packets` that we did not add, less those that repeat an earlier one."""
    found: list[str] = []
    for packet in packets:
        known = {k.translate(WHOLE_COMMA) for k in (*found, *_items(SUBJECT, found))}
        known.update(packet.values(ADDED))
        found += [k for k in _keywords(packet) if k.translate(WHOLE_COMMA) not in known]
    return found


def retag(
    packet: Packet,
    wanted: Collection[str],
    scope: Collection[str] | None,
    inherited: Collection[str] = (),
    tags_list: bool = False,
) -> int:
    """Put `wanted` in place of our keywords in `scope`. Returns how many others of ours remain.

    Args:
        packet: the sidecar.
        wanted: the image's keywords. One that the user has taken off stays off.
        scope: the keywords that may be withdrawn, or None for all of ours.
        inherited: the user's keywords from elsewhere, which the sidecar would hide.
        tags_list: create digiKam:TagsList. Immich prefers it, and darktable never updates it.
    """
    present, hierarchy = _keywords(packet), set(packet.values(HIERARCHY))
    tagged = set(_items(TAGS_LIST, packet.values(TAGGED_AS)))
    ours, withdrawn = set(packet.values(ADDED)), set(packet.values(WITHDRAWN))
    our_levels = set(packet.values(ADDED_LEVELS))
    if darktable.has_overwritten(packet, written_at(packet)):
        tagged -= ours - hierarchy
        ours |= withdrawn & hierarchy
        our_levels.update(_items(SUBJECT, withdrawn & hierarchy))
    gone = {k for k in tagged | ours if scope is None or k.translate(WHOLE_COMMA) in scope}
    gone -= set(wanted)
    removed, new = ours & gone, [k for k in wanted if k not in tagged]
    inherited = [k for k in inherited if k not in ours]
    theirs = [k for k in present if k not in ours] + inherited
    keywords = [k for k in present if k not in removed] + inherited + new
    ours = {k for k in keywords if k not in theirs}

    our_levels |= set(_items(SUBJECT, new)) - {*packet.values(SUBJECT), *_items(SUBJECT, theirs)}
    for field in FIELDS:
        items, extra = packet.values(field), inherited + new
        if items or field != TAGS_LIST or tags_list:
            stale = our_levels if field == SUBJECT else set(_items(field, removed))
            stale = stale.difference(_items(field, keywords))
            if extra and not items:  # programs read one field only, so a new one must be whole
                extra = keywords
            items = [item for item in items if item not in stale] + _items(field, extra)
            packet.put(field, items, "Seq" if field == TAGS_LIST else "Bag")

    if packet.values(darktable.IMPORTED):
        packet.put(WITHDRAWN, sorted((withdrawn | removed) - set(keywords)))
    packet.put(TAGGED_AS, _items(TAGS_LIST, sorted((tagged - gone).union(wanted))))
    packet.put(ADDED, sorted(ours))
    packet.put(ADDED_LEVELS, sorted(our_levels.intersection(_items(SUBJECT, ours))))
    return len(ours.difference(wanted))


def written_at(packet: Packet) -> int:
    """When we last changed `packet`, in microseconds, or 0 if it does not say."""
    return int(text) if (text := "".join(packet.values(WRITTEN))).isdecimal() else 0


def is_from_release(packet: Packet) -> bool:
    """Whether release 0.2 wrote `packet`: its record has no time, or only its keywords are left."""
    is_bare = packet.names() == set(map(qualified, FIELDS))
    return is_bare or bool(packet.values(TAGGED_AS) and not written_at(packet))


def mend_tags_list(packet: Packet, is_needed: bool) -> None:
    """Remove the TagsList of release 0.2, unless it `is_needed` or has keywords of its own."""
    listed, added = packet.values(TAGS_LIST), packet.values("scenePipeline:AddedTagsList")
    hierarchy = _items(TAGS_LIST, packet.values(HIERARCHY))
    if listed and not added:  # the user had the keyword there
        packet.put(ADDED, [])
    elif listed and set(added) <= set(listed):  # or else the user has edited the list since
        is_needed |= not set(listed) <= {*hierarchy, *added}
        packet.put(TAGS_LIST, listed + hierarchy if is_needed else [])
    packet.put("scenePipeline:AddedTagsList", [])


def _keywords(packet: Packet) -> list[str]:
    """The keywords in any field. An item of dc:subject may be only a level of another keyword."""
    nested = packet.values(HIERARCHY) + _items(TAGS_LIST, packet.values(TAGS_LIST))
    levels = {*_items(SUBJECT, nested), *packet.values(ADDED_LEVELS)}
    return list(dict.fromkeys(nested + [k for k in packet.values(SUBJECT) if k not in levels]))


def _items(field: str, keywords: Iterable[str]) -> list[str]:
    """`keywords` as `field` holds them. For TAGS_LIST this is its own inverse."""
    if field == SUBJECT:
        return [level for keyword in keywords for level in keyword.split("|") if level]
    return [k.translate(SWAP_SEPARATORS) if field == TAGS_LIST else k for k in keywords]
