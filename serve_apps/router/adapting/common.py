"""Holds the rules that all the APIs share, for attachments, free-form tools, system messages and token limits."""

import base64
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import unquote_to_bytes

from rigserve.serve_apps.protocol.link import ModelTraits
from rigserve.serve_apps.protocol.service import Effort

Json = dict[str, Any]

OUTPUT_LIMITS = ("max_completion_tokens", "max_output_tokens", "max_tokens")
_NOUNS = {"image": "An image", "audio": "A recording", "video": "A video", "document": "A document"}
_NAME_CHARACTERS = 200
_MAX_ESCAPES = 20_000
"""Decoding a URL takes about 250 bytes of memory for each escape."""


@dataclass
class Adaptation:
    """Describes the model that one request is for, and collects what was done to the request."""

    model: str
    context: int
    traits: ModelTraits = field(default_factory=ModelTraits)
    default_effort: Effort | None = None
    omitted: Counter[str] = field(default_factory=Counter)
    """This counts what the model will not see, by kind."""
    hosted_tools: set[str] = field(default_factory=set)
    """The tools with these names were left out."""
    custom_tools: dict[str, Json] = field(default_factory=dict)
    """The reply's calls to these free-form tools must be rewritten. Each name maps to fields for its calls."""

    def note(self, kind: str, name: object = None) -> str:
        """Return the text that takes an attachment's place. It never varies, so a later turn's prefix is cached."""
        self.omitted[kind] += 1
        named = f" named {name[:_NAME_CHARACTERS]}" if isinstance(name, str) and name else ""
        return f"[{_NOUNS[kind]}{named} was attached here, but this model cannot read it.]"

    def omit(self, kind: str) -> None:
        self.omitted[kind] += 1

    def document(self, data: object, name: object) -> str:
        """Return a file's text under its name, or a note if it is not text. `data` is base64, or a data URL."""
        text = _text_of(data) if isinstance(data, str) else None
        return self.note("document", name) if text is None else titled(text, name)

    def default_effort_for(self, data: Json) -> Effort | None:
        """Return the owner's effort, unless the request sets the template's thinking by vLLM's own field."""
        own = data.get("chat_template_kwargs")
        chosen = isinstance(own, dict) and own.keys() & {"enable_thinking", "thinking", "reasoning_effort"}
        return None if chosen else self.default_effort


def _text_of(data: str) -> str | None:
    head, _, payload = data.partition(",") if data.startswith("data:") else (";base64", "", data)
    is_base64 = head.endswith(";base64")
    if not is_base64 and payload.count("%") > _MAX_ESCAPES:
        return None
    with suppress(ValueError):
        content = base64.b64decode(payload) if is_base64 else unquote_to_bytes(payload)
        if content and not content.startswith(b"%PDF") and b"\0" not in content:
            return content.decode("utf-8-sig")
    return None


def titled(text: str, *headings: object) -> str:
    return "\n".join([*(each for each in headings if each and isinstance(each, str)), text])


def mapped(items: Any, adapt: Callable[[Any, Adaptation], Any], adaptation: Adaptation) -> Any:
    """Adapt each item of a list, and drop those for which `adapt` returns None. Return anything else as it is."""
    if not isinstance(items, list):
        return items
    return [new for item in items if (new := adapt(item, adaptation)) is not None or item is None]


def with_mapped(data: Json, name: str, adapt: Callable[[Any, Adaptation], Any], adaptation: Adaptation) -> Json:
    return data | {name: mapped(data[name], adapt, adaptation)} if name in data else data


def without(data: Json, *names: str) -> Json:
    return {name: value for name, value in data.items() if name not in names}


def for_model(data: Json, adaptation: Adaptation) -> Json:
    """Give the model its own name, cut token limits to the context, and drop a budget for thinking that it lacks.

    vLLM refuses a limit above the context, and cuts any other to what the prompt leaves.
    """
    changes: Json = {"model": adaptation.model} if data.get("model") else {}
    for name in OUTPUT_LIMITS:
        if isinstance(limit := data.get(name), int | float) and limit > adaptation.context:
            changes[name] = adaptation.context
    return (data if adaptation.traits.reasons else without(data, "thinking_token_budget")) | changes


def with_late_system_in_place(messages: Any, adaptation: Adaptation) -> Any:
    """Make a system or developer message after the first turn the user's, if vLLM would move it to the start.

    vLLM does so where the template wants that, or any message is a developer's. Each new one would then cost the whole
    conversation's prefix cache.
    """
    if not isinstance(messages, list):
        return messages
    roles = [each.get("role") if isinstance(each, dict) else None for each in messages]
    if adaptation.traits.takes_late_system and "developer" not in roles:
        return messages
    first_turn = next((at for at, role in enumerate(roles) if role not in ("system", "developer")), len(roles))
    return [
        each | {"role": "user"} if at > first_turn and role in ("system", "developer") and _is_text(each) else each
        for at, (each, role) in enumerate(zip(messages, roles, strict=True))
    ]


def _is_text(message: Json) -> bool:
    parts = message.get("content")
    return not isinstance(parts, list) or all(isinstance(part, dict) and "text" in part for part in parts)


def describe_with_grammar(description: object, grammar: Json) -> str:
    """Add a free-form tool's grammar to its description. It cannot be enforced inside the model's own call syntax."""
    rule = f"The input must follow this {grammar.get('syntax')} grammar:\n{grammar.get('definition')}"
    return titled(rule, description)
