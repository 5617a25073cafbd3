"""Adapts a request of OpenAI's Chat Completions API."""

import json
from typing import Any

from rigserve.serve_apps.router.adapting.common import (
    Adaptation,
    Json,
    describe_with_grammar,
    with_late_system_in_place,
    with_mapped,
    without,
)

INPUT = "input"
"""The model sees a free-form tool as a function with this one argument, as vLLM shows it on the Responses API."""
_PARAMETERS = {"type": "object", "properties": {INPUT: {"type": "string"}}, "required": [INPUT]}
_MEDIA = {"image_url": "image", "input_audio": "audio", "audio_url": "audio", "video_url": "video"}


def adapt_chat(data: Json, adaptation: Adaptation) -> Json:
    had_tools, data = data.get("tools"), with_mapped(data, "tools", _tool, adaptation)
    data = with_mapped(data, "messages", _message, adaptation)
    if "messages" in data:
        data["messages"] = with_late_system_in_place(data["messages"], adaptation)
    match data.get("tool_choice"):
        case _ if had_tools and not data["tools"]:
            data = without(data, "tool_choice")
        case {"type": "custom", "custom": dict(custom)}:
            data = data | {"tool_choice": {"type": "function", "function": custom}}
        case {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": list(allowed)}} if (
            type(had_tools) is list
        ):
            names = set(map(_name, allowed))
            data = data | {"tool_choice": mode, "tools": [tool for tool in data["tools"] if _name(tool) in names]}
    if isinstance(functions := data.get("functions"), list):  # vLLM ignores these, which OpenAI has deprecated.
        adaptation.omitted["tool"] += len(functions)
    if not data.get("stream"):
        data = without(data, "stream_options")
    if data.get("reasoning_effort") is None and (effort := adaptation.default_effort_for(data)):
        data = data | {"reasoning_effort": effort}
    return data


def _name(tool: Any) -> str | None:
    match tool:
        case {"function": {"name": str(name)}} | {"custom": {"name": str(name)}}:
            return name
    return None


def _tool(tool: Any, adaptation: Adaptation) -> Any:
    match tool:
        case {"type": "custom", "custom": {"name": str(name)} as custom}:
            adaptation.custom_tools[name], description = {}, custom.get("description")
            match custom.get("format"):
                case {"type": "grammar", "grammar": dict(grammar)}:
                    description = describe_with_grammar(description, grammar)
            function = {"name": name, "description": description, "parameters": _PARAMETERS}
            return {"type": "function", "function": function}
        case {"type": str(kind)} if kind not in ("function", "custom") and "function" not in tool:
            return adaptation.omit("tool")
    return tool


def _message(message: Any, adaptation: Adaptation) -> Any:
    if not isinstance(message, dict):
        return message
    return with_mapped(with_mapped(message, "content", _part, adaptation), "tool_calls", _call, adaptation)


def _call(call: Any, adaptation: Adaptation) -> Any:
    match call:
        case {"type": "custom", "custom": {"name": name, "input": text}}:
            function = {"name": name, "arguments": json.dumps({INPUT: text})}
            return without(call, "custom") | {"type": "function", "function": function}
    return call


def _part(part: Any, adaptation: Adaptation) -> Any:
    match part:
        case {"type": "file", "file": dict(file)}:
            return {"type": "text", "text": adaptation.document(file.get("file_data"), file.get("filename"))}
        case {"type": str(kind)} if kind in _MEDIA and _MEDIA[kind] not in adaptation.traits.media:
            return {"type": "text", "text": adaptation.note(_MEDIA[kind])}
    return part
