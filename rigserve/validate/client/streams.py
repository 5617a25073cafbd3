"""Time streamed answers. Token counts come from the server's `usage`, since a chunk may hold any number of tokens."""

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
    """A stream delivered text, but no count of its tokens."""


@dataclass
class Trace:
    """A trace records when the tokens of one streamed answer arrived."""

    sent_s: float = field(default_factory=time.monotonic)
    times_s: list[float] = field(default_factory=list)
    """These are the arrival times of the chunks that held tokens."""
    counts: list[float] = field(default_factory=list)
    """These are the total tokens at each of those times. Without running usage, `finish` estimates them."""
    running_usage: bool = True
    """Whether the server reports usage with every chunk, and not only at the end."""
    usage: CompletionUsage = field(default_factory=CompletionUsage)
    finish_reason: str | None = None

    @property
    def ttft_s(self) -> float:
        return self.times_s[0] - self.sent_s

    @property
    def decoded(self) -> tuple[float, float]:
        """Return the tokens that came after the first chunk, and the seconds that they took."""
        return self.counts[-1] - self.counts[0], self.times_s[-1] - self.times_s[0]

    @property
    def buffered(self) -> bool:
        """Whether the answer came in one chunk or burst, as from a proxy that buffers, so that it cannot be timed."""
        seconds = self.decoded[1]
        return seconds <= min(_BURST_GAP_S * (len(self.times_s) - 1), _BURST_SHARE * self.ttft_s)

    def tokens_at(self, time_s: float) -> float:
        """Return the tokens received by `time_s`, interpolated so that a window's edges do not round to chunks."""
        after = bisect_right(self.times_s, time_s)
        if not 0 < after < len(self.times_s):
            return self.counts[-1] if after else 0
        (t0, t1), (n0, n1) = self.times_s[after - 1 : after + 1], self.counts[after - 1 : after + 1]
        return n0 + (n1 - n0) * (time_s - t0) / (t1 - t0)

    def add_chunk(self, chunk: Completion) -> None:
        choice, before = chunk.choice, self.usage.completion_tokens or 0
        self.usage = chunk.usage or self.usage
        self.finish_reason = choice.finish_reason or self.finish_reason
        total = chunk.usage and chunk.usage.completion_tokens
        if choice.text_length and not total:  # Some servers write zeros until the last chunk.
            self.running_usage = False
        # A token can have no text, and a first chunk can have a role and no token.
        if choice.text_length or (chunk.choices and self.running_usage and (total or 0) > before):
            self.times_s.append(time.monotonic())
            self.counts.append(total or 0)

    def finish(self) -> None:
        """Check that the stream ended properly. If usage came only at the end, divide it evenly among the chunks."""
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
    """A dialect says how to request a stream from this server, and how fast a trial stream was."""

    path: str
    vllm_fields: bool
    """Whether the server accepts vLLM's `ignore_eos` and `continuous_usage_stats`."""
    running_usage: bool = False
    ttft_s: float = 0
    tok_s: float = 0

    def body(self, prompt: str, max_tokens: int, ignore_eos: bool = True) -> dict[str, Any]:
        text: dict[str, Any] = {"messages": [{"role": "user", "content": prompt}]} if self.path == CHAT else {}
        options = {"include_usage": True} | ({"continuous_usage_stats": True} if self.vllm_fields else {})
        body = (text or {"prompt": prompt}) | {"max_tokens": max_tokens, "temperature": 0, "stream_options": options}
        return body | ({"ignore_eos": True} if self.vllm_fields and ignore_eos else {})


async def read_stream(endpoint: Endpoint, path: str, body: dict[str, Any], trace: Trace, until: Until = None) -> Trace:
    """Send a request, and fill in `trace` as its chunks arrive.

    If the server gives running usage, hang up at the first chunk whose arrival time satisfies `until`.
    """
    async with aclosing(endpoint.events(path, body)) as events:
        async for event in events:
            trace.add_chunk(Completion.of(event))
            if until and trace.times_s and trace.running_usage and until(trace.times_s[-1]):
                return trace
    trace.finish()
    return trace


async def negotiate(endpoint: Endpoint, paths: tuple[str, ...] = (COMPLETIONS, CHAT)) -> Dialect:
    """Find the first dialect in which the server streams with usage. The trial requests also warm the server up."""
    reasons = []
    for dialect in (Dialect(path, vllm_fields) for vllm_fields in (True, False) for path in paths):
        try:
            for _ in range(2):
                trace = await read_stream(endpoint, dialect.path, dialect.body(story(), _PROBE_TOKENS), Trace())
        except NoUsage:
            trace = Trace()
        except RequestError as error:
            if not error.unsupported:
                raise
            reasons.append(f"the server refuses to stream ({error})")
            continue
        if trace.usage.completion_tokens and trace.usage.prompt_tokens:
            tokens, seconds = trace.decoded
            rate = trace.usage.completion_tokens / trace.ttft_s if trace.buffered else tokens / seconds
            return dialect._replace(running_usage=trace.running_usage, ttft_s=trace.ttft_s, tok_s=rate)
        reasons.insert(0, "the server's streams have no usage, so their tokens cannot be counted")
    raise Unsupported(reasons[0])
