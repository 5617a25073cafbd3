"""What every section is given."""

import asyncio
import math
import random
import statistics
from collections.abc import Awaitable, Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

from rigserve.placement.cost.calibration import Measurement
from rigserve.placement.cost.pipeline import Pipeline
from rigserve.validate.client.endpoint import CHAT, COMPLETIONS, Endpoint
from rigserve.validate.client.prompts import cold, filler
from rigserve.validate.client.streams import Dialect, Trace, follow, negotiate
from rigserve.validate.folder import RunFolder
from rigserve.validate.results import Provenance
from rigserve.validate.sections.reference import Reference
from rigserve.validate.sections.tasks import Task

Result = TypeVar("Result")


@dataclass(frozen=True)
class Settings:
    sections: tuple[str, ...]
    concurrency: tuple[int, ...]
    seconds: float
    contexts: tuple[int, ...]
    repeats: int
    max_tokens: int
    tasks: Sequence[Task]
    reference: Reference | None
    baseline: RunFolder | None
    published: str | None
    local_cards: bool


@dataclass
class Job:
    endpoint: Endpoint
    settings: Settings
    say: Callable[[str], None]
    provenance: Provenance = field(default_factory=Provenance)
    pipeline: Pipeline | None = None
    """The server's, where it can be predicted."""
    _dialects: dict[bool, Dialect] = field(default_factory=dict)
    _sentence_tokens: float = 0

    async def dialect(self, chat: bool = False) -> Dialect:
        if chat not in self._dialects:
            self._dialects[chat] = await negotiate(self.endpoint, (CHAT,) if chat else (COMPLETIONS, CHAT))
        return self._dialects[chat]

    async def sentences_for(self, tokens: int) -> int:
        """How much filler makes that many tokens. The tokenizer is known only through the server's counts."""
        if not self._sentence_tokens:
            dialect, count = await self.dialect(), min(60, (self.endpoint.context or 8192) // 100)
            texts = (cold(" ".join(filler(each, random.Random(0)))) for each in (0, count))
            traces = [await follow(self.endpoint, dialect.path, dialect.body(text, 1), Trace()) for text in texts]
            empty, full = (trace.usage.prompt_tokens or 0 for trace in traces)
            self._sentence_tokens = max(1, (full - empty) / max(1, count))
        return max(1, round(tokens / self._sentence_tokens))

    def predict(self, measurement: Measurement) -> float | None:
        return round(measurement.predict(self.pipeline), 1) if self.pipeline else None


def standard_error(values: Sequence[float]) -> float:
    return statistics.stdev(values) / math.sqrt(len(values)) if len(values) > 1 else 0


async def at_most(count: int, work: Iterable[Callable[[], Awaitable[Result]]]) -> list[Result]:
    """In the order given, with `count` under way at once."""
    slots = asyncio.Semaphore(count)

    async def run(one: Callable[[], Awaitable[Result]]) -> Result:
        async with slots:
            return await one()

    return await asyncio.gather(*map(run, work))
