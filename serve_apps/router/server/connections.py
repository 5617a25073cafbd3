"""Runs uvicorn with limits on its connections. By itself, it waits for ever for a request's headers or for a reader."""

import asyncio
import logging
import socket
import time
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import uvicorn
from uvicorn.protocols.http.h11_impl import H11Protocol

from rigserve.serve_apps.router.server import tcp
from rigserve.serve_apps.router.server.tls import Certificate, Handshake

_STOP_S = 30
_log = logging.getLogger("ray.serve")


class Limits(NamedTuple):
    connections: int = 8192
    header_bytes: int = 16 << 10
    headers_s: float = 30
    keep_alive_s: int = 120
    """This is longer than clients and proxies keep an idle connection, so they never send on one that is closing."""
    unread_s: float = 60
    unsent_bytes: int = 512 << 20
    """The router holds this much for all slow readers together."""
    check_s: float = 1


class _Connection(H11Protocol):
    """Extends h11's protocol, because httptools has no limit on the size of headers."""

    def __init__(self, owner: "HttpServer", **options: Any) -> None:
        super().__init__(**options)
        self._owner, self._limits = owner, owner.limits
        self._headers_due_s = time.monotonic() + self._limits.headers_s
        self._read_bytes = 0
        self._unread_since_s: float | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._socket = transport.get_extra_info("socket")
        self._owner.add(self)

    def connection_lost(self, exc: Exception | None) -> None:
        self._owner.open.pop(self, None)
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        self._mark_active()
        super().data_received(data)

    def on_response_complete(self) -> None:
        self._mark_active()
        self._headers_due_s = time.monotonic() + self._limits.keep_alive_s + self._limits.headers_s
        super().on_response_complete()

    def pause_writing(self) -> None:
        """Let writes go on, so that a request frees its sequence when its answer is generated, not when it is read."""

    def _mark_active(self) -> None:
        if self in self._owner.open:
            self._owner.open[self] = self._owner.open.pop(self)

    @property
    def _in_request(self) -> bool:
        return bool(self.cycle and not self.cycle.response_complete)

    @property
    def is_being_answered(self) -> bool:
        return self._in_request and not self.cycle.more_body

    @property
    def unsent_bytes(self) -> int:
        return self.transport.get_write_buffer_size()

    def drop(self) -> None:
        """Reset the connection. Its request, if it has one, sees a disconnect."""
        self._owner.open.pop(self, None)
        with suppress(OSError, ValueError):  # uvloop raises the second for a socket that is closed.
            tcp.reset_on_close(self._socket)
        self.transport.abort()

    def check(self, now_s: float) -> None:
        """End the connection if it has passed a deadline."""
        if not (self._in_request or self.unsent_bytes):
            self._unread_since_s = None
            if now_s > self._headers_due_s and not self.transport.is_closing():
                self.transport.close()
        elif self._has_stopped_reading(now_s):
            self.drop()

    def _has_stopped_reading(self, now_s: float) -> bool:
        try:
            sent = tcp.sent_on(self._socket)
        except (OSError, ValueError):  # The socket has just been closed.
            return True
        # uvicorn stops reading when a second request follows the first, and then misses a disconnect.
        if self._in_request and not sent.established:
            return True
        unread = tcp.unread_by_peer(self._socket) if self.cycle and self.cycle.response_started else 0
        # A local peer has the data at once, but may delay its acknowledgement.
        read_bytes = sent.transmitted_bytes - unread if unread else sent.acknowledged_bytes
        if not (unread or sent.queued_bytes or self.unsent_bytes):
            self._unread_since_s = None
        elif self._unread_since_s is None or read_bytes > self._read_bytes:
            self._unread_since_s = now_s
        self._read_bytes = max(self._read_bytes, read_bytes)
        return self._unread_since_s is not None and now_s - self._unread_since_s >= self._limits.unread_s


class HttpServer:
    def __init__(self, app: Any, limits: Limits, certificate: Certificate | None = None) -> None:
        self.limits, self._certificate = limits, certificate
        self._listener: socket.socket | None = None
        self.open: dict[_Connection | Handshake, None] = {}
        """The connection that has been quiet for longest comes first."""
        config = uvicorn.Config(
            app,
            interface="asgi3",
            http=self._protocol,  # type: ignore[arg-type]
            h11_max_incomplete_event_size=limits.header_bytes,
            ws="none",
            lifespan="off",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            server_header=False,
            timeout_keep_alive=limits.keep_alive_s,
            backlog=4096,
        )
        self._uvicorn = uvicorn.Server(config)

    def _protocol(self, **options: Any) -> asyncio.Protocol:
        make = partial(_Connection, self, **options)
        return Handshake(self, self._certificate.context, make) if self._certificate else make()

    async def serve(self, listener: socket.socket) -> None:
        """Serve until `stop` has been called and the open requests have ended."""
        self._listener = listener
        serving = asyncio.create_task(self._uvicorn.serve([listener]))
        try:
            while not (await asyncio.wait([serving], timeout=self.limits.check_s))[0]:
                self._check()
            serving.result()
        finally:
            serving.cancel()
            listener.close()

    async def stop(self) -> None:
        """Return once no further request can begin. Open requests go on."""
        self._uvicorn.should_exit = True
        async with asyncio.timeout(_STOP_S):
            while not self._listener or self._listener.fileno() != -1:
                await asyncio.sleep(0.01)
        for handshake in [each for each in self.open if isinstance(each, Handshake)]:
            handshake.drop()

    def add(self, connection: _Connection | Handshake) -> None:
        """Take a new connection. At the limit, drop the quietest that has no whole request, which may be this one."""
        self.open[connection] = None
        if len(self.open) > self.limits.connections:
            next(each for each in self.open if not each.is_being_answered).drop()

    def _check(self) -> None:
        now_s = time.monotonic()
        for connection in list(self.open):
            try:
                connection.check(now_s)
            except Exception:  # One connection in an odd state must not end the server.
                _log.exception("A connection could not be checked, so it is dropped")
                with suppress(Exception):
                    connection.drop()
        behind = sorted((each for each in self.open if each.unsent_bytes), key=lambda each: each.unsent_bytes)
        excess = sum(each.unsent_bytes for each in behind) - self.limits.unsent_bytes
        while excess > 0:
            excess -= behind[-1].unsent_bytes
            behind.pop().drop()
