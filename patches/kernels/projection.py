"""Multiply a few tokens by an INT8 projection. The kernel reads Marlin's layout, so that weights are held once.

Marlin splits the inputs among programs, which then wait for each other. Here a program computes a few outputs over all
the inputs, and its warps take the groups of 128 inputs in turn. A load's rows count through lanes, then warps, then
registers, which puts every value in the thread that the tensor core wants it in.

`words` is int32 [inputs / 16, outputs x 4]. Of the 256 words for 64 outputs, number 32 g + 8 q + u holds output g + 8 u
at inputs 2 q, 2 q + 8, 2 q + 1 and 2 q + 9, each plus 128. Its scale is number 8 g + u of the 64.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from rigserve.patches.kernels import epilogue, numerics, projection_async, tuning
from rigserve.patches.kernels.card import current_limits
from rigserve.patches.kernels.projection_async import AsyncVariant

GROUP = 128
_GROUP = tl.constexpr(GROUP)


class ProjectionVariant(NamedTuple):
    outputs: int
    """One program computes this many outputs: 16 or 32."""
    warps: int


Variant = ProjectionVariant | AsyncVariant
VARIANTS = tuple(ProjectionVariant(outputs, warps) for outputs in (16, 32) for warps in (2, 4, 8, 16))


def variants_for(count: int) -> tuple[ProjectionVariant, ...]:
    """Return the variants that suit `count` tokens. Sixteen warps have too few registers each for more than eight."""
    return tuple(variant for variant in VARIANTS if variant.warps < 16 or count <= 8)


def tunable_variants(count: int, inputs: int) -> tuple[Variant, ...]:
    """Return the variants of both kernels that tuning may choose from on the current card."""
    return *variants_for(count), *projection_async.variants_for(inputs, current_limits())


def tuned_variant(count: int, inputs: int, outputs: int) -> Variant | None:
    """Return the variant that tuning chose, or None if our kernel has not been measured to beat Marlin at this size."""
    tuned = tuning.active.projections.get(tuning.product_key(count, inputs, outputs))
    if tuned is None:
        return None
    variants = tunable_variants(count, inputs)
    return variants[variants.index(tuned)] if tuned in variants else None


@triton.jit
def _place(block: tl.tensor, row: tl.tensor, word: tl.tensor, vector: tl.constexpr) -> tl.tuple:
    """Return the block's tile of 64 outputs, and the g and u of a word that one of the tensor core's 8 rows loads."""
    loads: tl.constexpr = 8 // vector
    return block // loads, block % loads * vector + row // loads, row % loads * vector + word


@triton.jit
def multiply_block(
    tokens: tl.tensor,
    token_stride: int,
    words: tl.tensor,
    scales: tl.tensor,
    block: tl.tensor,
    first_row: tl.tensor,
    count: int,
    groups: int,
    outputs: int,
    rows: tl.constexpr,
    vector: tl.constexpr,
    warps: tl.constexpr,
) -> tl.tensor:
    """Return fp32 [rows, 8, vector]: `rows` tokens from `first_row` on, times the weights of one block of outputs.

    The tensors are those of `_project`. The result is in the order that `epilogue.store_block` takes.
    """
    lane, warp, load = numerics.threads(8, warps)
    tile, g, u = _place(block, lane // 4, tl.arange(0, vector)[None, :], vector)
    words += (warp * 8 + load) * (4 * outputs) + tile * 256 + g * 32 + lane % 4 * 8 + u
    lane, scale_warp, load = numerics.threads(1, warps)
    tile, g, u = _place(block, lane // 4, tl.arange(0, vector)[None, :], vector)
    scales += scale_warp * outputs + tile * 64 + g * 8 + u
    lane, input_warp, load = numerics.threads(2 * rows, warps)
    token = first_row + load // 16 * 8 + lane // 4
    tokens += token * token_stride + input_warp * _GROUP + load % 16 * 8 + lane % 4 * 2 + tl.arange(0, 2)

    sums = tl.zeros([warps, 8 * vector, rows], tl.float32)
    for group in range(0, groups, warps):
        packed = tl.load(words + tl.cast(group, tl.int64) * 32 * outputs, group + warp < groups, 0)
        group_scales = tl.load(scales + group * outputs, group + scale_warp < groups, 0.0)
        inputs = tl.load(tokens + group * _GROUP, (group + input_warp < groups) & (token < count), 0.0)
        weights = numerics.decode_marlin(tl.reshape(packed, (8, 32 * warps, vector)), group_scales[None])
        weights = tl.reshape(weights, (8, warps, 8, 4, vector, 2, 2))
        weights = tl.reshape(tl.permute(weights, (1, 4, 2, 0, 6, 3, 5)), (warps, 8 * vector, _GROUP))
        inputs = tl.permute(tl.reshape(inputs, (rows // 8, 16, warps, 8, 4, 2)), (2, 1, 4, 5, 0, 3))
        inputs = tl.reshape(inputs, (warps, _GROUP, rows))
        sums = tl.dot(numerics.opaque(weights), numerics.opaque(inputs), sums)
    total = tl.reshape(epilogue.sum_over_warps(sums), (vector, vector, 8 // vector, rows))
    return tl.reshape(tl.permute(total, (3, 2, 0, 1)), (rows, 8, vector))


@triton.jit(do_not_specialize=["count"])
def _project(
    tokens: tl.tensor,
    token_stride: int,
    words: tl.tensor,
    scales: tl.tensor,
    out: tl.tensor,
    count: int,
    groups: int,
    outputs: int,
    rows: tl.constexpr,
    vector: tl.constexpr,
    warps: tl.constexpr,
) -> None:
    """Multiply `rows` tokens by the weights of 8 x `vector` outputs.

    Grid: (outputs / (8 x vector), ceil(count / rows)).

        tokens  [count, groups x 128], with rows `token_stride` apart
        words   int32 [groups x 8, outputs x 4], laid out as the module's docstring says
        scales  [groups, outputs], in Marlin's order
        out     [count, outputs], written
    """
    place = (tl.program_id(0), tl.program_id(1) * rows, count)
    sums = multiply_block(tokens, token_stride, words, scales, *place, groups, outputs, rows, vector, warps)
    epilogue.store_block(out, sums, *place, outputs)


def project(tokens: torch.Tensor, words: torch.Tensor, scales: torch.Tensor, variant: Variant) -> torch.Tensor:
    """Return `tokens` [count, inputs] times the weight, as a contiguous [count, outputs].

    `tokens` needs a last stride of 1. `words` [inputs / 16, outputs x 4] and `scales` [inputs / 128, outputs] are in
    Marlin's layout, and `scales` has the tokens' dtype. The grid is (outputs / `variant.outputs`, blocks of 8 or 16
    tokens).
    """
    if isinstance(variant, AsyncVariant):
        return projection_async.project(tokens, words, scales, variant)
    count, (groups, outputs) = len(tokens), scales.shape
    out, rows = tokens.new_empty(count, outputs), 8 if count <= 8 else 16
    _project[outputs // variant.outputs, triton.cdiv(count, rows)](
        *(tokens, tokens.stride(0), words, scales, out, count, groups, outputs),
        *(rows, variant.outputs // 8, variant.warps),
        num_warps=variant.warps,
        num_stages=1,
        maxnreg=128 if variant.warps == 16 else 255,  # Left to itself, ptxas spills to fit more programs.
    )
    return out
