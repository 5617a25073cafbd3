"""Lists the routes that are forwarded to vLLM, and formats errors, heartbeats and model lists for each API."""

import json
import re
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

from rigserve.serve_apps.protocol.errors import APIError

Dialect = Literal["openai", "responses", "anthropic"]


class Route(NamedTuple):
    name: str
    dialect: Dialect
    prompt_fields: tuple[str, ...] = ()
    """These hold the prompt, in the order that a chat template uses. A route that generates nothing has none."""


ROUTES = {
    "/v1/chat/completions": Route("chat", "openai", ("tools", "messages")),
    "/v1/completions": Route("completions", "openai", ("prompt",)),
    "/v1/responses": Route("responses", "responses", ("tools", "instructions", "input")),
    "/v1/messages": Route("messages", "anthropic", ("tools", "system", "messages")),
    "/v1/messages/count_tokens": Route("count_tokens", "anthropic"),
    "/tokenize": Route("tokenize", "openai"),
    "/detokenize": Route("detokenize", "openai"),
}

_ANTHROPIC_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
}
_OPENAI_CODES = {401: "invalid_api_key", 413: "request_too_large", 429: "rate_limit_exceeded"}
_CONTEXT = re.compile(r"(?:maximum context length is|maximum model length of|exceeds the max_model_len) (\d+)")
_PROMPT = re.compile(r"(\d+) input tokens|prompt \(?length (\d+)")
_TOO_LONG = "context_length_exceeded"


def _too_long(dialect: Dialect, error: APIError) -> str | None:
    """If vLLM has refused a prompt's length, say so in the API's own words, on which agents compact their history."""
    if error.status != 400 or not (limit := _CONTEXT.search(error.message)):
        return None
    # vLLM stops counting one token beyond the context.
    context, counted = int(limit[1]), _PROMPT.search(error.message)
    tokens = max(int(counted[1] or counted[2]) if counted else 0, context + 1)
    if dialect == "anthropic":
        return f"prompt is too long: {tokens} tokens > {context} maximum, which is the model's context."
    return f"This model's maximum context length is {context} tokens, and the request needs at least {tokens}."


def error_body(dialect: Dialect, error: APIError) -> dict[str, Any]:
    too_long = _too_long(dialect, error)
    status, message = error.status, too_long or error.message
    if dialect == "anthropic":
        kind = _ANTHROPIC_TYPES.get(status, "api_error" if status >= 500 else "invalid_request_error")
        return {"type": "error", "error": {"type": kind, "message": message}}
    kind = "server_error" if status >= 500 else "rate_limit_error" if status == 429 else "invalid_request_error"
    code = _OPENAI_CODES.get(status)
    if status == 404 and error.param == "model":
        code = "model_not_found"
    elif too_long:
        code = _TOO_LONG
    return {"error": {"message": message, "type": kind, "param": error.param, "code": code}}


def needs_failure_event(dialect: Dialect, error: APIError, headers: Mapping[bytes, bytes]) -> bool:
    """Return whether the error must go into a stream. Codex compacts its history only on that, and not on a status."""
    is_codex = b"codex" in (headers.get(b"originator", b"") + headers.get(b"user-agent", b"")).lower()
    return dialect == "responses" and is_codex and bool(_too_long(dialect, error))


def error_event(dialect: Dialect, error: APIError, last_chunk: bytes) -> bytes:
    """Return the event that ends a stream whose status has already been sent. The official clients raise on it."""
    body = error_body(dialect, error)
    if dialect == "openai":
        return f"data: {json.dumps(body)}\n\ndata: [DONE]\n\n".encode()
    if dialect == "responses":
        numbers = re.findall(rb'"sequence_number":(\d+)', last_chunk)
        number = int(numbers[-1]) + 1 if numbers else 0
        response = {"object": "response", "status": "failed", "output": [], **body}
        failed = {"type": "response.failed", "sequence_number": number + 1, "response": response}
        # The API has the error's fields at the top, and its Python client raises only for an `error` object.
        body |= body["error"] | {"type": "error", "sequence_number": number}
        if body["code"] == _TOO_LONG:
            return _event(body) + _event(failed)
    return _event(body)


def _event(body: dict[str, Any]) -> bytes:
    return f"event: {body['type']}\ndata: {json.dumps(body)}\n\n".encode()


def heartbeat(dialect: Dialect) -> bytes:
    return b'event: ping\ndata: {"type": "ping"}\n\n' if dialect == "anthropic" else b": keep-alive\n\n"


def model_card(dialect: Dialect, name: str, context: int) -> dict[str, Any]:
    if dialect == "anthropic":
        return {"id": name, "type": "model", "display_name": name, "created_at": "1970-01-01T00:00:00Z"}
    return {"id": name, "object": "model", "created": 0, "owned_by": "rigserve", "max_model_len": context}


def model_list(dialect: Dialect, cards: list[dict[str, Any]]) -> dict[str, Any]:
    if dialect == "anthropic":
        return {"data": cards, "has_more": False, "first_id": cards[0]["id"], "last_id": cards[-1]["id"]}
    return {"object": "list", "data": cards}
