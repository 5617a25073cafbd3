"""Expands a compressed request body, within the limit on a body's size."""

import gzip
import io
import time
import zlib
from collections.abc import Callable
from typing import Any

from backports import zstd

from rigserve.serve_apps.protocol.errors import APIError
from rigserve.serve_apps.router.requests.bodies import MAX_BODY_BYTES, too_large

MAX_EXPANDING_S = 3
"""This limits CPU time. A body of millions of empty frames would take long, and never pass the limit on size."""

_PIECE_BYTES = 1 << 18
_OPENERS: dict[bytes, Callable[[Any], Any]] = {b"gzip": gzip.open, b"zstd": zstd.open}


def encoding_of(header: bytes) -> bytes | None:
    """Return the compression that a Content-Encoding header names, or None if it names none."""
    name = header.strip().lower().removeprefix(b"x-")
    if name in (b"", b"identity"):
        return None
    if name not in _OPENERS:
        raise APIError(415, "`Content-Encoding` must be gzip or zstd.")
    return name


class _TimedBody(io.BytesIO):
    def __init__(self, body: bytes) -> None:
        super().__init__(body)
        self._deadline_s = time.thread_time() + MAX_EXPANDING_S

    def read(self, size: int | None = -1) -> bytes:
        if time.thread_time() > self._deadline_s:
            raise APIError(400, f"The body takes more than the limit of {MAX_EXPANDING_S} s to expand.")
        return super().read(size)


def expand(body: bytes, encoding: bytes) -> bytes:
    """Measure the expanded body before keeping any of it, so that one which is too large takes no memory."""
    try:
        with _OPENERS[encoding](_TimedBody(body)) as expanded:
            while expanded.read(_PIECE_BYTES):
                if expanded.tell() > MAX_BODY_BYTES:
                    raise too_large()
            expanded.seek(0)
            return bytes(expanded.read())
    except (OSError, EOFError, zlib.error, zstd.ZstdError):
        raise APIError(400, f"The body is not valid {encoding.decode()}.") from None
