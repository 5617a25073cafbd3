"""This module holds the model runner that every stage uses under our scheduler."""

from collections import deque
from collections.abc import Callable
from typing import Any

import torch
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.worker.gpu.input_batch import InputBatch
from vllm.v1.worker.gpu.model_runner import GPUModelRunner

from rigserve.patches.reasoning.stop_tokens import close_instead_of_stopping, reasoning_end_token
from rigserve.patches.runner.activity import Activity
from rigserve.patches.runner.hop import PackedHop
from rigserve.patches.swap import swapped


class StageRunner(GPUModelRunner):
    """Adds packed hops, busy-time accounting and the rule against stopping in reasoning to vLLM's runner."""

    def __init__(self, vllm_config: Any, device: torch.device) -> None:
        super().__init__(vllm_config, device)
        self.step_timing = self.activity = Activity(device)
        self.hop: PackedHop | None = None
        self._end_id = reasoning_end_token(vllm_config)

    def load_model(self, *args: Any, **kwargs: Any) -> None:
        super().load_model(*args, **kwargs)
        if self.use_pp:
            self.hop = PackedHop(self.intermediate_tensors)

    def most_packed_tokens(self) -> int:
        """Return the tokens of the largest decode step."""
        return int(max(self.max_num_reqs, 2) * self.decode_query_len)

    def hop_for(self, step: SchedulerOutput) -> PackedHop | None:
        """Prepare and return the packed hop, or return None if there is one stage or the step exceeds any decode."""
        if not self.hop or step.total_num_scheduled_tokens > self.most_packed_tokens():
            return None
        self.hop.tokens = step.total_num_scheduled_tokens
        return self.hop

    def run_step(self, step: SchedulerOutput, execute: Callable[[SchedulerOutput], Any]) -> Any:
        """Run one step through `execute`, the worker's function that receives, calls `execute_model` and sends."""
        if self.is_last_pp_rank:
            self.activity.follow_prefills(step, self.req_states.req_id_to_index)
        return execute(step)

    def take_result_of(self, index: int) -> None:
        """Take in the pending result of request `index` now. vLLM would wait one step for each stage."""
        pending = self.pp_handler.queue
        for place, result in enumerate(list(pending)):
            if result and index in result.idx_mapping_np:
                pending[place] = None
                with swapped(self.pp_handler, queue=deque([result])):
                    self.update_pp_decode_requests()

    def execute_model(self, *args: Any, **kwargs: Any) -> Any:
        output = super().execute_model(*args, **kwargs)
        self.activity.end_interval()
        return output

    def sample_tokens(self, grammar_output: Any) -> Any:
        if not self.is_last_pp_rank:
            return super().sample_tokens(grammar_output)
        with self.activity.busy():
            return super().sample_tokens(grammar_output)

    def sample(self, hidden_states: torch.Tensor, input_batch: InputBatch, grammar_output: Any) -> Any:
        """Sample as vLLM does, but have a structured request close its reasoning block instead of stopping in it."""
        reasoning, end, masker = getattr(grammar_output, "reasoning", ()), self._end_id, self.structured_outputs_worker
        if not reasoning or end is None or self.batch_sharder:
            return super().sample(hidden_states, input_batch, grammar_output)
        mask = masker.apply_grammar_bitmask

        def mask_and_close(logits: torch.Tensor, *args: Any) -> None:
            mask(logits, *args)
            close_instead_of_stopping(logits, input_batch, reasoning, end)

        with swapped(masker, apply_grammar_bitmask=mask_and_close):
            return super().sample(hidden_states, input_batch, grammar_output)
