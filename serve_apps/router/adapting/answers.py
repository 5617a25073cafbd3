"""Rewrites vLLM's answer to a request that was adapted or is stored. Other answers are relayed unread."""

import json
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from typing import Any

from rigserve.serve_apps.router.adapting.chat import INPUT
from rigserve.serve_apps.router.adapting.common import Json, without

_DATA = b"data: {"


class AnswerRewriter:
    """Applies `edit` to each JSON object of an answer, which is a server-sent event or else the whole body."""

    markers: tuple[bytes, ...] = ()
    """An event that holds none of these is not parsed."""

    async def edit(self, value: Json) -> None:
        raise NotImplementedError

    async def whole(self, body: bytes) -> bytes:
        await self.edit(value := json.loads(body))
        return json.dumps(value, separators=(",", ":")).encode()

    async def events(self, events: bytes) -> bytes:
        lines = events.split(b"\n")
        for at, line in enumerate(lines):
            if line.startswith(_DATA) and any(marker in line for marker in self.markers):
                lines[at] = b"data: " + await self.whole(line.removeprefix(b"data: "))
        return b"\n".join(lines)


def _input_of(arguments: str) -> str:
    with suppress(ValueError, TypeError, KeyError, RecursionError):
        if isinstance(text := json.loads(arguments)[INPUT], str):
            return text
    return arguments


class ChatCustomCalls(AnswerRewriter):
    """Turns calls of the functions that stood for free-form tools into `custom` calls.

    In a stream, such a call's input is sent whole once its choice has finished, since only then is its JSON complete.
    """

    markers = (b'"tool_calls"', b'"finish_reason":"')

    def __init__(self, names: Mapping[str, object]) -> None:
        self._names = names
        self._arguments: dict[int, dict[int, str]] = {}
        """This holds the arguments so far, by the choice's index and then the call's."""

    async def edit(self, value: Json) -> None:
        for choice in value.get("choices", ()):
            if "delta" in choice:
                self._edit_delta(choice)
            elif calls := choice["message"].get("tool_calls"):
                choice["message"]["tool_calls"] = list(map(self._whole_call, calls))

    def _whole_call(self, call: Json) -> Json:
        if (name := call["function"]["name"]) not in self._names:
            return call
        custom = {"name": name, "input": _input_of(call["function"]["arguments"])}
        return without(call, "function") | {"type": "custom", "custom": custom}

    def _edit_delta(self, choice: Json) -> None:
        held, calls = self._arguments.setdefault(choice["index"], {}), []
        for call in choice["delta"].pop("tool_calls", None) or ():
            function = call.get("function") or {}
            if function.get("name") in self._names:
                held[call["index"]] = ""
                calls.append(self._whole_call(call | {"function": function | {"arguments": ""}}))
            if call["index"] in held:
                held[call["index"]] += function.get("arguments") or ""
            else:
                calls.append(call)
        if choice.get("finish_reason"):
            calls += [{"index": index, "custom": {"input": _input_of(text)}} for index, text in held.items()]
        if calls:
            choice["delta"]["tool_calls"] = calls


class ResponseEdits(AnswerRewriter):
    """Restores the names of free-form calls, and has a finished response stored before its client sees it."""

    markers = (b'"response":{', b'"custom_tool_call"')

    def __init__(
        self,
        custom_tools: Mapping[str, Json],
        previous_id: str | None,
        store: Callable[[Json], Awaitable[bool]] | None,
    ) -> None:
        self._custom_tools, self._previous_id, self._store = custom_tools, previous_id, store

    async def edit(self, value: Json) -> None:
        response = value if value.get("object") == "response" else value.get("response")
        items: list[Any] = response["output"] if response else [value.get("item", {})]
        for item in items:
            if item.get("type") == "custom_tool_call":
                item |= self._custom_tools.get(item["name"], {})
        if response:
            response |= {"previous_response_id": self._previous_id, "store": bool(self._store)}
            if self._store and response["status"] in ("completed", "incomplete"):
                response["store"] = await self._store(response)
