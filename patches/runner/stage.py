"""vLLM's model runner, as our scheduler needs it on every stage."""

from collections.abc import Callable
from typing import Any

import torch
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.worker.gpu.input_batch import InputBatch
from vllm.v1.worker.gpu.model_runner import GPUModelRunner

from rigserve.patches.reasoning.stop_tokens import close_instead_of_stopping, closing_token
from rigserve.patches.runner.activity import Activity
from rigserve.patches.runner.hop import PackedHop
from rigserve.patches.swap import swapped


class StageRunner(GPUModelRunner):
    def __init__(self, vllm_config: Any, device: torch.device) -> None:
        super().__init__(vllm_config, device)
        self.step_timing = self.activity = Activity(device)
        self.hop: PackedHop | None = None
        self._close = closing_token(vllm_config)

    def load_model(self, *args: Any, **kwargs: Any) -> None:
        super().load_model(*args, **kwargs)
        if self.use_pp:
            self.hop = PackedHop(self.intermediate_tensors)

    def hop_for(self, step: SchedulerOutput) -> PackedHop | None:
        """None for a step larger than any decode, which goes vLLM's way."""
        if not self.hop or step.total_num_scheduled_tokens > max(self.max_num_reqs, 2) * self.decode_query_len:
            return None
        self.hop.tokens = step.total_num_scheduled_tokens
        return self.hop

    def run_step(self, step: SchedulerOutput, execute: Callable[[SchedulerOutput], Any]) -> Any:
        """`execute` is the worker's: it receives, calls `execute_model`, and sends."""
        return execute(step)

    def execute_model(self, *args: Any, **kwargs: Any) -> Any:
        output = super().execute_model(*args, **kwargs)
        self.activity.rest()
        return output

    def sample_tokens(self, grammar_output: Any) -> Any:
        if not self.is_last_pp_rank:
            return super().sample_tokens(grammar_output)
        with self.activity.busy():
            return super().sample_tokens(grammar_output)

    def sample(self, hidden_states: torch.Tensor, input_batch: InputBatch, grammar_output: Any) -> Any:
        reasoning, close, masker = getattr(grammar_output, "reasoning", ()), self._close, self.structured_outputs_worker
        if not reasoning or close is None or self.batch_sharder:
            return super().sample(hidden_states, input_batch, grammar_output)
        mask = masker.apply_grammar_bitmask

        def mask_and_close(logits: torch.Tensor, *args: Any) -> None:
            mask(logits, *args)
            close_instead_of_stopping(logits, input_batch, reasoning, close)

        with swapped(masker, apply_grammar_bitmask=mask_and_close):
            return super().sample(hidden_states, input_batch, grammar_output)
