"""Run DeepSeek sparse attention (DSA) on the portable kernels, with the weights and the KV cache of vLLM's layer."""

from functools import partial
from typing import Any

import torch
from vllm.compilation.breakable_cudagraph import eager_break_during_capture
from vllm.forward_context import get_forward_context
from vllm.models.deepseek_v32.attention import DeepseekV32Attention

from rigserve.patches.attention.backend import PortableBackend
from rigserve.patches.attention.dcp import attend_across_ranks, own_dcp_rank, reserve_scratch
from rigserve.patches.attention.indexer import PortableIndexer
from rigserve.patches.kernels import formats
from rigserve.patches.kernels.attention.rows import nvfp4_gain
from rigserve.patches.kernels.device import kernels_for
from rigserve.patches.kernels.formats import Norm, Rope
from rigserve.patches.stage import own_stage
from rigserve.patches.weights.streams import in_parallel
from rigserve.placement.launch.settings import Launch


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
        # vLLM knows only how many bytes a row has. The plan gives each stage its own format for them.
        launch = Launch.of(vllm_config)
        self.row_format = launch.plan.layout.stages[own_stage(launch)].kv_cache
        self.dcp = own_dcp_rank(vllm_config)

    def process_weights_after_loading(self) -> None:
        super().process_weights_after_loading()
        if self.row_format == "nvfp4":
            # The gain is a power of two, so it moves between the weights exactly, and no kernel needs to know it.
            gain = nvfp4_gain(self.kv_a_layernorm.weight.data)
            self.kv_a_layernorm.weight.data.mul_(gain)
            self.W_UK_T.data.div_(gain)
            self.W_UV.data.div_(gain)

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
        absorb = partial(self._absorb, query_latents, positions, rope)
        if self.indexer is None or self.skip_topk:
            queries, index_inputs = absorb(), (None, None)
        else:
            index_rope = Rope(self.indexer_rope_emb.cos_sin_cache, self._index_rope_interleave)
            prepare = partial(self.indexer.prepare, hidden_states, query_latents, positions, index_rope)
            queries, index_inputs = in_parallel(absorb, prepare, hidden_states)
        out = hidden_states.new_empty(len(hidden_states), self.num_local_heads, self.v_head_dim)
        self._attend(*queries, *index_inputs, out)
        return self.o_proj(out.flatten(1))[0]

    def _absorb(self, query_latents: torch.Tensor, positions: torch.Tensor, rope: Rope) -> Any:
        queries = self.q_b_proj(query_latents)[0].view(-1, self.num_local_heads, self.qk_head_dim)
        return kernels_for(queries.device).absorb_queries(queries, self.W_UK_T, positions, rope)

    @eager_break_during_capture
    def _attend(
        self,
        latent: torch.Tensor,
        rotated: torch.Tensor,
        index_queries: torch.Tensor | None,
        index_weights: torch.Tensor | None,
        out: torch.Tensor,
    ) -> None:
        """Do the work that depends on the batch's requests, which a piecewise CUDA graph leaves out."""
        if index_queries is not None:
            self.indexer.select(index_queries, index_weights, self.topk_indices_buffer)
        metadata = get_forward_context().attn_metadata
        count = 0 if metadata is None else len(metadata[self.layer_name].tokens.lengths)
        if count < len(out):
            out[count:].zero_()
        if metadata is None and self.dcp.ranks > 1:
            reserve_scratch(latent, self.dcp)
        if count:
            keys = (self.kv_cache, self.topk_indices_buffer, metadata[self.layer_name].tokens)
            arguments = (latent[:count], rotated[:count], *keys, self.scale, self.row_format)
            if self.dcp.ranks > 1:
                attended = attend_across_ranks(*arguments)
            else:
                attended, _ = kernels_for(out.device).sparse_attention(*arguments)
            torch.bmm(attended.transpose(0, 1), self.W_UV, out=out[:count].transpose(0, 1))
