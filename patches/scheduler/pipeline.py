"""vLLM's scheduler, told before each step who may run and for how many tokens."""

import time
from collections import deque
from contextlib import ExitStack
from typing import Any

from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.output import GrammarOutput, SchedulerOutput
from vllm.v1.request import Request

from rigserve.patches.pipespec.chunks import is_double, pipespec_runs
from rigserve.patches.pipespec.policy import PipeSpecPolicy
from rigserve.patches.reasoning.rows import with_reasoning
from rigserve.patches.scheduler.acceptance import AcceptanceWatch
from rigserve.patches.scheduler.prefill import PrefillCap, share_out
from rigserve.patches.scheduler.spreading import decodes_in_step
from rigserve.patches.swap import swapped


class PipelineScheduler(AsyncScheduler):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if not self.scheduler_config.async_scheduling or not self.scheduler_config.enable_chunked_prefill:
            raise ValueError(
                "rigserve's scheduler needs async scheduling and chunked prefill; see `--scheduler-cls` in "
                "docs/scheduling.md for vLLM's own"
            )
        self.stages = self.parallel_config.pipeline_parallel_size
        self.cap = PrefillCap(self.stages, self.max_num_scheduled_tokens)
        self.acceptance = AcceptanceWatch()
        self.bets = PipeSpecPolicy() if pipespec_runs(self.vllm_config) else None
        if self.bets:
            self.num_lookahead_tokens += self.num_spec_tokens + 1
        self._shares: dict[Request, int] = {}
        self._capped_in_flight: deque[int] = deque()
        self._spare_free_from = 0

    def should_schedule(self) -> bool:
        """Whole chunks of prompt fill the stages without vLLM's spare step, which is better kept for a newcomer."""
        return bool(super().should_schedule() and (self._has_newcomers() or not self._filled_by_prompts()))

    def _filled_by_prompts(self) -> bool:
        only_prompts = self.running and all(request.is_prefill_chunk for request in self.running)
        return bool(only_prompts and len(self._capped_in_flight) >= self.stages > 1)

    def _has_newcomers(self) -> bool:
        return bool(self.get_request_counts()[1] and len(self.running) < self.max_num_active_reqs)

    def schedule(self, throttle_prefills: bool = False) -> SchedulerOutput:
        decoding = [each for each in self.running if not each.is_prefill_chunk and not self._needs_no_more_steps(each)]
        for request in decoding:
            if len(request.spec_token_ids) > self.num_spec_tokens and not self._may_double(request):
                request.spec_token_ids = request.spec_token_ids[: self.num_spec_tokens]
        taken, held = self._spread(decoding)
        decode_tokens = sum(1 + len(request.spec_token_ids) for request in taken)
        budget = self._budget_prompts(decode_tokens, others_decode=bool(decoding))
        with ExitStack() as stack:
            for request in held:
                stack.enter_context(swapped(request, next_decode_eligible_step=self.current_step + 2))
            stack.enter_context(swapped(self, max_num_scheduled_tokens=budget))
            step = super().schedule(throttle_prefills)
        full = bool(decoding) and step.total_num_scheduled_tokens >= budget
        self._capped_in_flight.append(max(budget - decode_tokens, 0) if full else 0)
        return step

    def _spread(self, decoding: list[Request]) -> tuple[list[Request], list[Request]]:
        """The requests that are due and go now, longest waiting first, and those that wait a step."""
        step = self.current_step + 1
        ordered = sorted(decoding, key=lambda request: request.next_decode_eligible_step)
        due = [request for request in ordered if request.next_decode_eligible_step <= step]
        count = decodes_in_step([request.next_decode_eligible_step for request in decoding], step, self.stages)
        return due[:count], due[count:]

    def _budget_prompts(self, decode_tokens: int, others_decode: bool) -> int:
        """Set each running prompt's share, and return the whole step's budget."""
        room = max(self.max_num_scheduled_tokens - decode_tokens, 0)
        if others_decode:
            room = min(room, self.cap.tokens)
        prompts = [request for request in self.running if request.is_prefill_chunk]
        unread = [request.num_tokens - request.num_computed_tokens for request in prompts]
        self._shares = dict(zip(prompts, share_out(unread, room, self._has_newcomers()), strict=True))
        if self._filled_by_prompts() and self._has_newcomers() and self.current_step >= self._spare_free_from:
            # Beside a whole chunk, a short prompt would cross each stage at that chunk's pace.
            self._shares = dict.fromkeys(prompts, 0)
            self._spare_free_from = self.current_step + self.stages + 1
        return int(min(decode_tokens + room, self.max_num_scheduled_tokens))

    def _reserve_prefill_lookahead(self, request: Request, num_computed_tokens: int, num_new_tokens: int) -> int:
        """vLLM's last word on a request's tokens in a step."""
        allowed = min(num_new_tokens, self._shares.get(request, num_new_tokens))
        return int(super()._reserve_prefill_lookahead(request, num_computed_tokens, allowed))

    def _may_double(self, request: Request) -> bool:
        """Whether the request is alone, and its next step would be scheduled whole with both chunks."""
        end = min(request.num_prompt_tokens + request.max_tokens, self.max_model_len)
        tokens = 2 * (self.num_spec_tokens + 1)
        return bool(
            self.get_request_counts() == (1, 0)
            and request.num_computed_tokens + tokens < end
            and tokens <= self.max_num_scheduled_tokens
            and not request.use_structured_output
            and request.sampling_params.num_logprobs is None
            and request.spec_decode_metrics is None
        )

    def _update_after_schedule(self, scheduler_output: SchedulerOutput) -> None:
        step = scheduler_output
        verifying = step.scheduled_spec_decode_tokens and not step.scheduled_new_reqs and not step.skip_drafts
        if self.bets and verifying and self._may_double(self.running[0]) and self.bets.worth_placing():
            # The last stage now drafts this many, and vLLM gives the request as many places in its next step.
            step.num_spec_tokens_to_schedule = 2 * self.num_spec_tokens + 1
        super()._update_after_schedule(step)

    def update_from_output(self, scheduler_output: SchedulerOutput, model_runner_output: Any) -> Any:
        self.cap.observe(time.monotonic(), self._capped_in_flight.popleft())
        if self.bets and is_double(scheduler_output, self.num_spec_tokens):
            self.bets.settle(stood=len(model_runner_output.sampled_token_ids[0]) > self.num_spec_tokens + 1)
        return super().update_from_output(scheduler_output, model_runner_output)

    def make_spec_decoding_stats(
        self, spec_decoding_stats: Any, num_draft_tokens: int, num_accepted_tokens: int, num_verified_tokens: int
    ) -> Any:
        """Each chunk counts as a step of its own, so acceptance by position means the same with PipeSpec or without."""
        drafts = self.num_spec_tokens
        chunks = [num_accepted_tokens] if num_accepted_tokens <= drafts else [drafts, num_accepted_tokens - drafts - 1]
        for accepted in chunks:
            if num_verified_tokens:
                self.acceptance.observe(accepted)
            spec_decoding_stats = super().make_spec_decoding_stats(
                spec_decoding_stats, num_draft_tokens, accepted, num_verified_tokens
            )
        return spec_decoding_stats

    def get_grammar_bitmask(self, scheduler_output: SchedulerOutput) -> GrammarOutput | None:
        grammar = super().get_grammar_bitmask(scheduler_output)
        return grammar and with_reasoning(self, scheduler_output, grammar)
