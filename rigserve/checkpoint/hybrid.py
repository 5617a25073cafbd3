"""Quantise weights to the hybrid format's INT8, and build its quantization_config with compressed-tensors."""

from typing import Any

import numpy as np
import torch
from compressed_tensors.quantization import QuantizationArgs, QuantizationConfig, QuantizationScheme
from torch import Tensor

from rigserve.checkpoint.schema import INT8_GROUP, NVFP4_GROUP
from rigserve.patches.weights.packed import pack_int8

DTYPES = {
    "BF16": torch.bfloat16,
    "F16": torch.float16,
    "F32": torch.float32,
    "F8_E4M3": torch.float8_e4m3fn,
    "I32": torch.int32,
    "U8": torch.uint8,
}


def as_tensor(data: np.ndarray, dtype: str) -> Tensor:
    """View bytes as a flat tensor of a safetensors dtype, without copying them."""
    return torch.from_numpy(data).view(DTYPES[dtype])


def quantise_int8(data: np.ndarray, dtype: str) -> tuple[np.ndarray, np.ndarray]:
    """Quantise the bytes of whole groups of weights. Return the bytes of `weight_packed` and `weight_scale`."""
    packed, steps = pack_int8(as_tensor(data, dtype).view(1, -1))
    return packed.view(torch.uint8).numpy().ravel(), steps.view(torch.uint8).numpy().ravel()


def quantization_config(layers: int, mtp_layers: int) -> dict[str, Any]:
    """Return the hybrid's block for config.json. It leaves the MTP layers unquantised."""
    # The targets include vLLM's fused modules, because vLLM looks those names up first.
    attention = "q_proj|q_a_proj|q_b_proj|kv_a_proj_with_mqa|kv_b_proj|o_proj|fused_qkv_a_proj"
    mlp = "gate_proj|up_proj|down_proj|gate_up_proj"
    experts = QuantizationScheme(
        targets=[r"re:.*\.mlp\.experts\..*"],
        format="nvfp4-pack-quantized",
        weights=QuantizationArgs(
            type="float", num_bits=4, strategy="tensor_group", group_size=NVFP4_GROUP, scale_dtype=torch.float8_e4m3fn
        ),
    )
    others = QuantizationScheme(
        targets=[rf"re:.*\.self_attn\.({attention})$", rf"re:.*\.mlp\.(shared_experts\.)?({mlp})$"],
        format="pack-quantized",
        weights=QuantizationArgs(type="int", num_bits=8, strategy="group", group_size=INT8_GROUP),
    )
    mtp = [rf"re:.*layers\.{layer}\..*" for layer in range(layers, layers + mtp_layers)]
    config = QuantizationConfig(
        config_groups={"group_0": experts, "group_1": others},
        format="mixed-precision",
        quantization_status="compressed",
        ignore=["lm_head", "re:.*embed_tokens$", r"re:.*\.mlp\.gate$", r"re:.*\.indexer\..*", *mtp],
    )
    return dict(config.model_dump(mode="json"))
