"""Adapts a request of OpenAI's Responses API."""

from typing import Any

from rigserve.serve_apps.protocol.errors import APIError
from rigserve.serve_apps.router.adapting.common import (
    Adaptation,
    Json,
    describe_with_grammar,
    mapped,
    with_late_system_in_place,
    with_mapped,
    without,
)

_CLIENT_TOOLS = ("function", "custom", "namespace")
_HOSTED_ITEMS = (
    *("_call", "_call_output", "mcp_list_tools", "mcp_approval_request", "mcp_approval_response", "program"),
    *("program_output", "compaction", "compaction_trigger", "configuration_update", "reasoning_deadline"),
    "current_time_reminder",
)
"""An item whose type ends in one of these is from a tool or a feature that only OpenAI has."""
_LOGPROBS = "message.output_text.logprobs"
_TIERS = ("auto", "default", "flex", "scale", "priority")


def adapt_responses(data: Json, adaptation: Adaptation) -> Json:
    match data.get("tool_choice"):
        case {"type": "allowed_tools", "mode": mode, "tools": list(allowed)}:
            data = data | {"tool_choice": mode, "tools": _only(data.get("tools") or [], set(map(_name, allowed)))}
        case {"type": str(kind)} if kind not in _CLIENT_TOOLS:
            data = without(data, "tool_choice")
    data = with_mapped(_with_tools(data, adaptation), "input", _item, adaptation)
    if "input" in data:
        data["input"] = with_late_system_in_place(data["input"], adaptation)
    if isinstance(choice := data.get("tool_choice"), dict) and choice.get("type") == "custom":
        moved = (flat for flat, own in adaptation.custom_tools.items() if own["name"] == choice.get("name"))
        data = data | {"tool_choice": choice | {"name": next(moved, choice.get("name"))}}
    # vLLM cuts a long prompt silently unless this says `disabled`, and acts on no option of the prompt cache.
    data = without(data, "prompt_cache_options", *["truncation"] * (data.get("truncation") is None))
    if adaptation.omitted["tool"] and not data.get("tools") and data.get("tool_choice") == "required":
        data = without(data, "tool_choice")
    # Everything else that can be included comes from hosted tools, and no tier is faster than another here.
    if isinstance(include := data.get("include"), list):
        data = data | {"include": [each for each in include if each == _LOGPROBS or not isinstance(each, str)]}
    if data.get("service_tier", "auto") not in _TIERS:
        data = without(data, "service_tier")
    reasoning = data.get("reasoning") or {}
    if isinstance(reasoning, dict) and not reasoning.get("effort") and (effort := adaptation.default_effort_for(data)):
        data = data | {"reasoning": reasoning | {"effort": effort}}
    return data


def _name(tool: Any) -> str | None:
    return name if isinstance(tool, dict) and isinstance(name := tool.get("name"), str) else None


def _only(tools: Any, names: set[str | None]) -> Any:
    """Keep the tools that have these names, also inside namespaces. A tool with no name is kept if any such is."""
    if not isinstance(tools, list):
        return tools
    kept = []
    for tool in tools:
        if _name(tool) in names:
            kept.append(tool)
        elif isinstance(tool, dict) and (members := _only(tool.get("tools"), names)):
            kept.append(tool | {"tools": members})
    return kept


def _with_tools(holder: Json, adaptation: Adaptation) -> Json:
    """Adapt a list of tools. vLLM ignores a namespace's free-form tools, so they are moved out of it."""
    if not isinstance(holder.get("tools"), list):
        return holder
    tools = []
    for tool in mapped(holder["tools"], _tool, adaptation):
        match tool:
            case {"type": "namespace", "name": str(namespace), "tools": list(members)}:
                functions = []
                for member in members:
                    match member:
                        case {"type": "custom", "name": str(name)}:
                            flat = f"{namespace}__{name}"
                            adaptation.custom_tools[flat] = {"name": name, "namespace": namespace}
                            tools.append(_tool(member | {"name": flat}, adaptation))
                        case _:
                            functions.append(member)
                tools += [tool | {"tools": functions}] if functions else []
            case _:
                tools.append(tool)
    return holder | {"tools": tools}


def _tool(tool: Any, adaptation: Adaptation) -> Any:
    match tool:
        case {"type": "custom", "format": {"type": "grammar"} as grammar}:
            return without(tool, "format") | {"description": describe_with_grammar(tool.get("description"), grammar)}
        case {"type": "tool_search", "execution": "client"}:
            return tool
        case {"type": str(kind)} if kind not in _CLIENT_TOOLS:
            return adaptation.omit("tool")
    return tool


def _item(item: Any, adaptation: Adaptation) -> Any:
    match item:
        case {"role": "assistant", "content": list(parts)}:
            return item | {"content": _as_one_part(parts, "output_text")}
        case {"type": "tool_search_call" | "tool_search_output", "execution": "server"}:
            return adaptation.omit("item")
        case {"type": "custom_tool_call", "namespace": str(namespace), "name": str(name)}:
            return without(item, "namespace") | {"name": f"{namespace}__{name}"}
        case {"type": "additional_tools" | "tool_search_output"}:
            return _with_tools(item, adaptation)
        case {"role": _}:
            return with_mapped(item, "content", _part, adaptation)
        case {"type": "function_call_output" | "custom_tool_call_output"}:
            return with_mapped(item, "output", _part, adaptation)
        case {"type": "function_call" | "custom_tool_call" | "tool_search_call"}:
            return item
        case {"type": "reasoning", "content": [_, *_] as parts}:
            return without(item, "encrypted_content") | {"content": _as_one_part(parts, "reasoning_text")}
        case {"type": "reasoning"} if item.get("encrypted_content"):
            return adaptation.omit("reasoning")
        case {"id": str(name)} if item.get("type") in (None, "item_reference"):
            if name.startswith("rs_"):
                return adaptation.omit("reasoning")
            raise APIError(400, "`input` refers to an item by its id, and must hold the item itself.", "input")
        case {"type": str(kind)} if kind.endswith(_HOSTED_ITEMS):
            return adaptation.omit("item")
    return item


def _as_one_part(parts: Any, kind: str) -> Any:
    """Join the text parts of a model's earlier output, because vLLM reads only the first."""
    texts: list[Any] = [isinstance(part, dict) and part.get("text", part.get("refusal")) for part in parts]
    if not all(isinstance(text, str) for text in texts) or not parts or (len(parts) == 1 and "text" in parts[0]):
        return parts
    return [{"type": kind, "text": "".join(texts)}]


def _part(part: Any, adaptation: Adaptation) -> Any:
    match part:
        case {"type": "input_image"} if "image" not in adaptation.traits.media or not part.get("image_url"):
            text = adaptation.note("image")
        case {"type": "input_audio"}:
            text = adaptation.note("audio")
        case {"type": "input_video"}:
            text = adaptation.note("video")
        case {"type": "input_file"}:
            text = adaptation.document(part.get("file_data"), part.get("filename"))
        case _:
            return part
    return {"type": "input_text", "text": text}
