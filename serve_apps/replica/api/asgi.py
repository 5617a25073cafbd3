"""Calls an ASGI app in this process, without an HTTP server."""

import asyncio
from collections.abc import AsyncGenerator
from typing import Any, NamedTuple

_calls: set[asyncio.Task[None]] = set()  # The event loop holds its tasks only weakly.


class Head(NamedTuple):
    status: int
    headers: list[tuple[bytes, bytes]]


async def call_app(app: Any, scope: dict[str, Any], body: bytes) -> AsyncGenerator[Head | bytes]:
    """Yield the response's head, then its body. Chunks that are ready together are joined.

    Closing or cancelling the iterator reaches the app as a client disconnect.
    """
    unread = [{"type": "http.request", "body": body}]
    sent: asyncio.Queue[dict[str, Any] | None] = asyncio.Queue()
    gone = asyncio.Event()

    async def receive() -> dict[str, Any]:
        if unread:
            return unread.pop()
        await gone.wait()
        return {"type": "http.disconnect"}

    call = asyncio.create_task(app(scope, receive, sent.put))
    _calls.add(call)
    call.add_done_callback(_calls.discard)
    call.add_done_callback(lambda _: sent.put_nowait(None))
    try:
        chunks = []
        while message := await sent.get():
            if message["type"] == "http.response.start":
                yield Head(message["status"], list(message.get("headers", ())))
                continue
            chunks.append(message.get("body", b""))
            if not message.get("more_body"):
                yield b"".join(chunks)
                return
            if sent.empty():
                ready, chunks = b"".join(chunks), []
                yield ready
        await call
    finally:
        gone.set()  # Cancelling the task instead would leave an unstreamed request generating.
