"""Markdown in which a server's or a user's words stay text."""

import re
from collections.abc import Iterable, Sequence


def text(value: object) -> str:
    printable = "".join(each if each.isprintable() else " " for each in str(value))
    return re.sub(r"[\\`*\[\]<>|&~$]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", " ".join(printable.split()))


def number(value: float | None, form: str = ",.1f") -> str:
    return "-" if value is None else format(value, form)


def table(columns: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """A column whose title starts with `>` is aligned right. With no rows, it is empty."""
    lines = [f"| {' | '.join(map(text, row))} |" for row in rows]
    rule = "".join("|--:" if title.startswith(">") else "|---" for title in columns) + "|"
    return "\n".join([f"| {' | '.join(title.lstrip('>') for title in columns)} |", rule, *lines]) if lines else ""
