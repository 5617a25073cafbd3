"""Write Markdown, escaping any text that comes from a server or a user."""

import re
from collections.abc import Iterable, Sequence


def text(value: object) -> str:
    """Return `value` as one line with Markdown's and HTML's special characters escaped."""
    printable = "".join(each if each.isprintable() else " " for each in str(value))
    return re.sub(r"[\\`*\[\]<>|&~$]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", " ".join(printable.split()))


def number(value: float | None, form: str = ",.1f") -> str:
    return "-" if value is None else format(value, form)


def table(columns: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """Return a table, or an empty string if there are no rows. A title that starts with `>` aligns its column right."""
    lines = [f"| {' | '.join(map(text, row))} |" for row in rows]
    rule = "".join("|--:" if title.startswith(">") else "|---" for title in columns) + "|"
    return "\n".join([f"| {' | '.join(title.lstrip('>') for title in columns)} |", rule, *lines]) if lines else ""
