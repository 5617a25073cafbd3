"""Gives the CORS headers with which a browser lets another site's page call the router."""

import re
from collections.abc import Mapping, Sequence

_EXPOSED = "x-request-id, request-id, retry-after, x-rigserve-omitted"
_HEADER_NAMES = re.compile(rb"[\w\-, ]*")


def cors_headers(allowed: Sequence[str], method: str, headers: Mapping[bytes, bytes]) -> dict[str, str]:
    """Return the headers of a reply. They grant nothing unless the request's origin is one of `allowed`."""
    if not allowed:
        return {}
    origin = headers.get(b"origin", b"").decode("latin-1")
    if not origin or (origin not in allowed and "*" not in allowed):
        return {"vary": "origin"}
    granted = {"vary": "origin", "access-control-allow-origin": origin if origin in allowed else "*"}
    if method != "OPTIONS":
        return granted | {"access-control-expose-headers": _EXPOSED}
    asked = headers.get(b"access-control-request-headers", b"")
    return granted | {
        "access-control-allow-methods": "GET, POST, DELETE",
        "access-control-allow-headers": asked.decode() if _HEADER_NAMES.fullmatch(asked) else "",
        "access-control-allow-private-network": "true",
        "access-control-max-age": "600",
    }
