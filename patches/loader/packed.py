"""The values that packed weights stand for, in fp32."""

import torch
from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
from compressed_tensors.compressors.pack_quantized.helpers import unpack_from_int32
from torch import Tensor


def _scaled(values: Tensor, scales: Tensor) -> Tensor:
    return (values.unflatten(1, (scales.shape[1], -1)) * scales[..., None]).flatten(1)


def widen_int8(packed: Tensor, scales: Tensor) -> Tensor:
    """`packed` is int32 [rows, columns / 4], and `scales` is [rows, groups]."""
    rows, words = packed.shape
    return _scaled(unpack_from_int32(packed, 8, torch.Size((rows, 4 * words))).float(), scales.float())


def widen_nvfp4(packed: Tensor, scales: Tensor, multiplier: float) -> Tensor:
    """`packed` is uint8 [rows, columns / 2]. ModelOpt stores the multiplier, and compressed-tensors its reciprocal."""
    rows, pairs = packed.shape
    return _scaled(unpack_fp4_from_uint8(packed, rows, 2 * pairs, torch.float32), scales.float() * multiplier)
