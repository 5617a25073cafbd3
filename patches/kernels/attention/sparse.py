"""Sparse latent attention over the paged cache.

A program takes one token, a block of heads and a part of the token's selected keys. It expands each block of keys
once and uses it for both products, while the next block of quantised rows is on its way into registers. A small batch
is cut into enough parts to fill the card, and a second kernel merges them in a fixed order.
"""

import functools
import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from rigserve.patches.kernels import formats, tuning
from rigserve.patches.kernels.attention import fp4, gather
from rigserve.patches.kernels.attention.gather import SLICE, SLICES
from rigserve.patches.kernels.card import DeviceLimits, current_card
from rigserve.patches.kernels.formats import Tokens
from rigserve.patches.kernels.numerics import LATENT, ROTATED
from rigserve.placement.plan import KvCache

_LOWEST = tl.constexpr(formats.LOWEST)
_MAX_PARTS = 64
_MERGE_VALUES = 8192


class Tiling(NamedTuple):
    heads: int
    keys: int
    parts: int
    warps: int


@functools.cache
def tilings_for(top_k: int, kv_cache: KvCache, card: DeviceLimits) -> list[Tiling]:
    """Those that tuning tries."""
    blocks = [(16, 32, 4), (32, 32, 4), *[(32, 64, 8)] * (kv_cache != "bf16" and card.shared_bytes >= 160 << 10)]
    return [
        Tiling(heads, keys, parts, warps)
        for heads, keys, warps in blocks
        for parts in sorted({triton.cdiv(triton.cdiv(top_k, keys), turns) for turns in range(1, top_k + 1)})
        if parts <= _MAX_PARTS
    ]


def choose_tiling(tokens: int, heads: int, top_k: int, kv_cache: KvCache, card: DeviceLimits) -> Tiling:
    """Two resident programs of four warps hide each other's waits best, so blocks are sized for two to fit."""
    tuned = tuning.active.attention.get(tuning.attention_key(kv_cache, tokens, heads, top_k))
    if tuned and tuned in tilings_for(top_k, kv_cache, card):
        return Tiling(*tuned)
    room_kib = card.shared_bytes >> 10
    slots = card.sms * (2 if room_kib >= 160 else 1)
    if heads <= 16 or tokens * 2 * _MAX_PARTS <= slots:
        block_heads, block_keys, warps = 16, 32, 4
    elif kv_cache == "nvfp4":
        # Its decoding leaves four warps too few registers for 32 heads.
        block_heads, block_keys, warps, slots = 32 if room_kib >= 160 else 16, 64, 8, card.sms
    elif kv_cache != "bf16" and room_kib >= 220 and tokens * triton.cdiv(top_k, 64) <= card.sms:
        block_heads, block_keys, warps = 32, 64, 8  # An SM for every block, and half as many parts to merge.
    else:
        block_heads, block_keys, warps = 32, 32, 4
    blocks = triton.cdiv(top_k, block_keys)
    wanted = max(1, min(slots // (tokens * triton.cdiv(heads, block_heads)), _MAX_PARTS))
    # The fewest parts that finish as soon as the wanted number would.
    return Tiling(block_heads, block_keys, triton.cdiv(blocks, triton.cdiv(blocks, wanted)), warps)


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
    counts: tl.tensor,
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
    # Parts take turns, so a context shorter than the top-k still spreads over them.
    start, step = part * block_keys, parts * block_keys
    selected += token * selected_stride
    # Masked by the top-k alone, so that this load need not wait for the length.
    position = gather.load_positions(selected, start, top_k, block_keys)
    table = pages + tl.load(requests + token).to(tl.int64) * pages_stride
    length = tl.load(lengths + token)
    count = tl.minimum(length if counts is None else tl.load(counts + token), top_k)
    gain: tl.constexpr = fp4.SHRINK if kv_cache == "nvfp4" else 1.0

    dim = tl.arange(0, SLICE)
    tail_width: tl.constexpr = SLICE if kv_cache == "bf16" else SLICE // 2
    query: tl.tuple = ()
    mixed: tl.tuple = ()
    for at in tl.static_range(0, LATENT, SLICE):
        query += (tl.load(latent + token * token_stride + head[:, None] * head_stride + at + dim, real, 0.0),)
        mixed += (tl.zeros([block_heads, SLICE], tl.float32),)
    for at in tl.static_range(0, ROTATED, tail_width):
        tail = rotated + (token * heads + head[:, None]) * ROTATED + at
        query += (tl.load(tail + tl.arange(0, tail_width), real, 0.0),)

    prefetch: tl.constexpr = kv_cache != "bf16"  # A block of BF16 rows does not fit beside the sums.
    # A row's address needs its page, which needs its position. Each is loaded a turn before its first use.
    position = tl.where(start + tl.arange(0, block_keys) < count, position, -1)
    scored = position
    next_position = gather.load_positions(selected, start + step, count, block_keys)
    page = gather.load_pages(table, position, length)
    if prefetch:
        rows = gather.load_rows(cache, page_stride, row_stride, page, position, kv_cache)
        position, page = next_position, gather.load_pages(table, next_position, length)
        next_position = gather.load_positions(selected, start + 2 * step, count, block_keys)

    peak = tl.full([block_heads], _LOWEST, tl.float32)
    # Summing over the keys only at the end saves barriers, but takes registers that BF16 rows do not leave.
    totals = tl.zeros([block_heads, 1 if kv_cache == "bf16" else block_keys], tl.float32)
    for first in range(start, count, step):
        valid = gather.is_visible(scored, length)
        if not prefetch:
            rows = gather.load_rows(cache, page_stride, row_stride, page, position, kv_cache)
        keys = gather.expand_rows(rows, cache.dtype.element_ty, kv_cache, latent.dtype.element_ty)
        # These loads must precede the first product. After its barrier, ptxas would put them off until the next.
        if prefetch:
            rows = gather.load_rows(cache, page_stride, row_stride, page, position, kv_cache)
        position, page = next_position, gather.load_pages(table, next_position, length)
        next_position = gather.load_positions(selected, first + (3 if prefetch else 2) * step, count, block_keys)
        scored = gather.load_positions(selected, first + step, count, block_keys)

        scores = tl.zeros([block_heads, block_keys], tl.float32)
        for index in tl.static_range(len(keys)):
            scores = tl.dot(query[index], tl.trans(keys[index]), scores)
        scores = tl.where(valid[None, :], scores * (scale_log2 * gain), float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        shares, fade = tl.exp2(scores - new_peak[:, None]), tl.exp2(peak - new_peak)[:, None]
        totals = totals * fade + (tl.sum(shares, 1)[:, None] if kv_cache == "bf16" else shares)
        shares = shares.to(latent.dtype.element_ty)
        updated: tl.tuple = ()
        for index in tl.static_range(SLICES):
            updated += (tl.dot(shares, keys[index], mixed[index] * fade),)
        mixed, peak = updated, new_peak

    # With any key the total is at least 1, and with none this leaves zeros.
    total = tl.maximum(tl.sum(totals, 1), 0.5)
    slot = (token * heads + head) * parts + part
    for index in tl.static_range(SLICES):
        tl.store(out + slot[:, None] * LATENT + index * SLICE + dim, mixed[index] * (1.0 / total * gain)[:, None], real)
    tl.store(log_sums + slot, peak + tl.log2(total), head < heads)


@triton.jit(do_not_specialize=["sum_vector_stride", "sum_part_stride", "parts"])
def _merge(
    partial: tl.tensor,
    vector_stride: int,
    part_stride: int,
    log_sums: tl.tensor,
    sum_vector_stride: int,
    sum_part_stride: int,
    out: tl.tensor,
    merged_sums: tl.tensor,
    parts: int,
    block_parts: tl.constexpr,
    width: tl.constexpr,
) -> None:
    vector, part = tl.program_id(0).to(tl.int64), tl.arange(0, block_parts)
    dim = tl.program_id(1) * width + tl.arange(0, width)
    sources = partial + vector * vector_stride + part[:, None] * part_stride + dim
    values = tl.load(sources, (part < parts)[:, None], 0.0).to(tl.float32)
    log_sum = tl.load(log_sums + vector * sum_vector_stride + part * sum_part_stride, part < parts, float("-inf"))
    shares = tl.exp2(log_sum - tl.max(log_sum))
    tl.store(out + vector * LATENT + dim, tl.sum(values * shares[:, None], 0) / tl.sum(shares))
    if tl.program_id(1) == 0:
        tl.store(merged_sums + vector, tl.max(log_sum) + tl.log2(tl.sum(shares)))


def merge_attention(partial: torch.Tensor, log_sums: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    vectors, parts = log_sums.shape
    out, merged_sums = partial.new_empty(vectors, formats.LATENT), log_sums.new_empty(vectors)
    block_parts = triton.next_power_of_2(parts)
    width = min(formats.LATENT, _MERGE_VALUES // block_parts)
    _merge[vectors, formats.LATENT // width](
        *(partial, *partial.stride()[:2], log_sums, *log_sums.stride(), out, merged_sums, parts, block_parts, width),
        num_warps=2,
    )
    return out, merged_sums


def sparse_attention(
    latent: torch.Tensor,
    rotated: torch.Tensor,
    cache: torch.Tensor,
    selected: torch.Tensor,
    tokens: Tokens,
    scale: float,
    kv_cache: KvCache,
    counts: torch.Tensor | None = None,
    tiling: Tiling | None = None,
) -> tuple[torch.Tensor, torch.Tensor]:
    count, heads, _ = latent.shape
    tiling = tiling or choose_tiling(count, heads, selected.shape[1], kv_cache, current_card())
    out = latent.new_empty(count * heads, tiling.parts, formats.LATENT)
    log_sums = latent.new_empty(count * heads, tiling.parts, dtype=torch.float32)
    rows = cache if kv_cache == "bf16" else cache.view(torch.int8)
    _attend[count, tiling.parts, triton.cdiv(heads, tiling.heads)](
        *(latent, latent.stride(0), latent.stride(1), rotated, rows, rows.stride(0), rows.stride(1)),
        *(selected, selected.stride(0), tokens.requests, tokens.lengths, counts, tokens.pages, tokens.pages.stride(0)),
        *(out, log_sums, scale * math.log2(math.e), selected.shape[1], heads, tiling.heads, tiling.keys, kv_cache),
        num_warps=tiling.warps,
        num_stages=1,
        maxnreg=255,  # Left to itself, ptxas spills to fit two programs of eight warps.
    )
    if tiling.parts > 1:
        out, log_sums = merge_attention(out, log_sums)
    return out.view(count, heads, formats.LATENT), log_sums.view(count, heads)
