"""Counts the tokens of one call. The counts are the same for every API, so nothing has to parse their streams."""

from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass

from rigserve.serve_apps.protocol.errors import APIError
from rigserve.serve_apps.protocol.link import Usage


@dataclass
class Meter:
    """`LinkServer` makes one for each call and puts it in `METER`, where `MeteredLLM` finds and updates it."""

    dry_run: bool
    on_prompt: Callable[[], object]
    prompt: int = 0
    cached: int = 0
    generated: int = 0
    started: bool = False
    """The engine has produced its first output."""
    error: APIError | None = None

    @property
    def usage(self) -> Usage:
        return Usage(self.prompt, self.cached, self.generated)


METER: ContextVar[Meter] = ContextVar("meter")
