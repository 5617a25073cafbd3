"""Define the settings and the shared state that every section receives."""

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
from rigserve.validate.client.prompts import filler, uncached
from rigserve.validate.client.streams import Dialect, Trace, negotiate, read_stream
from rigserve.validate.folder import RunFolder
from rigserve.validate.results import Provenance
from rigserve.validate.sections.reference import Reference
from rigserve.validate.sections.tasks import Task

Result = TypeVar("Result")


@dataclass(frozen=True)
class Settings:
    """These are the options of `rigserve validate run`, parsed and with their files read."""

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
    """A job holds the server under test, the run's settings, and what has been learned about the server so far."""

    endpoint: Endpoint
    settings: Settings
    log: Callable[[str], None]
    provenance: Provenance = field(default_factory=Provenance)
    pipeline: Pipeline | None = None
    """This is the cost model of the server's pipeline, or None if its speed cannot be predicted."""
    _dialects: dict[bool, Dialect] = field(default_factory=dict)
    _sentence_tokens: float = 0

    async def dialect(self, chat: bool = False) -> Dialect:
        if chat not in self._dialects:
            self._dialects[chat] = await negotiate(self.endpoint, (CHAT,) if chat else (COMPLETIONS, CHAT))
        return self._dialects[chat]

    async def sentences_for(self, tokens: int) -> int:
        """Return how many filler sentences make `tokens` tokens, going by the server's own count of a trial prompt."""
        if not self._sentence_tokens:
            dialect, count = await self.dialect(), min(60, (self.endpoint.context or 8192) // 100)
            texts = (uncached(" ".join(filler(each, random.Random(0)))) for each in (0, count))
            traces = [await read_stream(self.endpoint, dialect.path, dialect.body(text, 1), Trace()) for text in texts]
            empty, full = (trace.usage.prompt_tokens or 0 for trace in traces)
            self._sentence_tokens = max(1, (full - empty) / max(1, count))
        return max(1, round(tokens / self._sentence_tokens))

    def predict(self, measurement: Measurement) -> float | None:
        return round(measurement.predict(self.pipeline), 1) if self.pipeline else None


def standard_error(values: Sequence[float]) -> float:
    return statistics.stdev(values) / math.sqrt(len(values)) if len(values) > 1 else 0


async def gather_limited(limit: int, work: Iterable[Callable[[], Awaitable[Result]]]) -> list[Result]:
    """Run `work` with at most `limit` items under way at once, and return the results in the order given."""
    slots = asyncio.Semaphore(limit)

    async def run(one: Callable[[], Awaitable[Result]]) -> Result:
        async with slots:
            return await one()

    return await asyncio.gather(*map(run, work))
