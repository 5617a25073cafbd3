"""Quantise the sample's experts to INT4 in compressed-tensors' format, which most owners of GLM-5.3-Flash run."""

from typing import Any

import torch
from torch import Tensor

from rigserve.checkpoint.schema import INT4_GROUP
from rigserve.placement.models.shards import layer_of

_LARGEST = 7


def int4_config(layers: int) -> dict[str, Any]:
    """Return a quantization_config for the routed experts of every layer but the MTP layer."""
    weights = {"type": "int", "num_bits": 4, "strategy": "group", "group_size": INT4_GROUP, "symmetric": True}
    return {
        "quant_method": "compressed-tensors",
        "format": "pack-quantized",
        "quantization_status": "compressed",
        "config_groups": {"group_0": {"targets": [r"re:.*mlp\.experts\..*"], "weights": weights}},
        "ignore": ["lm_head", rf"re:.*layers\.{layers}\..*"],
    }


def quantise_experts(weights: dict[str, Tensor], layers: int) -> dict[str, Tensor]:
    """Return the weights with the routed experts in INT4, except for those of the MTP layer."""
    quantised = {}
    for name, weight in weights.items():
        if ".experts." not in name or layer_of(name) == layers:
            quantised[name] = weight
            continue
        groups = weight.float().unflatten(1, (-1, INT4_GROUP))
        scales = (groups.abs().amax(-1) / _LARGEST).bfloat16()
        codes = (groups / scales[..., None]).round().clamp(-_LARGEST, _LARGEST).add(8).to(torch.uint8).flatten(1)
        packed = (codes[:, ::2] | codes[:, 1::2] << 4).view(torch.int32)
        quantised |= {f"{name}_packed": packed, f"{name}_scale": scales, f"{name}_shape": torch.tensor(weight.shape)}
    return quantised
