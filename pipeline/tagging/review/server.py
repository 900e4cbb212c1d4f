"""The review's web server, for one person on this machine.

Everything lies under a random token, and no route takes a path: a picture is asked for by number.
"""

import io
import re
import secrets
import socket
import threading
import traceback
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import lru_cache
from importlib.resources import files
from typing import Any, Literal

import uvicorn
from pydantic import ValidationError, validate_call
from pydantic_core import from_json
from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.datastructures import Headers
from starlette.requests import Request
from starlette.responses import JSONResponse, PlainTextResponse, RedirectResponse, Response
from starlette.routing import Mount, Route
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from pipeline.images.decode import UnreadableImage, open_image
from pipeline.runtime.console import log
from pipeline.runtime.errors import UserError
from pipeline.store.artefacts import Info
from pipeline.tagging.review import finish, views
from pipeline.tagging.review.labelling import Decision, Review
from pipeline.tagging.review.model import UNDECIDED

LOOPBACK = "127.0.0.1"
# Any port, as SSH may forward from another one.
LOCAL_HOST = re.compile(r"(127\.0\.0\.1|localhost|\[::1\])(:\d+)?")
HEADERS = {
    "content-security-policy": "default-src 'self'; base-uri 'none'; form-action 'none'; "
    "frame-ancestors 'none'",
    "cross-origin-resource-policy": "same-origin",
    "referrer-policy": "same-origin",
    "x-content-type-options": "nosniff",
    "cache-control": "no-store",  # no thumbnail of a private photo stays in the browser's folder
}
MEDIA_TYPES = {
    "html": "text/html",
    "css": "text/css",
    "js": "text/javascript",
    "svg": "image/svg+xml",
}
SIDES = {"small": 400, "large": 1600}  # pixels on the long side
THUMBNAILS_KEPT = 2000


@dataclass
class Api:
    """The calls that the page makes. Each takes the fields of a JSON object, and returns one.

    Attributes:
        review: what they work on.
        problems: why the "features" or the "model" stopped, where they did.
    """

    review: Review
    problems: dict[str, str]

    def status(self, ids: list[int]) -> Info:
        """The review's state, and the present labels of the pictures `ids`."""
        problems = list(self.problems.values())
        try:
            self.review.read_edits()
        except (UserError, OSError) as error:
            problems.append(f"Nothing can be saved now. {_reason(error)}")
        tags, numbers = self.review.tags, map(self.review.checked_number, ids)
        given = {
            n: None if tags.given[n] == UNDECIDED else tags.names[tags.given[n]] for n in numbers
        }
        paths = {"tags": finish.tags_path(self.review), "model": finish.model_path(self.review)}
        outputs = {what: views.printable(str(path)) for what, path in paths.items()}
        return views.status(self.review) | {
            "labels": given,
            "problems": problems,
            "outputs": outputs,
        }

    def page(self, view: views.View) -> Info:
        """The next page of `view`."""
        return views.page(self.review, view)

    def scores(self, id: int) -> Info:
        """The best classes of the picture `id`."""
        return {"scores": views.scores(self.review, id)}

    def decide(self, decisions: list[Decision], keep: bool = False) -> Info:
        """As `Review.decide(decisions, keep)`."""
        change, conflicts = self.review.decide(decisions, keep)
        labels = self.review.tags.labels
        now = {each.id: labels.get(self.review.library.keys[each.id]) for each in decisions}
        return {"change": change, "conflicts": conflicts, "labels": now}

    def classes(
        self, action: Literal["add", "rename", "merge", "delete"], name: str, to: str = ""
    ) -> Info:
        """Do `action` to the class `name`. It is renamed `to`, or merged into that."""
        before = self.review.tags.names
        match action:
            case "add":
                change = self.review.add_class(name)
            case "rename":
                change = self.review.rename_class(name, to)
            case "merge":
                change = self.review.merge_class(name, to)
            case "delete":
                change = self.review.delete_class(name)
        new = [each for each in self.review.tags.names if each not in before]
        return {"change": change, "name": to if action == "merge" else (new or [name])[-1]}

    def undo(self, change: int) -> Info:
        """Take back the `change` that an earlier call returned."""
        self.review.undo(change)
        return {}

    def finish(self, what: Literal["tags", "keywords", "model"]) -> Info:
        """Write `what`."""
        if what == "model":
            classifier = finish.export_model(self.review)
            log(f"Wrote {finish.model_path(self.review)}.")
            return {"calibrated_on": len(classifier.held_out_correct)}
        if what == "keywords":
            return dict(finish.write_keywords(self.review))
        counts = finish.write_tags(self.review)
        log(f"Wrote {finish.tags_path(self.review)}.")
        return dict(counts)


class Server:
    """Serves `review` on a `port` of the loopback address; 0 takes a free one.

    Attributes:
        address: the page's, with the token.
        launch_address: leads to the page once. It is for a browser's command line, which other
            users of the machine can read.
    """

    def __init__(self, review: Review, port: int = 0) -> None:
        try:
            self._socket = socket.create_server((LOOPBACK, port))
        except OSError as error:
            reason = str(error.strerror).partition(" (")[0]
            raise UserError(
                f"Cannot listen on port {port}: {reason}. Choose another --port."
            ) from None
        # Without this, each answer's body waits 40 ms for its headers to be acknowledged.
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._review, self._api = review, Api(review, {})
        self._token, ticket = secrets.token_urlsafe(24), secrets.token_urlsafe(24)
        self._tickets = {ticket}
        origin = f"http://{LOOPBACK}:{self._socket.getsockname()[1]}"
        self.address, self.launch_address = f"{origin}/{self._token}/", f"{origin}/{ticket}"
        self._thumbnail = lru_cache(THUMBNAILS_KEPT)(self._jpeg)

        calls = "status", "page", "scores", "decide", "classes", "undo", "finish"
        routes = [
            *(
                Route(f"/api/{n}", _endpoint(getattr(self._api, n)), methods=["POST"])
                for n in calls
            ),
            Route("/pictures/{number:int}/{size}", self._picture),
            *_page_routes(),
        ]
        self._app: ASGIApp = Starlette(routes=[Mount(f"/{self._token}", routes=routes)])
        options: dict[str, Any] = {"log_config": None, "access_log": False, "proxy_headers": False}
        options |= {"lifespan": "off", "ws": "none", "interface": "asgi3", "server_header": False}
        self._server = uvicorn.Server(uvicorn.Config(self._guarded, **options))

    def run(self) -> None:
        """Answer requests, and refit whenever that is due, until `stop`."""
        learner = threading.Thread(target=self._learn, daemon=True)
        learner.start()
        with self._socket:
            self._server.run([self._socket])
        learner.join()

    def stop(self) -> None:
        """Make `run` return."""
        self._server.should_exit = True

    def load(self) -> None:
        """Get the library's vectors, then its bursts. It needs its own thread."""
        review = self._review

        def work() -> None:
            review.library.load(review.tags.latest.tolist(), review.library_changed)
            review.library.find_bursts()
            review.library_changed()

        self._reporting("features", work)

    def _learn(self) -> None:
        while not self._server.should_exit:
            if self._review.is_due.wait(0.2):
                self._reporting("model", self._review.refit)

    def _reporting(self, what: str, work: Callable[[], None]) -> None:
        """A thread has no caller, so its failure goes to the page and to stderr."""
        try:
            work()
            self._api.problems.pop(what, None)
        except Exception as error:
            self._api.problems[what] = f"Computing the {what} failed. {_reason(error)}"
            is_expected = isinstance(error, UserError | OSError)
            log(self._api.problems[what] if is_expected else traceback.format_exc())

    async def _guarded(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers, first = Headers(scope=scope), scope["path"].removeprefix("/").partition("/")[0]
        host = headers.get("host", "")
        # Another site's name may resolve to this address, and its pages may send requests here.
        is_ours = LOCAL_HOST.fullmatch(host) and headers.get("origin") in (None, f"http://{host}")
        app: ASGIApp = PlainTextResponse("Open the address that `pipeline review` printed.", 403)
        if is_ours and secrets.compare_digest(first.encode(), self._token.encode()):
            app = self._app
        elif is_ours and first in self._tickets:
            self._tickets.remove(first)
            app = RedirectResponse(f"/{self._token}/", 303)

        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [*message["headers"], *Headers(HEADERS).raw]
            await send(message)

        await app(scope, receive, send_with_headers)

    def _picture(self, request: Request) -> Response:
        number, side = request.path_params["number"], SIDES.get(request.path_params["size"])
        library = self._review.library
        if number >= len(library) or side is None:
            return PlainTextResponse("There is no such picture.", 404)
        try:
            jpeg = (self._thumbnail if side == SIDES["small"] else self._jpeg)(number, side)
        except UnreadableImage as error:
            library.errors[number] = error.reason
            self._review.library_changed()
            return PlainTextResponse(views.printable(error.reason), 404)
        return Response(jpeg, media_type="image/jpeg")

    def _jpeg(self, number: int, side: int) -> bytes:
        """Encoded anew from the pixels, so that no other content of a file reaches the browser."""
        image = open_image(self._review.library.files[number], at_least=side * 2 // 3)
        image.thumbnail((side, side))
        image.info.clear()
        image.save(buffer := io.BytesIO(), "JPEG", quality=85)
        return buffer.getvalue()


def _page_routes() -> list[Route]:
    routes = []
    for file in files("pipeline.tagging.review.page").iterdir():
        if media_type := MEDIA_TYPES.get(file.name.rpartition(".")[2]):
            response = Response(file.read_bytes(), media_type=media_type)
            routes.append(
                Route(f"/{file.name.removesuffix('index.html')}", response, methods=["GET"])
            )
    return routes


def _endpoint(call: Callable[..., Info]) -> Callable[[Request], Awaitable[Response]]:
    checked = validate_call(call)

    async def endpoint(request: Request) -> Response:
        try:
            fields = dict(from_json(await request.body()))
        except (ValueError, TypeError):
            return JSONResponse({"error": "The request must be a JSON object."}, 400)
        try:
            return JSONResponse(await run_in_threadpool(lambda: checked(**fields)))
        except ValidationError as error:
            first = error.errors()[0]
            return JSONResponse({"error": f"{first['loc']}: {first['msg']}."}, 400)
        except UserError as error:
            return JSONResponse({"error": _reason(error)}, 400)
        except OSError as error:
            return JSONResponse({"error": _reason(error)}, 500)

    return endpoint


def _reason(error: Exception) -> str:
    if isinstance(error, OSError) and error.strerror:
        return views.printable(
            f"{error.strerror}: {error.filename}." if error.filename else error.strerror
        )
    return views.printable(str(error))
