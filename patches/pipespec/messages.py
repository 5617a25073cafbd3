"""This module holds what the scheduler and the ranks tell each other under deep PipeSpec."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.outputs import ModelRunnerOutput


class Chunk(NamedTuple):
    """Describes a decode step of one request whose input tokens the scheduler spells out."""

    req_id: str
    start: int
    """This is the position of the first token."""
    tokens: list[int]
    """The first is the request's last token, or the previous chunk's `next_token`. The rest are draft tokens."""
    source: Literal["context", "mtp"]
    next_token: int | None = None
    """A further chunk may begin with this token. That one is valid only if this chunk yields `expected`."""
    speculative: bool = False
    """If true, the previous chunk was still unverified when this one was scheduled."""
    resumes_broadcast: bool = False
    """If true, the last stage broadcasts this chunk's result, so that ordinary steps can follow it."""
    kept: int = 0
    """The chunk follows this many tokens of an earlier chunk. It is 0 if the chunk follows an ordinary step."""
    snapshot: int | None = None
    """A speculative chunk saves the earlier one's recurrent states in this snapshot. Any other finds them there."""

    @property
    def expected(self) -> list[int | None]:
        return [*self.tokens[1:], self.next_token]


@dataclass(kw_only=True)
class ChunkStep(SchedulerOutput):
    chunk: Chunk


@dataclass(kw_only=True)
class ChunkOutput(ModelRunnerOutput):
    mtp_drafts: list[int]
    """These follow the sampled tokens. There are none if the chunk yielded what was expected."""
    timings: list[tuple[int, float]]
    """This gives the width of some recent chunks, and the seconds that each took the last stage."""
