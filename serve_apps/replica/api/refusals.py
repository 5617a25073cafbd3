"""Words vLLM's refusals as one sentence that names the field, and quotes none of the prompt."""

import json
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from rigserve.serve_apps.protocol.errors import APIError

MAX_CHARACTERS = 500

_DUMP = re.compile(r"\d+ validation errors? for [^\n]*\n(?:(\S[^\n]*)\n)? +([^\n]*?) \[type=")
"""This is pydantic's own text, which vLLM passes on when a value fails after the body has been validated."""
_DETAILS = re.compile(r" \((?:parameter=([\w.\[\]]+)(?:, value=.*)?|value=.*)\)$", re.DOTALL)


def _path_in(body: Any, location: Sequence[str | int], is_missing: bool) -> list[str | int]:
    """Return the steps of pydantic's location that are in the body. The others name the members of a union."""
    path = []
    for at, step in enumerate(location):
        if step in body if isinstance(body, dict) else isinstance(body, list) and step in range(len(body)):
            path.append(step)
            body = body[step]
        elif is_missing and at == len(location) - 1:
            path.append(step)
    return path


def _key(path: Sequence[str | int]) -> str:
    return "".join(f"[{step}]" if isinstance(step, int) else f".{step[:60]}" for step in path).lstrip(".")


def _is_below(location: tuple[str | int, ...], members: set[Any]) -> bool:
    return any(location[:end] in members for end in range(1, len(location)))


def invalid_field(errors: Sequence[Mapping[str, Any]], body: Any) -> APIError:
    """Describe one of pydantic's errors.

    A value that fits no member of a union has an error for each. The member that the client meant is likely one whose
    `type` or `role` matched. Among those, the deepest error is taken, and then the one on which most members agree.
    """
    # These two members fit any object, since they have no `type` or `role`. No client of the router means them.
    unmeant = {
        error["loc"][:-1] for error in errors if error["loc"][-1:] == ("author",) or "ItemReference" in error["loc"]
    }
    errors = [error for error in errors if not _is_below(error["loc"], unmeant)] or errors
    paths = [_path_in(body, error["loc"], error["type"] == "missing") for error in errors]
    tags = [error["loc"][-1:] in (("type",), ("role",)) for error in errors]
    other_members = {error["loc"][:-1] for error, is_tag in zip(errors, tags, strict=True) if is_tag}

    def likelihood(at: int) -> tuple[int, ...]:
        meant = not _is_below(errors[at]["loc"], other_members) and len(paths[at]) >= depth - 1
        is_vague = errors[at]["type"].endswith("_type" if meant else ("_type", "missing"))
        return meant, len(paths[at]), not is_vague, agreeing[_key(paths[at])]

    depth, agreeing = max(map(len, paths)), Counter(map(_key, paths))
    chosen = max(range(len(errors)), key=likelihood)
    error, key = errors[chosen], _key(paths[chosen]) or None
    if error["type"] == "value_error":
        return plain_refusal(APIError(400, error["msg"].removeprefix("Value error, "), key))
    if error["type"] == "missing":
        problem = "is required"
    elif error["type"] == "union_tag_invalid" or (tags[chosen] and len(errors) > 1):
        problem = "is of an unknown kind"
    else:
        problem = re.sub(r"^\w+ (?=should)|^(?=\w)", lambda word: "" if word[0] else "is invalid: ", error["msg"])
    return APIError(400, f"{f'`{key}`' if key else 'The body'} {problem}."[:MAX_CHARACTERS], key)


def plain_refusal(error: APIError) -> APIError:
    """Cut a message to one line without the values that vLLM appends, and have it name the field if that is known."""
    message, param = error.message[: 8 * MAX_CHARACTERS], error.param
    if dump := _DUMP.search(message):
        steps = [step for step in (dump[1] or "").split(".") if re.fullmatch(r"[a-z_]+|\d+", step)]
        field = _key([int(step) if step.isdigit() else step for step in steps])
        message = dump[2].removeprefix("Value error, ")
        if field.startswith("["):  # vLLM validates a message's lists only as it reads them, and then loses their path.
            problem = "is of an unknown kind" if field.endswith(".type") else message.removeprefix("Input ")
            return APIError(error.status, f"In a message's `content` or `tool_calls`, `{field}` {problem}.", param)
        param = param or field or None
    if details := _DETAILS.search(error.message if not dump else message):
        message, param = message[: details.start()], param or details[1]
    message = " ".join(message.split())[:MAX_CHARACTERS]
    if param and error.status == 400 and param not in message:
        message = f"`{param}` is refused: {message}"
    return APIError(error.status, message, param)


def parse_error(status: int, body: bytes) -> APIError:
    """Read an error from vLLM. It has OpenAI's shape or Anthropic's, and not always the one that fits the route."""
    try:
        error = json.loads(body)["error"]
        return APIError(status, error["message"], error.get("param"))
    except (ValueError, KeyError, TypeError):
        return APIError(status, body.decode(errors="replace"))
