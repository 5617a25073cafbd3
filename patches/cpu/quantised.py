"""This module lets the CPU engine open quantised checkpoints.

vLLM builds unquantised layers, and our loader dequantises the weights to fill them.
"""

from typing import Any

from vllm.model_executor.layers.quantization import register_quantization_config

from rigserve.patches.weights.plain import PlainLayers

DEQUANTIZED = "rigserve_widened"


def _can_dequantize(group: dict[str, Any]) -> bool:
    weights = group.get("weights") or {}
    kind = (weights.get("type"), weights.get("num_bits"), weights.get("strategy"))
    plain = weights.get("symmetric", True) and weights.get("actorder") not in ("group", True)
    return kind == ("float", 4, "tensor_group") or (
        kind in (("int", 4, "group"), ("int", 8, "group")) and plain and not group.get("input_activations")
    )


@register_quantization_config(DEQUANTIZED)
class Dequantized(PlainLayers):
    """Takes over every checkpoint whose NVFP4, INT4 or INT8 weights the CPU engine's loader can dequantise."""

    NAME = DEQUANTIZED

    @classmethod
    def override_quantization_method(cls, block: dict[str, Any], user_quant: str | None, **kwargs: Any) -> str | None:
        method = block.get("quant_method", "")
        if method.startswith("modelopt"):
            return DEQUANTIZED if block.get("quantization", block).get("quant_algo") == "NVFP4" else None
        groups = block.get("config_groups", {}).values()
        return DEQUANTIZED if method == "compressed-tensors" and all(map(_can_dequantize, groups)) else None
