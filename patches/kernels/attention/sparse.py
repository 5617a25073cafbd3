"""Compute sparse multi-head latent attention (MLA) over the paged KV cache.

A program takes one token, a block of heads and a part of the token's selected keys. It dequantizes each block of keys
once and uses it for both products, while the next block of quantised rows is on its way into registers. As in
flash-decoding, a small batch's keys are split into enough parts to fill the card, and a second kernel merges the parts
in a fixed order.
"""

import functools
import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from rigserve.patches.kernels import formats, tuning
from rigserve.patches.kernels.attention import async_int8, fp4, gather
from rigserve.patches.kernels.attention.gather import SLICE, SLICES
from rigserve.patches.kernels.card import DeviceLimits, current_limits
from rigserve.patches.kernels.formats import Tokens
from rigserve.patches.kernels.numerics import LATENT, ROTATED
from rigserve.placement.plan import KvCache

_LOWEST = tl.constexpr(formats.LOWEST)
_MAX_PARTS = 64
_MERGE_VALUES = 8192


class Tiling(NamedTuple):
    """A tiling gives a program's heads, its keys per iteration, the parts per token, and a program's warps.

    On `int8` rows, 64 keys with four warps select the kernel in `async_int8`.
    """

    heads: int
    keys: int
    parts: int
    warps: int


@functools.cache
def tilings_for(top_k: int, kv_cache: KvCache, limits: DeviceLimits) -> list[Tiling]:
    """Return the tilings that tuning may choose from."""
    blocks = [(16, 32, 4), (32, 32, 4), *[(32, 64, 8)] * (kv_cache != "bf16" and limits.large_shared_memory)]
    if kv_cache == "int8":
        blocks += [(heads, async_int8.KEYS, async_int8.WARPS) for heads in (16, *[32] * limits.large_shared_memory)]
    return [
        Tiling(heads, keys, parts, warps)
        for heads, keys, warps in blocks
        for parts in sorted({triton.cdiv(triton.cdiv(top_k, keys), turns) for turns in range(1, top_k + 1)})
        if parts <= _MAX_PARTS
    ]


def choose_tiling(tokens: int, heads: int, top_k: int, kv_cache: KvCache, limits: DeviceLimits) -> Tiling:
    """Return the tuned tiling for this work if there is one, or else a default for the card's limits.

    Two resident programs of four warps hide each other's latency best, so the default blocks are sized for two to fit.
    """
    tuned = tuning.active.attention.get(tuning.attention_key(kv_cache, tokens, heads, top_k))
    if tuned and tuned in tilings_for(top_k, kv_cache, limits):
        return Tiling(*tuned)
    slots = limits.sms * (2 if limits.large_shared_memory else 1)
    if tokens * 2 * _MAX_PARTS <= slots:
        block_heads, block_keys, warps = 16, 32, 4
    elif kv_cache == "int8" and limits.large_shared_memory:
        # While each program has only a few blocks of keys, more programs are worth reading the keys twice.
        few = heads <= 16 or tokens * triton.cdiv(heads, 32) * 16 <= slots
        block_heads, block_keys, warps = 16 if few else 32, async_int8.KEYS, async_int8.WARPS
    elif heads <= 16:
        block_heads, block_keys, warps = 16, 32, 4
    elif kv_cache == "nvfp4":
        # Dequantizing NVFP4 leaves four warps too few registers for 32 heads.
        block_heads, block_keys, warps, slots = 32 if limits.large_shared_memory else 16, 64, 8, limits.sms
    elif kv_cache != "bf16" and limits.shared_bytes >= 220 << 10 and tokens * triton.cdiv(top_k, 64) <= limits.sms:
        block_heads, block_keys, warps = 32, 64, 8  # Each block gets an SM, and there are half as many parts to merge.
    else:
        block_heads, block_keys, warps = 32, 32, 4
    blocks = triton.cdiv(top_k, block_keys)
    wanted = max(1, min(slots // (tokens * triton.cdiv(heads, block_heads)), _MAX_PARTS))
    # Take the fewest parts that finish as soon as the wanted number would.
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
    page_rows: tl.constexpr,
) -> None:
    """Attend from each query to one part of its token's selected keys, with an online softmax.

    Grid: (tokens, parts, ceil(heads / block_heads)). Part p takes blocks p, p + parts, ... of `block_keys` keys.

        latent             [tokens, heads, 512], with strides `token_stride`, `head_stride` and 1
        rotated            [tokens, heads, 64], or None if the keys have no rotary part
        cache              [pages, page_rows, row], with strides `page_stride`, `row_stride` and 1; int8 if quantised
        selected           int32 [tokens, top_k], key numbers or -1, with rows `selected_stride` apart
        requests, lengths  int32 [tokens]
        counts             int32 [tokens], how many entries of `selected` to use, or None to use `lengths`
        pages              int32 [requests, width], with rows `pages_stride` apart
        out                [tokens x heads, parts, 512], written, each normalised within its part
        log_sums           fp32 [tokens x heads, parts], written: the base-2 log-sum-exp of each part's scores
    """
    token, part, parts = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.num_programs(1)
    head = tl.program_id(2) * block_heads + tl.arange(0, block_heads)
    real = (head < heads)[:, None]
    # The parts' blocks are interleaved, so a context shorter than the top-k still spreads over all parts.
    start, step = part * block_keys, parts * block_keys
    selected += token * selected_stride
    # This load is masked by the top-k alone, so that it need not wait for the length.
    position = gather.load_positions(selected, start, top_k, block_keys)
    block_table = pages + tl.load(requests + token).to(tl.int64) * pages_stride
    length = tl.load(lengths + token)
    count = tl.minimum(length if counts is None else tl.load(counts + token), top_k)
    gain: tl.constexpr = fp4.SHRINK if kv_cache == "nvfp4" else 1.0

    dim = tl.arange(0, SLICE)
    rotary: tl.constexpr = 0 if rotated is None else ROTATED
    tail_width: tl.constexpr = SLICE if kv_cache == "bf16" else SLICE // 2
    query: tl.tuple = ()
    acc: tl.tuple = ()
    for at in tl.static_range(0, LATENT, SLICE):
        query += (tl.load(latent + token * token_stride + head[:, None] * head_stride + at + dim, real, 0.0),)
        acc += (tl.zeros([block_heads, SLICE], tl.float32),)
    for at in tl.static_range(0, rotary, tail_width):
        tail = rotated + (token * heads + head[:, None]) * ROTATED + at
        query += (tl.load(tail + tl.arange(0, tail_width), real, 0.0),)

    prefetch: tl.constexpr = kv_cache != "bf16"  # A block of BF16 rows does not fit beside the accumulators.
    # A row's address needs its page, which needs its position. Each is loaded an iteration before its first use.
    position = tl.where(start + tl.arange(0, block_keys) < count, position, -1)
    scored = position
    next_position = gather.load_positions(selected, start + step, count, block_keys)
    page = gather.load_pages(block_table, position, length, page_rows)
    if prefetch:
        rows = gather.load_rows(cache, page_stride, row_stride, page, position, kv_cache, page_rows, rotary)
        position, page = next_position, gather.load_pages(block_table, next_position, length, page_rows)
        next_position = gather.load_positions(selected, start + 2 * step, count, block_keys)

    peak = tl.full([block_heads], _LOWEST, tl.float32)
    # Summing over the keys only at the end saves barriers, but takes registers that BF16 rows do not leave.
    totals = tl.zeros([block_heads, 1 if kv_cache == "bf16" else block_keys], tl.float32)
    for first in range(start, count, step):
        valid = gather.is_visible(scored, length)
        if not prefetch:
            rows = gather.load_rows(cache, page_stride, row_stride, page, position, kv_cache, page_rows, rotary)
        keys = gather.dequantize_rows(rows, cache.dtype.element_ty, kv_cache, latent.dtype.element_ty)
        # These loads must precede the first product. After its barrier, ptxas would put them off until the next.
        if prefetch:
            rows = gather.load_rows(cache, page_stride, row_stride, page, position, kv_cache, page_rows, rotary)
        position, page = next_position, gather.load_pages(block_table, next_position, length, page_rows)
        next_position = gather.load_positions(selected, first + (3 if prefetch else 2) * step, count, block_keys)
        scored = gather.load_positions(selected, first + step, count, block_keys)

        scores = tl.zeros([block_heads, block_keys], tl.float32)
        for index in tl.static_range(len(keys)):
            scores = tl.dot(query[index], tl.trans(keys[index]), scores)
        scores = tl.where(valid[None, :], scores * (scale_log2 * gain), float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        probs, rescale = tl.exp2(scores - new_peak[:, None]), tl.exp2(peak - new_peak)[:, None]
        totals = totals * rescale + (tl.sum(probs, 1)[:, None] if kv_cache == "bf16" else probs)
        probs = probs.to(latent.dtype.element_ty)
        updated: tl.tuple = ()
        for index in tl.static_range(SLICES):
            updated += (tl.dot(probs, keys[index], acc[index] * rescale),)
        acc, peak = updated, new_peak

    # With any key the total is at least 1, and with none this leaves zeros.
    total = tl.maximum(tl.sum(totals, 1), 0.5)
    slot = (token * heads + head) * parts + part
    for index in tl.static_range(SLICES):
        tl.store(out + slot[:, None] * LATENT + index * SLICE + dim, acc[index] * (1.0 / total * gain)[:, None], real)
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
    """Average the parts of each attention output, weighted by their softmax sums.

    Grid: (vectors, 512 / width). A vector is one head of one token.

        partial      [vectors, parts, 512], with strides `vector_stride`, `part_stride` and 1
        log_sums     fp32 [vectors, parts], in base 2, with strides `sum_vector_stride` and `sum_part_stride`
        out          [vectors, 512], written
        merged_sums  fp32 [vectors], written
    """
    vector, part = tl.program_id(0).to(tl.int64), tl.arange(0, block_parts)
    dim = tl.program_id(1) * width + tl.arange(0, width)
    sources = partial + vector * vector_stride + part[:, None] * part_stride + dim
    values = tl.load(sources, (part < parts)[:, None], 0.0).to(tl.float32)
    log_sum = tl.load(log_sums + vector * sum_vector_stride + part * sum_part_stride, part < parts, float("-inf"))
    weights = tl.exp2(log_sum - tl.max(log_sum))
    tl.store(out + vector * LATENT + dim, tl.sum(values * weights[:, None], 0) / tl.sum(weights))
    if tl.program_id(1) == 0:
        tl.store(merged_sums + vector, tl.max(log_sum) + tl.log2(tl.sum(weights)))


def merge_attention(partial: torch.Tensor, log_sums: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Merge `partial` [vectors, parts, 512] and fp32 `log_sums` [vectors, parts] into [vectors, 512] and [vectors].

    The vector and part axes may have any strides. The grid is (vectors, slices of the 512 values).
    `reference.merge_attention` holds the contract.
    """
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
    rotated: torch.Tensor | None,
    cache: torch.Tensor,
    selected: torch.Tensor,
    tokens: Tokens,
    scale: float,
    kv_cache: KvCache,
    counts: torch.Tensor | None = None,
    tiling: Tiling | None = None,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the output [tokens, heads, 512] and its fp32 base-2 log-sum-exp [tokens, heads], both contiguous.

    `latent` is [tokens, heads, 512] with a last stride of 1, and `rotated` is [tokens, heads, 64] and contiguous.
    `cache` is the latent cache, and `selected` is int32 [at least tokens, top-k]. The grid is (tokens, `tiling.parts`,
    ceil(heads / `tiling.heads`)), and a second launch merges the parts if there are several.
    `reference.sparse_attention` holds the contract.
    """
    assert kv_cache == "bf16" or (rotated is not None and cache.shape[1] == formats.PAGE)
    count, heads, _ = latent.shape
    tiling = tiling or choose_tiling(count, heads, selected.shape[1], kv_cache, current_limits())
    if rotated is None and not current_limits().large_shared_memory:
        tiling = tiling._replace(heads=16)  # On sm_120, 32 heads would spill.
    out = latent.new_empty(count * heads, tiling.parts, formats.LATENT)
    log_sums = latent.new_empty(count * heads, tiling.parts, dtype=torch.float32)
    rows = cache if kv_cache == "bf16" else cache.view(torch.int8)
    is_async = (kv_cache, tiling.keys, tiling.warps) == ("int8", async_int8.KEYS, async_int8.WARPS)
    kernel, row_format = (async_int8.attend_async, ()) if is_async else (_attend, (kv_cache, rows.shape[1]))
    kernel[count, tiling.parts, triton.cdiv(heads, tiling.heads)](
        *(latent, latent.stride(0), latent.stride(1), rotated, rows, rows.stride(0), rows.stride(1)),
        *(selected, selected.stride(0), tokens.requests, tokens.lengths, counts, tokens.pages, tokens.pages.stride(0)),
        *(out, log_sums, scale * math.log2(math.e), selected.shape[1], heads, tiling.heads, tiling.keys, *row_format),
        num_warps=tiling.warps,
        num_stages=1,
        maxnreg=255,  # Left to itself, ptxas spills to fit two programs of eight warps.
    )
    if tiling.parts > 1:
        out, log_sums = merge_attention(out, log_sums)
    return out.view(count, heads, formats.LATENT), log_sums.view(count, heads)
