"""Extracts what the router needs from a request's body. vLLM validates the rest."""

import hashlib
import json
from typing import Any, NamedTuple

from rigserve.serve_apps.protocol.errors import APIError
from rigserve.serve_apps.router.requests.affinity import PrefixHash, prefix_hashes
from rigserve.serve_apps.router.requests.apis import Route

MAX_DEPTH = 64
MAX_VALUES = 4_000_000
MAX_SEQUENCES = 128

_TEMPLATE_TOKENS = 256
_OUTPUT_LIMITS = ("max_completion_tokens", "max_output_tokens", "max_tokens")
_TYPE_NAMES = {bool: "true or false", int: "a whole number", str: "a string"}


class ParsedRequest(NamedTuple):
    model: str | None
    stream: bool
    sequences: int
    prompt_bound: int
    """This bounds the prompt's tokens until a replica has counted them, since a token takes at least a byte."""
    max_tokens: int | None
    hashes: list[PrefixHash]
    body: bytes
    """The router forwards these bytes to the replica."""


def parse_request(route: Route, body: bytes, cache_owner: str | None = None) -> ParsedRequest:
    """Parse a body, or raise `APIError`. Requests with different `cache_owner`s share no prefix cache."""
    data = _parse(body)
    model = _field(data, "model", str)
    if not route.prompt_fields:
        return ParsedRequest(model, False, 0, 0, None, [], body)
    if route.dialect == "responses":
        for name in ("previous_response_id", "conversation", "background"):
            if data.get(name):
                raise APIError(400, f"Responses are not stored, so `{name}` cannot work. Send the whole history.", name)
    if data.get("use_beam_search"):
        raise APIError(400, "Beam search is not offered, as the queue cannot tell what it needs.", "use_beam_search")
    salt = _field(data, "cache_salt", str) or ""
    bound = len(body) + _TEMPLATE_TOKENS
    if cache_owner is not None:
        salt = hashlib.sha256(json.dumps([cache_owner, salt]).encode()).hexdigest()
        body = json.dumps(data | {"cache_salt": salt}).encode()
    limits = [limit for name in _OUTPUT_LIMITS if (limit := _field(data, name, int)) is not None]
    try:
        hashes = prefix_hashes(salt, [data.get(name) for name in route.prompt_fields])
    except UnicodeEncodeError:
        raise APIError(400, "The prompt holds half of a surrogate pair, which is not text.") from None
    stream = bool(_field(data, "stream", bool))
    return ParsedRequest(
        model, stream, _sequences(route, data), bound, max(limits[0], 0) if limits else None, hashes, body
    )


def _parse(body: bytes) -> dict[str, Any]:
    too_deep = APIError(400, f"The body is nested deeper than the limit of {MAX_DEPTH} levels.")
    # Values are counted in the raw bytes, since parsing that many values would hold up every stream for seconds.
    if len(body) > MAX_VALUES and sum(map(body.count, (b",", b"[", b"{"))) > MAX_VALUES:
        raise APIError(400, f"The body has more than the limit of {MAX_VALUES:,} commas and opening brackets.")
    try:
        data = json.loads(body)
    except RecursionError:
        raise too_deep from None
    except ValueError as error:
        raise APIError(400, f"The body is not valid JSON: {error}") from None
    if not isinstance(data, dict):
        raise APIError(400, "The body must be a JSON object.")
    level: list[Any] = [data]
    for _ in range(MAX_DEPTH):
        inside = (parent.values() if isinstance(parent, dict) else parent for parent in level)
        if not (level := [value for values in inside for value in values if isinstance(value, dict | list)]):
            return data
    raise too_deep


def _field(data: dict[str, Any], name: str, kind: type) -> Any:
    value = data.get(name)
    if kind is int and isinstance(value, float) and value.is_integer():
        return int(value)
    if value is not None and type(value) is not kind:
        raise APIError(400, f"`{name}` must be {_TYPE_NAMES[kind]}.", name)
    return value


def _sequences(route: Route, data: dict[str, Any]) -> int:
    """Return how many sequences the request needs: `n` for each of its prompts."""
    prompt = data.get("prompt") if "prompt" in route.prompt_fields else None
    prompts = len(prompt) if isinstance(prompt, list) and prompt and not isinstance(prompt[0], int) else 1
    if (count := prompts * max(_field(data, "n", int) or 1, 1)) > MAX_SEQUENCES:
        raise APIError(400, f"The request asks for more than the limit of {MAX_SEQUENCES} answers.", "n")
    return count
