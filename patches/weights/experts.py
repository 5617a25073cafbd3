"""Send NVFP4 experts to our kernel at the sizes where tuning found it faster than Marlin on this model of card."""

from typing import Any

import torch
from vllm.model_executor.layers.fused_moe.activation import ApplyMoEActivationConfig, MoEActivation
from vllm.model_executor.layers.fused_moe.experts.marlin_moe import MarlinExperts

from rigserve.patches.kernels import tuning
from rigserve.patches.kernels.experts import grouped, nvfp4


class TunedExperts(MarlinExperts):
    """This takes over a Marlin layer's state, and falls back to Marlin for any call that our kernel does not cover."""

    def __init__(self, marlin: MarlinExperts) -> None:
        self.__dict__ |= vars(marlin)

    def variants(self, count: int) -> tuple[nvfp4.ExpertVariant, nvfp4.ExpertVariant] | None:
        return nvfp4.tuned_variants(count, *_shape(self))

    def packed(self, w1: torch.Tensor, w2: torch.Tensor) -> tuple[nvfp4.PackedExperts, nvfp4.PackedExperts]:
        return nvfp4.PackedExperts(w1, self.w1_scale, self.g1_alphas), nvfp4.PackedExperts(
            w2, self.w2_scale, self.g2_alphas
        )

    def apply(self, **call: Any) -> None:
        tokens = call["hidden_states"]
        variants, many = self.variants(len(tokens)), grouped.is_tuned(len(tokens), *_shape(self))
        plain = call["expert_map"] is None and not call["apply_router_weight_on_input"] and self._lora_context is None
        if not (variants or many) or not plain or self._uses_post_gemm2_hook(len(tokens)):
            super().apply(**call)
            return
        layer = (tokens, call["topk_weights"], call["topk_ids"], self.packed(call["w1"], call["w2"]))
        if variants:
            nvfp4.run_experts(*layer, variants, call["output"])
        else:
            grouped.run_experts(*layer, (call["workspace13"], call["workspace2"]), call["output"])


def expert_kernel(layer: Any) -> object:
    """Return the object that multiplies a layer's routed experts."""
    kernel = getattr(layer.quant_method, "moe_kernel", None)
    return kernel.fused_experts if kernel else layer.quant_method


def use_tuned(model: torch.nn.Module) -> int:
    """Switch each layer of Marlin experts that has a tuned variant to TunedExperts. Return how many changed."""
    changed = 0
    for module in model.modules():
        kernel: Any = getattr(getattr(module, "quant_method", None), "moe_kernel", None)
        if kernel and type(kernel.fused_experts) is MarlinExperts and _is_tuned(kernel.fused_experts):
            kernel.impl.fused_experts, changed = TunedExperts(kernel.fused_experts), changed + 1
    return changed


def _shape(marlin: MarlinExperts) -> tuple[int, int]:
    """Return the hidden size and an expert's width."""
    _, tiles, hidden = marlin.w2_scale.shape
    return hidden, 16 * tiles


def _is_tuned(marlin: MarlinExperts) -> bool:
    config = marlin.moe_config
    form = (marlin.quant_config.use_nvfp4_w4a16, config.in_dtype, config.activation, marlin.activation_config)
    return (
        form == (True, torch.bfloat16, MoEActivation.SILU, ApplyMoEActivationConfig())
        and marlin.w1_bias is marlin.w2_bias is None
        and any(
            nvfp4.tuned_variants(count, *_shape(marlin)) or grouped.is_tuned(count, *_shape(marlin))
            for count in (*tuning.TUNED_TOKENS, *tuning.PREFILL_TOKENS)
        )
    )
