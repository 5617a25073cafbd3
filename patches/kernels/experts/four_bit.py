"""Run a few tokens through NVFP4 or INT4 experts, in the layout that `marlin` describes.

A program computes 64 outputs of one expert over all the inputs, which its warps take in turn. So programs never wait
for each other, and one program has both the gate and the up projection of its outputs. Weights go from memory to the
tensor core through registers alone, as in `projection`.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from rigserve.patches.kernels import epilogue, formats, numerics, tuning
from rigserve.patches.kernels.experts import marlin, shared
from rigserve.patches.kernels.experts.marlin import OUTPUTS, TILE, PackedExperts
from rigserve.patches.kernels.experts.pairs import Blocks, PairsByExpert, sort_pairs
from rigserve.patches.kernels.experts.shared import SharedProduct, SharedWeights
from rigserve.placement.tuning.workload import ExpertFormat

ROWS = tl.constexpr(formats.BLOCK_PAIRS)


class ExpertVariant(NamedTuple):
    team: int
    """This many warps divide one projection's inputs among them."""
    tiles: int
    """A warp loads this many tiles of 16 inputs at once."""


VARIANTS = tuple(ExpertVariant(team, tiles) for team in (1, 2, 4) for tiles in (4, 8))


def variants_for(inputs: int) -> tuple[ExpertVariant, ...]:
    """Return the variants whose inputs per loop iteration divide `inputs`."""
    return tuple(variant for variant in VARIANTS if inputs % (variant.team * variant.tiles * TILE.value) == 0)


def tuned_variants(
    count: int, hidden: int, width: int, form: ExpertFormat
) -> tuple[ExpertVariant, ExpertVariant] | None:
    """Return the variants that tuning chose for the gate and up projections, and for the down projection.

    Return None if our kernel has not been measured to beat Marlin at this size.
    """
    first, second = tuning.active.experts.get(tuning.experts_key(count, hidden, width, form), (None, None))
    if first in variants_for(hidden) and second in variants_for(width):
        return ExpertVariant(*first), ExpertVariant(*second)
    return None


@triton.jit(do_not_specialize=["count", "blocks"])
def _multiply_experts(
    inputs: tl.tensor,
    input_stride: int,
    words: tl.tensor,
    scales: tl.tensor,
    multipliers: tl.tensor | None,
    pairs: tl.tensor,
    expert_ids: tl.tensor,
    out: tl.tensor,
    shared_product: SharedProduct,
    count: int,
    blocks: int,
    by_expert: tl.constexpr,
    width: tl.constexpr,
    outputs: tl.constexpr,
    top_k: tl.constexpr,
    projections: tl.constexpr,
    limit: tl.constexpr,
    team: tl.constexpr,
    tiles: tl.constexpr,
) -> None:
    """Multiply one block of pairs by 64 outputs of its expert.

    Grid: (outputs / 64, at least blocks). With two `projections`, one team of warps takes the gate and one the
    up projection, and the result is their SwiGLU. The programs beyond `blocks` compute the `count` rows of
    `shared_product`. They are the shortest, so they come last and fill the gaps.

        inputs       [pairs / top_k, width], with rows `input_stride` apart; `top_k` is 1 if each pair has its own row
        words        int32 [experts, width / 16, projections x outputs x 2], laid out as `marlin` says
        scales       int8 [experts, width / 16, projections x outputs], or for INT4 [experts, width / 128, the same]
        multipliers  fp32 [experts], or None for INT4
        pairs        int32 [blocks, 8], or [experts, 8] if `by_expert`
        expert_ids   int32 [blocks]
        out          [pairs, outputs], written; fp32 for the down projection
    """
    warps: tl.constexpr = projections * team
    columns: tl.constexpr = projections * outputs
    lane, warp, load = numerics.threads(2 * tiles, warps)
    block = tl.program_id(1)
    if shared_product is not None:  # noqa: SIM102 (Triton decides only this condition when it compiles.)
        if block >= blocks:
            program = (block - blocks) * tl.num_programs(0) + tl.program_id(0)
            shared.multiply_shared(shared_product, input_stride, count, program, width, outputs, projections, warps)
            return
    expert = tl.load(expert_ids + block)
    pairs += (tl.maximum(expert, 0) if by_expert else block) * ROWS
    leader = tl.max(tl.load(pairs + tl.arange(0, ROWS))) if by_expert else tl.load(pairs)
    source = tl.load(pairs + lane // 4)
    source = tl.where(source < 0, leader, source) // top_k  # Padding repeats a real row.
    if (leader != block) if by_expert else (expert < 0):
        return
    # Offsets that are the same for every thread are added last, and so become part of the loads' instructions.
    inputs = inputs + (source * input_stride + warp % team * tiles * TILE + lane % 4 * 2 + tl.arange(0, 2)) + load * 8
    lane, warp, load = numerics.threads(tiles, warps)
    start = expert.to(tl.int64) * (width // TILE * columns) + tl.program_id(0) * OUTPUTS
    at = warp % team * tiles * columns + warp // team * outputs
    words = words + 2 * start + (2 * at + lane * 4 + tl.arange(0, 4)) + load * 2 * columns
    if multipliers is None:
        scales += expert.to(tl.int64) * (width // marlin.INT4_GROUP * columns) + tl.program_id(0) * OUTPUTS
        lane, warp, load = numerics.threads(1, warps)  # All of a warp's tiles are in one group.
    else:
        scales = (scales + start).to(tl.pointer_type(tl.int32)) + (at // 4 + lane // 4 * 2 + tl.arange(0, 2))
        scales += load * (columns // 4)

    sums = tl.zeros([warps, OUTPUTS, ROWS], tl.float32)
    for turn in range(0, width // TILE, team * tiles):
        tile = tl.cast(turn, tl.int64)
        packed = tl.load(words + tile * 2 * columns, cache_modifier=".cg")
        if multipliers is None:
            steps = marlin.load_int4_scales(scales, turn + warp % team * tiles, warp // team * outputs, lane, columns)
        else:
            steps = tl.load(scales + tile * (columns // 4), cache_modifier=".cg")
        rows = tl.reshape(tl.load(inputs + tile * TILE), (2 * tiles, warps, ROWS, 4, 2))
        rows = tl.reshape(tl.permute(rows, (1, 0, 3, 4, 2)), (warps, tiles * TILE, ROWS))
        weights = tl.reshape(marlin.decode(packed, steps, rows.dtype), (tiles, warps, 8, 4, 4, 2, 2, 2))
        weights = tl.reshape(tl.permute(weights, (1, 4, 5, 2, 0, 6, 3, 7)), (warps, OUTPUTS, tiles * TILE))
        sums = tl.dot(numerics.opaque(weights), numerics.opaque(rows), sums)

    gain = marlin.gain_of(multipliers, expert)
    if projections == 2:
        both = tl.reshape(
            tl.permute(tl.reshape(sums, (2, team, OUTPUTS, ROWS)), (1, 2, 3, 0)), (team, OUTPUTS, 2 * ROWS)
        )
        gate, up = tl.split(tl.reshape(epilogue.sum_over_warps(both) * gain, (OUTPUTS, ROWS, 2)))
        total = marlin.swiglu(gate, up, limit)
    else:
        total = epilogue.sum_over_warps(sums) * gain
    pair = tl.load(pairs + tl.arange(0, ROWS))[None, :]
    tl.store(out + pair * outputs + tl.program_id(0) * OUTPUTS + tl.arange(0, OUTPUTS)[:, None], total, pair >= 0)


@triton.jit
def _moe_sum(
    results: tl.tensor,
    topk_weights: tl.tensor,
    topk_ids: tl.tensor,
    shared_results: tl.tensor,
    out: tl.tensor,
    top_k: tl.constexpr,
    hidden: tl.constexpr,
    block: tl.constexpr,
) -> None:
    """Sum each token's expert outputs, weighted by the router, and skip those with a negative id.

    Grid: (tokens, ceil(hidden / block)).

        results         [tokens x top_k, hidden]
        topk_weights    fp32 [tokens, top_k]
        topk_ids        integers [tokens, top_k]
        shared_results  fp32 [tokens, hidden], which is added too, or None
        out             [tokens, hidden], written
    """
    token, at = tl.program_id(0).to(tl.int64), tl.program_id(1) * block + tl.arange(0, block)
    total = tl.zeros([block], tl.float32)
    if shared_results is not None:
        total += tl.load(shared_results + token * hidden + at, at < hidden)
    for choice in tl.static_range(top_k):
        pair = token * top_k + choice
        weighted = tl.load(results + pair * hidden + at, at < hidden) * tl.load(topk_weights + pair)
        total += tl.where(tl.load(topk_ids + pair) >= 0, weighted, 0.0)
    tl.store(out + token * hidden + at, total, at < hidden)


def multiply(
    inputs: torch.Tensor,
    weights: PackedExperts,
    blocks: Blocks | PairsByExpert,
    variant: ExpertVariant,
    out: torch.Tensor,
    shared_product: SharedProduct | None = None,
) -> None:
    """Write each pair's product with its expert to contiguous `out` [pairs, outputs].

    `inputs` has a row for each pair or for each token, and a last stride of 1. If `weights` has twice as many outputs
    as `out`, the result is their SwiGLU. `blocks` must have ROWS rows. The shared expert must be as wide as the others,
    and its SwiGLU has no limit.
    """
    outputs, columns = out.shape[1], weights.scales.shape[2]
    count = len(shared_product.out) if shared_product else 0
    shared_blocks = triton.cdiv(count, shared.ROWS.value) * OUTPUTS.value // shared.OUTPUTS.value
    registers = 80 if variant.tiles == 4 else 96  # Fewer registers allow more warps, which hide the loads.
    if count and columns == outputs and variant.team == 4:
        registers = 128  # ptxas unrolls the shared expert's short loop, and would spill.
    _multiply_experts[outputs // OUTPUTS.value, shared_blocks + len(blocks.expert_ids)](
        *(inputs, inputs.stride(0), *weights.tensors, *blocks, out),
        *(shared_product, count, len(blocks.expert_ids), isinstance(blocks, PairsByExpert)),
        *(weights.inputs, outputs, len(out) // len(inputs), columns // outputs, weights.limit, *variant),
        num_warps=columns // outputs * variant.team,
        num_stages=1,
        maxnreg=registers,
    )


def moe_sum(
    results: torch.Tensor,
    topk_weights: torch.Tensor,
    topk_ids: torch.Tensor,
    out: torch.Tensor,
    shared_results: torch.Tensor | None = None,
) -> torch.Tensor:
    """Launch `_moe_sum` and return `out`. A decode step gets small programs, since it has few tokens."""
    (count, top_k), hidden = topk_ids.shape, out.shape[1]
    block = 256 if count <= tuning.TUNED_TOKENS[-1] else 1024
    _moe_sum[count, triton.cdiv(hidden, block)](
        results, topk_weights, topk_ids, shared_results, out, top_k, hidden, block
    )
    return out


def run_experts(
    tokens: torch.Tensor,
    topk_weights: torch.Tensor,
    topk_ids: torch.Tensor,
    weights: tuple[PackedExperts, PackedExperts],
    variants: tuple[ExpertVariant, ExpertVariant],
    out: torch.Tensor,
    pairs: torch.Tensor | None = None,
    shared_weights: SharedWeights | None = None,
) -> torch.Tensor:
    """Write to `out` the weighted sum of each token's SwiGLU experts, and return it. A negative id adds nothing.

    `tokens` and `out` are [tokens, hidden], and `topk_weights` and `topk_ids` are [tokens, top-k]. All are contiguous,
    except that `tokens` may have any row stride. The pairs are sorted first, unless `pairs` is the router's table of
    them. With `shared_weights`, the shared expert's result is added.
    """
    (count, top_k), hidden, experts = topk_ids.shape, tokens.shape[1], len(weights[1].words)
    blocks = sort_pairs(topk_ids, experts, ROWS.value) if pairs is None else PairsByExpert(pairs, topk_ids.flatten())
    middle = tokens.new_empty(count * top_k, weights[1].inputs)
    results = tokens.new_empty(count * top_k, hidden, dtype=torch.float32)
    first = second = None
    if shared_weights:
        first = SharedProduct(tokens, shared_weights[0], torch.empty_like(middle[:count]))
        second = SharedProduct(first.out, shared_weights[1], torch.empty_like(results[:count]))
    multiply(tokens, weights[0], blocks, variants[0], middle, first)
    multiply(middle, weights[1], blocks, variants[1], results, second)
    return moe_sum(results, topk_weights, topk_ids, out, second.out if second else None)
