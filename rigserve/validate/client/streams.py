"""Timed streams. Tokens are counted from the server's usage, since a chunk may hold any number."""

import time
from bisect import bisect_right
from collections.abc import Callable
from contextlib import aclosing
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from rigserve.validate.client.endpoint import CHAT, COMPLETIONS, Endpoint, RequestError
from rigserve.validate.client.prompts import story
from rigserve.validate.client.replies import Completion, CompletionUsage

_PROBE_TOKENS = 24
_BURST_GAP_S, _BURST_SHARE = 0.001, 0.1
Until = Callable[[float], bool] | None


class Unsupported(Exception):
    """The server cannot support a section. The message says why."""


class NoUsage(RequestError):
    """A stream had text, and no count of its tokens."""


@dataclass
class Trace:
    sent_s: float = field(default_factory=time.monotonic)
    times_s: list[float] = field(default_factory=list)
    """When each chunk that held tokens came."""
    counts: list[float] = field(default_factory=list)
    """The tokens up to each. Without running usage, they are shares of the final count."""
    running_usage: bool = True
    usage: CompletionUsage = field(default_factory=CompletionUsage)
    finish_reason: str | None = None

    @property
    def ttft_s(self) -> float:
        return self.times_s[0] - self.sent_s

    @property
    def decoded(self) -> tuple[float, float]:
        """Tokens and seconds after the first chunk."""
        return self.counts[-1] - self.counts[0], self.times_s[-1] - self.times_s[0]

    @property
    def at_once(self) -> bool:
        """The answer came in one chunk or one burst, as from a proxy that buffers, so its times say nothing."""
        seconds = self.decoded[1]
        return seconds <= min(_BURST_GAP_S * (len(self.times_s) - 1), _BURST_SHARE * self.ttft_s)

    def tokens_at(self, time_s: float) -> float:
        """Interpolated, so that a window's edges do not round to chunks."""
        after = bisect_right(self.times_s, time_s)
        if not 0 < after < len(self.times_s):
            return self.counts[-1] if after else 0
        (t0, t1), (n0, n1) = self.times_s[after - 1 : after + 1], self.counts[after - 1 : after + 1]
        return n0 + (n1 - n0) * (time_s - t0) / (t1 - t0)

    def note(self, chunk: Completion) -> None:
        choice, before = chunk.choice, self.usage.completion_tokens or 0
        self.usage = chunk.usage or self.usage
        self.finish_reason = choice.finish_reason or self.finish_reason
        total = chunk.usage and chunk.usage.completion_tokens
        if choice.size and not total:  # Some servers write zeros until the last chunk.
            self.running_usage = False
        # A token can have no text, and a first chunk can have a role and no token.
        if choice.size or (chunk.choices and self.running_usage and (total or 0) > before):
            self.times_s.append(time.monotonic())
            self.counts.append(total or 0)

    def end(self) -> None:
        final_usage = not self.running_usage and self.usage.completion_tokens
        if not (self.finish_reason or final_usage):
            raise RequestError("the stream was cut short")
        if self.finish_reason in ("abort", "error"):
            raise RequestError(f"the server ended the stream with {self.finish_reason!r}")
        if not (self.running_usage or final_usage):
            raise NoUsage("the stream had no usage")
        if not self.times_s:
            self.times_s, self.counts = [time.monotonic()], [self.usage.completion_tokens or 0]
        elif not self.running_usage:
            total, chunks = self.usage.completion_tokens or 0, len(self.times_s)
            self.counts = [total * (index + 1) / chunks for index in range(chunks)]


class Dialect(NamedTuple):
    """How this server is asked for a stream, and how fast one is."""

    path: str
    extras: bool
    """Whether it takes vLLM's `ignore_eos` and `continuous_usage_stats`."""
    running_usage: bool = False
    ttft_s: float = 0
    tok_s: float = 0

    def body(self, prompt: str, max_tokens: int, endless: bool = True) -> dict[str, Any]:
        text: dict[str, Any] = {"messages": [{"role": "user", "content": prompt}]} if self.path == CHAT else {}
        options = {"include_usage": True} | ({"continuous_usage_stats": True} if self.extras else {})
        body = (text or {"prompt": prompt}) | {"max_tokens": max_tokens, "temperature": 0, "stream_options": options}
        return body | ({"ignore_eos": True} if self.extras and endless else {})


async def follow(endpoint: Endpoint, path: str, body: dict[str, Any], trace: Trace, until: Until = None) -> Trace:
    """Fills in `trace` as chunks come. With running usage, it hangs up at the first chunk whose time passes `until`."""
    async with aclosing(endpoint.events(path, body)) as events:
        async for event in events:
            trace.note(Completion.of(event))
            if until and trace.times_s and trace.running_usage and until(trace.times_s[-1]):
                return trace
    trace.end()
    return trace


async def negotiate(endpoint: Endpoint, paths: tuple[str, ...] = (COMPLETIONS, CHAT)) -> Dialect:
    """It also warms the server up."""
    refusals = []
    for dialect in (Dialect(path, extras) for extras in (True, False) for path in paths):
        try:
            for _ in range(2):
                trace = await follow(endpoint, dialect.path, dialect.body(story(), _PROBE_TOKENS), Trace())
        except NoUsage:
            trace = Trace()
        except RequestError as error:
            if not error.unsupported:
                raise
            refusals.append(f"the server refuses to stream ({error})")
            continue
        if trace.usage.completion_tokens and trace.usage.prompt_tokens:
            tokens, seconds = trace.decoded
            rate = trace.usage.completion_tokens / trace.ttft_s if trace.at_once else tokens / seconds
            return dialect._replace(running_usage=trace.running_usage, ttft_s=trace.ttft_s, tok_s=rate)
        refusals.insert(0, "the server's streams have no usage, and chunks are not tokens")
    raise Unsupported(refusals[0])
