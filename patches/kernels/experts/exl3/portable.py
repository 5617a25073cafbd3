"""Run a layer of EXL3 experts. The Hadamard rotations are applied to activations, so that weights stay packed."""

import torch
import triton
import triton.language as tl

from rigserve.patches.kernels import numerics
from rigserve.patches.kernels.experts.exl3 import grouped, products
from rigserve.patches.kernels.experts.exl3.reference import DOWN, GATE, Experts
from rigserve.patches.kernels.experts.pairs import sort_pairs
from rigserve.placement.models import exl3

_BLOCK = tl.constexpr(exl3.BLOCK)
_ORTHONORMAL = tl.constexpr(exl3.BLOCK**-0.5)


@triton.jit
def _butterfly(values: tl.tensor, gap: tl.constexpr) -> tl.tensor:
    """Apply one level of the Hadamard transform. It is written as a sum over an axis, so no value leaves its thread."""
    pairs = tl.reshape(values, (values.numel // (2 * gap), 2, gap))
    doubled = 2.0 * tl.arange(0, 2)[None, :, None]
    return tl.reshape(tl.sum(pairs, 1, keep_dims=True) - doubled * pairs, values.shape)


@triton.jit
def _hadamard(values: tl.tensor) -> tl.tensor:
    """Apply the orthonormal Hadamard transform to each block of 128 values."""
    for level in tl.static_range(7):
        values = _butterfly(values, 1 << level)
    return values * _ORTHONORMAL


@triton.jit
def _store_row(
    values: tl.tensor, out: tl.tensor, peaks: tl.tensor, row: tl.tensor, width: tl.constexpr, reorder: tl.constexpr
) -> None:
    """Store a row divided by its largest magnitude, since fp16 lacks BF16's range. Store that magnitude in `peaks`.

    With `reorder`, each 64 values are stored in the order that `grouped` reads.
    """
    if reorder:
        values = tl.reshape(numerics.in_thread_order(tl.reshape(values, (values.shape[0] // 64, 64))), values.shape)
    at, peak = tl.arange(0, values.shape[0]), tl.maximum(tl.max(tl.abs(values)), 1e-30)
    tl.store(out + row * width + at, values * (1.0 / peak), at < width)
    tl.store(peaks + row, peak)


@triton.jit
def _sum_parts(start: tl.tensor, real: tl.tensor, parts: tl.constexpr, width: tl.constexpr) -> tl.tensor:
    total = tl.load(start, real, 0.0).to(tl.float32)
    for part in tl.static_range(1, parts):
        total += tl.load(start + part * width, real, 0.0)
    return total


@triton.jit
def _rotate_inputs(
    tokens: tl.tensor,
    token_stride: int,
    topk_ids: tl.tensor,
    vectors: tl.tensor,
    expert_stride: int,
    out: tl.tensor,
    peaks: tl.tensor,
    top_k: tl.constexpr,
    hidden: tl.constexpr,
    block: tl.constexpr,
    reorder: tl.constexpr,
) -> None:
    """Scale each pair's token by its expert's `suh` and rotate it, once for the gate and once for the up projection.

    Grid: (pairs, 2), where pairs = tokens x top_k.

        tokens    [tokens, hidden], with rows `token_stride` apart
        topk_ids  integers [pairs]
        vectors   fp16 [experts, 2, hidden], `Experts.first`, with experts `expert_stride` apart
        out       fp16 [pairs, 2, hidden], written, each row divided by its peak
        peaks     fp32 [pairs, 2], written
    """
    pair, projection, at = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.arange(0, block)
    vector = vectors + tl.maximum(tl.load(topk_ids + pair), 0) * expert_stride + projection * hidden
    values = tl.load(tokens + pair // top_k * token_stride + at, at < hidden, 0.0).to(tl.float32)
    values *= tl.load(vector + at, at < hidden, 0.0).to(tl.float32)
    _store_row(_hadamard(values), out, peaks, 2 * pair + projection, hidden, reorder)


@triton.jit
def _activate(
    sums: tl.tensor,
    peaks: tl.tensor,
    topk_ids: tl.tensor,
    vectors: tl.tensor,
    out: tl.tensor,
    out_peaks: tl.tensor,
    parts: tl.constexpr,
    width: tl.constexpr,
    block: tl.constexpr,
    reorder: tl.constexpr,
) -> None:
    """Finish the gate and up projections, apply SwiGLU, then scale and rotate the result for the down projection.

    Grid: (pairs,).

        sums       [pairs, 2, parts, width], from `products` or `grouped`
        peaks      fp32 [pairs, 2], from `_rotate_inputs`
        topk_ids   integers [pairs]
        vectors    fp16 [experts, 3, width], `Experts.middle`
        out        fp16 [pairs, 1, width], written, each row divided by its peak
        out_peaks  fp32 [pairs, 1], written
    """
    pair, at = tl.program_id(0).to(tl.int64), tl.arange(0, block)
    expert = tl.load(topk_ids + pair)
    real = (at < width) & (expert >= 0)
    vector = vectors + expert * 3 * width + at
    both: tl.tuple = ()
    for projection in tl.static_range(2):
        total = _sum_parts(sums + (2 * pair + projection) * parts * width + at, real, parts, width)
        gains = tl.load(vector + projection * width, real, 0.0) * tl.load(peaks + 2 * pair + projection)
        both += (_hadamard(total) * gains,)
    values = both[0] * tl.sigmoid(both[0]) * both[1] * tl.load(vector + 2 * width, real, 0.0)
    _store_row(_hadamard(values), out, out_peaks, pair, width, reorder)


@triton.jit
def _combine(
    sums: tl.tensor,
    peaks: tl.tensor,
    topk_ids: tl.tensor,
    topk_weights: tl.tensor,
    vectors: tl.tensor,
    expert_stride: int,
    out: tl.tensor,
    parts: tl.constexpr,
    top_k: tl.constexpr,
    block_k: tl.constexpr,
    hidden: tl.constexpr,
) -> None:
    """Finish the down projection, and sum each token's experts, weighted by the router.

    Grid: (tokens, hidden / 128).

        sums          [tokens x top_k, 1, parts, hidden], from `products` or `grouped`
        peaks         fp32 [tokens x top_k, 1], from `_activate`
        topk_ids      integers [tokens, top_k]
        topk_weights  floats [tokens, top_k]
        vectors       fp16 [experts, hidden], `Experts.last`, with experts `expert_stride` apart
        out           [tokens, hidden], written
    """
    token, choice = tl.program_id(0).to(tl.int64), tl.arange(0, block_k)[:, None]
    pair, at = token * top_k + choice, tl.program_id(1) * _BLOCK + tl.arange(0, _BLOCK)
    expert = tl.load(topk_ids + pair, choice < top_k, -1)
    real = expert >= 0
    gains = tl.load(topk_weights + pair, real, 0.0).to(tl.float32) * tl.load(peaks + pair, real, 0.0)
    values = _hadamard(_sum_parts(sums + pair * parts * hidden + at, real, parts, hidden))
    values *= tl.load(vectors + expert * expert_stride + at, real, 0.0) * gains
    tl.store(out + token * hidden + at, tl.sum(values, 0))


def run_experts(
    tokens: torch.Tensor, topk_weights: torch.Tensor, topk_ids: torch.Tensor, experts: Experts
) -> torch.Tensor:
    """Return the weighted sum of each token's experts as [tokens, hidden], as `reference.run_experts` defines it.

    `tokens` is [tokens, hidden] with a last stride of 1. `topk_weights` and `topk_ids` are [tokens, top-k] and
    contiguous. The kernels around the two matrix products run on grids of (pairs, 2), (pairs,) and (tokens, hidden /
    128).
    """
    (count, top_k), hidden, width = topk_ids.shape, tokens.shape[1], experts.middle.shape[-1]
    pairs = count * top_k
    many = grouped.suits(pairs // len(experts.bits), hidden, width)
    multiply = grouped.multiply if many else products.multiply
    blocks = sort_pairs(topk_ids, len(experts.bits), grouped.ROWS.value if many else None)
    peaks, middle_peaks = (tokens.new_empty(pairs, each, dtype=torch.float32) for each in (2, 1))
    rows = tokens.new_empty(pairs, 2, hidden, dtype=torch.float16)
    _rotate_inputs[pairs, 2](
        *(tokens, tokens.stride(0), topk_ids, experts.first, experts.first.stride(0), rows, peaks),
        *(top_k, hidden, triton.next_power_of_2(hidden), many),
        num_warps=8,
    )
    sums = multiply(rows, blocks, experts, GATE, width)
    rows = rows.new_empty(pairs, 1, width)
    _activate[(pairs,)](
        *(sums, peaks, topk_ids, experts.middle, rows, middle_peaks),
        *(sums.shape[2], width, triton.next_power_of_2(width), many),
    )
    sums, out = multiply(rows, blocks, experts, DOWN, hidden), tokens.new_empty(count, hidden)
    _combine[count, hidden // exl3.BLOCK](
        *(sums, middle_peaks, topk_ids, topk_weights, experts.last, experts.last.stride(0), out),
        *(sums.shape[2], top_k, triton.next_power_of_2(top_k), hidden),
    )
    return out
