"""Counts the tokens of one call. The counts are the same for every API, so nothing has to parse their streams."""

from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, field

from rigserve.serve_apps.protocol.errors import APIError
from rigserve.serve_apps.protocol.link import Usage
from rigserve.serve_apps.protocol.spans import Spans
from rigserve.serve_apps.replica.journal import Journal


@dataclass
class Meter:
    """`LinkServer` makes one for each call and puts it in `METER`, where `MeteredLLM` finds and updates it."""

    dry_run: bool
    on_prompt: Callable[[], object]
    request_id: str = ""
    """The router gave the request this id."""
    journal: Journal | None = None
    """A call has this if the router may continue its answer on another replica."""
    engine_ids: list[str] = field(default_factory=list)
    """vLLM's app gave its prompts these."""
    prompt: int = 0
    cached: int = 0
    generated: int = 0
    spans: Spans = field(default_factory=Spans)
    so_far: Usage | None = None
    """An unstreamed answer has no output until its end, so this stands in for its counts once it is prefilled."""
    in_engine: bool = False
    """The engine has been sent the request."""
    started: bool = False
    """The engine has produced its first output."""
    finished: bool = False
    """The engine has produced the last output of an answer that has a journal."""
    aborted: bool = False
    """The engine has dropped the request, as it does when it is told to stop."""
    error: APIError | None = None

    @property
    def usage(self) -> Usage:
        if self.so_far and not self.started:
            return self.so_far
        return Usage(self.prompt, self.cached, self.generated)


METER: ContextVar[Meter] = ContextVar("meter")
