"""Define the result of a check of a host."""

from collections.abc import Iterable, Iterator
from typing import Literal, NamedTuple

Level = Literal["ok", "skipped", "warn", "fail"]


class Finding(NamedTuple):
    check: str
    level: Level
    message: str
    """The message of a warning or a failure ends with what to do."""


def each_or_ok(check: str, level: Level, problems: Iterable[str], ok_message: str) -> Iterator[Finding]:
    """Yield a finding of `level` for each problem. If there is none, yield one "ok" finding with `ok_message`."""
    found = [Finding(check, level, problem) for problem in problems]
    yield from found or [Finding(check, "ok", ok_message)]
