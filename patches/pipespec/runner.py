"""Runs a double step as two of vLLM's own.

Whatever the verdict, every hop carries both chunks, and the last stage answers once with a result that has room for
both. So no rank but the last needs to know it.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.worker.gpu.async_utils import async_copy_to_np
from vllm.v1.worker.gpu.input_batch import InputBatch
from vllm.v1.worker.gpu.kv_connector import NO_OP_KV_CONNECTOR
from vllm.v1.worker.gpu.sample.output import SamplerOutput

from rigserve.patches.pipespec import verify
from rigserve.patches.pipespec.chunks import cut
from rigserve.patches.pipespec.speculator import AheadSpeculator
from rigserve.patches.runner.stage import StageRunner
from rigserve.patches.swap import swapped


class PipeSpecRunner(StageRunner):
    execute_model_state: Any

    def __init__(self, vllm_config: Any, device: torch.device) -> None:
        super().__init__(vllm_config, device)
        self.drafts: int = self.num_speculative_steps
        if self.is_last_pp_rank:
            self.speculator = AheadSpeculator(vllm_config, device)
        self._ahead = torch.zeros(self.drafts + 1, dtype=torch.int64, device=device)
        """The next chunk B's tokens. Only a lone request has any, so one buffer serves."""
        self._ahead_arrival: Any = None

    def run_step(self, step: SchedulerOutput, execute: Callable[[SchedulerOutput], Any]) -> Any:
        self._chunks, self._execute = cut(step, self.drafts), execute
        return super().run_step(self._chunks.first, execute)

    @torch.inference_mode()
    def sample_tokens(self, grammar_output: Any) -> Any:
        if self.execute_model_state is None or not (self._chunks.second or self._chunks.drafts_ahead):
            return super().sample_tokens(grammar_output)
        return self._verify_and_draft() if self.is_last_pp_rank else self._pass_on()

    def _run_second(self, first: InputBatch) -> None:
        state = int(first.idx_mapping_np[0])
        self.req_states.last_sampled_tokens[state] = self._ahead[:1]
        self.req_states.draft_tokens[state] = self._ahead[1:]
        # The ring of results and the host cache each move on once a step, and did so with chunk A.
        with swapped(self, update_pp_decode_requests=lambda: None, kv_connector=NO_OP_KV_CONNECTOR):
            super().run_step(self._chunks.second, self._execute)

    def _result_width(self) -> int:
        return (self.drafts + 1) * (2 if self._chunks.second else 1)

    def _pass_on(self) -> Any:
        handler = self.pp_handler
        if self._chunks.second:
            first = self.execute_model_state.input_batch
            self.postprocess_num_computed_tokens(first)
            self._ahead_arrival.wait()
            self._run_second(first)
        with swapped(handler, max_sample_len=self._result_width()):
            output = super().sample_tokens(None)
        if self._chunks.drafts_ahead:
            if self._ahead_arrival:
                self._ahead_arrival.wait()  # An unused chunk, from before another request came and went.
            with torch.cuda.stream(handler.broadcast_stream):
                self._ahead_arrival = torch.distributed.broadcast(
                    self._ahead, handler.last_rank, handler.broadcast_group, async_op=True
                )
        return output

    def _verify_and_draft(self) -> Any:
        stands = None

        def verify_first(*inputs: Any) -> SamplerOutput:
            nonlocal stands
            sampled, verdict = verify.verify_first(sampler, self._ahead[:1], *inputs)
            stands = async_copy_to_np(verdict)
            return sampled

        sampler, batch = self.rejection_sampler, self.execute_model_state.input_batch
        pending, sampled = self._sample_chunk(verify_first if self._chunks.second else sampler)
        # This waits for A's verdict. The card has the drafter's first pass to go on with, which B's needs too.
        output, parts = pending.get_output(), [sampled]
        if stood := bool(stands):
            self._run_second(batch)
            batch = self.execute_model_state.input_batch
            with swapped(self, kv_connector=NO_OP_KV_CONNECTOR):
                pending, sampled = self._sample_chunk(partial(verify.verify_second, sampler))
            parts.append(sampled)

        self._send_tokens(batch, parts)
        with self.activity.busy():
            self._draft(batch, sampled.num_rejected)
        if self._chunks.second:
            self.activity.count_bet(stood)
            if stood:
                output.sampled_token_ids[0] += pending.get_output().sampled_token_ids[0]
            elif self.hop:
                self.hop.discard()
        return output

    def _sample_chunk(self, sampler: Callable[..., SamplerOutput]) -> tuple[Any, SamplerOutput]:
        """vLLM's own sampling, but with nothing sent, and with the drafter stopped after its first pass."""
        results = []

        def keep(*inputs: Any) -> SamplerOutput:
            results.append(sampler(*inputs))
            return results[0]

        self.execute_model_state = self.execute_model_state._replace(num_spec_tokens_to_schedule=1)
        with swapped(self, pp_handler=None, rejection_sampler=keep):
            return super().sample_tokens(None), results[0]

    def _send_tokens(self, batch: InputBatch, parts: list[SamplerOutput]) -> None:
        if self.pp_handler:
            width = self._result_width()
            tokens = torch.cat([part.sampled_token_ids for part in parts], 1)
            count = sum(part.num_sampled for part in parts)
            with swapped(self.pp_handler, max_sample_len=width):
                padded = torch.nn.functional.pad(tokens, (0, width - tokens.shape[1]))
                self.pp_handler.broadcast(padded, count, width - count, batch)

    def _draft(self, batch: InputBatch, rejected: torch.Tensor) -> None:
        """The next A's drafts leave first, so that B's are made while the first stage works."""
        made, handler = self.speculator.draft_tokens[0], self.pp_handler

        def send_usual() -> None:
            usual = made[None, : self.drafts].clone()
            self.req_states.draft_tokens[batch.idx_mapping] = usual
            self.draft_tokens_handler.set_draft_tokens(batch, usual)
            if handler:
                handler.broadcast_drafts(usual)

        with self.draft_context():
            self.speculator.draft_on(batch, rejected, self._chunks.drafts_ahead, send_usual)
        if self._chunks.drafts_ahead:
            self._ahead.copy_(made[self.drafts :])
            if handler:
                handler.broadcast_drafts(self._ahead)
