"""The router deployment: the one way in. It forwards the API to a replica, and answers for the whole service."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import suppress
from typing import Any

from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4
from ray.exceptions import RayError
from ray.serve.exceptions import RayServeException
from ray.serve.handle import DeploymentHandle
from starlette.requests import Request
from starlette.responses import JSONResponse, Response, StreamingResponse

from serve_apps.metrics import join_metrics
from serve_apps.ports import bind_to_node_address

MAX_BODY_BYTES = 64 << 20

_SCOPE_KEYS = ("type", "http_version", "method", "scheme", "path", "query_string", "headers", "server", "client")
_ANSWER_S = 4
_PROBES = 3
_WATCH_S = 1
_RETRY_AFTER_S = 30


def _error(status: int, message: str, headers: dict[str, str] | None = None) -> Response:
    kind = "server_error" if status >= 500 else "invalid_request_error"
    return JSONResponse({"error": {"message": message, "type": kind, "param": None, "code": status}}, status, headers)


def _unavailable() -> Response:
    return _error(503, "No replica can generate; the model may be loading.", {"Retry-After": str(_RETRY_AFTER_S)})


class Router:
    async def __init__(self, engine: DeploymentHandle) -> None:  # type: ignore[misc]
        bind_to_node_address()
        self.engine, self.streams = engine, engine.options(stream=True)
        self.ready = False
        self._watcher = asyncio.create_task(self._watch())

    async def __call__(self, request: Request) -> Response:
        path = request.url.path
        if path == "/health":
            return JSONResponse({"status": "ok"}) if self.ready and await self._probe() else _unavailable()
        if path == "/metrics":
            return Response(join_metrics(await self._scrape()), media_type=CONTENT_TYPE_PLAIN_0_0_4)
        if not path.startswith("/v1/"):
            return _error(404, "No such route. The API is under /v1/.")
        # A handle would queue the request for as long as a load takes.
        if not self.ready:
            return _unavailable()
        body = await _read_body(request)
        if body is None:
            return _error(413, f"The request is above the limit of {MAX_BODY_BYTES >> 20} MiB.")
        return await self._forward({key: request.scope[key] for key in _SCOPE_KEYS if key in request.scope}, body)

    async def _forward(self, scope: dict[str, Any], body: bytes) -> Response:
        """When the client leaves, Serve cancels this call and the engine's with it."""
        parts = self.streams.http.remote(scope, body)
        try:
            head = await anext(parts)
        except (RayError, RayServeException):
            return _unavailable()
        response = StreamingResponse(_relay(parts), head.status)
        response.raw_headers = head.headers
        return response

    async def _probe(self) -> bool:
        """Serve picks the replica. One that is failing should not speak for the others, so we ask again."""
        for _ in range(_PROBES):
            reply = self.engine.can_generate.remote()
            with suppress(TimeoutError, RayError, RayServeException):
                async with asyncio.timeout(_ANSWER_S):
                    if await reply:
                        return True
            reply.cancel()
        return False

    async def _scrape(self) -> dict[str, str]:
        if not self.ready:
            return {}
        try:
            pages = await self.engine.broadcast("metrics").results_async(timeout_s=_ANSWER_S, return_exceptions=True)
        except (TimeoutError, RayError, RayServeException):
            return {}
        return dict(page for page in pages if not isinstance(page, BaseException))

    async def _watch(self) -> None:
        while True:
            self.ready = await self._probe()
            await asyncio.sleep(_WATCH_S)


async def _read_body(request: Request) -> bytes | None:
    """None past the limit."""
    if int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
        return None
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > MAX_BODY_BYTES:
            return None
    return bytes(body)


async def _relay(parts: Any) -> AsyncIterator[bytes]:
    try:
        async for chunk in parts:
            yield chunk
    except (asyncio.CancelledError, GeneratorExit):
        parts.cancel()
        raise
