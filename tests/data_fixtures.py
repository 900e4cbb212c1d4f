"""Small datasets, archives and a local server for the data tests."""

import hashlib
import io
import json
import socket
import struct
import tarfile
import threading
from contextlib import contextmanager
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from pipeline.downloads import base

REVISION = "a" * 40


def picture(seed):
    """PNG bytes that differ for each seed."""
    pixels = hashlib.sha256(ascii(seed).encode()).digest()[:12]
    return encoded(Image.frombytes("RGB", (2, 2), pixels), "PNG")


def encoded(image, image_format, **options):
    buffer = io.BytesIO()
    image.save(buffer, image_format, **options)
    return buffer.getvalue()


def dng_bytes(preview, orientation=1):
    """A RAW file of 96 x 64 grey sensor values, with `preview` embedded as a JPEG."""
    jpeg, sensor = encoded(preview, "JPEG"), (20_000).to_bytes(2, "little") * 96 * 64

    def directory(tags):
        entries = [
            struct.pack("<HHI4s", tag, 1, len(value), value)
            if isinstance(value, bytes)
            else struct.pack("<HHII", tag, 4, 1, value)
            for tag, value in sorted(tags.items())
        ]
        return (struct.pack("<H", len(entries)) + b"".join(entries)).ljust(248, b"\0")

    first = {254: 1, 256: preview.width, 257: preview.height, 258: 8, 259: 7, 262: 6, 277: 3}
    first |= {273: 504 + len(sensor), 274: orientation, 279: len(jpeg), 330: 256}
    first[50706] = b"\1\4\0\0"  # DNGVersion
    second = {254: 0, 256: 96, 257: 64, 258: 16, 259: 1, 262: 32803, 277: 1}
    second |= {273: 504, 279: len(sensor), 33422: b"\0\1\1\2"}
    return b"II*\0\x08\0\0\0" + directory(first) + directory(second) + sensor + jpeg


def write(path, data):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data.encode() if isinstance(data, str) else data)
    return path


def write_pictures(root, *paths):
    for path in paths:
        write(root / path, picture(path))
    return root


def write_classes(root, *folders, count=5):
    return write_pictures(root, *(f"{folder}/{n}.png" for folder in folders for n in range(count)))


def named(split, part):
    rows = split.parts[part]
    return [(path, split.classes[n]) for path, n in zip(rows.paths, rows.labels, strict=True)]


def sha256(data):
    return "sha256:" + hashlib.sha256(data).hexdigest()


def tar_bytes(files, mode="w"):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode=mode) as tar:
        for name, data in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(data)
            tar.addfile(member, io.BytesIO(data))
    return buffer.getvalue()


def parquet_bytes(seed, labels, names=None, label_column="label", images=None):
    images = images or [
        {"bytes": picture((seed, n)), "path": f"../{n}.png"} for n in range(len(labels))
    ]
    table = pa.table({"image": images, label_column: labels})
    if names:
        features = {label_column: {"names": names, "_type": "ClassLabel"}}
        metadata = json.dumps({"info": {"features": features}})
        table = table.replace_schema_metadata({"huggingface": metadata})
    buffer = io.BytesIO()
    pq.write_table(table, buffer)
    return buffer.getvalue()


class Server(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.pages = {}
        self.requests = []
        self.bytes_sent = 0
        self.faults = {}  # by path, for the next GETs: a status, or a slice of the body
        self.waits = []  # the seconds that the client would have slept

    def handle_error(self, *_):
        """A client that only probes hangs up early."""

    def add(self, path, body, headers=None):
        self.pages[path] = (body, headers or {})
        return self.url + path

    def add_hub_dataset(self, repository, files, card=None):
        """Answers as the hub does, with one file on each page of the tree."""
        api = f"/api/datasets/{repository}"
        self.add(api, json.dumps({"id": repository, "sha": REVISION, "cardData": card}).encode())
        pages = [f"{api}/tree/{REVISION}", *(f"{api}/page/{n}" for n in range(1, len(files)))]
        for number, (path, data) in enumerate(files.items()):
            digest = hashlib.sha256(data).hexdigest()
            entry = {"type": "file", "path": path, "size": len(data), "oid": digest[:40]}
            entry["lfs"] = {"oid": digest, "size": len(data), "pointerSize": 130}
            following = pages[number + 1 :]
            links = {"Link": f'<{self.url}{following[0]}>; rel="next"'} if following else {}
            self.add(pages[number], json.dumps([entry]).encode(), links)
            headers = {"ETag": f'"{digest}"', "X-Repo-Commit": REVISION}
            self.add(f"/datasets/{repository}/resolve/{REVISION}/{path}", data, headers)


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        path = unquote(self.path.partition("?")[0])
        self.server.requests.append(path)
        self.server.user_agent = self.headers["User-Agent"]
        body, headers = self.server.pages.get(path, (b"", {"X-Error-Code": "RepoNotFound"}))
        status = 200 if path in self.server.pages else 404
        if "Accept-Ranges" in headers and (wanted := self.headers["Range"]):
            body = body[int(wanted.removeprefix("bytes=").removesuffix("-")) :]
            status = 206 if body else 416
        headers = {"Content-Length": len(body)} | headers
        if self.command == "GET" and (faults := self.server.faults.get(path)):
            fault = faults.pop(0)
            if isinstance(fault, int):
                status, body, headers = fault, b"", {"Content-Length": 0}
            else:
                body = body[fault]
        self.server.bytes_sent += len(body)
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


def only_local(allowed, host, port, *_, **__):
    if (host, port) != allowed:
        pytest.fail(f"a test tried to reach {host}:{port}")
    return [(socket.AF_INET, socket.SOCK_STREAM, socket.IPPROTO_TCP, "", allowed)]


def disconnect(monkeypatch):
    """From now on no name resolves, as on a machine with no network."""

    def fail(*_, **__):
        raise socket.gaierror(socket.EAI_AGAIN, "Temporary failure in name resolution")

    monkeypatch.setattr(socket, "getaddrinfo", fail)


@contextmanager
def serving(monkeypatch):
    """A local server, which also stands in for the hub. No other address can be reached."""
    from huggingface_hub import constants

    with Server() as server:
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setenv("HF_ENDPOINT", server.url + "/")
        monkeypatch.setattr(socket, "getaddrinfo", partial(only_local, server.server_address))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(base, "sleep", server.waits.append)
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
