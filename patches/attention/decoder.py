"""Run a decoder layer in fewer launches than vLLM does, for a decode step's few tokens."""

from functools import cached_property

import torch
from vllm.distributed import tensor_model_parallel_all_reduce
from vllm.logger import init_logger
from vllm.model_executor.layers.fused_moe.router.base_router import get_moe_padding_mask
from vllm.models.common.ops.fused_allreduce_rms_norm import fused_allreduce_rms_norm
from vllm.models.deepseek_v32.nvidia.model import DeepseekV32DecoderLayer

from rigserve.patches.kernels.device import kernels_for
from rigserve.patches.kernels.experts.router import MOST_TOKENS
from rigserve.patches.kernels.formats import Norm, Router
from rigserve.patches.weights import moe

logger = init_logger("vllm.rigserve")  # Only loggers under "vllm" reach its log.


class PortableDecoderLayer(DeepseekV32DecoderLayer):
    """This layer fuses the norm after attention into the router. Prefill and dense layers take vLLM's own path."""

    @cached_property
    def _router(self) -> Router | None:
        """Read the router at the first step, when vLLM has loaded the weights and replaced those that it repacks."""
        router = moe.router_of(self.mlp, self.post_attention_layernorm.weight.dtype)
        if router:
            logger.info_once("Decode steps use our router", scope="process")
        return router

    def forward(
        self,
        positions: torch.Tensor,
        hidden_states: torch.Tensor,
        residual: torch.Tensor | None,
        attn_in: torch.Tensor | None = None,
    ) -> tuple[torch.Tensor, torch.Tensor]:
        count = len(positions)
        # Under sequence parallelism, a rank holds only some of the tokens.
        if count > MOST_TOKENS or len(hidden_states) < count or self._router is None:
            return super().forward(positions, hidden_states, residual, attn_in)
        if residual is None:
            residual, normed = hidden_states, self.input_layernorm(hidden_states) if attn_in is None else attn_in
        else:
            normed, residual = fused_allreduce_rms_norm(hidden_states, residual, self.input_layernorm)
        attended = tensor_model_parallel_all_reduce(self.self_attn(positions, normed))
        norm = Norm(self.post_attention_layernorm.weight, self.post_attention_layernorm.variance_epsilon)
        routing = kernels_for(attended.device).route(
            attended.contiguous(), residual.contiguous(), norm, self._router, get_moe_padding_mask(count)
        )
        return moe.run_experts(self.mlp, routing), routing.residual
