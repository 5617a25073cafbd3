"""Pack and unpack rows of the latent cache in plain PyTorch. `formats` gives their layouts."""

import math

import torch
from torch import Tensor

from rigserve.patches.kernels import formats
from rigserve.patches.kernels.formats import ROTATED_AT, SCALES_AT
from rigserve.placement.plan import KvCache

_E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)


def pack_rows(latent: Tensor, rotated: Tensor, kv_cache: KvCache) -> Tensor:
    """Return the rows for keys given as fp32 `latent` [..., 512] and `rotated` [..., 64]. `bf16` rows stay fp32."""
    if kv_cache == "bf16":
        return torch.cat([latent, rotated], -1)
    if kv_cache == "nvfp4":
        groups = latent.unflatten(-1, (-1, formats.FP4_GROUP))
        scales = _to_e4m3((groups.abs().amax(-1) / formats.E2M1_MAX).clamp(min=formats.E4M3_SMALLEST))
        codes = encode_e2m1((groups / scales.float()[..., None]).flatten(-2))
        return _join(codes, _to_e4m3(rotated), scales.view(torch.uint8).unflatten(-1, (8, 4)).mT.flatten(-2))
    tiles = latent.unflatten(-1, (formats.TILES, formats.TILE))
    peaks = tiles.abs().amax(-1, keepdim=True)
    if kv_cache == "int8":
        scales = round_up((peaks / 127).clamp(min=formats.INT8_SCALE_FLOOR), dropped_bits=16)
        values = (tiles / scales).round().to(torch.int8)
    else:
        scales = round_up((peaks / formats.E4M3_MAX).clamp(min=formats.FP8_SCALE_FLOOR), dropped_bits=23)
        values = (tiles / scales).to(torch.float8_e4m3fn)
    return _join(values.flatten(-2), scales.flatten(-2), rotated.bfloat16())


def unpack_rows(rows: Tensor, kv_cache: KvCache) -> Tensor:
    """Return the fp32 keys [..., 576] that cache rows stand for."""
    if kv_cache == "bf16":
        return rows.float()
    if kv_cache == "nvfp4":
        pairs, rotated, scales = rows.tensor_split([formats.FP4_ROTATED_AT, formats.FP4_SCALES_AT], -1)
        codes = torch.stack([pairs & 15, pairs >> 4], -1).flatten(-2).long()
        values = torch.tensor([*_E2M1, *(-size for size in _E2M1)], device=rows.device)[codes]
        scales = scales.view(torch.float8_e4m3fn).float().unflatten(-1, (4, 8)).mT.flatten(-2)
        latent = values * scales.repeat_interleave(formats.FP4_GROUP, -1)
        return torch.cat([latent, rotated.view(torch.float8_e4m3fn).float()], -1)
    values = rows[..., :SCALES_AT].view(torch.int8 if kv_cache == "int8" else torch.float8_e4m3fn).float()
    scales = rows[..., SCALES_AT:ROTATED_AT].view(torch.float32).repeat_interleave(formats.TILE, -1)
    return torch.cat([values * scales, rows[..., ROTATED_AT:].view(torch.bfloat16).float()], -1)


def nvfp4_gain(norm_weight: Tensor) -> float:
    """Return the largest power of two by which a layer's latents can be multiplied with no `nvfp4` scale overflowing.

    Early layers' latents are so small that their scales would otherwise underflow. No calibration data is needed: after
    an RMS norm, no value exceeds its weight times the square root of the width.
    """
    largest = float(norm_weight.abs().max()) * len(norm_weight) ** 0.5
    return 2.0 ** math.floor(math.log2(formats.E2M1_MAX * formats.E4M3_MAX / largest)) if largest else 1.0


def encode_e2m1(values: Tensor) -> Tensor:
    """Round to E2M1 codes and pack two in each byte, the first in the low half. Ties go to the even code."""
    size = values.abs().clamp(max=formats.E2M1_MAX)
    codes = torch.where(size < 2, (2 * size).round(), torch.where(size < 4, size.round() + 2, (size / 2).round() + 4))
    codes = (codes + 8 * (values < 0)).to(torch.uint8)
    return codes[..., ::2] | codes[..., 1::2] << 4


def round_up(positive: Tensor, dropped_bits: int) -> Tensor:
    """Round up to an fp32 whose lowest `dropped_bits` are zero, as `numerics.round_up` does."""
    low = (1 << dropped_bits) - 1
    return ((positive.view(torch.int32) + low) & ~low).view(torch.float32)


def _to_e4m3(values: Tensor) -> Tensor:
    return values.clamp(-formats.E4M3_MAX, formats.E4M3_MAX).to(torch.float8_e4m3fn)


def _join(*parts: Tensor) -> Tensor:
    return torch.cat([part.contiguous().view(torch.uint8) for part in parts], -1)
