"""Run a prefill chunk through NVFP4 or INT4 experts, as a grouped matrix product on Marlin's layout.

Marlin pads an expert's pairs to blocks of 64, and dequantizes the expert again for each block. A chunk of 2,048 tokens
gives an expert about 64 pairs, so half of the experts would need a second block that is nearly empty. Here a block
holds up to 80 pairs, and only as many as it has are multiplied, rounded up to 16. Each warp dequantizes the weights of
64 outputs in registers, and the warps share the pairs' inputs through shared memory. `marlin` describes the layout.
"""

import torch
import triton
import triton.language as tl

from rigserve.patches.kernels import numerics, tuning
from rigserve.patches.kernels.experts import four_bit, marlin
from rigserve.patches.kernels.experts.marlin import OUTPUTS, TILE, PackedExperts
from rigserve.patches.kernels.experts.pairs import Blocks, sort_pairs
from rigserve.placement.tuning.workload import ExpertFormat

NAME = "grouped"
ROWS, _WARPS = tl.constexpr(80), tl.constexpr(4)
_TILES = tl.constexpr(4)
"""A loop iteration takes this many tiles of 16 inputs."""
_COLUMNS = _WARPS.value * OUTPUTS.value


def suits(hidden: int, width: int) -> bool:
    """Return whether both of a layer's products have a whole number of programs."""
    return hidden % _COLUMNS == 2 * width % _COLUMNS == 0


def is_tuned(count: int, hidden: int, width: int, form: ExpertFormat) -> bool:
    """Return whether this kernel has been measured to beat Marlin at this size."""
    return tuning.active.choices.get(tuning.prefill_key(count, hidden, width, form)) == NAME and suits(hidden, width)


@triton.jit
def _multiply_block(
    inputs: tl.tensor,
    input_stride: int,
    words: tl.tensor,
    scales: tl.tensor,
    gain: tl.tensor,
    pairs: tl.tensor,
    out: tl.tensor,
    slices: tl.constexpr,
    width: tl.constexpr,
    outputs: tl.constexpr,
    top_k: tl.constexpr,
    projections: tl.constexpr,
    limit: tl.constexpr,
) -> None:
    """Multiply the first pairs of a block. `slices` gives the first pair and the number of pairs of each product."""
    team: tl.constexpr = _WARPS // projections
    columns: tl.constexpr = projections * outputs
    lane, warp, load = numerics.threads(_TILES, _WARPS)
    at = warp // team * outputs + warp % team * OUTPUTS
    words = words + (2 * at + lane * 4 + tl.arange(0, 4)) + load * 2 * columns
    int4: tl.constexpr = scales.dtype.element_ty != tl.int8
    if int4:
        lane, warp, load = numerics.threads(1, _WARPS)  # All of an iteration's tiles are in one group.
        at = warp // team * outputs + warp % team * OUTPUTS
    else:
        scales = scales.to(tl.pointer_type(tl.int32)) + (at // 4 + lane // 4 * 2 + tl.arange(0, 2))
        scales += load * (columns // 4)
    sources: tl.tuple = ()
    sums: tl.tuple = ()
    for index in tl.static_range(len(slices)):
        pair = tl.load(pairs + slices[index][0] + tl.arange(0, slices[index][1]))
        token = tl.maximum(pair, tl.load(pairs)) // top_k  # Padding repeats the first pair.
        sources += (inputs + (token.to(tl.int64)[:, None] * input_stride + tl.arange(0, _TILES * TILE)),)
        sums += (tl.zeros([_WARPS * OUTPUTS, slices[index][1]], tl.float32),)

    for tile in range(0, width // TILE, _TILES):
        at_words, at_scales = tl.cast(tile, tl.int64) * 2 * columns, tl.cast(tile, tl.int64) * (columns // 4)
        packed = tl.load(words + at_words)
        steps = marlin.load_int4_scales(scales, tile, at, lane, columns) if int4 else tl.load(scales + at_scales)
        weights = marlin.decode(packed, steps, inputs.dtype.element_ty)
        weights = tl.permute(tl.reshape(weights, (_TILES, _WARPS, 8, 4, 4, 2, 2, 2)), (4, 1, 5, 2, 0, 6, 3, 7))
        weights = numerics.opaque(tl.reshape(weights, (_WARPS * OUTPUTS, _TILES * TILE)))
        updated: tl.tuple = ()
        for index in tl.static_range(len(slices)):
            updated += (
                tl.dot(weights, tl.trans(tl.load(sources[index] + tl.cast(tile, tl.int64) * TILE)), sums[index]),
            )
        sums = updated

    out += tl.program_id(0) * team * OUTPUTS + tl.arange(0, team * OUTPUTS)
    for index in tl.static_range(len(slices)):
        total = tl.reshape(sums[index] * gain, (4, projections, team, 16, slices[index][1]))
        total = tl.permute(total, (4, 2, 0, 3, 1))
        if projections == 2:
            gate, up = tl.split(total)
            total = marlin.swiglu(gate, up, limit)
        # `volatile` makes this a second load. Keeping the first one's result through the loop would spill.
        pair = tl.load(pairs + slices[index][0] + tl.arange(0, slices[index][1]), volatile=True)[:, None]
        tl.store(out + pair.to(tl.int64) * outputs, tl.reshape(total, (slices[index][1], team * OUTPUTS)), pair >= 0)


@triton.jit
def _multiply_grouped(
    inputs: tl.tensor,
    input_stride: int,
    words: tl.tensor,
    scales: tl.tensor,
    multipliers: tl.tensor | None,
    pairs: tl.tensor,
    expert_ids: tl.tensor,
    out: tl.tensor,
    width: tl.constexpr,
    outputs: tl.constexpr,
    top_k: tl.constexpr,
    projections: tl.constexpr,
    limit: tl.constexpr,
) -> None:
    """Multiply one block of pairs by 256 columns of its expert.

    Grid: (projections x outputs / 256, blocks). With two `projections`, half of the columns are the gate's and half the
    up projection's, and the result is their SwiGLU.

        inputs       [pairs / top_k, width], with rows `input_stride` apart; `top_k` is 1 if each pair has its own row
        words        int32 [experts, width / 16, projections x outputs x 2]
        scales       int8 [experts, width / 16, projections x outputs], or for INT4 [experts, width / 128, the same]
        multipliers  fp32 [experts], or None for INT4
        pairs        int32 [blocks, 80]
        expert_ids   int32 [blocks]
        out          [pairs, outputs], written
    """
    expert, pairs = tl.load(expert_ids + tl.program_id(1)), pairs + tl.program_id(1) * ROWS
    if expert < 0:
        return
    start = expert.to(tl.int64) * (width // TILE * projections * outputs)
    column = tl.program_id(0) * (_WARPS // projections * OUTPUTS)
    words += 2 * (start + column)
    if multipliers is None:
        start = expert.to(tl.int64) * (width // marlin.INT4_GROUP * projections * outputs)
    block = (inputs, input_stride, words, scales + (start + column), marlin.gain_of(multipliers, expert), pairs, out)
    if tl.load(pairs + 16) < 0:
        _multiply_block(*block, ((0, 16),), width, outputs, top_k, projections, limit)
    elif tl.load(pairs + 32) < 0:
        _multiply_block(*block, ((0, 32),), width, outputs, top_k, projections, limit)
    elif tl.load(pairs + 64) < 0:
        _multiply_block(*block, ((0, 64),), width, outputs, top_k, projections, limit)
    else:
        _multiply_block(*block, ((0, 64), (64, 16)), width, outputs, top_k, projections, limit)


def _multiply(inputs: torch.Tensor, weights: PackedExperts, blocks: Blocks, out: torch.Tensor) -> None:
    """Do what `four_bit.multiply` does, for `blocks` of ROWS rows. The grid is (columns / 256, blocks)."""
    outputs, columns = out.shape[1], weights.scales.shape[2]
    _multiply_grouped[columns // _COLUMNS, len(blocks.expert_ids)](
        *(inputs, inputs.stride(0), *weights.tensors, *blocks, out),
        *(weights.inputs, outputs, len(out) // len(inputs), columns // outputs, weights.limit),
        num_warps=_WARPS.value,
        num_stages=3,
    )


def run_experts(
    tokens: torch.Tensor,
    topk_weights: torch.Tensor,
    topk_ids: torch.Tensor,
    weights: tuple[PackedExperts, PackedExperts],
    workspaces: tuple[torch.Tensor, torch.Tensor],
    out: torch.Tensor,
) -> torch.Tensor:
    """Do what `four_bit.run_experts` does, in two contiguous `workspaces` of the tokens' dtype.

    They must have room for [pairs, width] and [pairs, hidden], as Marlin's do. `out` may overlap the first.
    """
    pairs, hidden, experts = topk_ids.numel(), tokens.shape[1], len(weights[1].words)
    sizes = zip(workspaces, (weights[1].inputs, hidden), strict=True)
    middle, results = (space.view(-1)[: pairs * size].view(pairs, size) for space, size in sizes)
    blocks = sort_pairs(topk_ids, experts, ROWS.value)
    _multiply(tokens, weights[0], blocks, middle)
    _multiply(middle, weights[1], blocks, results)
    return four_bit.moe_sum(results, topk_weights, topk_ids, out)
