"""`pipeline serve`: `predict`'s answers over HTTP. With an ONNX model it imports no torch."""

import asyncio
import socket
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import uvicorn
from starlette.applications import Starlette
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse
from starlette.routing import Route
from starlette.types import ASGIApp

from pipeline.images import decode
from pipeline.images.transforms import read_resized
from pipeline.runtime.errors import UserError
from pipeline.tagging.answers import Prediction
from pipeline.tagging.onnx_model import OnnxModel
from pipeline.tagging.output import RowFormat

# Together these bound the memory: a body for each request, and an image for each thread.
MOST_BYTES, MOST_PIXELS, MOST_WAITING, MOST_CONNECTIONS = 32_000_000, 65_000_000, 16, 500
UPLOAD_SECONDS = 30
Answerer = Callable[[bytes], dict[str, Any]]  # from an image file to its columns


def load_answerer(path: Path, top_k: int, precision: float | None, float32: bool) -> Answerer:
    """The exported model `path`. This sets the process up for serving: one core to an image."""
    decode.MAX_PIXELS = MOST_PIXELS
    if path.suffix.lower() == ".onnx":
        model = OnnxModel(path)
        score = model.scorer(top_k, precision)
        rows = RowFormat.of(model, model, top_k, precision)

        def predict(body: bytes) -> Prediction:
            try:
                pixels = read_resized(body, model.views)
            except decode.UnreadableImage as error:
                return Prediction(error=error.reason)
            return score(model([pixels]))[0]
    else:
        import torch

        from pipeline.tagging.predictor import Predictor

        predictor = Predictor.load(path, float32)
        predict = predictor.one_by_one(top_k, precision)  # type: ignore[assignment]
        rows = RowFormat.of(predictor, predictor.classifier, top_k, precision)
        torch.set_num_threads(1)
    predict(b"P5 1 1 255 \0")  # a grey pixel, so that the first request waits for no loading
    return lambda body: rows.record(None, predict(body))


def application(answer: Answerer, threads: int) -> Starlette:
    """POST /predict and GET /health. `threads` images are worked on at once."""
    pool, slots = ThreadPoolExecutor(threads), asyncio.Semaphore(threads + MOST_WAITING)
    too_large = {"error": f"larger than the limit of {MOST_BYTES / 1e6:g} MB; scale it down"}

    async def predict(request: Request) -> JSONResponse:
        if int(request.headers.get("content-length", 0)) > MOST_BYTES:
            return JSONResponse(too_large, 413)
        if slots.locked():
            return JSONResponse({"error": "the server is busy"}, 503, {"retry-after": "1"})
        async with slots:
            body = bytearray()
            try:
                async with asyncio.timeout(UPLOAD_SECONDS):
                    async for piece in request.stream():
                        body += piece
                        if len(body) > MOST_BYTES:
                            return JSONResponse(too_large, 413)
            except (TimeoutError, ClientDisconnect):
                return JSONResponse({"error": f"no whole body within {UPLOAD_SECONDS} s"}, 408)
            columns = await asyncio.wrap_future(pool.submit(lambda: answer(bytes(body))))
        return JSONResponse(columns, 422 if columns["error"] else 200)

    health = Route("/health", JSONResponse({"status": "ok"}), methods=["GET"])
    return Starlette(routes=[Route("/predict", predict, methods=["POST"]), health])


def listen(host: str, port: int) -> socket.socket:
    """A socket that listens on `host` and `port`; for 0, on a free port."""
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family)
    except OSError as error:
        reason = str(error.strerror).partition(" (")[0]
        raise UserError(
            f"Cannot listen on port {port} of {host}: {reason}. Choose another --port."
        ) from None
    # Without this, each answer's body waits 40 ms for its headers to be acknowledged.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def web_server(app: ASGIApp) -> uvicorn.Server:
    """uvicorn for `app`, with no log of requests."""
    options: dict[str, Any] = {"log_config": None, "access_log": False, "proxy_headers": False}
    options |= {"lifespan": "off", "ws": "none", "interface": "asgi3", "server_header": False}
    return uvicorn.Server(uvicorn.Config(app, limit_concurrency=MOST_CONNECTIONS, **options))
