"""This module extends vLLM's MTP drafter so that it can draft a speculative chunk."""

from collections.abc import Callable
from typing import Any

import torch
from vllm.v1.worker.gpu.input_batch import InputBatch
from vllm.v1.worker.gpu.spec_decode.mtp.speculator import MTPSpeculator

from rigserve.patches.swap import swapped


class AheadSpeculator(MTPSpeculator):
    """Can pause after its first pass, and can continue past chunk A's k draft tokens to 2k + 1."""

    def __init__(self, vllm_config: Any, device: torch.device) -> None:
        super().__init__(vllm_config, device)
        self.chunk_drafts: int = vllm_config.num_speculative_tokens
        # This also widens the cache of draft logits, so each token is verified against the logits that drafted it.
        self.num_speculative_steps = 2 * self.chunk_drafts + 1
        self.draft_tokens = torch.zeros(self.max_num_reqs, self.num_speculative_steps, dtype=torch.int64, device=device)
        self._on_chunk_a: Callable[[], None] | None = None

    def init_cudagraph_manager(self, cudagraph_mode: Any) -> None:
        with swapped(self, num_speculative_steps=self.chunk_drafts):  # The first pass has one chunk's tokens.
            super().init_cudagraph_manager(cudagraph_mode)

    def _configure_decode_metadata_update(self) -> None:
        """Do nothing, so that each pass keeps its own CUDA graph. One fused graph would fix the number of passes."""

    def propose(self, *args: Any, num_speculative_tokens: int | None = None, **kwargs: Any) -> torch.Tensor:
        """Draft as for an ordinary step. vLLM never sees more than k draft tokens."""
        count = self.chunk_drafts if num_speculative_tokens is None else num_speculative_tokens
        return super().propose(*args, num_speculative_tokens=count, **kwargs)[:, : self.chunk_drafts]

    def draft_more(self, batch: InputBatch, rejected: torch.Tensor, ahead: bool, send_a: Callable[[], None]) -> None:
        """Continue after `propose` has made one draft token, up to k of them, or to 2k + 1 if `ahead`.

        `send_a` is called as soon as the next chunk A has its k draft tokens.
        """
        count, lengths = self.num_speculative_steps if ahead else self.chunk_drafts, batch.seq_lens_cpu_upper_bound
        if count > 1:
            self.draft_max_seq_len = min(int(lengths[0]) + count, self.max_model_len)
            with swapped(self, _on_chunk_a=send_a):
                self._run_multi_step_decode(batch, rejected, 1, False, None, lengths, False, count)
        if not ahead:
            send_a()

    def _build_uniform_attn_metadata(self, *args: Any, step: int, **kwargs: Any) -> Any:
        """Hook the only call that vLLM's loop makes between two passes. At this point, `step` draft tokens exist."""
        if self._on_chunk_a and step == self.chunk_drafts:
            self._on_chunk_a()
        return super()._build_uniform_attn_metadata(*args, step=step, **kwargs)

    def _decode(self, *args: Any, num_speculative_steps: int | None = None) -> None:
        """Run one pass with `num_speculative_steps` set to the full 2k + 1.

        That argument says at which pass to stop preparing the next one, and a CUDA graph would otherwise fix it at k.
        """
        super()._decode(*args[:6], self.num_speculative_steps)
