"""What a check of a host says."""

from collections.abc import Iterable, Iterator
from typing import Literal, NamedTuple

Level = Literal["ok", "skipped", "warn", "fail"]


class Finding(NamedTuple):
    check: str
    level: Level
    message: str
    """For a warning or a failure, it ends with what to do."""


def each_or_ok(check: str, level: Level, problems: Iterable[str], fine: str) -> Iterator[Finding]:
    found = [Finding(check, level, problem) for problem in problems]
    yield from found or [Finding(check, "ok", fine)]
