"""This module extends our scheduler with deep PipeSpec, which keeps a chunk of context drafts on every stage.

vLLM books each chunk as an ordinary step with draft tokens. docs/scheduling.md, under "Context drafts", explains when
requests move to chunks and back, and how a miss is rolled back.
"""

from collections.abc import Mapping
from typing import Any

from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.output import GrammarOutput, SchedulerOutput
from vllm.v1.request import Request

from rigserve.patches.context.widths import ChunkTimes, chunk_widths
from rigserve.patches.pipespec.messages import Chunk, ChunkOutput, ChunkStep
from rigserve.patches.reasoning.rows import with_reasoning
from rigserve.patches.scheduler.chunk_masks import can_mask_ahead, chunk_masks
from rigserve.patches.scheduler.pipeline import PipelineScheduler
from rigserve.patches.scheduler.stream import Stream
from rigserve.patches.swap import swapped

MOST_STREAMS = 3
"""With more requests than this, ordinary steps keep the stages busy enough."""


class DeepScheduler(PipelineScheduler):
    """Moves a few decoding requests from ordinary steps to chunks while they copy text, and back again."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.times = ChunkTimes(
            chunk_widths(self.num_spec_tokens, self.max_num_scheduled_tokens, self.has_mamba_layers)
        )
        self._streams: dict[str, Stream] = {}
        self._chunk: Chunk | None = None
        """vLLM is now scheduling this chunk, or taking in its result."""
        self._held: set[str] = set()
        """These requests get no tokens in the step that vLLM is now building."""

    def should_schedule(self) -> bool:
        """Send no empty step while every request waits for a chunk's result, since it would take a chunk's place."""
        if not super().should_schedule():
            return False
        held = self._held_streams()
        return not held or len(held) < len(self.running) or self._can_admit() or self._next_chunk(held) is not None

    def schedule(self, throttle_prefills: bool = False) -> SchedulerOutput:
        """Schedule a chunk if one is due, and otherwise an ordinary step for the requests that are not on chunks."""
        held = self._held_streams()
        if chunk := self._next_chunk(held):
            return self._schedule_chunk(chunk)
        with swapped(self, _held={stream.request.request_id for stream in held}):
            return super().schedule(throttle_prefills)

    def _has_idle_stages(self) -> bool:
        """Return whether only a few requests run, all of them decode, and no other is about to join them."""
        few = self.pipespec and len(self.running) <= min(MOST_STREAMS, self.stages) and not self._can_admit()
        return bool(few and all(not each.is_prefill_chunk and _suits_chunks(each) for each in self.running))

    def _running_streams(self) -> list[Stream]:
        return [self._streams[each.request_id] for each in self.running if each.request_id in self._streams]

    def _chunks_pay(self) -> bool:
        """Return whether all running requests should be on chunks.

        They move together, because the empty steps between one request's ordinary steps would hold up another's chunks.
        """
        streams = self._running_streams()
        few = len(streams) == len(self.running) and self._has_idle_stages()
        stay = (self._states_stay(each, each.num_tokens + self.num_spec_tokens) for each in self.running)
        return few and any(stream.wants_chunks for stream in streams) and all(stay)

    def _held_streams(self) -> list[Stream]:
        """Return the streams that may take no ordinary step: they are on chunks, or about to be."""
        streams = self._running_streams()
        return streams if self._chunks_pay() else [stream for stream in streams if stream.on_chunks]

    def _next_chunk(self, held: list[Stream]) -> Chunk | None:
        """Return a first chunk for a stream with nothing in flight, or else a speculative one for an idle stage."""
        if not held:
            return None
        pays, depth = self._chunks_pay(), self._depth()
        for stream in held:
            # Results that came while another request was prefilled or waiting have not reached the drafter yet.
            stream.catch_up(self._times_for(stream), depth)
            if not stream.request.num_output_placeholders:
                return stream.first_chunk(self._times_for(stream), depth, resumes_broadcast=not pays)
        if not pays or sum(max(len(stream.in_flight), 1) for stream in held) >= self.stages:
            return None
        for stream in sorted(held, key=lambda stream: len(stream.in_flight)):
            chunk = stream.speculative_chunk(self._times_for(stream), depth)
            if chunk and self._states_stay(stream.request, chunk.start + len(chunk.tokens)):
                # Some stage is idle, so fewer than `stages - 1` snapshots are in use.
                free = set(range(self.stages - 1)).difference(*(each.snapshots for each in held))
                return chunk._replace(snapshot=min(free))
        return None

    def _depth(self) -> float:
        """Return each running request's share of the stages."""
        return max(float(self.stages / len(self.running)), 1)

    def _times_for(self, stream: Stream) -> Mapping[int, float]:
        """Return the widths that the stream may use, with their times."""
        # Chunk boundaries decide which random numbers are used, so a seed repeats an answer only without timings.
        times = self.times.measured if stream.request.sampling_params.seed is None else self.times.assumed
        if all(other.copies for other in self._running_streams() if other is not stream):
            return times
        # A neighbour's step waits behind a wide chunk at every stage, and it has no wide chunks to make up for that.
        return {width: times[width] for width in sorted(times)[:2]}

    def _schedule_chunk(self, chunk: Chunk) -> SchedulerOutput:
        """Have vLLM build a step of this chunk alone. If the KV cache is full, the step is whatever vLLM made of it."""
        request, others = self.requests[chunk.req_id], {each.request_id for each in self.running} - {chunk.req_id}
        placeholders, request.spec_token_ids = request.spec_token_ids, chunk.tokens[1:]
        limits = {"max_num_scheduled_tokens": len(chunk.tokens), "pp_microbatch_cap": None}
        with swapped(self, _chunk=chunk, _held=others, **limits), swapped(request, next_decode_eligible_step=0):
            step = AsyncScheduler.schedule(self)
        self._capped_in_flight.append(0)
        if chunk.req_id not in step.num_scheduled_tokens:
            request.spec_token_ids = placeholders if request in self.running else []
            return step
        self._streams[chunk.req_id].record(chunk)
        assert step.num_scheduled_tokens == {chunk.req_id: len(chunk.tokens)}, "a chunk is whole, and alone in its step"
        request.next_decode_eligible_step = self.current_step + self.stages if chunk.resumes_broadcast else 0
        # The scheduler knows the chunk's tokens, so its masks wait for no result and no rank.
        step.pending_structured_output_tokens = step.has_structured_output_spec_decode = False
        return ChunkStep(**vars(step), chunk=chunk)

    def _spread(self, decoding: list[Request]) -> tuple[list[Request], list[Request]]:
        return super()._spread([request for request in decoding if request.request_id not in self._held])

    def _reserve_prefill_lookahead(self, request: Request, num_computed_tokens: int, num_new_tokens: int) -> int:
        if request.request_id in self._held:
            return 0
        if self._chunk and request.request_id == self._chunk.req_id:
            return num_new_tokens
        return super()._reserve_prefill_lookahead(request, num_computed_tokens, num_new_tokens)

    def _may_double(self, request: Request) -> bool:
        return (not self._chunk or self._chunk.resumes_broadcast) and super()._may_double(request)

    def get_grammar_bitmask(self, scheduler_output: SchedulerOutput) -> GrammarOutput | None:
        if not isinstance(scheduler_output, ChunkStep) or not scheduler_output.has_structured_output_requests:
            return super().get_grammar_bitmask(scheduler_output)
        self._budget_grammars()
        chunk = scheduler_output.chunk
        request, drafts = self.requests[chunk.req_id], chunk.tokens[1:]
        assumed = self._streams[chunk.req_id].unverified[: chunk.start + 1 - request.num_tokens]
        masks = chunk_masks(self.structured_output_manager, request, assumed, drafts)
        return with_reasoning(self, {chunk.req_id: assumed + drafts}, masks, skipped_rows=len(assumed))

    def update_from_output(self, scheduler_output: SchedulerOutput, model_runner_output: Any) -> Any:
        """Let vLLM take in the step's tokens, then roll back what a miss has made invalid, and look for matches."""
        chunk = scheduler_output.chunk if isinstance(scheduler_output, ChunkStep) else None
        with swapped(self, _chunk=chunk):
            outputs = super().update_from_output(scheduler_output, model_runner_output)
        if chunk and isinstance(model_runner_output, ChunkOutput):
            self._end_chunk(chunk, model_runner_output)
        if self._has_idle_stages():
            verified_mtp = () if chunk and chunk.source == "context" else scheduler_output.scheduled_spec_decode_tokens
            for name, tokens in zip(model_runner_output.req_ids, model_runner_output.sampled_token_ids, strict=False):
                if tokens and name in verified_mtp and name in self._streams:
                    self._streams[name].observe_mtp(first_accepted=len(tokens) > 1)
            self._catch_up()
        return outputs

    def _end_chunk(self, chunk: Chunk, output: ChunkOutput) -> None:
        for width, seconds in output.timings:
            self.times.observe(width, seconds)
        stream = self._streams.get(chunk.req_id)
        if not stream or not stream.in_flight or stream.in_flight[0] is not chunk:
            return  # The request has ended or was preempted.
        stream.end_chunk(output.mtp_drafts)
        if output.mtp_drafts and stream.in_flight:
            # vLLM drops the results of stale tokens as they return. Their pages stay with the request.
            request = stream.request
            request.num_computed_tokens -= request.num_in_flight_tokens
            request.num_stale_output_tokens, request.drop_stale_output = request.num_in_flight_tokens, True
            request.num_output_placeholders = request.num_output_placeholder_steps = 0
            stream.in_flight.clear()

    def _catch_up(self) -> None:
        """Bring each request's drafter up to date. Indexing starts after the first token, so as not to delay that."""
        for request in self.running:
            if request.num_output_tokens > 1:
                if request.request_id not in self._streams:
                    self._streams[request.request_id] = Stream(request, self.num_spec_tokens, self.max_model_len)
                stream = self._streams[request.request_id]
                stream.catch_up(self._times_for(stream), self._depth())

    def make_spec_decoding_stats(self, spec_decoding_stats: Any, *args: Any, **kwargs: Any) -> Any:
        """Leave context drafts out, so that vLLM's metrics and the warning of low acceptance describe MTP alone."""
        if self._chunk and self._chunk.source == "context":
            return spec_decoding_stats
        return super().make_spec_decoding_stats(spec_decoding_stats, *args, **kwargs)

    def _preempt_request(self, request: Request, *args: Any, **kwargs: Any) -> None:
        super()._preempt_request(request, *args, **kwargs)
        if stream := self._streams.get(request.request_id):
            stream.reset()

    def _free_request(self, request: Request, *args: Any, **kwargs: Any) -> Any:
        self._streams.pop(request.request_id, None)
        return super()._free_request(request, *args, **kwargs)


def _suits_chunks(request: Request) -> bool:
    """Return whether the request is plain text generation, with nothing that assumes MTP's number of draft tokens."""
    plain = request.prompt_token_ids and not request.resumable and request.spec_decode_metrics is None
    return bool(plain and can_mask_ahead(request))
