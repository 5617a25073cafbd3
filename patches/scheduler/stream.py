"""This module plans one request's chunks under deep PipeSpec: their source, their width and their tokens."""

from collections import deque
from collections.abc import Mapping
from itertools import islice

from vllm.v1.request import Request

from rigserve.patches.context.drafter import ContextDrafter, Match
from rigserve.patches.context.widths import copy_rates, mtp_rate
from rigserve.patches.pipespec.messages import Chunk

LEAST_CHANCE = 0.15
"""A speculative chunk is sent only if it is at least this likely to be valid."""
LINGER_TOKENS = 16
"""A request stays on chunks for this many tokens after a copy, so that it can resume the copy without delay."""
NARROW_TOKENS = 6
"""MTP drafts a first chunk that would be no wider than this, as it also knows what the model may write instead."""
_MTP_PRIOR, _MTP_MEMORY = 0.75, 32

Times = Mapping[int, float]


class Stream:
    """Holds a decoding request's context drafter and its chunks in flight."""

    def __init__(self, request: Request, drafts: int, max_model_len: int) -> None:
        self.request, self._drafts, self._max_model_len = request, drafts, max_model_len
        self._end = min(request.num_prompt_tokens + request.max_tokens, max_model_len)
        self.context = ContextDrafter(request.prompt_token_ids, self._end)
        self.on_chunks = False
        """While this is true, the earlier stages lack the request's latest tokens, so it can take no ordinary step."""
        self.in_flight: deque[Chunk] = deque()
        self.mtp_drafts: list[int] = []
        self.copies = False
        """This says whether context drafts should now beat MTP."""
        self._followed: Match | None = None
        self._verified_start = 0
        self._verified_snapshot: int | None = None
        """If invalid chunks followed the last verified one, this snapshot holds that one's recurrent states."""
        self._mtp_acceptance = _MTP_PRIOR

    @property
    def wants_chunks(self) -> bool:
        """Return whether chunks suit the request now. With a grammar they always do, as no mask waits for a rank."""
        lingers = self.context.copied_to and self.request.num_tokens < self.context.copied_to + LINGER_TOKENS
        return bool(self.copies or lingers or self.request.use_structured_output)

    @property
    def unverified(self) -> list[int]:
        """Return the tokens that the chunks in flight assume after the request's last one."""
        return [token for chunk in self.in_flight for token in chunk.expected if token is not None]

    @property
    def snapshots(self) -> set[int | None]:
        """Return the snapshots that a miss in one of the chunks in flight would need."""
        return {chunk.snapshot for chunk in islice(self.in_flight, 1, None)}

    def observe_mtp(self, first_accepted: bool) -> None:
        self._mtp_acceptance += (first_accepted - self._mtp_acceptance) / _MTP_MEMORY

    def catch_up(self, times: Times, depth: float) -> None:
        """Take in the request's new tokens, and choose the next source.

        The choice must not depend on MTP's sampled draft tokens, or their logits would no longer describe them.
        """
        if tokens := self.request.all_token_ids[self.context.index.length :]:
            self.context.extend(tokens)
            match = self.context.match
            best = max(copy_rates(self.context.survival(match), times, depth).values()) if match else 0
            self.copies = best > mtp_rate(self._mtp_acceptance, self._drafts, times)

    def first_chunk(self, times: Times, depth: float, resumes_broadcast: bool) -> Chunk:
        """Return a chunk that starts at the request's last token. Nothing of the request may be in flight."""
        match, last = self.context.match, self.request.all_token_ids[-1]
        width = self._width(match, 0, times, depth) if match and not resumes_broadcast else self._drafts + 1
        # With no match and no MTP drafts, any tokens will do: they only give the step its usual shape.
        copied = self.context.draft(match, 0, width) if match else [last] * width
        by_mtp = self._prefers_mtp(width)
        drafts = self.mtp_drafts if by_mtp else copied[:-1]
        # Context drafts may follow MTP's where the two agree. That changes nothing in how MTP's are verified.
        continues = match and not resumes_broadcast and drafts == copied[: len(drafts)]
        chunk = Chunk(
            self.request.request_id,
            start=self.request.num_tokens - 1,
            tokens=[last, *drafts],
            source="mtp" if by_mtp else "context",
            next_token=copied[len(drafts)] if continues else None,
            resumes_broadcast=resumes_broadcast,
        )
        if self.on_chunks:
            chunk = chunk._replace(kept=chunk.start - self._verified_start, snapshot=self._verified_snapshot)
        return self._fitted(chunk)

    def speculative_chunk(self, times: Times, depth: float) -> Chunk | None:
        """Return the chunk that continues those in flight, or None if there is none worth sending."""
        if not self.in_flight or self.in_flight[-1].next_token is None or not (match := self._followed):
            return None
        ahead = len(self.unverified)
        if self.context.survival(match)[:ahead][-1] < LEAST_CHANCE:
            return None
        *tokens, next_token = self.context.draft(match, ahead - 1, self._width(match, ahead, times, depth) + 1)
        start = self.request.num_tokens - 1 + ahead
        chunk = Chunk(self.request.request_id, start, tokens, "context", next_token, speculative=True)
        return self._fitted(chunk._replace(kept=len(self.in_flight[-1].tokens)))

    def record(self, chunk: Chunk) -> None:
        """Record that the chunk has been scheduled."""
        self.on_chunks, self.mtp_drafts = not chunk.resumes_broadcast, []
        if not chunk.speculative:
            self._followed = self.context.match
        if self.on_chunks:
            self.in_flight.append(chunk)

    def end_chunk(self, mtp_drafts: list[int]) -> None:
        """Record that the oldest chunk in flight was verified. It comes with MTP's draft tokens only if it missed."""
        self._verified_start, self.mtp_drafts = self.in_flight.popleft().start, mtp_drafts
        self._verified_snapshot = self.in_flight[0].snapshot if mtp_drafts and self.in_flight else None

    def reset(self) -> None:
        """Forget the chunks, because the ranks will drop the request and prefill it again."""
        self.on_chunks, self.mtp_drafts = False, []
        self.in_flight.clear()

    def _prefers_mtp(self, width: int) -> bool:
        return bool(self.mtp_drafts) and (not self.copies or width <= NARROW_TOKENS)

    def _width(self, match: Match, skip: int, times: Times, depth: float) -> int:
        rates = copy_rates(self.context.survival(match, skip), times, depth)
        return max(rates, key=rates.__getitem__)

    def _fitted(self, chunk: Chunk) -> Chunk:
        """Cut a chunk to the context, and let none follow it if the answer must end with it."""
        tokens = chunk.tokens[: self._max_model_len - chunk.start - 1]
        ends = chunk.start + len(chunk.tokens) + 1 >= self._end
        return chunk._replace(tokens=tokens, next_token=None) if ends else chunk
