"""A replica's end of the link."""

import asyncio
import hmac
import json
import logging
import secrets
from collections.abc import Callable, Mapping
from contextlib import aclosing, suppress
from typing import Any

from rigserve.serve_apps.protocol.errors import APIError
from rigserve.serve_apps.protocol.link import OPEN_S, SECRET_BYTES, Frame, Kind, read_frame
from rigserve.serve_apps.protocol.tasks import first_of
from rigserve.serve_apps.replica.asgi import Head, call_app
from rigserve.serve_apps.replica.meter import METER, Meter

_BODY_S = 120
_BACKLOG = 1024
_log = logging.getLogger("ray.serve")


class LinkServer:
    def __init__(self, app: Any, own: Mapping[str, Callable[[bytes], bytes]], is_dead: Callable[[], bool]) -> None:
        """`own` answers the calls that are not for `app`."""
        self.app, self.own, self.is_dead = app, own, is_dead
        self.secret = secrets.token_bytes(SECRET_BYTES)
        self.open_calls = 0

    async def listen(self, host: str) -> int:
        self._server = await asyncio.start_server(self._serve, host, 0, backlog=_BACKLOG)
        return int(self._server.sockets[0].getsockname()[1])

    def close(self) -> None:
        self._server.close()

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with suppress(OSError, EOFError):
            try:
                async with asyncio.timeout(OPEN_S):
                    if not hmac.compare_digest(await reader.readexactly(SECRET_BYTES), self.secret):
                        return
                async with asyncio.timeout(_BODY_S):
                    head, body = await read_frame(reader), (await read_frame(reader)).data
                if answer := self.own.get(path := head.data.decode()):
                    writer.write(Frame(Kind.BODY, answer(body)).packed() + Frame(Kind.END, b"").packed())
                else:
                    await first_of(self._answer(path, body, head.kind == Kind.REHEARSAL, writer), reader.read(1))
            finally:
                writer.close()

    async def _answer(self, path: str, body: bytes, rehearsal: bool, writer: asyncio.StreamWriter) -> None:
        def write(kind: Kind, data: bytes = b"") -> None:
            if not writer.is_closing():
                writer.write(Frame(kind, data, meter.usage).packed())

        # A moment later, so that every prompt of a batch is counted.
        meter = Meter(rehearsal, lambda: asyncio.get_running_loop().call_soon(write, Kind.BODY))
        METER.set(meter)
        refusal = None
        self.open_calls += 1
        try:
            await self._relay(path, body, meter, write)
        except APIError as error:
            refusal = error
        except Exception as error:
            if not (refusal := meter.refusal):
                _log.exception("vLLM failed on a request to %s", path)
                refusal = APIError(500, f"The engine failed on this request ({type(error).__name__}).")
        finally:
            self.open_calls -= 1
        if not refusal:
            write(Kind.END)
        elif not self.is_dead():  # Otherwise the link just breaks, and the router may try another replica.
            write(Kind.REFUSAL, json.dumps([refusal.status, refusal.message, refusal.param]).encode())

    async def _relay(self, path: str, body: bytes, meter: Meter, write: Callable[[Kind, bytes], None]) -> None:
        """vLLM opens a stream before it has a token. That is held back, so until then the call can be made again."""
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
                if meter.refusal:
                    raise meter.refusal
                if isinstance(part, Head):
                    status = part.status
                    continue
                held += part
                if meter.started and status == 200:
                    write(Kind.BODY, held)
                    held = b""
        if status != 200:
            raise _refusal(status, held)
        if held:
            write(Kind.BODY, held)


def _refusal(status: int, body: bytes) -> APIError:
    """vLLM's errors have OpenAI's shape or Anthropic's, and not always that of the route."""
    try:
        error = json.loads(body)["error"]
        return APIError(status, error["message"], error.get("param"))
    except (ValueError, KeyError, TypeError):
        return APIError(status, body.decode(errors="replace"))
