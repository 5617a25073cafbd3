"""The link from the router to a replica: one TCP connection a call, opened with the replica's secret.

Serve's handles cost a millisecond or more a chunk, and cannot be aimed at a replica. An HTTP port would be a way around
the router. Closing the connection aborts the call.
"""

import asyncio
import json
import struct
from collections.abc import AsyncGenerator
from enum import IntEnum
from typing import Any, NamedTuple

from rigserve.serve_apps.protocol.errors import APIError

SECRET_BYTES = 32
OPEN_S = 10
REPORT, METRICS, PROVENANCE = "report", "metrics", "provenance"
"""Calls that the replica answers itself. Every other is a path of vLLM's app."""

_HEADER = struct.Struct("!BIIII")


class Address(NamedTuple):
    """It reaches the router through Ray, whose token so guards the secret."""

    replica: str
    model: str
    host: str
    port: int
    secret: bytes


class Usage(NamedTuple):
    """A call's tokens so far."""

    prompt: int = 0
    cached: int = 0
    generated: int = 0


class Kind(IntEnum):
    CALL = 0
    REHEARSAL = 1
    """A call that is checked and tokenised, and never reaches the engine."""
    BODY = 2
    """In a stream, whole events. It may be empty, and carry only the usage."""
    END = 3
    REFUSAL = 4


class Frame(NamedTuple):
    kind: int
    data: bytes
    usage: Usage = Usage()

    def packed(self) -> bytes:
        return _HEADER.pack(self.kind, len(self.data), *self.usage) + self.data


class ReplicaReport(NamedTuple):
    can_generate: bool
    draining: bool
    max_seqs: int
    pool_tokens: int
    context: int
    requests: int
    kv_use: float
    stages: list[dict[str, Any]]
    """Each has `host`, `gpu`, `gpus` and `layers`."""


class LinkError(Exception):
    """The replica has gone, or cannot generate."""


async def read_frame(reader: asyncio.StreamReader) -> Frame:
    kind, size, *usage = _HEADER.unpack(await reader.readexactly(_HEADER.size))
    return Frame(kind, await reader.readexactly(size), Usage(*usage))


async def call(address: Address, path: str, body: bytes = b"", kind: Kind = Kind.CALL) -> AsyncGenerator[Frame]:
    """Yields a successful answer, and raises `APIError` for any other. No data comes before the first token."""
    try:
        async with asyncio.timeout(OPEN_S):
            reader, writer = await asyncio.open_connection(address.host, address.port)
        try:
            writer.write(address.secret + Frame(kind, path.encode()).packed() + Frame(Kind.BODY, body).packed())
            while (frame := await read_frame(reader)).kind == Kind.BODY:
                yield frame
        finally:
            writer.transport.abort()
    except (OSError, EOFError) as error:
        raise LinkError(f"replica {address.replica}: {error!r}") from None
    if frame.kind == Kind.REFUSAL:
        raise APIError(*json.loads(frame.data))


async def fetch(address: Address, path: str, body: bytes = b"") -> bytes:
    return b"".join([frame.data async for frame in call(address, path, body)])
