"""This module halves the bytes that linear layers read, because a CPU decodes as fast as it can read the weights."""

import torch

_WORTH_PACKING = 1 << 17
_FP16_SMALLEST = 2.0**-24


def pack_linear_layers(model: torch.nn.Module) -> None:
    """Hold large weights in fp16 where that loses nothing, as with a BF16 checkpoint. Arithmetic stays in fp32."""
    if "fbgemm" not in torch.backends.quantized.supported_engines:  # Only x86 has fbgemm.
        return
    for layer in model.modules():
        if (
            hasattr(layer, "cpu_linear")
            and layer.weight is not None
            and layer.weight.numel() >= _WORTH_PACKING
            and getattr(layer, "bias", None) is None
        ):
            weight = layer.weight.data
            if (weight.half().float() - weight).abs().max() <= _FP16_SMALLEST:
                packed = torch.ops.quantized.linear_prepack_fp16(weight, None)
                layer.cpu_linear = lambda inputs, *_, packed=packed: torch.ops.quantized.linear_dynamic_fp16(
                    inputs, packed
                )
