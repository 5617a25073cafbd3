"""Mend text that holds lone surrogates, which JSON's escapes and the command line can carry and UTF-8 cannot."""

import json
from typing import Any


def well_formed(text: str) -> str:
    """Replace each lone surrogate with U+FFFD."""
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def well_formed_json(data: str | bytes) -> Any:
    """Parse JSON as `json.loads` does, and replace each lone surrogate in its keys and values with U+FFFD."""
    value = json.loads(data)
    text = json.dumps(value, ensure_ascii=False)
    return value if text.isascii() else json.loads(well_formed(text))
