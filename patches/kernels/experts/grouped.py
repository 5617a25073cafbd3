"""Run a prefill chunk through NVFP4 experts, as a grouped matrix product on Marlin's layout.

Marlin pads an expert's pairs to blocks of 64, and dequantizes the expert again for each block. A chunk of 2,048 tokens
gives an expert about 64 pairs, so half of the experts would need a second block that is nearly empty. Here a block
holds up to 80 pairs, and only as many as it has are multiplied, rounded up to 16. Each warp dequantizes the weights of
64 outputs in registers, and the warps share the pairs' inputs through shared memory. `nvfp4` describes the layout.
"""

import torch
import triton
import triton.language as tl

from rigserve.patches.kernels import numerics, tuning
from rigserve.patches.kernels.experts import nvfp4
from rigserve.patches.kernels.experts.nvfp4 import GAIN, OUTPUTS, TILE, PackedExperts
from rigserve.patches.kernels.experts.pairs import Blocks, sort_pairs

NAME = "grouped"
ROWS, _WARPS = tl.constexpr(80), tl.constexpr(4)
_TILES = tl.constexpr(4)
"""A loop iteration takes this many tiles of 16 inputs."""
_COLUMNS = _WARPS.value * OUTPUTS.value


def suits(hidden: int, width: int) -> bool:
    """Return whether both of a layer's products have a whole number of programs."""
    return hidden % _COLUMNS == 2 * width % _COLUMNS == 0


def is_tuned(count: int, hidden: int, width: int) -> bool:
    """Return whether this kernel has been measured to beat Marlin at this size."""
    return tuning.active.choices.get(tuning.prefill_key(count, hidden, width)) == NAME and suits(hidden, width)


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
) -> None:
    """Multiply the first pairs of a block. `slices` gives the first pair and the number of pairs of each product."""
    team: tl.constexpr = _WARPS // projections
    columns: tl.constexpr = projections * outputs
    lane, warp, load = numerics.threads(_TILES, _WARPS)
    at = warp // team * outputs + warp % team * OUTPUTS
    words = words + (2 * at + lane * 4 + tl.arange(0, 4)) + load * 2 * columns
    scales = scales.to(tl.pointer_type(tl.int32)) + (at // 4 + lane // 4 * 2 + tl.arange(0, 2)) + load * (columns // 4)
    sources: tl.tuple = ()
    sums: tl.tuple = ()
    for index in tl.static_range(len(slices)):
        pair = tl.load(pairs + slices[index][0] + tl.arange(0, slices[index][1]))
        token = tl.maximum(pair, tl.load(pairs)) // top_k  # Padding repeats the first pair.
        sources += (inputs + (token.to(tl.int64)[:, None] * input_stride + tl.arange(0, _TILES * TILE)),)
        sums += (tl.zeros([_WARPS * OUTPUTS, slices[index][1]], tl.float32),)

    for tile in range(0, width // TILE, _TILES):
        at_words, at_scales = tl.cast(tile, tl.int64) * 2 * columns, tl.cast(tile, tl.int64) * (columns // 4)
        packed, scale_words = tl.load(words + at_words), tl.load(scales + at_scales)
        weights = nvfp4.decode(packed, scale_words, inputs.dtype.element_ty)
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
            total = gate * tl.sigmoid(gate) * up
        # `volatile` makes this a second load. Keeping the first one's result through the loop would spill.
        pair = tl.load(pairs + slices[index][0] + tl.arange(0, slices[index][1]), volatile=True)[:, None]
        tl.store(out + pair.to(tl.int64) * outputs, tl.reshape(total, (slices[index][1], team * OUTPUTS)), pair >= 0)


@triton.jit
def _multiply_grouped(
    inputs: tl.tensor,
    input_stride: int,
    words: tl.tensor,
    scales: tl.tensor,
    multipliers: tl.tensor,
    pairs: tl.tensor,
    expert_ids: tl.tensor,
    out: tl.tensor,
    width: tl.constexpr,
    outputs: tl.constexpr,
    top_k: tl.constexpr,
    projections: tl.constexpr,
) -> None:
    """Multiply one block of pairs by 256 columns of its expert.

    Grid: (projections x outputs / 256, blocks). With two `projections`, half of the columns are the gate's and half the
    up projection's, and the result is their SwiGLU.

        inputs       [pairs / top_k, width], with rows `input_stride` apart; `top_k` is 1 if each pair has its own row
        words        int32 [experts, width / 16, projections x outputs x 2]
        scales       int8 [experts, width / 16, projections x outputs]
        multipliers  fp32 [experts]
        pairs        int32 [blocks, 80]
        expert_ids   int32 [blocks]
        out          [pairs, outputs], written
    """
    expert, pairs = tl.load(expert_ids + tl.program_id(1)), pairs + tl.program_id(1) * ROWS
    if expert < 0:
        return
    start = expert.to(tl.int64) * (width // TILE * projections * outputs)
    start += tl.program_id(0) * (_WARPS // projections * OUTPUTS)
    block = (inputs, input_stride, words + 2 * start, scales + start, tl.load(multipliers + expert) * GAIN, pairs, out)
    if tl.load(pairs + 16) < 0:
        _multiply_block(*block, ((0, 16),), width, outputs, top_k, projections)
    elif tl.load(pairs + 32) < 0:
        _multiply_block(*block, ((0, 32),), width, outputs, top_k, projections)
    elif tl.load(pairs + 64) < 0:
        _multiply_block(*block, ((0, 64),), width, outputs, top_k, projections)
    else:
        _multiply_block(*block, ((0, 64), (64, 16)), width, outputs, top_k, projections)


def _multiply(inputs: torch.Tensor, weights: PackedExperts, blocks: Blocks, out: torch.Tensor) -> None:
    """Do what `nvfp4.multiply` does, for `blocks` of ROWS rows. The grid is (columns / 256, blocks)."""
    outputs, (_, tiles, columns) = out.shape[1], weights.scales.shape
    _multiply_grouped[columns // _COLUMNS, len(blocks.expert_ids)](
        *(inputs, inputs.stride(0), weights.words, weights.scales.view(torch.int8), weights.multipliers, *blocks, out),
        *(tiles * TILE.value, outputs, len(out) // len(inputs), columns // outputs),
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
    """Do what `nvfp4.run_experts` does, in two contiguous `workspaces` of the tokens' dtype.

    They must have room for [pairs, width] and [pairs, hidden], as Marlin's do. `out` may overlap the first.
    """
    pairs, hidden, (experts, tiles, _) = topk_ids.numel(), tokens.shape[1], weights[1].scales.shape
    sizes = zip(workspaces, (tiles * TILE.value, hidden), strict=True)
    middle, results = (space.view(-1)[: pairs * size].view(pairs, size) for space, size in sizes)
    blocks = sort_pairs(topk_ids, experts, ROWS.value)
    _multiply(tokens, weights[0], blocks, middle)
    _multiply(middle, weights[1], blocks, results)
    return nvfp4.moe_sum(results, topk_weights, topk_ids, out)
