"""Extracts what the router needs from a request's body. vLLM validates the rest."""

import hashlib
import json
import re
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from rigserve.serve_apps.protocol.errors import APIError
from rigserve.serve_apps.router.adapting.common import OUTPUT_LIMITS
from rigserve.serve_apps.router.requests.affinity import PrefixHash, prefix_hashes
from rigserve.serve_apps.router.requests.apis import Route

MAX_DEPTH = 64
MAX_VALUES = 4_000_000
MAX_CONTAINERS = 200_000
MAX_NUMBER_CHARACTERS = 400
"""Some schemas give the largest float as a whole number, which has 309 digits."""
MAX_SEQUENCES = 128

_TEMPLATE_TOKENS = 256
_SURROGATE = re.compile("[\ud800-\udfff]")
_TYPE_NAMES = {bool: "true or false", int: "a whole number", str: "a string"}


class ParsedRequest(NamedTuple):
    stream: bool
    sequences: int
    prompt_bound: int
    """This bounds the prompt's tokens until a replica has counted them, since a token takes at least a byte."""
    max_tokens: int | None
    hashes: list[PrefixHash]
    body: bytes
    """The router forwards these bytes to the replica."""


def describe_request(route: Route, data: dict[str, Any], body: bytes, cache_owner: str | None) -> ParsedRequest:
    """Describe a parsed body, or raise `APIError`. Requests with different `cache_owner`s share no prefix cache."""
    if not route.prompt_fields:
        return ParsedRequest(False, 0, 0, None, [], body)
    if data.get("use_beam_search"):
        raise APIError(400, "Beam search is not offered, as the queue cannot tell what it needs.", "use_beam_search")
    for name in ("kv_transfer_params", "ec_transfer_params"):
        if data.get(name):
            raise APIError(400, f"A request stays on one replica, so `{name}` cannot work.", name)
    salt = typed_field(data, "cache_salt", str) or ""
    bound = len(body) + _TEMPLATE_TOKENS
    if cache_owner is not None:
        salt = hashlib.sha256(json.dumps([cache_owner, salt]).encode()).hexdigest()
        body = json.dumps(data | {"cache_salt": salt}).encode()
    limits = [limit for name in OUTPUT_LIMITS if (limit := typed_field(data, name, int)) is not None]
    hashes = prefix_hashes(salt, [data.get(name) for name in route.prompt_fields])
    stream = bool(typed_field(data, "stream", bool))
    return ParsedRequest(stream, _sequences(route, data), bound, max(limits[0], 0) if limits else None, hashes, body)


def parse_body(body: bytes) -> dict[str, Any]:
    """Return the body's JSON object, or raise `APIError` if it is invalid or passes a limit."""
    too_deep = APIError(400, f"The body is nested deeper than the limit of {MAX_DEPTH} levels.")
    # Values are counted in the raw bytes, since parsing that many values would hold up every stream for seconds.
    if len(body) > MAX_VALUES and sum(map(body.count, (b",", b"[", b"{"))) > MAX_VALUES:
        raise APIError(400, f"The body has more than the limit of {MAX_VALUES:,} commas and opening brackets.")
    try:
        # Each hook is a Python call, at which the thread that streams tokens can take the interpreter's lock.
        data = json.loads(body, parse_int=partial(_number, int), parse_float=partial(_number, float))
    except RecursionError:
        raise too_deep from None
    except ValueError as error:
        raise APIError(400, f"The body is not valid JSON: {error}") from None
    if not isinstance(data, dict):
        raise APIError(400, "The body must be a JSON object.")
    level: list[Any] = [data]
    containers = 0
    for _ in range(MAX_DEPTH):
        if (containers := containers + len(level)) > MAX_CONTAINERS:
            raise APIError(400, f"The body has more than the limit of {MAX_CONTAINERS:,} objects and arrays.")
        inside = [value for each in level for value in ((*each, *each.values()) if isinstance(each, dict) else each)]
        if any(isinstance(value, str) and not value.isascii() and _SURROGATE.search(value) for value in inside):
            raise APIError(400, "The body holds half of a surrogate pair, which is not text.")
        if not (level := [value for value in inside if isinstance(value, dict | list)]):
            return data
    raise too_deep


def _number(kind: Callable[[str], object], text: str) -> object:
    """Convert a number, unless it is so long that this would take a while: the time grows with the square."""
    if len(text) > MAX_NUMBER_CHARACTERS:
        raise APIError(400, f"The body has a number longer than the limit of {MAX_NUMBER_CHARACTERS} characters.")
    return kind(text)


def typed_field(data: dict[str, Any], name: str, kind: type) -> Any:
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
    if (count := prompts * max(typed_field(data, "n", int) or 1, 1)) > MAX_SEQUENCES:
        raise APIError(400, f"The request asks for more than the limit of {MAX_SEQUENCES} answers.", "n")
    return count
