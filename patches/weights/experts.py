"""Send 4-bit experts to our kernel at the sizes where tuning found it faster than Marlin on this model of card."""

from dataclasses import replace
from typing import Any

import torch
from vllm.model_executor.layers.fused_moe.activation import ApplyMoEActivationConfig, MoEActivation
from vllm.model_executor.layers.fused_moe.experts.marlin_moe import MarlinExperts

from rigserve.patches.kernels import tuning
from rigserve.patches.kernels.experts import four_bit, grouped
from rigserve.patches.kernels.experts.marlin import PackedExperts
from rigserve.placement.models.quantization import INT4
from rigserve.placement.tuning.workload import ExpertFormat


class TunedExperts(MarlinExperts):
    """This takes over a Marlin layer's state, and falls back to Marlin for any call that our kernel does not cover."""

    def __init__(self, marlin: MarlinExperts) -> None:
        self.__dict__ |= vars(marlin)

    @property
    def format(self) -> ExpertFormat:
        return _shape(self)[2]

    def variants(self, count: int) -> tuple[four_bit.ExpertVariant, four_bit.ExpertVariant] | None:
        return four_bit.tuned_variants(count, *_shape(self))

    def packed(self, w1: torch.Tensor, w2: torch.Tensor) -> tuple[PackedExperts, PackedExperts]:
        first, second = (self.g1_alphas, self.g2_alphas) if self.quant_config.use_nvfp4_w4a16 else (None, None)
        limit = self.activation_config.clamp_limit
        return PackedExperts(w1, self.w1_scale, first, limit), PackedExperts(w2, self.w2_scale, second)

    def apply(self, **call: Any) -> None:
        tokens = call["hidden_states"]
        variants, many = self.variants(len(tokens)), grouped.is_tuned(len(tokens), *_shape(self))
        plain = call["expert_map"] is None and not call["apply_router_weight_on_input"] and self._lora_context is None
        if not (variants or many) or not plain or self._uses_post_gemm2_hook(len(tokens)):
            super().apply(**call)
            return
        layer = (tokens, call["topk_weights"], call["topk_ids"], self.packed(call["w1"], call["w2"]))
        if variants:
            four_bit.run_experts(*layer, variants, call["output"])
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


def _shape(marlin: MarlinExperts) -> tuple[int, int, ExpertFormat]:
    """Return the hidden size, an expert's width and the format."""
    form: ExpertFormat = "nvfp4" if marlin.quant_config.use_nvfp4_w4a16 else "int4"
    return marlin.w2_scale.shape[2], marlin.w1_scale.shape[2] // 2, form


def _is_readable(marlin: MarlinExperts) -> bool:
    """Return whether the weights are NVFP4, or symmetric INT4 in more than one group of 128."""
    if not marlin.quant_config.use_int4_w4a16:
        return bool(marlin.quant_config.use_nvfp4_w4a16)
    groups = marlin.w2_scale.shape[1]
    in_groups = groups > 1 and groups * INT4.group == _shape(marlin)[1]
    return in_groups and marlin.w1_zp is marlin.w2_zp is None and marlin.w2_scale.dtype == torch.bfloat16


def _is_tuned(marlin: MarlinExperts) -> bool:
    config, activation = marlin.moe_config, replace(marlin.activation_config, clamp_limit=None)
    return (
        (config.in_dtype, config.activation, activation)
        == (torch.bfloat16, MoEActivation.SILU, ApplyMoEActivationConfig())
        and marlin.w1_bias is marlin.w2_bias is None
        and _is_readable(marlin)
        and any(
            four_bit.tuned_variants(count, *_shape(marlin)) or grouped.is_tuned(count, *_shape(marlin))
            for count in (*tuning.TUNED_TOKENS, *tuning.PREFILL_TOKENS)
        )
    )
