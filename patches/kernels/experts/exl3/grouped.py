"""Multiply a prefill chunk's rows by their experts' trellises, as a grouped matrix product.

With many rows the tensor core is the limit, so unlike `products`, this adds a value's two halves before it multiplies.
A block holds up to 72 pairs, so most experts are decoded once. The warps share the rows through shared memory.
"""

import torch
import triton
import triton.language as tl

from rigserve.patches.kernels import numerics
from rigserve.patches.kernels.experts.exl3 import reference
from rigserve.patches.kernels.experts.exl3.products import window
from rigserve.patches.kernels.experts.exl3.reference import Experts
from rigserve.patches.kernels.experts.pairs import Blocks
from rigserve.placement.models import exl3

ROWS = tl.constexpr(72)
_WARPS, _OUTPUTS, _TURN = tl.constexpr(4), tl.constexpr(256), tl.constexpr(64)
_LEAST_PAIRS = 12
"""With fewer pairs for each expert, `products` was faster on an H200."""
_MULTIPLIER = tl.constexpr(exl3.MULTIPLIER)
_KEPT, _FLIPPED = tl.constexpr(reference.KEPT), tl.constexpr(reference.FLIPPED)
_MIX = (
    f"shr.u32 X, IN, 16; mul.lo.u32 X, X, {exl3.MULTIPLIER};"
    f" lop3.b32 X, X, {reference.KEPT}, {reference.FLIPPED}, 0x6a;"
)
_TWO_VALUES = tl.constexpr(
    "{.reg .b32 a, b, low, high;"
    + _MIX.replace("X", "a").replace("IN", "$2")
    + _MIX.replace("X", "b").replace("IN", "$3")
    + "prmt.b32 low, a, b, 0x5410; prmt.b32 high, a, b, 0x7632; add.f16x2 a, low, high; mov.b32 {$0, $1}, a;}"
)


def suits(pairs_per_expert: int, hidden: int, width: int) -> bool:
    """Return whether this kernel takes the layer's shapes, and should be faster than `products`."""
    return pairs_per_expert >= _LEAST_PAIRS and hidden % _OUTPUTS.value == width % _OUTPUTS.value == 0


@triton.jit
def _decode_one(windows: tl.tensor) -> tl.tensor:
    mixed = ((windows >> 16) * _MULTIPLIER) & _KEPT ^ _FLIPPED
    return mixed.to(tl.int16).to(tl.float16, bitcast=True) + (mixed >> 16).to(tl.int16).to(tl.float16, bitcast=True)


@triton.jit
def _decode(words: tl.tuple, number: tl.constexpr, bits: tl.constexpr) -> tl.tensor:
    """Decode a run's values `number` and `number + 1`, and its second output's, as fp16 [runs, value, output]."""
    both: tl.tuple = ()
    for at in tl.static_range(number, number + 8, 4):
        windows = (window(words, at, bits), window(words, at + 1, bits))
        if numerics.HAS_PTX:
            first, second = tl.inline_asm_elementwise(
                _TWO_VALUES, "=h,=h,r,r", windows, (tl.float16, tl.float16), is_pure=False, pack=1
            )
        else:
            first, second = _decode_one(windows[0]), _decode_one(windows[1])
        both += (tl.join(first, second),)
    return tl.join(both[0], both[1])


@triton.jit
def _multiply_block(
    inputs: tl.tensor,
    trellis: tl.tensor,
    pairs: tl.tensor,
    out: tl.tensor,
    slices: tl.constexpr,
    width: tl.constexpr,
    outputs: tl.constexpr,
    projections: tl.constexpr,
    bits: tl.constexpr,
) -> None:
    """Multiply the first pairs of a block. `slices` gives the first pair and the number of pairs of each product."""
    at = tl.arange(0, 4 * _WARPS * 32)
    # Offsets that are the same for every thread are added last, and so become part of the loads' instructions.
    tiles, own = trellis + (at % 4 * (outputs // 16) + at // 32 % _WARPS) * (8 * bits), at // 4 % 8 * bits
    rest = at // (32 * _WARPS) * (_WARPS * 8 * bits)
    earlier, tiles = tiles + (own + 8 * bits - 1) % (8 * bits), tiles + own
    sources: tl.tuple = ()
    sums: tl.tuple = ()
    for index in tl.static_range(len(slices)):
        pair = tl.load(pairs + slices[index][0] + tl.arange(0, slices[index][1]))
        row = tl.maximum(pair, tl.load(pairs)) * projections  # Padding repeats the first pair.
        sources += (inputs + (row.to(tl.int64)[:, None] * width + tl.arange(0, _TURN // 2)),)
        sums += (tl.zeros([_OUTPUTS, slices[index][1]], tl.float32),)

    for turn in range(width // _TURN):
        here = turn * (_TURN * outputs * bits // 32)
        word = tl.load(earlier + here + rest).to(tl.uint32)
        words: tl.tuple = ()
        for index in tl.static_range(bits):
            before, word = word, tl.load(tiles + here + rest + index).to(tl.uint32)
            words += (before << 16 | word >> 16, word)
        for half in tl.static_range(2):
            weights = tl.join(
                tl.join(_decode(words, 2 * half, bits), _decode(words, 8 + 2 * half, bits)),
                tl.join(_decode(words, 16 + 2 * half, bits), _decode(words, 24 + 2 * half, bits)),
            )
            weights = tl.permute(tl.reshape(weights, (4 * _WARPS, 8, 4, 2, 2, 2, 2)), (0, 4, 1, 6, 5, 2, 3))
            weights = numerics.opaque(tl.reshape(weights, (_OUTPUTS, _TURN // 2)))
            updated: tl.tuple = ()
            for index in tl.static_range(len(slices)):
                rows = tl.load(sources[index] + turn * _TURN + half * (_TURN // 2))
                updated += (tl.dot(weights, tl.trans(rows), sums[index]),)
            sums = updated

    for index in tl.static_range(len(slices)):
        # `volatile` makes this a second load. Keeping the first one's result through the loop would spill.
        pair = tl.load(pairs + slices[index][0] + tl.arange(0, slices[index][1]), volatile=True)[:, None]
        tl.store(
            out + pair.to(tl.int64) * (projections * outputs) + tl.arange(0, _OUTPUTS), tl.trans(sums[index]), pair >= 0
        )


@triton.jit
def _multiply_trellis_grouped(
    inputs: tl.tensor,
    words: tl.tensor,
    starts: tl.tensor,
    bits: tl.tensor,
    pairs: tl.tensor,
    expert_ids: tl.tensor,
    out: tl.tensor,
    width: tl.constexpr,
    outputs: tl.constexpr,
    first_projection: tl.constexpr,
    projections: tl.constexpr,
) -> None:
    """Multiply one block of pairs by 256 outputs of its expert.

    Grid: (projections x outputs / 256, blocks).

        inputs        fp16 [pairs, projections, width], each 64 values ordered by `numerics.in_thread_order`
        words         int32, all the trellises, laid out as `reference` says
        starts, bits  int64 and int32 [experts, 3], as in `Experts`; the columns from `first_projection` on are used
        pairs         int32 [blocks, 72]
        expert_ids    int32 [blocks]
        out           fp16 [pairs, projections, outputs], written
    """
    expert, pairs = tl.load(expert_ids + tl.program_id(1)), pairs + tl.program_id(1) * ROWS
    if expert < 0:
        return
    projection, first = tl.program_id(0) % projections, tl.program_id(0) // projections * _OUTPUTS
    matrix = expert * 3 + first_projection + projection
    trellis = words + tl.load(starts + matrix) + first // 2 * tl.load(bits + matrix)
    block = (inputs + projection * width, trellis, pairs, out + projection * outputs + first)
    for each in tl.static_range(3, 5):
        if tl.load(bits + matrix) == each:
            if tl.load(pairs + 32) < 0:
                _multiply_block(*block, ((0, 32),), width, outputs, projections, each)
            else:
                _multiply_block(*block, ((0, 64), (64, 8)), width, outputs, projections, each)


def multiply(
    inputs: torch.Tensor, blocks: Blocks, experts: Experts, first_projection: int, outputs: int
) -> torch.Tensor:
    """Do what `products.multiply` does, for `blocks` of ROWS rows, and return one part in fp16.

    No input exceeds 1 and no weight 4, so fp16 holds the sums. The grid is (projections x outputs / 256, blocks).
    """
    count, projections, width = inputs.shape
    out = inputs.new_empty(count, projections, 1, outputs)
    _multiply_trellis_grouped[projections * outputs // _OUTPUTS.value, len(blocks.expert_ids)](
        *(inputs, experts.words, experts.starts, experts.bits, blocks.pairs, blocks.expert_ids, out),
        *(width, outputs, first_projection, projections),
        num_warps=_WARPS.value,
        num_stages=3,
    )
    return out
