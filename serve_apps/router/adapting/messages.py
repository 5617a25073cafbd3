"""Adapts a request of Anthropic's Messages API, or one to count its tokens."""

import json
from typing import Any

from rigserve.serve_apps.router.adapting.common import (
    Adaptation,
    Json,
    mapped,
    titled,
    with_late_system_in_place,
    with_mapped,
    without,
)

_HOSTED_BLOCKS = ("server_tool_use", "mcp_tool_use", "mcp_tool_listing", "container_upload", "compaction", "fallback")


def adapt_messages(data: Json, adaptation: Adaptation) -> Json:
    given, data = data.get("tools"), with_mapped(data, "tools", _tool, adaptation)
    hosted = [tool.get("name") for tool in given if _is_hosted(tool)] if isinstance(given, list) else []
    adaptation.hosted_tools = {name for name in hosted if isinstance(name, str)}
    if hosted:
        choice = data.get("tool_choice")
        if not data["tools"] or (isinstance(choice, dict) and choice.get("name", ...) in hosted):
            data = without(data, "tool_choice")
    if data.get("max_tokens") == 0:  # This asks only to fill the prefix cache, and vLLM always generates.
        data = data | {"max_tokens": 1}
    data = with_mapped(data, "messages", _message, adaptation)
    if "messages" in data:
        data["messages"] = with_late_system_in_place(data["messages"], adaptation)
    return _with_default_effort(_with_usable_budget(data, adaptation), adaptation)


def _with_usable_budget(data: Json, adaptation: Adaptation) -> Json:
    """Drop a thinking budget that could never apply, since vLLM would refuse it."""
    match data.get("thinking"), data.get("max_tokens"):
        case {"type": "enabled"}, _ if not adaptation.traits.reasons:
            return without(data, "thinking")
        case {"type": "enabled", "budget_tokens": int(budget)}, int(limit) if budget >= limit:
            return data | {"thinking": {"type": "adaptive"}}
    return data


def _with_default_effort(data: Json, adaptation: Adaptation) -> Json:
    effort, config = adaptation.default_effort_for(data), data.get("output_config") or {}
    if not effort or not isinstance(config, dict) or config.get("effort"):
        return data
    if effort == "none" and not data.get("thinking"):
        return data | {"thinking": {"type": "disabled"}}
    # This API's lowest effort is `low`.
    return data | {"output_config": config | {"effort": "low" if effort in ("none", "minimal") else effort}}


def _is_hosted(tool: Any) -> bool:
    """Return whether Anthropic defines the tool. Such a tool has no schema to show to another model."""
    return isinstance(tool, dict) and isinstance(kind := tool.get("type"), str) and kind != "custom"


def _tool(tool: Any, adaptation: Adaptation) -> Any:
    return adaptation.omit("tool") if _is_hosted(tool) else tool


def _changes_hosted(change: Json, adaptation: Adaptation) -> bool:
    match change:
        case {"type": "tool_reference", "name": str(name)}:
            return name in adaptation.hosted_tools
        case {"type": "tool_definition"}:
            return _is_hosted(change.get("definition"))
    return str(change.get("type")).startswith("mcp_")


def _message(message: Any, adaptation: Adaptation) -> Any:
    if not isinstance(message, dict) or not message.get("content"):
        return message
    adapted = with_mapped(message, "content", _block, adaptation)
    return adapted if adapted["content"] else None


def _block(block: Any, adaptation: Adaptation) -> Any:
    match block:
        case {"type": "tool_result"}:
            return with_mapped(block, "content", _block, adaptation)
        case {"type": "image", "source": {"type": "file"}}:
            text = adaptation.note("image")
        case {"type": "image"} if "image" not in adaptation.traits.media:
            text = adaptation.note("image")
        case {"type": "document", "source": dict(source)}:
            text = _document(source, block, adaptation)
        case {"type": "search_result", "content": list(content)}:
            text = titled(_joined(content, adaptation), block.get("title"), block.get("source"))
        case {"type": "compaction", "content": str(summary)}:
            text = summary
        case {"type": "tool_addition" | "tool_removal", "tool": dict(tool)} if _changes_hosted(tool, adaptation):
            return adaptation.omit("item")
        case {"type": "browser_state"}:
            text = json.dumps(without(block, "cache_control"), ensure_ascii=False)
        case {"type": str(kind)} if kind in _HOSTED_BLOCKS or kind.endswith("_tool_result"):
            return adaptation.omit("item")
        case _:
            return block
    return {"type": "text", "text": text}


def _document(source: Json, block: Json, adaptation: Adaptation) -> str:
    match source:
        case {"type": "text", "data": str(text)} | {"type": "content", "content": str(text)}:
            return titled(text, block.get("title"), block.get("context"))
        case {"type": "content", "content": list(content)}:
            return titled(_joined(content, adaptation), block.get("title"), block.get("context"))
    return adaptation.document(source.get("data"), block.get("title"))


def _joined(blocks: list[Any], adaptation: Adaptation) -> str:
    texts = []
    for block in mapped(blocks, _block, adaptation):
        match block:
            case {"text": str(text)}:
                texts.append(text)
            case {"type": "image"}:
                texts.append(adaptation.note("image"))
    return "\n".join(texts)
