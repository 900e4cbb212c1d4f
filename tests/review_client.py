"""Running `pipeline review` in this process, and making the calls that its page makes."""

import asyncio
import json
import queue
import time
from unittest.mock import patch
from urllib.request import ProxyHandler, Request, build_opener


class Page:
    def __init__(self, launch_address):
        self.open = build_opener(ProxyHandler({})).open
        self.address = self.open(launch_address).url

    def call(self, name, /, **fields):
        return json.load(
            self.open(Request(f"{self.address}api/{name}", json.dumps(fields).encode()))
        )

    def settled(self):
        """The status, once every image has its features and the model knows every label."""
        while True:
            status = self.call("status", ids=[])
            assert not status["problems"]
            if status["stage"] == "done" and not status["is_learning"]:
                return status
            time.sleep(0.1)


def review(project, words, work):
    """Run `pipeline review WORDS` until `work(page)` ends. Returns what that returns."""
    addresses, outcome = queue.Queue(), []

    async def serve(server):
        task = asyncio.to_thread(lambda: work(Page(addresses.get())))
        outcome.extend(await asyncio.gather(task, return_exceptions=True))
        server.should_exit = True

    with patch("webbrowser.open", addresses.put), patch("uvicorn.Server.main_loop", serve):
        project.ok("review", *words)
    if isinstance(outcome[0], Exception):
        raise outcome[0]
    return outcome[0]
