"""This module extends vLLM's scheduler so that it keeps every pipeline stage busy.

Before each step it chooses which requests may run and for how many tokens, and vLLM then builds the step. It also
decides when PipeSpec speculates. docs/scheduling.md explains the policies, and walks through PipeSpec's roll-back.
"""

import time
from collections import deque
from contextlib import ExitStack
from typing import Any

from vllm.v1.core.sched.output import GrammarOutput, SchedulerOutput
from vllm.v1.request import Request

from rigserve.patches.pipespec.chunks import is_double, pipespec_enabled
from rigserve.patches.pipespec.policy import PipeSpecPolicy
from rigserve.patches.reasoning.rows import with_reasoning
from rigserve.patches.scheduler.acceptance import AcceptanceMonitor
from rigserve.patches.scheduler.continued import ContinuingScheduler
from rigserve.patches.scheduler.grammar_budget import BudgetedGrammar
from rigserve.patches.scheduler.prefill import PrefillCap, split_budget
from rigserve.patches.scheduler.spreading import decodes_in_step
from rigserve.patches.swap import swapped


class PipelineScheduler(ContinuingScheduler):
    """Adds spreading of decodes, fair prefill and PipeSpec to vLLM's asynchronous scheduler."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if not self.scheduler_config.async_scheduling or not self.scheduler_config.enable_chunked_prefill:
            raise ValueError(
                "rigserve's scheduler needs async scheduling and chunked prefill; see `--scheduler-cls` in "
                "docs/scheduling.md for vLLM's own"
            )
        self.stages = self.parallel_config.pipeline_parallel_size
        self.prefill_cap = PrefillCap(self.stages, self.max_num_scheduled_tokens)
        self.acceptance = AcceptanceMonitor()
        self.pipespec = PipeSpecPolicy() if pipespec_enabled(self.vllm_config) else None
        if self.pipespec:
            self.num_lookahead_tokens += self.num_spec_tokens + 1  # The drafter needs KV cache for chunk B too.
        self._prompt_budgets: dict[Request, int] = {}
        self._capped_in_flight: deque[int] = deque()
        """For each step in flight, this holds its prompt tokens if they reached the prefill cap, or else 0."""
        self._next_spare_step = 0

    def should_schedule(self) -> bool:
        """Keep the spare step for a new request while prefill chunks already fill every stage.

        By default vLLM allows one more step in flight than there are stages. That one is the *spare* step.
        """
        return bool(super().should_schedule() and (self._can_admit() or not self._filled_by_prompts()))

    def _filled_by_prompts(self) -> bool:
        """Return whether every running request is prefilling, and each stage already has a step in flight."""
        only_prompts = self.running and all(request.is_prefill_chunk for request in self.running)
        return bool(only_prompts and len(self._capped_in_flight) >= self.stages > 1)

    def _can_admit(self) -> bool:
        """Return whether a request is waiting and there is a free sequence for it."""
        return bool(self.get_request_counts()[1] and len(self.running) < self.max_num_active_reqs)

    def schedule(self, throttle_prefills: bool = False) -> SchedulerOutput:
        """Build the next step with vLLM's code, after holding back some decodes and limiting the token budget."""
        decoding = [each for each in self.running if not each.is_prefill_chunk and not self._needs_no_more_steps(each)]
        for request in decoding:
            if len(request.spec_token_ids) > self.num_spec_tokens and not self._may_double(request):
                # Chunk B was drafted but can no longer run, so the request takes an ordinary step.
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
        """Split the due requests into those that run now, longest waiting first, and those that wait a step."""
        step = self.current_step + 1
        ordered = sorted(decoding, key=lambda request: request.next_decode_eligible_step)
        due = [request for request in ordered if request.next_decode_eligible_step <= step]
        count = decodes_in_step([request.next_decode_eligible_step for request in decoding], step, self.stages)
        return due[:count], due[count:]

    def _budget_prompts(self, decode_tokens: int, others_decode: bool) -> int:
        """Set each running prompt's token budget, and return the budget of the whole step."""
        room = max(self.max_num_scheduled_tokens - decode_tokens, 0)
        if others_decode:
            room = min(room, self.prefill_cap.tokens)
        prompts = [request for request in self.running if request.is_prefill_chunk]
        remaining = [request.num_tokens - request.num_computed_tokens for request in prompts]
        self._prompt_budgets = dict(zip(prompts, split_budget(remaining, room, self._can_admit()), strict=True))
        if self._filled_by_prompts() and self._can_admit() and self.current_step >= self._next_spare_step:
            # The new request gets the spare step to itself. Batched with a full chunk, it would move at that pace.
            self._prompt_budgets = dict.fromkeys(prompts, 0)
            self._next_spare_step = self.current_step + self.stages + 1
        return int(min(decode_tokens + room, self.max_num_scheduled_tokens))

    def _reserve_prefill_lookahead(self, request: Request, num_computed_tokens: int, num_new_tokens: int) -> int:
        """Apply a prompt's budget. vLLM calls this last when it decides a request's tokens in a step."""
        allowed = min(num_new_tokens, self._prompt_budgets.get(request, num_new_tokens))
        return int(super()._reserve_prefill_lookahead(request, num_computed_tokens, allowed))

    def _mamba_block_aligned_split(self, request: Request, num_new_tokens: int, *computed: int) -> int:
        """Undo the placeholder drafts with which vLLM pads a prompt of one token, to match the decodes beside it.

        Such a request runs as a prefill, so the placeholders would stay in its recurrent state.
        """
        unpadded = 1 if request.num_tokens == 1 else num_new_tokens
        return int(super()._mamba_block_aligned_split(request, unpadded, *computed))

    def _may_double(self, request: Request) -> bool:
        """Return whether the request is alone and suits PipeSpec, and both chunks would fit whole in its next step."""
        end = min(request.num_prompt_tokens + request.max_tokens, self.max_model_len)
        tokens = 2 * (self.num_spec_tokens + 1)
        return bool(
            self.get_request_counts() == (1, 0)
            and request.num_computed_tokens + tokens < end
            and tokens <= self.max_num_scheduled_tokens
            and self._states_stay(request, request.num_computed_tokens + tokens)
            and not request.use_structured_output
            and request.sampling_params.num_logprobs is None
            and request.spec_decode_metrics is None
        )

    def _states_stay(self, request: Request, end: int) -> bool:
        """Return whether any recurrent states stay in their block from the request's last verified token up to `end`.

        At a block's end vLLM moves them, and keeps one for the prefix cache. A roll-back could undo neither.
        """
        block, verified = self.cache_config.mamba_block_size, request.num_tokens - 1
        return bool(not self.has_mamba_layers or verified // block == end // block)

    def _update_after_schedule(self, scheduler_output: SchedulerOutput) -> None:
        """Ask the last stage to draft a speculative chunk, if the next step may be a double step."""
        step = scheduler_output
        verifying = step.scheduled_spec_decode_tokens and not step.scheduled_new_reqs and not step.skip_drafts
        if self.pipespec and verifying and self._may_double(self.running[0]) and self.pipespec.should_speculate():
            # The last stage drafts this many tokens, and vLLM schedules as many placeholders in the next step.
            step.num_spec_tokens_to_schedule = 2 * self.num_spec_tokens + 1
        super()._update_after_schedule(step)

    def update_from_output(self, scheduler_output: SchedulerOutput, model_runner_output: Any) -> Any:
        """Tell the policies how the step went, then let vLLM take in its tokens.

        A roll-back needs no code of ours here. vLLM subtracts the rejected draft tokens from the request's
        `num_computed_tokens`, and a rolled-back chunk B is simply k + 1 more of those.
        """
        self.prefill_cap.observe(time.monotonic(), self._capped_in_flight.popleft())
        if self.pipespec and is_double(scheduler_output, self.num_spec_tokens):
            # Chunk A yields at most k + 1 tokens, so any more mean that chunk B was accepted.
            self.pipespec.observe(accepted=len(model_runner_output.sampled_token_ids[0]) > self.num_spec_tokens + 1)
        return super().update_from_output(scheduler_output, model_runner_output)

    def make_spec_decoding_stats(
        self, spec_decoding_stats: Any, num_draft_tokens: int, num_accepted_tokens: int, num_verified_tokens: int
    ) -> Any:
        """Count each chunk as its own step, so that acceptance by position means the same with or without PipeSpec."""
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
        """Add to vLLM's bitmask the rows that are still inside a reasoning block."""
        self._budget_grammars()
        grammar = super().get_grammar_bitmask(scheduler_output)
        return grammar and with_reasoning(self, scheduler_output.scheduled_spec_decode_tokens, grammar)

    def _budget_grammars(self) -> None:
        for request in self.running:
            if (state := request.structured_output_request) and not isinstance(state.grammar, BudgetedGrammar):
                state.grammar = BudgetedGrammar(state.grammar)
