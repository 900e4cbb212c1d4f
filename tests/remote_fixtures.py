"""Images at addresses: a web server on loopback, and the S3 server of .ci/with-s3.

PYTEST_DONT_REWRITE, as tests also import from this plug-in.
"""

import hashlib
import os
import threading
import uuid
from collections import Counter
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from pipeline.images import remote


class Handler(BaseHTTPRequestHandler):
    """Serves `server.files`. `server.faults` has the statuses to give first, for each name."""

    def do_HEAD(self):
        self.name = self.path[1:].partition("?")[0]
        self.body = self.server.files.get(self.name)
        faults = self.server.faults.get(self.name) if self.command == "GET" else None
        self.status = faults.pop() if faults else 404 if self.body is None else 200
        self.send_response(self.status)
        if isinstance(self.body, bytes) and self.status == 200:
            self.send_header("Content-Length", len(self.body))
            if "untagged" not in self.name:
                self.send_header("ETag", hashlib.sha256(self.body).hexdigest())
        self.end_headers()

    def do_GET(self):
        self.do_HEAD()
        if self.status == 200:
            self.server.fetched[self.name] += 1
            with suppress(ConnectionError):
                self.wfile.writelines(self.body() if callable(self.body) else [self.body])

    def log_message(self, *_):
        pass


@pytest.fixture
def web(monkeypatch):
    """`web.put(name, file)` gives an address, and `web.fetched` counts the bodies sent."""
    monkeypatch.setattr(remote, "WAITS", (0, 0))
    monkeypatch.setattr(ThreadingHTTPServer, "request_queue_size", 64)
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.files, server.faults, server.fetched = {}, {}, Counter()
        server.url = f"http://127.0.0.1:{server.server_port}"

        def put(name, body):
            server.files[name] = body.read_bytes() if isinstance(body, Path) else body
            return f"{server.url}/{name}"

        server.put = put
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


def s3_environment():
    return {
        # Without a server, a closed port: botocore must never fall back on Amazon's.
        "AWS_ENDPOINT_URL": os.environ.get("PIPELINE_TEST_S3", "http://127.0.0.1:9"),
        "AWS_ACCESS_KEY_ID": "test-key",
        "AWS_SECRET_ACCESS_KEY": "test-secret",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
    }


def without_aws(environment):
    return {k: v for k, v in environment.items() if not k.startswith(("AWS_", "FSSPEC_"))}


@pytest.fixture
def bucket(monkeypatch):
    """The file system, and the address of an empty bucket."""
    if "PIPELINE_TEST_S3" not in os.environ:
        pytest.skip("needs an S3 server: run the tests under .ci/with-s3")
    from s3fs import S3FileSystem

    for name in os.environ.keys() - without_aws(os.environ):
        monkeypatch.delenv(name)
    for name, value in s3_environment().items():
        monkeypatch.setenv(name, value)
    S3FileSystem.clear_instance_cache()
    system = S3FileSystem(use_listings_cache=False)
    system.mkdir(address := f"s3://photos-{uuid.uuid4().hex[:8]}")
    yield system, address
    system.rm(address, recursive=True)
