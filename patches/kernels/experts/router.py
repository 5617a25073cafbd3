"""Add the residual, apply the RMS norm and choose each token's experts, in two launches for a decode step's few tokens.

The router's logits are linear in the normalised token, so they need not wait for the norm. The first kernel multiplies
slices of the token before it is divided by its root mean square, and the second sums the slices and divides.
"""

import torch
import triton
import triton.language as tl

from rigserve.patches.kernels import numerics
from rigserve.patches.kernels.formats import BLOCK_PAIRS, Norm, Router, Routing

MOST_TOKENS = 32
_SLICE, _EXPERTS, _ROWS = tl.constexpr(256), tl.constexpr(64), tl.constexpr(BLOCK_PAIRS)
_TAKEN = tl.constexpr(-(2**31))


@triton.jit
def _add_residual(hidden: tl.tensor, residual: tl.tensor, at: tl.tensor, real: tl.tensor) -> tl.tensor:
    """Return the sum in fp32, after rounding it as the residual stream does."""
    total = tl.load(hidden + at, real, 0.0).to(tl.float32) + tl.load(residual + at, real, 0.0).to(tl.float32)
    return total.to(residual.dtype.element_ty).to(tl.float32)


@triton.jit(do_not_specialize=["count"])
def _multiply_router(
    hidden: tl.tensor,
    residual: tl.tensor,
    gain: tl.tensor,
    weight: tl.tensor,
    products: tl.tensor,
    squares: tl.tensor,
    count: int,
    width: tl.constexpr,
    experts: tl.constexpr,
) -> None:
    """Multiply one slice of 256 values of 8 tokens by the weights of 64 experts.

    Grid: (ceil(experts / 64), slices, ceil(count / 8)).

        hidden, residual  [count, width]
        gain              [width], the norm's weight
        weight            [experts, width]
        products          fp32 [count, slices, experts], written
        squares           fp32 [count, slices], written: the sum of the slice's squares
    """
    part, parts = tl.program_id(1), tl.num_programs(1)
    expert = tl.program_id(0) * _EXPERTS + tl.arange(0, _EXPERTS)[:, None]
    token, at = tl.program_id(2) * _ROWS + tl.arange(0, _ROWS), part * _SLICE + tl.arange(0, _SLICE)
    weights = tl.load(weight + expert * width + at, (expert < experts) & (at < width), 0.0)
    gains = tl.load(gain + at, at < width, 0.0).to(tl.float32)
    values = _add_residual(hidden, residual, token[:, None] * width + at, (token[:, None] < count) & (at < width))
    sums = tl.dot(weights, tl.trans(numerics.opaque((values * gains).to(weights.dtype))))
    tl.store(products + (token * parts + part) * experts + expert, sums, (token < count) & (expert < experts))
    if tl.program_id(0) == 0:
        tl.store(squares + token * parts + part, tl.sum(values * values, 1), token < count)


@triton.jit
def _top_k(values: tl.tensor, real: tl.tensor, top_k: tl.constexpr) -> tl.tensor:
    """Return the place of each of the `top_k` greatest real `values`, and -1 for the others. Ties go to the first.

    The values are compared as integers, which sm_80 reduces in one instruction, and which gives NaN a place too.
    """
    bits, at = values.to(tl.int32, bitcast=True), tl.arange(0, values.shape[0])
    keys = tl.where(real, tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits), _TAKEN)
    places = tl.full(values.shape, -1, tl.int32)
    for place in tl.static_range(top_k):
        best = at == tl.min(tl.where(keys == tl.max(keys), at, values.shape[0]))
        keys, places = tl.where(best, _TAKEN, keys), tl.where(best, place, places)
    return places


@triton.jit(do_not_specialize=["count"])
def _choose_experts(
    hidden: tl.tensor,
    residual: tl.tensor,
    gain: tl.tensor,
    eps: float,
    products: tl.tensor,
    squares: tl.tensor,
    bias: tl.tensor,
    scale: float,
    is_padding: tl.tensor,
    normed: tl.tensor,
    new_residual: tl.tensor,
    topk_weights: tl.tensor,
    topk_ids: tl.tensor,
    pairs: tl.tensor,
    count: int,
    width: tl.constexpr,
    experts: tl.constexpr,
    top_k: tl.constexpr,
) -> None:
    """Choose one token's experts, or normalise one slice of it.

    Grid: (at least count, 1 + slices). On the second axis, program 0 chooses. The first five tensors are those of
    `_multiply_router`.

        bias                  fp32 [experts]
        is_padding            bool [count], or None
        normed, new_residual  [count, width], written
        topk_weights          fp32 [count, top_k], written
        topk_ids              int32 [count, top_k], written
        pairs                 int32 [experts, 8], written, or None; the grid must then have 8 tokens
    """
    parts: tl.constexpr = (width + _SLICE - 1) // _SLICE
    token, present = tl.program_id(0), tl.program_id(0) < count
    total = 0.0
    for part in tl.static_range(parts):
        total += tl.load(squares + token * parts + part, present, 0.0)
    if tl.program_id(1) > 0:
        at = (tl.program_id(1) - 1) * _SLICE + tl.arange(0, _SLICE)
        kept = present & (at < width)
        values = _add_residual(hidden, residual, token * width + at, kept)
        gains = tl.load(gain + at, kept, 0.0).to(tl.float32)
        tl.store(new_residual + token * width + at, values, kept)
        tl.store(normed + token * width + at, values * tl.rsqrt(total / width + eps) * gains, kept)
    else:
        expert = tl.arange(0, triton.next_power_of_2(experts))
        real, logits = expert < experts, tl.zeros(expert.shape, tl.float32)
        biases = tl.load(bias + expert, real)
        routed = present if is_padding is None else ~tl.load(is_padding + token, present, True)
        for part in tl.static_range(parts):
            logits += tl.load(products + (token * parts + part) * experts + expert, present & real, 0.0)
        scores = tl.sigmoid(logits * tl.rsqrt(total / width + eps))
        places = _top_k(scores + biases, real, top_k)
        pair, chosen = token * top_k + places, places >= 0
        shares = scores * (scale / (tl.sum(tl.where(chosen, scores, 0.0)) + 1e-20))
        tl.store(topk_weights + pair, tl.where(routed, shares, 0.0), present & chosen)
        tl.store(topk_ids + pair, tl.where(routed, expert, -1), present & chosen)
        if pairs is not None:
            tl.store(pairs + expert * _ROWS + token, tl.where(routed & chosen, pair, -1), real)


def route(
    hidden: torch.Tensor, residual: torch.Tensor, norm: Norm, router: Router, is_padding: torch.Tensor | None
) -> Routing:
    """Route contiguous `hidden` and `residual` [tokens, width], for at most MOST_TOKENS tokens.

    `reference.route` holds the contract.
    """
    (count, width), experts = hidden.shape, len(router.weight)
    parts = triton.cdiv(width, _SLICE.value)
    products = hidden.new_empty(count, parts, experts, dtype=torch.float32)
    squares = products.new_empty(count, parts)
    _multiply_router[triton.cdiv(experts, _EXPERTS.value), parts, triton.cdiv(count, _ROWS.value)](
        hidden, residual, norm.weight, router.weight, products, squares, count, width, experts
    )
    routing = Routing(
        torch.empty_like(hidden),
        torch.empty_like(residual),
        products.new_empty(count, router.top_k),
        hidden.new_empty(count, router.top_k, dtype=torch.int32),
        hidden.new_empty(experts, BLOCK_PAIRS, dtype=torch.int32) if count <= BLOCK_PAIRS else None,
    )
    _choose_experts[max(count, BLOCK_PAIRS), 1 + parts](
        *(hidden, residual, *norm[:2], products, squares, router.bias, router.scale, is_padding, *routing),
        *(count, width, experts, router.top_k),
        num_warps=1,
    )
    return routing
