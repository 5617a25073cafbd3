"""Sparse latent attention over the paged cache.

A program takes one token, a block of heads and a part of the token's selected keys. It expands each block of keys
once and uses it for both products. A small batch is cut into enough parts to fill the card, and a second kernel
merges them in a fixed order.
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from patches.kernels import formats, numerics
from patches.kernels.card import Card, current_card
from patches.kernels.formats import Tokens
from patches.kernels.numerics import E4M3_OVER_FP16, LATENT, PAGE, ROTATED, ROTATED_AT, SCALES_AT, TILE, TILES
from placement.plan import KvCache

# Stands for minus infinity, where a difference of two must not be NaN.
_LOWEST = tl.constexpr(-1e38)
_MAX_PARTS = 64


class Tiling(NamedTuple):
    heads: int
    keys: int
    parts: int
    warps: int


def choose_tiling(tokens: int, heads: int, top_k: int, kv_cache: KvCache, card: Card) -> Tiling:
    """Two resident programs of four warps hide each other's loads best, so blocks are sized for two to fit."""
    room_kib = card.shared_bytes >> 10
    if heads <= 16 or tokens * 2 * _MAX_PARTS <= 2 * card.sms or (kv_cache == "bf16" and room_kib < 160):
        block_heads, block_keys, warps = 16, 32, 4
    elif kv_cache == "bf16" or room_kib < 160:
        block_heads, block_keys, warps = 32, 32, 8
    elif room_kib < 220:
        block_heads, block_keys, warps = 32, 32, 4
    else:
        block_heads, block_keys, warps = 32, 64, 8 if tokens * triton.cdiv(top_k, 64) <= card.sms else 4
    wanted = 2 * card.sms // (tokens * triton.cdiv(heads, block_heads))
    parts = max(1, min(wanted, triton.cdiv(top_k, block_keys), _MAX_PARTS))
    return Tiling(block_heads, block_keys, 1 << (parts.bit_length() - 1), warps)


@triton.jit
def _load_keys(
    rows: tl.tensor, valid: tl.tensor, dtype: tl.constexpr, kv_cache: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    if kv_cache == "bf16":
        latent = tl.load(rows[:, None] + tl.arange(0, LATENT), valid[:, None], 0.0)
        tail = rows + LATENT
    else:
        tile = tl.arange(0, TILES)
        at = tile[:, None] * TILE + tl.arange(0, TILE)
        codes = tl.load(rows[:, None, None] + at, valid[:, None, None], 0)
        scales_at = (rows + SCALES_AT).to(tl.pointer_type(tl.float32))
        scales = tl.load(scales_at[:, None] + tile, valid[:, None], 0.0)[:, :, None]
        if kv_cache == "int8":
            tiles = numerics.decode_int8(codes, scales, dtype)
        else:
            tiles = (numerics.decode_e4m3(codes, reused=True).to(tl.float32) * (scales * E4M3_OVER_FP16)).to(dtype)
        latent = tl.reshape(tiles, (rows.shape[0], LATENT))
        tail = (rows + ROTATED_AT).to(tl.pointer_type(tl.bfloat16))
    return latent, tl.load(tail[:, None] + tl.arange(0, ROTATED), valid[:, None], 0.0).to(dtype)


@triton.jit
def _attend(
    latent: tl.tensor,
    token_stride: int,
    head_stride: int,
    rotated: tl.tensor,
    cache: tl.tensor,
    page_stride: int,
    row_stride: int,
    selected: tl.tensor,
    selected_stride: int,
    requests: tl.tensor,
    lengths: tl.tensor,
    pages: tl.tensor,
    pages_stride: int,
    out: tl.tensor,
    log_sums: tl.tensor,
    scale_log2: float,
    top_k: int,
    heads: tl.constexpr,
    block_heads: tl.constexpr,
    block_keys: tl.constexpr,
    kv_cache: tl.constexpr,
) -> None:
    token, part, parts = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.num_programs(1)
    head = tl.program_id(2) * block_heads + tl.arange(0, block_heads)
    real = (head < heads)[:, None]
    dim = tl.arange(0, LATENT)
    query = tl.load(latent + token * token_stride + head[:, None] * head_stride + dim, real, 0.0)
    query_tail = tl.load(rotated + (token * heads + head[:, None]) * ROTATED + tl.arange(0, ROTATED), real, 0.0)
    table = pages + tl.load(requests + token).to(tl.int64) * pages_stride
    length = tl.load(lengths + token)
    count = tl.minimum(length, top_k)

    peak = tl.full([block_heads], _LOWEST, tl.float32)
    total = tl.zeros([block_heads], tl.float32)
    mixed = tl.zeros([block_heads, LATENT], tl.float32)
    # Parts take turns, so a context shorter than the top-k still spreads over them.
    for first in range(part * block_keys, count, parts * block_keys):
        entry = first + tl.arange(0, block_keys)
        position = tl.load(selected + token * selected_stride + entry, entry < count, -1)
        valid = (position >= 0) & (position < length)
        page = tl.load(table + position // PAGE, valid, 0).to(tl.int64)
        rows = cache + page * page_stride + position % PAGE * row_stride
        keys, keys_tail = _load_keys(rows, valid, query.dtype, kv_cache)

        scores = tl.dot(query, tl.trans(keys), tl.dot(query_tail, tl.trans(keys_tail)))
        scores = tl.where(valid[None, :], scores * scale_log2, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        shares, fade = tl.exp2(scores - new_peak[:, None]), tl.exp2(peak - new_peak)
        total = total * fade + tl.sum(shares, 1)
        mixed = tl.dot(shares.to(keys.dtype), keys, mixed * fade[:, None])
        peak = new_peak

    # With any key the total is at least 1, and with none this leaves zeros.
    total = tl.maximum(total, 0.5)
    slot = (token * heads + head) * parts + part
    tl.store(out + slot[:, None] * LATENT + dim, mixed * (1.0 / total)[:, None], real)
    if log_sums is not None:
        tl.store(log_sums + slot, peak + tl.log2(total), head < heads)


@triton.jit
def _merge(partial: tl.tensor, log_sums: tl.tensor, out: tl.tensor, parts: tl.constexpr) -> None:
    vector = tl.program_id(0).to(tl.int64)
    slot = vector * parts + tl.arange(0, parts)
    dim = tl.program_id(1) * TILE + tl.arange(0, TILE)
    values = tl.load(partial + slot[:, None] * LATENT + dim).to(tl.float32)
    log_sum = tl.load(log_sums + slot)
    shares = tl.exp2(log_sum - tl.max(log_sum))
    tl.store(out + vector * LATENT + dim, tl.sum(values * shares[:, None], 0) / tl.sum(shares))


def sparse_attention(
    latent: torch.Tensor,
    rotated: torch.Tensor,
    cache: torch.Tensor,
    selected: torch.Tensor,
    tokens: Tokens,
    scale: float,
    kv_cache: KvCache,
    tiling: Tiling | None = None,
) -> torch.Tensor:
    count, heads, _ = latent.shape
    tiling = tiling or choose_tiling(count, heads, selected.shape[1], kv_cache, current_card())
    out = partial = latent.new_empty(count, heads, formats.LATENT)
    log_sums = None
    if tiling.parts > 1:
        partial = latent.new_empty(count, heads, tiling.parts, formats.LATENT)
        log_sums = latent.new_empty(count, heads, tiling.parts, dtype=torch.float32)
    rows = cache if kv_cache == "bf16" else cache.view(torch.int8)
    _attend[count, tiling.parts, triton.cdiv(heads, tiling.heads)](
        *(latent, latent.stride(0), latent.stride(1), rotated, rows, rows.stride(0), rows.stride(1)),
        *(selected, selected.stride(0), tokens.requests, tokens.lengths, tokens.pages, tokens.pages.stride(0)),
        *(partial, log_sums, scale * math.log2(math.e), selected.shape[1], heads, tiling.heads, tiling.keys, kv_cache),
        num_warps=tiling.warps,
        num_stages=1,
    )
    if log_sums is not None:
        _merge[count * heads, formats.TILES](partial, log_sums, out, tiling.parts, num_warps=2)
    return out
