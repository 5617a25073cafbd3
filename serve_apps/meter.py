"""What the engine has done for one call. It is the same for every API, so nothing has to parse their streams."""

from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass

from serve_apps.link import Usage
from serve_apps.refusal import Refusal


@dataclass
class Meter:
    rehearsal: bool
    on_prompt: Callable[[], object]
    prompt: int = 0
    cached: int = 0
    generated: int = 0
    started: bool = False
    refusal: Refusal | None = None

    @property
    def usage(self) -> Usage:
        return Usage(self.prompt, self.cached, self.generated)


METER: ContextVar[Meter] = ContextVar("meter")
