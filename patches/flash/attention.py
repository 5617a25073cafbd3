"""Run Flash's sparse latent attention, which has no rotary part, on the portable kernels."""

from typing import Any

import torch
from vllm.compilation.breakable_cudagraph import eager_break_during_capture
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.attention.mla_attention import MLAAttention
from vllm.models.glm5next.common import attention

from rigserve.patches.flash.backend import LatentBackend
from rigserve.patches.flash.indexer import PooledIndexer
from rigserve.patches.kernels.device import kernels_for
from rigserve.patches.kernels.formats import POOL, Norm
from rigserve.patches.swap import swapped


class _SparseCore(MLAAttention):
    """This stands in for vLLM's wrapper of a latent attention layer, and takes the same arguments."""

    def __init__(self, hidden_size: int, *arguments: Any, **unused: Any) -> None:
        *sizes, parts, cache_config, quant_config, prefix = arguments
        super().__init__(
            *(*sizes, parts.kv_b_proj),
            cache_config=cache_config,
            quant_config=quant_config,
            prefix=f"{prefix}.attn",
            attn_backend=LatentBackend,
            use_sparse=True,
            indexer=parts.indexer,
            topk_indices_buffer=parts.topk_indices_buffer,
        )
        # vLLM's drafter sets the second of these, to reuse its first pass's selection.
        self.topk_indices_buffer, self.skip_topk, self._parts = parts.topk_indices_buffer, False, parts

    def forward(self, positions: torch.Tensor, hidden_states: torch.Tensor) -> torch.Tensor:
        parts, context = self._parts, get_forward_context()
        norms = (Norm(each.weight, each.variance_epsilon) for each in (parts.q_a_layernorm, parts.kv_a_layernorm))
        slots = None if context.attn_metadata is None else context.slot_mapping[self.layer_name]
        query_latents = kernels_for(hidden_states.device).write_latents(
            parts.fused_qkv_a_proj(hidden_states)[0], positions, *norms, None, self.kv_cache, slots, "bf16"
        )
        queries = parts.q_b_proj(query_latents)[0].view(-1, self.num_heads, self.qk_nope_head_dim)
        latent = torch.bmm(queries.transpose(0, 1), self.W_UK_T).transpose(0, 1)
        index_inputs = (None,) * 4 if self.skip_topk else self.indexer.prepare(hidden_states, query_latents)
        out = hidden_states.new_empty(len(hidden_states), self.num_heads, self.v_head_dim)
        self._attend(out, latent, *index_inputs)
        return parts.o_proj(out.flatten(1))[0]

    @eager_break_during_capture
    def _attend(self, out: torch.Tensor, latent: torch.Tensor, *index_inputs: torch.Tensor | None) -> None:
        """Do the work that depends on the batch's requests, which a piecewise CUDA graph leaves out."""
        selected = self.topk_indices_buffer[:, : self.indexer.topk_tokens + POOL]
        if index_inputs[0] is not None:
            self.indexer.select(*index_inputs, selected)
        metadata = get_forward_context().attn_metadata
        count = 0 if metadata is None else len(metadata[self.layer_name].tokens.lengths)
        if count < len(out):
            out[count:].zero_()
        if count:
            keys = (self.kv_cache, selected, metadata[self.layer_name].tokens)
            attended, _ = kernels_for(out.device).sparse_attention(latent[:count], None, *keys, self.scale, "bf16")
            torch.bmm(attended.transpose(0, 1), self.W_UV, out=out[:count].transpose(0, 1))


class SparseAttention(attention.Glm5NextMLAAttention):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        with swapped(attention, Indexer=PooledIndexer, MultiHeadLatentAttentionWrapper=_SparseCore):
            super().__init__(*args, **kwargs)
