"""Writing and reading sidecars, for tests."""

import shutil
import subprocess
from pathlib import Path

import pytest

from pipeline.tagging.xmp.keywords import FIELDS
from pipeline.tagging.xmp.packet import NAMESPACES, RDF, Packet
from pipeline.tagging.xmp.sidecars import write_sidecars

SIDECAR = Path("a.jpg.xmp")
# What release 0.2 wrote for the class "sea", beside an image with the keyword "holiday".
RELEASED = (Path(__file__).parent / "fixtures/sidecar-2.xmp").read_text()


def run(program, *arguments):
    if not shutil.which(program):
        pytest.skip(f"needs {program}")
    return subprocess.run([program, *arguments], capture_output=True, check=True).stdout


def exiftool(*arguments):
    return run("exiftool", "-overwrite_original", *arguments)


def values(name, path=SIDECAR):
    return Packet(Path(path).read_bytes()).values(name)


def keywords(path=SIDECAR):
    return [values(field, path) for field in FIELDS]


def tag(name, image="a.jpg", scope=None):
    return write_sidecars([(image, [name] if name else [])], scope)


def packet(body="", attributes=""):
    prefixes = " ".join(f'xmlns:{name}="{NAMESPACES[name]}"' for name in ("dc", "xmp", "digiKam"))
    return (
        f'<x:xmpmeta xmlns:x="adobe:ns:meta/"><rdf:RDF xmlns:rdf="{RDF}"><rdf:Description '
        f'rdf:about="" {prefixes} {attributes}>{body}</rdf:Description></rdf:RDF></x:xmpmeta>'
    )


def subject(word, field="dc:subject"):
    return f"<{field}><rdf:Bag><rdf:li>{word}</rdf:li></rdf:Bag></{field}>"
