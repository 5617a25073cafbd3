"""Pack weights as INT8 or NVFP4 in compressed-tensors' layout, and dequantize them to fp32."""

import torch
from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
from compressed_tensors.compressors.pack_quantized.helpers import unpack_from_int32
from torch import Tensor

from rigserve.patches.kernels.attention.rows import encode_e2m1
from rigserve.patches.kernels.formats import E2M1_MAX, E4M3_MAX, E4M3_SMALLEST, FP4_GROUP

INT8_GROUP = 128


def int8_steps(groups: Tensor) -> Tensor:
    """Return the symmetric INT8 scale of each group along the last axis."""
    return groups.abs().amax(-1, keepdim=True).clamp_(min=1e-8).div_(127)


def pack_int8(weight: Tensor) -> tuple[Tensor, Tensor]:
    """Return int32 words [rows, columns / 4] and BF16 scales [rows, columns / 128].

    As in the public recipe, values are rounded with the fp32 scale, and only then is the scale rounded to BF16.
    """
    groups = weight.unflatten(1, (-1, INT8_GROUP)).to(torch.float32, copy=True)
    steps = int8_steps(groups)
    codes = groups.div_(steps).round_().add_(128).to(torch.uint8)
    return codes.flatten(1).view(torch.int32), steps[..., 0].bfloat16()


def pack_nvfp4(weight: Tensor, largest: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return the packed values, their e4m3 scales and the global multiplier.

    No weight that shares the multiplier may exceed `largest` in magnitude.
    """
    multiplier = largest.clamp(min=1e-20) / (E2M1_MAX * E4M3_MAX)
    groups = weight.float().unflatten(1, (-1, FP4_GROUP))
    scales = (groups.abs().amax(-1) / E2M1_MAX / multiplier).clamp(E4M3_SMALLEST, E4M3_MAX).to(torch.float8_e4m3fn)
    return encode_e2m1((groups / (scales.float()[..., None] * multiplier)).flatten(1)), scales, multiplier


def _scaled(values: Tensor, scales: Tensor) -> Tensor:
    return (values.unflatten(1, (scales.shape[1], -1)) * scales[..., None]).flatten(1)


def dequantize_integers(packed: Tensor, scales: Tensor, bits: int = 8) -> Tensor:
    """`packed` is int32 [rows, columns x bits / 32], and `scales` is [rows, groups]."""
    rows, words = packed.shape
    return _scaled(unpack_from_int32(packed, bits, torch.Size((rows, 32 // bits * words))).float(), scales.float())


def dequantize_nvfp4(packed: Tensor, scales: Tensor, multiplier: float) -> Tensor:
    """`packed` is uint8 [rows, columns / 2]. ModelOpt stores the multiplier, and compressed-tensors its reciprocal."""
    rows, pairs = packed.shape
    return _scaled(unpack_fp4_from_uint8(packed, rows, 2 * pairs, torch.float32), scales.float() * multiplier)


def dequantize(parts: dict[str, Tensor], integer_bits: int = 8) -> Tensor | None:
    """Dequantize a weight from its tensors, keyed by their names in the checkpoint. Return None if any is missing."""
    match parts:
        case {"weight_packed": packed, "weight_scale": scales} if packed.dtype == torch.int32:
            return dequantize_integers(packed, scales, integer_bits)
        case {"weight_packed": packed, "weight_scale": scales, "weight_global_scale": divisor}:
            return dequantize_nvfp4(packed, scales, 1 / divisor.item())
        case {"weight": packed, "weight_scale": scales, "weight_scale_2": multiplier}:
            return dequantize_nvfp4(packed, scales, multiplier.item())
    return None
