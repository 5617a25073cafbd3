"""Reads request bodies, with limits on the size of each, their total size and the time that they take to arrive."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager
from typing import Any

from rigserve.serve_apps.protocol.errors import APIError
from rigserve.serve_apps.router.requests.reply import ClientGone

Receive = Callable[[], Awaitable[Any]]

MAX_BODY_BYTES = 64 << 20
MAX_HELD_BYTES = 1 << 30
READ_S = 120


def too_large() -> APIError:
    return APIError(413, f"The request is above the limit of {MAX_BODY_BYTES >> 20} MiB.")


class Bodies:
    def __init__(self, limit: int = MAX_HELD_BYTES, read_s: float = READ_S) -> None:
        self.held, self._limit, self._read_s = 0, limit, read_s

    @asynccontextmanager
    async def read(self, declared: int, receive: Receive) -> AsyncIterator[bytes]:
        """Yield the body, whose Content-Length is `declared`. It counts towards the total until the block ends."""
        if declared > MAX_BODY_BYTES:
            raise too_large()
        chunks, size, more = [], 0, True
        deadline = asyncio.get_running_loop().time() + self._read_s
        try:
            while more:
                try:
                    async with asyncio.timeout_at(deadline):
                        message = await receive()
                except TimeoutError:
                    raise APIError(408, f"The body did not arrive within {self._read_s:g} s.") from None
                if message["type"] == "http.disconnect":
                    raise ClientGone
                chunks.append(chunk := message.get("body", b""))
                size, self.held, more = size + len(chunk), self.held + len(chunk), message.get("more_body", False)
                if size > MAX_BODY_BYTES:
                    raise too_large()
                self._require_room()
            chunks = [b"".join(chunks)]
            yield chunks[0]
        finally:
            self.held -= size

    @contextmanager
    def holding(self, size: int) -> Iterator[None]:
        """Count a body's expanded or adapted copy towards the total until the block ends."""
        self.held += size
        try:
            self._require_room()
            yield
        finally:
            self.held -= size

    def _require_room(self) -> None:
        if self.held > self._limit:
            raise APIError(429, "The router holds too many large requests.", retry_after_s=5)


async def raise_on_disconnect(receive: Receive) -> None:
    """Wait until the client disconnects, and then raise `ClientGone`. Call this only after reading the body."""
    while (await receive())["type"] != "http.disconnect":
        pass
    raise ClientGone
