"""Quantise the sample's experts to NVFP4 in ModelOpt's format, which the published GLM-5.3 checkpoint uses."""

from typing import Any

import torch
from torch import Tensor

from rigserve.checkpoint.schema import NVFP4_GROUP
from rigserve.placement.models.shards import layer_of

_E2M1_MAX, _E4M3_MAX = 6, 448
_ACTIVATION_MAX = 16


def modelopt_config(layers: int, prefix: str = "model.") -> dict[str, Any]:
    """Return a ModelOpt quantization_config for the sample's routed experts. Its layers' names begin with `prefix`."""
    nvfp4 = {"dynamic": False, "num_bits": 4, "type": "float", "group_size": NVFP4_GROUP}
    kept = [
        f"{prefix}layers.{layer}.{part}*" for layer in range(1, layers) for part in ("mlp.shared_experts", "self_attn")
    ]
    return {
        "quant_method": "modelopt",
        "quant_algo": "NVFP4",
        "config_groups": {"group_0": {"input_activations": nvfp4, "weights": nvfp4, "targets": ["Linear"]}},
        "ignore": ["lm_head", f"{prefix}embed_tokens", f"{prefix}layers.0.*", *kept, f"model.layers.{layers}.*"],
    }


def _quantise(module: str, weight: Tensor, largest: Tensor) -> dict[str, Tensor]:
    # This import takes seconds, and a BF16 sample does not need it.
    from rigserve.patches.weights.packed import pack_nvfp4

    values, scales, multiplier = pack_nvfp4(weight, largest)
    return {
        f"{module}.weight": values,
        f"{module}.weight_scale": scales,
        f"{module}.weight_scale_2": multiplier,
        f"{module}.input_scale": torch.tensor(_ACTIVATION_MAX / (_E2M1_MAX * _E4M3_MAX)),
    }


def quantise_experts(weights: dict[str, Tensor], layers: int) -> dict[str, Tensor]:
    """Return the weights with the routed experts in NVFP4, except for those of the MTP layer."""
    quantised = {}
    for name, weight in weights.items():
        if ".experts." not in name or layer_of(name) == layers:
            quantised[name] = weight
            continue
        # vLLM fuses an expert's gate and up projections, so they must share a multiplier.
        fused = {name.replace("up_proj", "gate_proj"), name.replace("gate_proj", "up_proj")}
        largest = max(weights[each].float().abs().max() for each in fused)
        quantised |= _quantise(name.removesuffix(".weight"), weight, largest)
    return quantised
