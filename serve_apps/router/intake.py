"""Turns a request's bytes into what the queue and a replica need: it expands, parses and adapts the body."""

import asyncio
import json
from collections.abc import Callable
from functools import partial
from typing import NamedTuple, TypeVar

from rigserve.serve_apps.protocol.errors import APIError, unavailable
from rigserve.serve_apps.router.adapting.answers import AnswerRewriter, ChatCustomCalls, ResponseEdits
from rigserve.serve_apps.router.adapting.chat import adapt_chat
from rigserve.serve_apps.router.adapting.common import Adaptation, Json, for_model, without
from rigserve.serve_apps.router.adapting.messages import adapt_messages
from rigserve.serve_apps.router.adapting.responses import adapt_responses
from rigserve.serve_apps.router.queueing.pool import Pool
from rigserve.serve_apps.router.records.responses import ResponseStore, StoredResponse
from rigserve.serve_apps.router.requests.apis import Route
from rigserve.serve_apps.router.requests.bodies import MAX_BODY_BYTES, Bodies, too_large
from rigserve.serve_apps.router.requests.encodings import expand
from rigserve.serve_apps.router.requests.keys import Key
from rigserve.serve_apps.router.requests.parsing import ParsedRequest, describe_request, parse_body, typed_field

_IN_THREAD_BYTES = 128 << 10
_ADAPTERS = {
    "chat": adapt_chat,
    "tokenize": adapt_chat,
    "responses": adapt_responses,
    "messages": adapt_messages,
    "count_tokens": adapt_messages,
}

Result = TypeVar("Result")


class Prepared(NamedTuple):
    pool: Pool
    parsed: ParsedRequest
    omitted: dict[str, int]
    rewriter: AnswerRewriter | None


class Intake:
    def __init__(
        self, separate_caches: bool, store: ResponseStore | None, bodies: Bodies, large_bodies: asyncio.Lock
    ) -> None:
        self._separate_caches, self._store, self._bodies = separate_caches, store, bodies
        self._large_bodies = large_bodies

    async def prepare(
        self, route: Route, key: Key, body: bytes, encoding: bytes | None, find_pool: Callable[[str | None], Pool]
    ) -> Prepared:
        """Prepare a request, or raise `APIError`. Whatever could take long runs in a thread."""

        def attempt(stored: StoredResponse | None = None) -> Prepared | str:
            """Return the request, or else the id of the stored response that it needs."""
            whole = expand(body, encoding) if encoding else body
            data = parse_body(whole)
            if route.name == "responses" and (previous := self._previous_id(data)) and not stored:
                return previous
            return self._adapt(route, key, whole, data, stored, find_pool)

        found = attempt() if len(body) < _IN_THREAD_BYTES and not encoding else await self._in_turn(attempt)
        while isinstance(found, str):
            assert self._store
            stored = await self._store.get(key.identity, found, "previous_response_id")
            with self._bodies.holding(sum(map(len, stored))):
                found = await self._in_turn(partial(attempt, stored))
        return found

    async def _in_turn(self, work: Callable[[], Result]) -> Result:
        """Run work in a thread, one piece at a time, since a parsed body can take ten times its size in memory."""
        async with self._large_bodies:
            return await asyncio.to_thread(work)

    def _adapt(
        self,
        route: Route,
        key: Key,
        body: bytes,
        given: Json,
        stored: StoredResponse | None,
        find_pool: Callable[[str | None], Pool],
    ) -> Prepared:
        pool = find_pool(typed_field(given, "model", str))
        if not (report := pool.last_report):
            raise unavailable()
        adaptation = Adaptation(pool.model, report.context, report.traits, pool.settings.reasoning_effort)
        data = for_model(given, adaptation)
        if stored:
            data = without(data, "previous_response_id") | {"input": [*stored.history, *_items(data)]}
        if adapt := _ADAPTERS.get(route.name):
            data = adapt(data, adaptation)
        if data != given:
            body = json.dumps(data, ensure_ascii=False, separators=(",", ":")).encode()
            if len(body) > MAX_BODY_BYTES:
                raise too_large()
            if stored:
                parse_body(body)  # The limits apply to the whole conversation.
        parsed = describe_request(route, data, body, key.name if self._separate_caches else None)
        return Prepared(pool, parsed, +adaptation.omitted, self._rewriter(route, key, given, data, adaptation))

    def _previous_id(self, data: Json) -> str | None:
        for name in ("conversation", "background"):
            if data.get(name):
                raise APIError(400, f"`{name}` is not offered, so send the history and wait for the answer.", name)
        previous: str | None = typed_field(data, "previous_response_id", str)
        if previous and not self._store:
            message = "Responses are not stored, so `previous_response_id` cannot work. Send the whole history."
            raise APIError(400, message, "previous_response_id")
        return previous

    def _rewriter(self, route: Route, key: Key, given: Json, data: Json, done: Adaptation) -> AnswerRewriter | None:
        if route.name == "chat" and done.custom_tools:
            return ChatCustomCalls(done.custom_tools)
        if route.name != "responses":
            return None
        previous, store = given.get("previous_response_id"), None
        if self._store and typed_field(given, "store", bool) is not False:
            store = partial(self._store.put, key.identity, _items(data))
        return ResponseEdits(done.custom_tools, previous, store) if done.custom_tools or previous or store else None


def _items(data: Json) -> list[object]:
    """Return a request's `input` as a list of items."""
    if isinstance(given := data.get("input", []), str):
        return [{"role": "user", "content": given}]
    if not isinstance(given, list):
        raise APIError(400, "`input` must be a string or a list.", "input")
    return given
