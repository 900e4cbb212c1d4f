"""The review's web server, for one person on this machine.

Everything lies under a random token, and an image is asked for by number.
"""

import io
import mimetypes
import re
import secrets
import threading
import time
import traceback
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import lru_cache, partial
from pathlib import Path
from typing import Literal

from pydantic import ValidationError, validate_call
from pydantic_core import from_json
from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.datastructures import Headers
from starlette.requests import Request
from starlette.responses import JSONResponse, PlainTextResponse, RedirectResponse, Response
from starlette.routing import Mount, Route
from starlette.staticfiles import StaticFiles
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from pipeline.images.decode import UnreadableImage, open_image
from pipeline.runtime.console import log
from pipeline.runtime.errors import UserError
from pipeline.store.artefacts import Info, digest
from pipeline.tagging.review import views
from pipeline.tagging.review.finish import Finish, output_paths
from pipeline.tagging.review.labelling import Decision, Review
from pipeline.tagging.review.labels import CLASSES
from pipeline.tagging.serving import listen, web_server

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
SIDES = {"small": 400, "large": 1600}  # pixels on the long side
THUMBNAILS_KEPT = 2000
PORTS = range(20_000, 30_000)  # below those that systems hand out themselves
RETRY_SECONDS = 3  # for unreadable images; up to 100 times that, if a try takes long
Action = Literal["add", "add tag", "rename", "merge", "delete"]


@dataclass
class Api:
    """The calls that the page makes. Each takes the fields of a JSON object, and returns one.

    `problems` says why the "features" or the "model" stopped, where they did.
    """

    review: Review
    problems: dict[str, str]

    @property
    def id(self) -> str:
        """The same for every review of this labels file."""
        return digest(str(self.review.file.path.resolve()))

    def status(self, ids: list[int], column: str = CLASSES) -> Info:
        """The review's state, and the `cards` of the images `ids` as they are now."""
        review, problems = self.review, list(self.problems.values())
        try:
            review.read_edits()
        except (UserError, OSError) as error:
            problems.append(f"Nothing can be saved now. {_reason(error)}")
        found, groups = views.status(review), review.now.groups
        cards = views.cards(review, ids, groups.get(column, groups[CLASSES]))
        outputs = {what: views.printable(str(path)) for what, path in output_paths(review).items()}
        return found | {"id": self.id, "cards": cards, "problems": problems, "outputs": outputs}

    def decide(self, decisions: list[Decision], keep: bool = False) -> Info:
        """As `Review.decide(decisions, keep)`."""
        return dict(zip(("change", "conflicts"), self.review.decide(decisions, keep), strict=True))

    def classes(self, action: Action, name: str, to: str = "") -> Info:
        """Do `action` to the class or tag `name`. It is renamed `to`, or merged into that."""
        review, before = self.review, self.review.now.record.all_names
        if action == "rename":
            change = review.rename(name, to)
        elif action in ("merge", "delete"):
            change = review.merge(name, to or None)
        else:
            change = review.add(name, action == "add tag")
        new = [each for each in review.now.record.all_names if each not in before]
        return {"change": change, "name": new[0] if new else review.now.record.current(name)}

    def finish(self, what: Literal["tags", "keywords", "model"]) -> Info:
        """Write `what`."""
        finish = Finish(self.review)
        if what == "keywords":
            outcomes = finish.write_keywords()
            problems = list(map(views.printable, outcomes.problems))
            return {"counts": outcomes.counts, "problems": problems}
        if what == "model":
            found = {"calibrated_on": len(finish.export_model().held_out_correct)}
        else:
            found = dict(finish.write_tags())
        log(f"Wrote {output_paths(self.review)[what]}.")
        return found


class Server:
    """Serves `review` on a `port` of the loopback address.

    Port 0 is the same for each labels file if that is free, as only pages of one port can tell each
    other the new token after a restart.

    Attributes:
        address: the page's, with the token.
        launch_address: leads to the page once. It is for a browser's command line, which other
            users of the machine can read.
    """

    def __init__(self, review: Review, port: int = 0) -> None:
        self._review = review
        self._api = api = Api(review, {})
        try:
            self._socket = listen(LOOPBACK, port or PORTS[int(api.id, 16) % len(PORTS)])
        except UserError:
            self._socket = listen(LOOPBACK, port)
        self._token, ticket = secrets.token_urlsafe(24), secrets.token_urlsafe(24)
        self._tickets = {ticket}
        origin = f"http://{LOOPBACK}:{self._socket.getsockname()[1]}"
        self.address, self.launch_address = f"{origin}/{self._token}/", f"{origin}/{ticket}"
        self._thumbnail = lru_cache(THUMBNAILS_KEPT)(self._jpeg)

        mimetypes.add_type("text/javascript", ".js")  # Windows may have it as plain text
        methods = api.status, api.decide, api.classes, api.finish, review.undo, review.learn
        calls: dict[str, Callable] = {method.__name__: method for method in methods}
        calls |= {f.__name__: partial(f, review) for f in (views.page, views.scores, views.suggest)}
        routes = [
            *(Route(f"/api/{n}", _endpoint(call), methods=["POST"]) for n, call in calls.items()),
            Route("/pictures/{number:int}/{size}", self._picture),
            Mount("/", StaticFiles(directory=Path(__file__).with_name("page"), html=True)),
        ]
        self._app: ASGIApp = Starlette(routes=[Mount(f"/{self._token}", routes=routes)])
        self._server = web_server(self._guarded)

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
        """Get the library's vectors and bursts, and try unreadable images again, until `stop`."""
        review, library = self._review, self._review.library

        def work() -> None:
            if not (library.ready | library.unreadable).all():
                library.load([key for key, _ in review.now.labels], review.library_changed)
                library.find_bursts()
            review.library_changed()

        self._reporting("features", work)
        began = time.monotonic()
        while not self._server.should_exit:
            time.sleep(RETRY_SECONDS * min(1 + 5 * (time.monotonic() - began), 100))
            began = time.monotonic()
            if library.recover():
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
            return PlainTextResponse("There is no such image.", 404)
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


def _endpoint(call: Callable[..., Info | None]) -> Callable[[Request], Awaitable[Response]]:
    checked = validate_call(call)

    async def endpoint(request: Request) -> Response:
        try:
            fields = dict(from_json(await request.body()))
        except (ValueError, TypeError):
            return JSONResponse({"error": "The request must be a JSON object."}, 400)
        try:
            return JSONResponse(await run_in_threadpool(lambda: checked(**fields) or {}))
        except ValidationError as error:
            first = error.errors()[0]
            return JSONResponse({"error": f"{first['loc']}: {first['msg']}."}, 400)
        except (UserError, OSError) as error:
            return JSONResponse(
                {"error": _reason(error)}, 500 if isinstance(error, OSError) else 400
            )

    return endpoint


def _reason(error: Exception) -> str:
    if not (isinstance(error, OSError) and error.strerror):
        return views.printable(str(error))
    return views.printable(
        ": ".join(map(str, filter(None, [error.strerror, error.filename]))) + "."
    )
