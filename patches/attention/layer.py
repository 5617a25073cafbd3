"""vLLM's DSA attention layer, with its weights and its cache, and a forward pass on the portable kernels."""

from typing import Any

import torch
from vllm.compilation.breakable_cudagraph import eager_break_during_capture
from vllm.forward_context import get_forward_context
from vllm.models.deepseek_v32.attention import DeepseekV32Attention

from patches.attention.backend import PortableBackend, kernels_for
from patches.attention.indexer import PortableIndexer
from patches.kernels import formats
from patches.kernels.formats import Norm, Rope
from patches.stage import own_stage
from placement.launch import Launch


class PortableAttention(DeepseekV32Attention):
    indexer_cls = PortableIndexer

    def __init__(self, vllm_config: Any, config: Any, prefix: str, **kwargs: Any) -> None:
        shape = (config.kv_lora_rank, config.qk_rope_head_dim, config.index_head_dim)
        if shape != (built := (formats.LATENT, formats.ROTATED, formats.INDEX_DIM)):
            raise ValueError(
                f"the portable kernels take latent, rotary and index sizes {built}; this model has {shape}"
            )
        if vllm_config.model_config.dtype not in PortableBackend.supported_dtypes:
            raise ValueError(f"the portable kernels need bfloat16 activations, not {vllm_config.model_config.dtype}")
        if vllm_config.parallel_config.use_sequence_parallel_moe:
            raise ValueError("the portable kernels do not support sequence-parallel experts")
        super().__init__(vllm_config, config, prefix, attn_backend=PortableBackend, **kwargs)
        # vLLM knows only that a row has 656 bytes. What they mean is each stage's own affair.
        launch = Launch.of(vllm_config)
        self.row_format = launch.plan.layout.stages[own_stage(launch)].kv_cache

    def forward(self, positions: torch.Tensor, hidden_states: torch.Tensor) -> torch.Tensor:
        kernels, context = kernels_for(hidden_states.device), get_forward_context()
        rope = Rope(self.rotary_emb.cos_sin_cache)
        query_latents = kernels.write_latents(
            self.fused_qkv_a_proj(hidden_states)[0],
            positions,
            Norm(self.q_a_layernorm.weight, self.q_a_layernorm.variance_epsilon),
            Norm(self.kv_a_layernorm.weight, self.kv_a_layernorm.variance_epsilon),
            rope,
            self.kv_cache,
            None if context.attn_metadata is None else context.slot_mapping[self.layer_name],
            self.row_format,
        )
        index_queries = index_weights = None
        if self.indexer is not None and not self.skip_topk:
            index_rope = Rope(self.indexer_rope_emb.cos_sin_cache, self._index_rope_interleave)
            index_queries, index_weights = self.indexer.prepare(hidden_states, query_latents, positions, index_rope)

        queries = self.q_b_proj(query_latents)[0].view(-1, self.num_local_heads, self.qk_head_dim)
        plain, rotary = queries.split([self.qk_nope_head_dim, formats.ROTATED], -1)
        latent = torch.bmm(plain.transpose(0, 1), self.W_UK_T).transpose(0, 1)
        out = hidden_states.new_empty(len(queries), self.num_local_heads, self.v_head_dim)
        self._attend(latent, kernels.rotate_queries(rotary, positions, rope), index_queries, index_weights, out)
        return self.o_proj(out.flatten(1))[0]

    @eager_break_during_capture
    def _attend(
        self,
        latent: torch.Tensor,
        rotated: torch.Tensor,
        index_queries: torch.Tensor | None,
        index_weights: torch.Tensor | None,
        out: torch.Tensor,
    ) -> None:
        """The part that depends on the batch's requests, which a piecewise graph leaves out."""
        if index_queries is not None:
            self.indexer.select(index_queries, index_weights, self.topk_indices_buffer)
        metadata = get_forward_context().attn_metadata
        count = 0 if metadata is None else len(metadata[self.layer_name].tokens.lengths)
        if count < len(out):
            out[count:].zero_()
        if count:
            mixed = kernels_for(out.device).sparse_attention(
                *(latent[:count], rotated[:count], self.kv_cache, self.topk_indices_buffer),
                *(metadata[self.layer_name].tokens, self.scale, self.row_format),
            )
            torch.bmm(mixed.transpose(0, 1), self.W_UV, out=out[:count].transpose(0, 1))
