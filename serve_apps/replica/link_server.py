"""Serves the replica's end of the link, and passes the router's calls to vLLM's HTTP app."""

import asyncio
import hmac
import json
import logging
import secrets
from collections.abc import Awaitable, Callable, Mapping
from contextlib import aclosing, suppress
from typing import Any

from rigserve.serve_apps.protocol.errors import APIError
from rigserve.serve_apps.protocol.link import OPEN_S, SECRET_BYTES, Frame, Kind, read_frame
from rigserve.serve_apps.protocol.tasks import first_of
from rigserve.serve_apps.replica.api.asgi import Head, call_app
from rigserve.serve_apps.replica.api.private_logs import without_values
from rigserve.serve_apps.replica.api.refusals import parse_error, plain_refusal
from rigserve.serve_apps.replica.journal import Journal
from rigserve.serve_apps.replica.meter import METER, Meter

_BODY_S = 120
_BACKLOG = 1024
_log = logging.getLogger("ray.serve")

Handler = Callable[[bytes], bytes | Awaitable[bytes]]
"""A handler runs on the loop that streams tokens. If its work can block, it must return an awaitable."""


class LinkServer:
    def __init__(self, app: Any, handlers: Mapping[str, Handler], is_dead: Callable[[], bool]) -> None:
        """`handlers` maps the paths that the replica answers itself to their functions. Other paths go to `app`."""
        self.app, self.handlers, self.is_dead = app, handlers, is_dead
        self.secret = secrets.token_bytes(SECRET_BYTES)
        self.open_calls: dict[int, Meter] = {}

    async def listen(self, host: str) -> int:
        """Listen on a free port, and return its number."""
        self._server = await asyncio.start_server(self._serve, host, 0, backlog=_BACKLOG)
        return int(self._server.sockets[0].getsockname()[1])

    def close(self) -> None:
        self._server.close()

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        """Answer one connection. A wrong secret gets no reply, and a disconnect cancels the call."""
        with suppress(OSError, EOFError):
            try:
                async with asyncio.timeout(OPEN_S):
                    if not hmac.compare_digest(await reader.readexactly(SECRET_BYTES), self.secret):
                        return
                async with asyncio.timeout(_BODY_S):
                    head, body = await read_frame(reader), await read_frame(reader)
                path, _, request_id = head.data.decode().partition(" ")
                if handler := self.handlers.get(path):
                    answer = handler(body.data)
                    data = answer if isinstance(answer, bytes) else await answer
                    writer.write(Frame(Kind.END, data).packed())
                elif self.is_dead():
                    writer.write(Frame(Kind.REFUSED, b"").packed())
                else:
                    await first_of(self._answer(path, body, head.kind, request_id, writer), reader.read(1))
            finally:
                writer.close()

    async def _answer(self, path: str, body: Frame, call: int, request_id: str, writer: asyncio.StreamWriter) -> None:
        def write(kind: Kind, data: bytes = b"") -> None:
            if not writer.is_closing():
                writer.write(Frame(kind, data, meter.usage, meter.journal.take() if meter.journal else b"").packed())

        def write_prompt() -> None:
            write(Kind.PROMPT, meter.spans.packed())

        # The prompt's size is sent on the loop's next turn, so that every prompt of a batch has been counted.
        meter = Meter(call == Kind.DRY_RUN, lambda: asyncio.get_running_loop().call_soon(write_prompt), request_id)
        meter.journal = Journal(body.journal) if call == Kind.STREAM else None
        METER.set(meter)
        failure, rest = None, b""
        self.open_calls[id(meter)] = meter
        try:
            rest = await self._relay(path, body.data, meter, write)
        except APIError as error:
            failure = error
        except Exception as error:
            if not (failure := meter.error):
                _log.error("vLLM failed on %s, a request to %s:\n%s", request_id, path, without_values(error))
                failure = APIError(500, f"The engine failed on this request ({type(error).__name__}).")
        finally:
            del self.open_calls[id(meter)]
        if failure and failure.status in (500, 501) and not meter.in_engine:
            # Until then, vLLM's work depends on the request alone. A 5xx would make the SDKs send it again.
            failure = APIError(400, f"vLLM cannot use this request: {failure.message}", failure.param)
        if not failure:
            write(Kind.END, rest)
        elif not (self.is_dead() or meter.aborted):  # Otherwise the link breaks, and the router tries another replica.
            failure = plain_refusal(failure)
            write(Kind.ERROR, json.dumps([failure.status, failure.message, failure.param]).encode())

    async def _relay(self, path: str, body: bytes, meter: Meter, write: Callable[[Kind, bytes], None]) -> bytes:
        """Call vLLM's app and write its answer to the link, except for the last bytes, which this returns.

        vLLM opens a stream before it has a token. That opening is held back, so that the router can retry the call on
        another replica until the first token.
        """
        scope = {
            "type": "http",
            "method": "POST",
            "path": path,
            "query_string": b"",
            "headers": [(b"content-type", b"application/json")],
        }
        status, held = 200, b""
        async with aclosing(call_app(self.app, scope, body)) as parts:
            async for part in parts:
                if meter.error:
                    raise meter.error
                if isinstance(part, Head):
                    status = part.status
                    continue
                held += part
                if meter.started and not meter.finished and status == 200:
                    write(Kind.BODY, held)
                    held = b""
        if status != 200:
            raise parse_error(status, held)
        return held
