"""An MTP drafter that can pause after its first pass, and go on past a step's usual drafts."""

from collections.abc import Callable
from typing import Any

import torch
from vllm.v1.worker.gpu.input_batch import InputBatch
from vllm.v1.worker.gpu.spec_decode.mtp.speculator import MTPSpeculator

from rigserve.patches.swap import swapped


class AheadSpeculator(MTPSpeculator):
    def __init__(self, vllm_config: Any, device: torch.device) -> None:
        super().__init__(vllm_config, device)
        self.usual: int = vllm_config.num_speculative_tokens
        # This also widens the cache of draft logits, so each draft is verified against the logits that made it.
        self.num_speculative_steps = 2 * self.usual + 1
        self.draft_tokens = torch.zeros(self.max_num_reqs, self.num_speculative_steps, dtype=torch.int64, device=device)
        self._on_usual: Callable[[], None] | None = None

    def init_cudagraph_manager(self, cudagraph_mode: Any) -> None:
        with swapped(self, num_speculative_steps=self.usual):  # The first pass has one chunk's tokens.
            super().init_cudagraph_manager(cudagraph_mode)

    def _configure_decode_metadata_update(self) -> None:
        """Leaves each pass a graph of its own. Fused, their number would be fixed."""

    def propose(self, *args: Any, num_speculative_tokens: int | None = None, **kwargs: Any) -> torch.Tensor:
        count = self.usual if num_speculative_tokens is None else num_speculative_tokens
        return super().propose(*args, num_speculative_tokens=count, **kwargs)[:, : self.usual]

    def draft_on(self, batch: InputBatch, rejected: torch.Tensor, ahead: bool, on_usual: Callable[[], None]) -> None:
        """Follow a proposal of one draft. `on_usual` is called as soon as the next chunk A has its drafts."""
        count, lengths = self.num_speculative_steps if ahead else self.usual, batch.seq_lens_cpu_upper_bound
        if count > 1:
            self.draft_max_seq_len = min(int(lengths[0]) + count, self.max_model_len)
            with swapped(self, _on_usual=on_usual):
                self._run_multi_step_decode(batch, rejected, 1, False, None, lengths, False, count)
        if not ahead:
            on_usual()

    def _build_uniform_attn_metadata(self, *args: Any, step: int, **kwargs: Any) -> Any:
        """The only call that vLLM's loop makes between two passes. By now, `step` drafts exist."""
        if self._on_usual and step == self.usual:
            self._on_usual()
        return super()._build_uniform_attn_metadata(*args, step=step, **kwargs)

    def _decode(self, *args: Any, num_speculative_steps: int | None = None) -> None:
        """The last argument is where a pass stops preparing the next one. A graph would fix it at the usual count."""
        super()._decode(*args[:6], self.num_speculative_steps)
