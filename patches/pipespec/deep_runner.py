"""This module runs the chunks of deep PipeSpec, each as an ordinary vLLM step with inputs from the scheduler.

Every hop carries every chunk, valid or not. The earlier stages never learn a chunk's result: the next one tells them
its position, which is all that a roll-back needs. Only the last stage compares results, and skips invalid chunks.
"""

import copy
from collections import deque
from collections.abc import Callable
from dataclasses import fields, replace
from typing import Any

import torch
from vllm.utils.torch_utils import async_tensor_h2d
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.worker.gpu.input_batch import InputBatch
from vllm.v1.worker.gpu.sample.output import SamplerOutput
from vllm.v1.worker.gpu.structured_outputs import StructuredOutputsWorker

from rigserve.patches.attention.backend import PortableBackend
from rigserve.patches.context.widths import WIDEST, chunk_widths
from rigserve.patches.pipespec.messages import Chunk, ChunkOutput, ChunkStep
from rigserve.patches.pipespec.runner import PipeSpecRunner
from rigserve.patches.pipespec.snapshots import StateSnapshots
from rigserve.patches.swap import swapped


class DeepRunner(PipeSpecRunner):
    """Adds chunks to a runner that also takes ordinary steps and double steps."""

    def __init__(self, vllm_config: Any, device: torch.device) -> None:
        super().__init__(vllm_config, device)
        self.chunk: Chunk | None = None
        """The step in hand is this chunk, if it is one."""
        self._wide_drafts = torch.zeros(self.max_num_reqs, WIDEST - 1, dtype=torch.int64, device=device)
        if self.is_last_pp_rank:
            self._wide_masker = StructuredOutputsWorker(WIDEST, self.vocab_size, device, mask_stride=WIDEST)
        self._missed = [False] * self.max_num_reqs
        """For each request, this says whether its latest chunk failed to yield what the next one assumes."""
        self._skipped: Any = None
        self._timed: deque[tuple[int, Any, Any]] = deque()

    def initialize_kv_cache(self, *args: Any, **kwargs: Any) -> Any:
        """Have vLLM capture a whole CUDA graph for each width of chunk, for the model and for the drafter.

        vLLM's own attention takes a wide chunk for a prefill, so a stage that runs it keeps piecewise graphs for those.
        """
        usual = type(self.vllm_config).get_decode_cudagraph_query_lens

        def with_chunks(config: Any, decode_query_len: int) -> dict[int, int]:
            portable = all(group.backend is PortableBackend for groups in self.attn_groups for group in groups)
            widths = chunk_widths(self.drafts, self.max_num_tokens) if portable else []
            return dict.fromkeys(widths, 1) | dict(usual(config, decode_query_len))

        with swapped(type(self.vllm_config), get_decode_cudagraph_query_lens=with_chunks):
            return super().initialize_kv_cache(*args, **kwargs)

    def most_packed_tokens(self) -> int:
        return max(super().most_packed_tokens(), WIDEST)

    def run_step(self, step: SchedulerOutput, execute: Callable[[SchedulerOutput], Any]) -> Any:
        self.chunk = chunk = step.chunk if isinstance(step, ChunkStep) else None
        self.activity.times_forward = bool(chunk and self.is_last_pp_rank)
        if not (chunk and chunk.speculative and self._missed[self.req_states.req_id_to_index[chunk.req_id]]):
            return super().run_step(step, execute)
        # The rest of the step still applies: its new pages, the requests that have ended and the host cache's jobs.
        self.chunk = None
        output = execute(replace(step, num_scheduled_tokens={}, total_num_scheduled_tokens=0))
        self._skipped = replace(output, req_ids=[chunk.req_id], sampled_token_ids=[[]])
        if hop := self.hop_for(step):
            hop.discard()
        self.activity.count_chunk(accepted=False)
        self.activity.count_context_drafts(len(chunk.tokens), accepted=0)
        return None

    def update_requests(self, scheduler_output: SchedulerOutput) -> None:
        """Set the request's position and inputs from the chunk, after vLLM's own updates."""
        super().update_requests(scheduler_output)
        if chunk := self.chunk:
            index = self.req_states.req_id_to_index[chunk.req_id]
            if self.snapshots:
                self._choose_state(self.snapshots, chunk, index)
            if self.pp_handler:
                self.pp_handler.on_req_idx_freed(index)  # An ordinary step's result may be pending, and is now stale.
            tokens = async_tensor_h2d(chunk.tokens, device=self.device, dtype=torch.int64)
            self.req_states.num_computed_tokens.gpu[index : index + 1].fill_(chunk.start)
            self.req_states.last_sampled_tokens[index] = tokens[:1]
            self._wide_drafts[index, : len(tokens) - 1] = tokens[1:]

    def _choose_state(self, snapshots: StateSnapshots, chunk: Chunk, index: int) -> None:
        """Have the chunk start from the recurrent states at its position."""
        if not chunk.kept:
            self.take_result_of(index)
        elif chunk.snapshot is None:
            snapshots.start_after(index, chunk.kept)
        elif chunk.speculative:
            snapshots.save(chunk.snapshot, index, chunk.start)
        else:
            snapshots.restore(chunk.snapshot, torch.full((1,), chunk.kept, dtype=torch.int32, device=self.device))

    def prepare_inputs(self, *args: Any, **kwargs: Any) -> InputBatch:
        if not self.chunk:
            return super().prepare_inputs(*args, **kwargs)
        with swapped(self.req_states, draft_tokens=self._wide_drafts), swapped(self, decode_query_len=WIDEST):
            return super().prepare_inputs(*args, **kwargs)

    @torch.inference_mode()
    def sample_tokens(self, grammar_output: Any) -> Any:
        if self._skipped:
            output, self._skipped = self._skipped, None
            return output
        if not (chunk := self.chunk) or self.execute_model_state is None:
            return super().sample_tokens(grammar_output)
        if self.is_last_pp_rank:
            with swapped(self, rejection_sampler=self._sampler_for(chunk), structured_outputs_worker=self._wide_masker):
                if chunk.resumes_broadcast:
                    return super().sample_tokens(grammar_output)
                return self._verify_chunk(chunk, grammar_output)
        if chunk.resumes_broadcast:
            return super().sample_tokens(grammar_output)
        with swapped(self.pp_handler, receive=lambda batch, recv_drafts: True):
            return super().sample_tokens(grammar_output)

    def _sampler_for(self, chunk: Chunk) -> Callable[..., SamplerOutput]:
        """Return vLLM's rejection sampler, with room for the chunk and with the rule that fits its source."""
        sampler = copy.copy(self.rejection_sampler)
        if len(chunk.tokens) > self.drafts + 1:
            sampler.num_speculative_steps = WIDEST - 1
        if chunk.source == "mtp":
            return sampler
        # A copied token has probability 1, which is what the sampler assumes when it gets no draft logits.
        return lambda logits, batch, mtp_logits: sampler(logits, batch, None)

    def _verify_chunk(self, chunk: Chunk, grammar_output: Any) -> ChunkOutput:
        """Verify a chunk and run the drafter's first pass over it, which keeps the drafter's KV cache complete.

        Unless a further chunk can follow, go on to make the draft tokens of an MTP step.
        """
        batch = self.execute_model_state.input_batch
        self.execute_model_state = self.execute_model_state._replace(num_spec_tokens_to_schedule=1)
        with swapped(self, pp_handler=None):
            pending = super().sample_tokens(grammar_output)
        self._timed.append((len(chunk.tokens), self.activity.forward_began, self.activity.record_event()))
        output, drafts = pending.get_output(), []
        missed = self._missed[batch.idx_mapping_np[0]] = output.sampled_token_ids[0] != chunk.expected
        if missed:
            with self.activity.busy(), self.draft_context():
                self.speculator.draft_more(batch, pending.sampler_output.num_rejected, False, lambda: None)
            self.req_states.draft_tokens[batch.idx_mapping] = made = self.speculator.draft_tokens[:1, : self.drafts]
            drafts = made[0].tolist()
        self._count(chunk, output.sampled_token_ids[0])
        result = {field.name: getattr(output, field.name) for field in fields(output)}
        return ChunkOutput(**result, mtp_drafts=drafts, timings=self.take_timings())

    def _count(self, chunk: Chunk, sampled: list[int]) -> None:
        """Count the chunk for the metrics. A speculative chunk's first token was drafted too."""
        if chunk.speculative:
            self.activity.count_chunk(accepted=True)
        if chunk.source == "context":
            first = int(chunk.speculative)
            self.activity.count_context_drafts(first + len(chunk.tokens) - 1, accepted=first + len(sampled) - 1)

    def take_timings(self) -> list[tuple[int, float]]:
        """Return the times of the chunks that the card has finished, without waiting for the rest."""
        timings = []
        while self._timed and self._timed[0][2].query():
            width, began, ended = self._timed.popleft()
            timings.append((width, began.elapsed_time(ended) / 1e3))
        return timings
