"""Counts the KV cache that a replica's requests share, and never counts more than vLLM does share.

vLLM gives a request the blocks that are cached when it starts, and of several copies always the same one. The request
computes the rest itself, even if another is computing the same blocks. So a request *borrows* the spans that a running
request had in the cache when it was admitted, and *makes* a copy of the others.
"""

from collections import defaultdict
from dataclasses import dataclass, field
from itertools import count

from rigserve.serve_apps.protocol.link import Usage
from rigserve.serve_apps.protocol.spans import Spans


@dataclass
class _Span:
    made: int = 0
    """This many copies may exist. A copy outlives its maker, since a borrower may hold it."""
    makers: int = 0
    borrowers: int = 0
    keepers: int = 0
    """These requests are known to hold a computed copy. There has been one without a break since `kept_since`."""
    kept_since: int = 0

    @property
    def copies(self) -> int:
        return min(self.made, self.makers + bool(self.borrowers))

    @property
    def saved(self) -> int:
        return self.makers + self.borrowers - self.copies


@dataclass
class Hold:
    """Records the spans of one running request. It borrows the first `borrowed`."""

    admitted: int
    spans: Spans = field(default_factory=Spans)
    borrowed: int = 0
    prefilled: bool = False


class SharedCache:
    def __init__(self) -> None:
        self.saved_tokens = 0
        """The running requests' prompts take this much less than their sum."""
        self._spans: dict[bytes, _Span] = defaultdict(_Span)
        self._events = count(1)

    def saving_for(self, spans: Spans) -> int:
        """Return how many of a prompt's tokens would take no further room if it started now."""
        borrowed = (self._spans[digest] for digest in spans.digests[: self._borrowable(spans, next(self._events))])
        return spans.tokens * sum(span.copies == min(span.made, span.makers + 1) for span in borrowed)

    def hold(self, spans: Spans) -> Hold:
        """Record a request that starts now. Its spans are empty if no replica has counted its tokens yet."""
        hold = Hold(next(self._events))
        self.update(hold, Usage(spans=spans))
        return hold

    def update(self, hold: Hold, usage: Usage) -> bool:
        """Take in a request's spans or its first token, and return whether either was new."""
        spans, prefilled = usage.spans, bool(usage.generated)
        if (spans, prefilled) == (hold.spans, hold.prefilled):
            return False
        borrowed, made_from = hold.borrowed, hold.borrowed
        if spans != hold.spans:
            self.release(hold)
            hold.spans, hold.borrowed, hold.prefilled = Spans(), 0, False
            borrowed, made_from = self._borrowable(spans, hold.admitted), len(spans.digests)
        if prefilled and borrowed:  # The engine now says how much it really found in the cache.
            borrowed = min(borrowed, usage.cached // spans.tokens)
        before = Hold(**vars(hold))
        hold.spans, hold.borrowed, hold.prefilled = spans, borrowed, prefilled
        self._count(hold, 1, made=range(borrowed, made_from))
        self.release(before)
        return True

    def release(self, hold: Hold) -> None:
        self._count(hold, -1)

    def _borrowable(self, spans: Spans, admitted: int) -> int:
        """Return how many leading spans were cached by then, less one: with a drafter, vLLM redoes the last block."""
        kept = 0
        for digest in spans.digests:
            if not ((span := self._spans.get(digest)) and span.keepers and span.kept_since < admitted):
                break
            kept += 1
        return max(kept - 1, 0)

    def _count(self, hold: Hold, step: int, made: range = range(0)) -> None:
        """Add a hold to the counts, or take it out if `step` is -1. The spans in `made` each gain a copy."""
        now = next(self._events)
        for index, digest in enumerate(hold.spans.digests):
            span, borrows = self._spans[digest], index < hold.borrowed
            saved = span.saved
            span.made += index in made
            span.borrowers += step * borrows
            span.makers += step * (not borrows)
            if borrows or hold.prefilled:
                span.kept_since = span.kept_since if span.keepers else now
                span.keepers += step
            self.saved_tokens += (span.saved - saved) * hold.spans.tokens
            if not (span.makers or span.borrowers):
                del self._spans[digest]
