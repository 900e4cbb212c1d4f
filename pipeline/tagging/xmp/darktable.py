"""What darktable needs, as it keeps each image in a database as well as in a sidecar.

When it writes a sidecar, it replaces the keywords by the database's, and keeps our record. When it
reads one, it replaces the database's edit history by the sidecar's.
"""

import os
import sqlite3
from contextlib import closing, suppress
from pathlib import Path

from pipeline.tagging.xmp.packet import Packet, qualified

IMPORTED = "darktable:import_timestamp"  # microseconds from the year 1
UNIX_EPOCH = 62_135_596_800 * 10**6
# An image has only one of these as a rule, and darktable only compares them with the current hash.
HASHES = ("darktable:history_auto_hash", "darktable:history_basic_hash")
FLATPAK_CONFIG = "~/.var/app/org.darktable.Darktable/config"
EDITED_IMAGES = """
    SELECT folder, filename FROM history_hash
    JOIN images ON images.id = imgid JOIN film_rolls ON film_rolls.id = film_id
    WHERE version = 0 AND current_hash NOT IN (IFNULL(basic_hash, ''), IFNULL(auto_hash, ''))
"""


def mark(packet: Packet, written: int) -> None:
    """Put the time `written` in the unused hash, which darktable keeps only if it reads it."""
    unused = [name for name in HASHES if all(h.startswith("0" * 16) for h in packet.values(name))]
    if packet.values(IMPORTED) and unused:
        packet.put(unused[0], [f"{written:032x}"], None)


def has_overwritten(packet: Packet, written: int) -> bool:
    """Whether darktable wrote `packet` without reading what we wrote at the time `written`."""
    imported = "".join(packet.values(IMPORTED))
    if not imported.isdecimal() or 0 < written < int(imported) - UNIX_EPOCH:
        return False
    return not any(f"{written:032x}" in packet.values(name) for name in HASHES)


def mend_rating(packet: Packet, record: str, sources: list[Packet]) -> None:
    """Remove the default star that darktable gave while our `record`'s sidecar hid the rating."""
    # darktable joins all descriptions, so the two share one only if it wrote the sidecar after us.
    ours = [each for each in packet.descriptions if each.find(qualified(record)) is not None]
    hidden = next((stars for each in sources for stars in each.values("xmp:Rating")), "0")
    if ours and ours[0].get(qualified(IMPORTED)) and hidden != "0":
        packet.put("xmp:Rating", [s for s in packet.values("xmp:Rating") if s != "1"], None)


def edited_images() -> set[tuple[str, str]]:
    """The real folder and the name of each image that has edits in the user's darktable library."""
    found: list[tuple[str, str]] = []
    for config in (os.environ.get("XDG_CONFIG_HOME") or "~/.config", FLATPAK_CONFIG):
        uri = Path(config, "darktable/library.db").expanduser().absolute().as_uri() + "?mode=ro"
        with suppress(sqlite3.Error), closing(sqlite3.connect(uri, uri=True)) as library:
            found += library.execute(EDITED_IMAGES)
    real = {folder: os.path.realpath(folder) for folder in dict(found)}
    return {(real[folder], name) for folder, name in found}
