"""Writes the answer to one client. The HTTP status is sent as late as possible, so that an error can still set it."""

import asyncio
import json
import math
import time
from collections.abc import Awaitable, Callable, Mapping
from typing import Any

from rigserve.serve_apps.protocol.errors import APIError
from rigserve.serve_apps.router.requests.apis import Dialect, error_body, error_event, heartbeat

Send = Callable[[Any], Awaitable[None]]

JSON = "application/json"

_STREAM_HEADERS = {
    "content-type": "text/event-stream; charset=utf-8",
    "cache-control": "no-cache",
    "x-accel-buffering": "no",  # Without this, nginx holds the heartbeats back.
}


class ClientGone(Exception):
    """The client has disconnected, or the server has dropped it."""


class Reply:
    def __init__(self, send: Send, dialect: Dialect, headers: dict[str, str]) -> None:
        """`headers` go into the response, whatever it turns out to be. More may be added until it begins."""
        self._send, self.dialect, self.headers = send, dialect, headers
        self.streaming = False
        self.last_chunk = b""
        """This is empty until the client has had part of an answer. Heartbeats do not count."""
        self._quiet_since_s = time.monotonic()

    async def whole(self, body: bytes, kind: str = JSON, status: int = 200, headers: Mapping[str, str] = {}) -> None:
        """Send a complete, unstreamed response."""
        own = {"content-type": kind, "content-length": str(len(body)), "x-content-type-options": "nosniff"}
        await self._head(status, {**own, "cache-control": "no-store", **headers})
        await self._body(body, more=False)

    async def json(self, value: Any, status: int = 200, headers: Mapping[str, str] = {}) -> None:
        await self.whole(json.dumps(value).encode(), JSON, status, headers)

    def chunk(self, events: bytes) -> Awaitable[None]:
        """This runs for every token, so it skips the coroutines of `_stream` once the stream has begun."""
        self.last_chunk, self._quiet_since_s = events, time.monotonic()
        return self._body(events, more=True) if self.streaming else self._stream(events)

    async def end(self) -> None:
        await self._stream(b"", more=False)

    async def empty(self) -> None:
        await self._head(204, {})
        await self._body(b"", more=False)

    async def refuse(self, error: APIError, as_event: bool = False) -> None:
        """Send an error as an HTTP status, or as a last event if the stream has begun."""
        if self.streaming or as_event:
            await self._stream(error_event(self.dialect, error, self.last_chunk), more=False)
            return
        headers = {"www-authenticate": "Bearer"} if error.status == 401 else {}
        if error.status == 408:
            headers["connection"] = "close"
        if error.retry_after_s is not None:
            headers["retry-after"] = str(max(math.ceil(error.retry_after_s), 1))
        await self.json(error_body(self.dialect, error), error.status, headers)

    async def keep_alive(self, period_s: float) -> None:
        """Send a heartbeat whenever the stream has been silent for `period_s`, until cancelled."""
        while True:
            if (left_s := self._quiet_since_s + period_s - time.monotonic()) > 0:
                await asyncio.sleep(left_s)
            else:
                await self._stream(heartbeat(self.dialect))

    async def _stream(self, events: bytes, more: bool = True) -> None:
        self._quiet_since_s = time.monotonic()
        if not self.streaming:
            self.streaming = True
            await self._head(200, _STREAM_HEADERS)
        await self._body(events, more)

    async def _head(self, status: int, headers: Mapping[str, str]) -> None:
        encoded = [(name.encode(), value.encode()) for name, value in {**self.headers, **headers}.items()]
        await self._send({"type": "http.response.start", "status": status, "headers": encoded})

    def _body(self, body: bytes, more: bool) -> Awaitable[None]:
        """Write without waiting for the client. The server buffers for a slow reader, and drops one that stops."""
        return self._send({"type": "http.response.body", "body": body, "more_body": more})
