"""These kernels write the KV cache. For each token, one program normalises, rotates, quantises and stores the key."""

import torch
import triton
import triton.language as tl

from rigserve.patches.kernels import numerics
from rigserve.patches.kernels.attention import fp4
from rigserve.patches.kernels.formats import IndexFormat, Norm, Rope
from rigserve.patches.kernels.numerics import (
    E4M3_MAX,
    FP8_SCALE_FLOOR,
    INDEX_DIM,
    INT8_SCALE_FLOOR,
    LATENT,
    PAGE,
    ROTATED,
    ROTATED_AT,
    SCALES_AT,
    TILE,
    TILES,
)
from rigserve.placement.plan import KvCache


@triton.jit
def _rms_norm(source: tl.tensor, weight: tl.tensor, eps: float, width: tl.constexpr, block: tl.constexpr) -> tl.tensor:
    at = tl.arange(0, block)
    values = tl.load(source + at, at < width, 0.0).to(tl.float32)
    gain = tl.load(weight + at, at < width, 0.0).to(tl.float32)
    return values * tl.rsqrt(tl.sum(values * values) / width + eps) * gain


@triton.jit
def _encode(values: tl.tensor, stored: tl.constexpr) -> tl.tensor:
    """Round scaled values to one byte each: an integer if `stored` is `int8`, and otherwise an e4m3 code."""
    return numerics.round_to_integer(values).to(tl.int8) if stored == "int8" else numerics.encode_e4m3(values)


@triton.jit
def _store_tiles(row: tl.tensor, latent: tl.tensor, kv_cache: tl.constexpr) -> None:
    """Quantise an fp32 `latent` [512], and store its codes and scales in an `int8` or `fp8` row."""
    tiles = tl.reshape(latent, (TILES, TILE))
    peaks = tl.max(tl.abs(tiles), 1)
    if kv_cache == "int8":
        scales = numerics.round_up(tl.maximum(tl.div_rn(peaks, 127.0), INT8_SCALE_FLOOR), 16)
    else:
        scales = numerics.round_up(tl.maximum(tl.div_rn(peaks, E4M3_MAX), FP8_SCALE_FLOOR), 23)
    codes = _encode(tl.div_rn(tiles, scales[:, None]), kv_cache)
    tl.store(row.to(tl.pointer_type(tl.int8)) + tl.arange(0, LATENT), tl.reshape(codes, (LATENT,)))
    tl.store((row + SCALES_AT).to(tl.pointer_type(tl.float32)) + tl.arange(0, TILES), scales)


@triton.jit
def _write_latents(
    projected: tl.tensor,
    token_stride: int,
    positions: tl.tensor,
    q_weight: tl.tensor,
    q_eps: float,
    kv_weight: tl.tensor,
    kv_eps: float,
    cos_sin: tl.tensor,
    queries: tl.tensor,
    cache: tl.tensor,
    page_stride: int,
    row_stride: int,
    slots: tl.tensor,
    q_width: tl.constexpr,
    q_block: tl.constexpr,
    kv_cache: tl.constexpr,
    page_rows: tl.constexpr,
) -> None:
    """Normalise each token's query latent, and store its key in the latent cache.

    Grid: (tokens, 2). On the second axis, program 0 takes the query and program 1 the key.

        projected  [tokens, q_width + 512 + 64], with rows `token_stride` apart
        positions  int64 [tokens]
        q_weight   [q_width]
        kv_weight  [512]
        cos_sin    [positions, 64], or None if `projected` and the rows have no rotary part
        queries    [tokens, q_width], written
        cache      [pages, page_rows, row], written, with strides `page_stride`, `row_stride` and 1; quantised: bytes
        slots      int64 [tokens], page x page_rows + row, or negative to skip a token; None stores no keys
    """
    token = tl.program_id(0).to(tl.int64)
    source = projected + token * token_stride
    if tl.program_id(1) == 0:
        at = tl.arange(0, q_block)
        tl.store(queries + token * q_width + at, _rms_norm(source, q_weight, q_eps, q_width, q_block), at < q_width)
    elif slots is not None:
        slot = tl.load(slots + token).to(tl.int64)
        if slot >= 0:
            row = cache + slot // page_rows * page_stride + slot % page_rows * row_stride
            latent = _rms_norm(source + q_width, kv_weight, kv_eps, LATENT, LATENT)
            if kv_cache == "bf16":
                tl.store(row + tl.arange(0, LATENT), latent)
                tail = row + LATENT
            elif kv_cache == "nvfp4":
                fp4.store_latent(row, latent)
                tail = (row + fp4.ROTATED_AT).to(tl.pointer_type(tl.int8))
            else:
                _store_tiles(row, latent, kv_cache)
                tail = (row + ROTATED_AT).to(tl.pointer_type(tl.bfloat16))
            if cos_sin is not None:
                even, odd = numerics.pair_offsets(ROTATED, True)
                first = tl.load(source + q_width + LATENT + even).to(tl.float32)
                second = tl.load(source + q_width + LATENT + odd).to(tl.float32)
                first, second = numerics.rotate(first, second, cos_sin, tl.load(positions + token))
                if kv_cache == "nvfp4":
                    first, second = fp4.encode_unscaled(first), fp4.encode_unscaled(second)
                tl.store(tail + even, first)
                tl.store(tail + odd, second)


def write_latents(
    projected: torch.Tensor,
    positions: torch.Tensor,
    q_norm: Norm,
    kv_norm: Norm,
    rope: Rope | None,
    cache: torch.Tensor,
    slots: torch.Tensor | None,
    kv_cache: KvCache,
) -> torch.Tensor:
    """Store the keys of `projected` [tokens, query + 512 + 64] in `cache`, and return the queries [tokens, query].

    `projected` needs a last stride of 1. The grid is (tokens, 2). `reference.write_latents` holds the contract.
    """
    assert rope is None or rope.interleaved, "latent keys rotate in neighbouring pairs"
    tokens, width = len(projected), len(q_norm.weight)
    queries = projected.new_empty(tokens, width)
    target = (None, 0, 0) if slots is None else (cache, cache.stride(0), cache.stride(1))
    _write_latents[tokens, 2](
        *(projected, projected.stride(0), positions, q_norm.weight, q_norm.eps, kv_norm.weight, kv_norm.eps),
        *(rope and rope.cos_sin, queries, *target, slots, width, triton.next_power_of_2(width), kv_cache),
        page_rows=PAGE if slots is None else cache.shape[1],
    )
    return queries


@triton.jit
def _write_index_keys(
    keys: tl.tensor,
    token_stride: int,
    positions: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    eps: float,
    cos_sin: tl.tensor,
    cache: tl.tensor,
    page_stride: int,
    slots: tl.tensor,
    interleaved: tl.constexpr,
    index_format: tl.constexpr,
) -> None:
    """Apply a layer norm and RoPE to each token's index key, and store its codes and its scale.

    Grid: (tokens,).

        keys          [tokens, 128], with rows `token_stride` apart
        positions     int64 [tokens]
        weight, bias  fp32 [128]
        cos_sin       [positions, 64]
        cache         uint8 [pages, 64, 132], the index cache of `formats`, written, with pages `page_stride` apart
        slots         int64 [tokens], page x 64 + row, or negative to skip a token
    """
    token = tl.program_id(0).to(tl.int64)
    slot = tl.load(slots + token).to(tl.int64)
    if slot >= 0:
        left, right = numerics.pair_offsets(INDEX_DIM, interleaved)
        first = tl.load(keys + token * token_stride + left).to(tl.float32)
        second = tl.load(keys + token * token_stride + right).to(tl.float32)
        mean = tl.sum(first + second) / INDEX_DIM
        first, second = first - mean, second - mean
        inv_std = tl.rsqrt(tl.sum(first * first + second * second) / INDEX_DIM + eps)
        first = first * inv_std * tl.load(weight + left) + tl.load(bias + left)
        second = second * inv_std * tl.load(weight + right) + tl.load(bias + right)
        first, second = numerics.rotate(first, second, cos_sin, tl.load(positions + token))

        scale = numerics.index_scale(tl.max(tl.maximum(tl.abs(first), tl.abs(second))), index_format)
        page = cache + slot // PAGE * page_stride
        codes = (page + slot % PAGE * INDEX_DIM).to(tl.pointer_type(tl.int8))
        tl.store(codes + left, _encode(tl.div_rn(first, scale), index_format))
        tl.store(codes + right, _encode(tl.div_rn(second, scale), index_format))
        tl.store((page + PAGE * INDEX_DIM).to(tl.pointer_type(tl.float32)) + slot % PAGE, scale)


def write_index_keys(
    keys: torch.Tensor,
    positions: torch.Tensor,
    norm: Norm,
    rope: Rope,
    cache: torch.Tensor,
    slots: torch.Tensor,
    index_format: IndexFormat = "e4m3",
) -> None:
    """Store `keys` [tokens, 128], which need a last stride of 1, in the index cache at `slots` [tokens].

    The grid is (tokens,). `reference.write_index_keys` holds the contract.
    """
    _write_index_keys[(len(keys),)](
        *(keys, keys.stride(0), positions, norm.weight, norm.bias, norm.eps, rope.cos_sin),
        *(cache, cache.stride(0), slots, rope.interleaved, index_format),
        num_warps=1,
    )
