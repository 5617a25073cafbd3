"""Defines the link from the router to a replica: each call is one TCP connection, opened with the replica's secret.

The router sends the secret, a frame with the path and the request's id, and a frame with the body. The replica answers
with PROMPT and BODY frames, and then END, ERROR or REFUSED. Closing the connection aborts the call.

The frames of a STREAM call also carry pieces of a journal. If the call breaks, the router sends the body and the pieces
to the next replica, which sends the same events again and then the rest of the answer.

Serve's handles are not used because they cost a millisecond or more per chunk and cannot address a given replica. An
HTTP port is not used because it would let clients bypass the router.
"""

import asyncio
import json
import socket
import struct
from collections.abc import AsyncGenerator, Sequence
from enum import IntEnum
from typing import Any, NamedTuple

from rigserve.serve_apps.protocol.errors import APIError
from rigserve.serve_apps.protocol.spans import Spans

SECRET_BYTES = 32
OPEN_S = 10
REPORT, METRICS, PROVENANCE, ACTIVITY = "report", "metrics", "provenance", "activity"
"""The replica answers these paths itself, and passes every other to vLLM's app."""

_HEADER = struct.Struct("!BIIIII")
_NO_SPANS = Spans()
_KEEP_ALIVE = {socket.TCP_KEEPIDLE: 10, socket.TCP_KEEPINTVL: 5, socket.TCP_KEEPCNT: 4}
"""A call may be silent for as long as a prefill takes. These end one after 30 s if its connection has been lost."""


class Address(NamedTuple):
    """Says how to reach a replica. The router gets it through Ray, so Ray's token protects the secret."""

    replica: str
    model: str
    host: str
    port: int
    secret: bytes


class Usage(NamedTuple):
    """Counts the tokens of a call so far."""

    prompt: int = 0
    cached: int = 0
    generated: int = 0
    spans: Spans = Spans()
    """Only a PROMPT frame carries these. `call` adds them to the usage of every later frame."""


class Kind(IntEnum):
    CALL = 0
    DRY_RUN = 1
    """vLLM validates and tokenises the call, but its engine never runs it."""
    BODY = 2
    """In a stream, this frame holds whole server-sent events. It may be empty and carry only the usage."""
    END = 3
    """This frame holds an answer's last bytes, so that a call never breaks once its answer has ended."""
    ERROR = 4
    """This frame holds an `APIError`'s status, message and param as a JSON list."""
    PROMPT = 5
    """This frame holds the prompt's `Spans`. It is sent once they are counted, and as an unstreamed answer grows."""
    STREAM = 6
    """This is a CALL for one streamed answer, of which the replica keeps a journal if it can."""
    REFUSED = 7
    """The engine had died before the call came."""


class Frame(NamedTuple):
    kind: int
    data: bytes
    usage: Usage = Usage()
    journal: bytes = b""

    def packed(self) -> bytes:
        return _HEADER.pack(self.kind, len(self.data), len(self.journal), *self.usage[:3]) + self.data + self.journal


class ModelTraits(NamedTuple):
    """Says what a replica's model can take."""

    media: Sequence[str] = ()
    """It reads these of `image`, `audio` and `video`."""
    reasons: bool = False
    """vLLM can tell its reasoning from its answer, and so can limit it."""
    takes_late_system: bool = True
    """Its template takes a system message after the first turn."""


class ReplicaReport(NamedTuple):
    """Describes a replica's health, size and load. The router polls for it."""

    can_generate: bool
    draining: bool
    max_seqs: int
    pool_tokens: int
    """The KV cache holds this many tokens."""
    context: int
    requests: int
    kv_use: float
    stages: list[dict[str, Any]]
    """Each entry has the keys `host`, `gpu`, `gpus` and `layers`."""
    block_tokens: int = 1
    traits: ModelTraits = ModelTraits()

    @classmethod
    def from_json(cls, data: bytes) -> "ReplicaReport":
        report = cls(*json.loads(data))
        return report._replace(traits=ModelTraits(*report.traits))


class LinkError(Exception):
    """The replica has gone, or cannot generate."""


class LinkRefused(LinkError):
    """Nothing listens at the replica's address, or its engine is already dead. So the call did not run."""


async def read_frame(reader: asyncio.StreamReader, spans: Spans = _NO_SPANS) -> Frame:
    """Read the next frame, and put `spans` into its usage."""
    kind, size, journal_size, prompt, cached, generated = _HEADER.unpack(await reader.readexactly(_HEADER.size))
    payload = await reader.readexactly(size + journal_size)
    return Frame(kind, payload[:size], Usage(prompt, cached, generated, spans), payload[size:])


def _keep_alive(sock: socket.socket) -> None:
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for option, value in _KEEP_ALIVE.items():
        sock.setsockopt(socket.IPPROTO_TCP, option, value)


async def call(
    address: Address, path: str, body: bytes = b"", kind: Kind = Kind.CALL, request_id: str = "", journal: bytes = b""
) -> AsyncGenerator[Frame]:
    """Yield the BODY frames of a successful answer, and then its END. Those before the first token have no data.

    Raises `APIError` if the replica answers with an error, and `LinkError` if the connection fails.
    """
    try:
        async with asyncio.timeout(OPEN_S):
            reader, writer = await asyncio.open_connection(address.host, address.port)
        try:
            _keep_alive(writer.get_extra_info("socket"))
            head = Frame(kind, f"{path} {request_id}".encode())
            writer.write(address.secret + head.packed() + Frame(Kind.BODY, body, journal=journal).packed())
            spans = _NO_SPANS
            while (frame := await read_frame(reader, spans)).kind in (Kind.PROMPT, Kind.BODY):
                if frame.kind == Kind.PROMPT:
                    spans = Spans.unpack(frame.data)
                    frame = Frame(Kind.BODY, b"", frame.usage._replace(spans=spans), frame.journal)
                yield frame
        finally:
            writer.transport.abort()
    except (OSError, EOFError) as error:
        failure = LinkRefused if isinstance(error, ConnectionRefusedError) else LinkError
        raise failure(f"replica {address.replica}: {error!r}") from None
    if frame.kind == Kind.ERROR:
        raise APIError(*json.loads(frame.data))
    if frame.kind == Kind.REFUSED:
        raise LinkRefused(f"the engine of replica {address.replica} has died")
    yield frame


async def fetch(address: Address, path: str, body: bytes = b"") -> bytes:
    """Make a call and return its whole answer."""
    return b"".join([frame.data async for frame in call(address, path, body)])
