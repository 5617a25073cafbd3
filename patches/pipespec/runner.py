"""This module runs a double step as two ordinary vLLM steps.

Whether chunk B is accepted or not, every hop carries both chunks, and the last stage broadcasts one result that has
room for both. So only the last stage needs to know the outcome.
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
from rigserve.patches.pipespec.chunks import split_step
from rigserve.patches.pipespec.snapshots import StateSnapshots
from rigserve.patches.pipespec.speculator import AheadSpeculator
from rigserve.patches.runner.stage import StageRunner
from rigserve.patches.swap import swapped


class PipeSpecRunner(StageRunner):
    """Runs chunk A in `run_step`, and chunk B in the `sample_tokens` call that follows it on every stage."""

    execute_model_state: Any
    model_memory_usage: int

    def __init__(self, vllm_config: Any, device: torch.device) -> None:
        super().__init__(vllm_config, device)
        self.drafts: int = self.num_speculative_steps
        if self.is_last_pp_rank:
            self.speculator = AheadSpeculator(vllm_config, device)
        self._chunk_b = torch.zeros(self.drafts + 1, dtype=torch.int64, device=device)
        """This holds the next chunk B's tokens. Only a lone request has a chunk B, so one buffer is enough."""
        self._chunk_b_arrival: Any = None
        self.snapshots: StateSnapshots | None = None
        """Only a model with recurrent states has these. The last stage needs none, as it runs no invalid chunk."""

    def load_model(self, *args: Any, **kwargs: Any) -> None:
        super().load_model(*args, **kwargs)
        if self.model_config.is_hybrid and not self.is_last_pp_rank:
            self.snapshots = StateSnapshots(self)
            self.model_memory_usage += self.snapshots.saved.nbytes

    def initialize_kv_cache(self, kv_cache_config: Any, is_profiling: bool = False, **kwargs: Any) -> Any:
        result = super().initialize_kv_cache(kv_cache_config, is_profiling, **kwargs)
        # vLLM profiles its CUDA graphs on a small KV cache, which a reference from here would keep in memory.
        if self.snapshots and not is_profiling:
            self.snapshots.locate_states()
        return result

    def postprocess_sampled(
        self,
        idx_mapping: torch.Tensor,
        sampled_tokens: torch.Tensor,
        num_sampled: torch.Tensor,
        *args: Any,
        **more: Any,
    ) -> None:
        """Take in a step's result, and after a double step put back any states that chunk B should not have changed."""
        super().postprocess_sampled(idx_mapping, sampled_tokens, num_sampled, *args, **more)
        if self.snapshots and sampled_tokens.shape[1] > self.drafts + 1:
            self.snapshots.restore(0, num_sampled)

    def run_step(self, step: SchedulerOutput, execute: Callable[[SchedulerOutput], Any]) -> Any:
        self._chunks, self._execute = split_step(step, self.drafts), execute
        return super().run_step(self._chunks.first, execute)

    @torch.inference_mode()
    def sample_tokens(self, grammar_output: Any) -> Any:
        if self.execute_model_state is None or not (self._chunks.second or self._chunks.drafts_ahead):
            return super().sample_tokens(grammar_output)
        return self._verify_and_draft() if self.is_last_pp_rank else self._finish_earlier_stage()

    def _run_second(self, first: InputBatch) -> None:
        """Run chunk B through this stage. `first` is the batch that chunk A ran as."""
        req_index = int(first.idx_mapping_np[0])
        self.req_states.last_sampled_tokens[req_index] = self._chunk_b[:1]
        self.req_states.draft_tokens[req_index] = self._chunk_b[1:]
        # vLLM's queue of results and the host cache each advance once a step, and did so with chunk A.
        with swapped(self, update_pp_decode_requests=lambda: None, kv_connector=NO_OP_KV_CONNECTOR):
            super().run_step(self._chunks.second, self._execute)

    def _result_width(self) -> int:
        """Return the most tokens that this step can yield, which is the width of the last stage's broadcast."""
        return (self.drafts + 1) * (2 if self._chunks.second else 1)

    def _finish_earlier_stage(self) -> Any:
        """On a stage before the last, run any chunk B unverified, then start to receive the result and the next B."""
        handler = self.pp_handler
        if self._chunks.second:
            first = self.execute_model_state.input_batch
            self.postprocess_num_computed_tokens(first)
            if self.snapshots:
                index = int(first.idx_mapping_np[0])
                self.snapshots.save(0, index, int(self.req_states.num_computed_tokens_np[index]))
            self._chunk_b_arrival.wait()
            self._run_second(first)
        with swapped(handler, max_sample_len=self._result_width()):
            output = super().sample_tokens(None)
        if self._chunks.drafts_ahead:
            if self._chunk_b_arrival:
                self._chunk_b_arrival.wait()  # A chunk may have gone unused because another request arrived.
            with torch.cuda.stream(handler.broadcast_stream):
                self._chunk_b_arrival = torch.distributed.broadcast(
                    self._chunk_b, handler.last_rank, handler.broadcast_group, async_op=True
                )
        return output

    def _verify_and_draft(self) -> Any:
        """On the last stage, verify A, run and verify B if it is accepted, broadcast the result, and draft again."""
        accepted_np = None

        def verify_first(*inputs: Any) -> SamplerOutput:
            nonlocal accepted_np
            sampled, accepted_gpu = verify.verify_first(sampler, self._chunk_b[:1], *inputs)
            accepted_np = async_copy_to_np(accepted_gpu)
            return sampled

        sampler, batch = self.rejection_sampler, self.execute_model_state.input_batch
        pending, sampled = self._sample_chunk(verify_first if self._chunks.second else sampler)
        # This waits until A is verified. Meanwhile the GPU runs the drafter's first pass over A, which B needs too.
        output, parts = pending.get_output(), [sampled]
        if accepted := bool(accepted_np):
            self._run_second(batch)
            batch = self.execute_model_state.input_batch
            with swapped(self, kv_connector=NO_OP_KV_CONNECTOR):
                pending, sampled = self._sample_chunk(partial(verify.verify_second, sampler))
            parts.append(sampled)

        self._send_tokens(batch, parts)
        with self.activity.busy():
            self._draft(batch, sampled.num_rejected)
        if self._chunks.second:
            self.activity.count_chunk(accepted)
            if accepted:
                output.sampled_token_ids[0] += pending.get_output().sampled_token_ids[0]
            elif self.hop:
                self.hop.discard()  # The previous stage has sent chunk B regardless.
        return output

    def _sample_chunk(self, sampler: Callable[..., SamplerOutput]) -> tuple[Any, SamplerOutput]:
        """Run vLLM's sampling with `sampler`, but broadcast nothing and stop the drafter after its first pass.

        Return vLLM's pending output and the sampler's own result.
        """
        results = []

        def keep(*inputs: Any) -> SamplerOutput:
            results.append(sampler(*inputs))
            return results[0]

        self.execute_model_state = self.execute_model_state._replace(num_spec_tokens_to_schedule=1)
        with swapped(self, pp_handler=None, rejection_sampler=keep):
            return super().sample_tokens(None), results[0]

    def _send_tokens(self, batch: InputBatch, parts: list[SamplerOutput]) -> None:
        """Broadcast the sampled tokens of both chunks as one result.

        Every position that yielded no token counts as rejected, which is how the earlier stages roll chunk B back.
        """
        if self.pp_handler:
            width = self._result_width()
            tokens = torch.cat([part.sampled_token_ids for part in parts], 1)
            count = sum(part.num_sampled for part in parts)
            with swapped(self.pp_handler, max_sample_len=width):
                padded = torch.nn.functional.pad(tokens, (0, width - tokens.shape[1]))
                self.pp_handler.broadcast(padded, count, width - count, batch)

    def _draft(self, batch: InputBatch, rejected: torch.Tensor) -> None:
        """Draft the next step. Chunk A's draft tokens are sent first, so B is drafted while the first stage runs A."""
        drafted, handler = self.speculator.draft_tokens[0], self.pp_handler

        def send_chunk_a() -> None:
            a_drafts = drafted[None, : self.drafts].clone()
            self.req_states.draft_tokens[batch.idx_mapping] = a_drafts
            self.draft_tokens_handler.set_draft_tokens(batch, a_drafts)
            if handler:
                handler.broadcast_drafts(a_drafts)

        with self.draft_context():
            self.speculator.draft_more(batch, rejected, self._chunks.drafts_ahead, send_chunk_a)
        if self._chunks.drafts_ahead:
            self._chunk_b.copy_(drafted[self.drafts :])
            if handler:
                handler.broadcast_drafts(self._chunk_b)
