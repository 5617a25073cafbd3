"""Multiply rows by their experts' trellises, which are decoded in registers.

Decoding costs more than reading, so the kernel is shaped to spend four instructions on a weight. A thread takes a *run*
of 32 consecutive values of a tile, which makes every shift a constant. The two fp16 halves that sum to a value go to
the tensor core separately, against an input given twice. A program is one warp, and needs no shared memory in its loop.
"""

import torch
import triton
import triton.language as tl

from rigserve.patches.kernels import numerics
from rigserve.patches.kernels.card import current_limits
from rigserve.patches.kernels.experts.exl3 import reference
from rigserve.patches.kernels.experts.exl3.reference import Experts
from rigserve.patches.kernels.experts.pairs import Blocks
from rigserve.placement.models import exl3

_MULTIPLIER = tl.constexpr(exl3.MULTIPLIER)
_KEPT, _FLIPPED = tl.constexpr(reference.KEPT), tl.constexpr(reference.FLIPPED)
_MCG = tl.constexpr(
    f"{{.reg .b32 a; shr.u32 a, $1, 16; mul.lo.u32 a, a, {exl3.MULTIPLIER};"
    f" lop3.b32 $0, a, {reference.KEPT}, {reference.FLIPPED}, 0x6a;}}"
)
_TURN = tl.constexpr(64)
"""One loop iteration takes this many inputs: a tile for each of the four threads that share an output."""
_RUNS = 32
_PROGRAMS_PER_SM = 128
"""This is several times the number that can be resident, so that no SM idles for long at the end."""
_LEAST_TURNS, _MAX_PARTS = 8, 16


@triton.jit
def _by_input(low: tl.tensor, high: tl.tensor) -> tl.tensor:
    """Arrange the halves [4 n, 2] of two values as [n, 16], in the order that leaves each half in its thread."""
    both = tl.reshape(tl.join(low, high), (low.shape[0] // 4, 4, 2, 2))
    return tl.reshape(tl.permute(both, (0, 2, 1, 3)), (low.shape[0] // 4, 16))


@triton.jit
def window(words: tl.tuple, number: tl.constexpr, bits: tl.constexpr) -> tl.tensor:
    """Return a word whose top 16 bits are those that encode value `number` of a run.

    It shifts left, because a left shift can run on the integer multiplier, which would otherwise be half idle.
    """
    last_bit: tl.constexpr = (number + 1) * bits - 1
    return words[last_bit // 16] << last_bit % 16 + 1


@triton.jit
def _decode(words: tl.tuple, number: tl.constexpr, bits: tl.constexpr) -> tl.tensor:
    """Decode a run's values `number` and `number + 1` to fp16 halves. `words` start every 16 bits, from bit -16."""
    windows = tl.join(window(words, number, bits), window(words, number + 1, bits))
    if numerics.HAS_PTX:
        mixed = tl.inline_asm_elementwise(_MCG, "=r,r", [windows], tl.uint32, is_pure=False, pack=1)
    else:
        mixed = ((windows >> 16) * _MULTIPLIER) & _KEPT ^ _FLIPPED
    return numerics.opaque(_by_input(mixed.to(tl.int16), (mixed >> 16).to(tl.int16))).to(tl.float16, bitcast=True)


@triton.jit
def _split_eight(values: tl.tensor) -> tl.tuple:
    """Split [n, 8] into its eight columns."""
    evens, odds = tl.split(tl.reshape(values, (values.shape[0], 2, 2, 2)))
    by_low_bits = tl.split(evens) + tl.split(odds)
    zero, four = tl.split(by_low_bits[0])
    two, six = tl.split(by_low_bits[1])
    one, five = tl.split(by_low_bits[2])
    three, seven = tl.split(by_low_bits[3])
    return zero, one, two, three, four, five, six, seven


@triton.jit
def _accumulate(
    trellis: tl.tensor,
    inputs: tl.tensor,
    real: tl.tensor,
    first_run: tl.tensor,
    turns: tl.tuple,
    runs: tl.constexpr,
    outputs: tl.constexpr,
    bits: tl.constexpr,
) -> tl.tuple:
    """Return two sums [runs, rows], one for each of a run's two outputs, over the iterations in `range(*turns)`.

    A run holds two outputs, eight apart, for a tile's 16 inputs. `inputs` has an address for each row and each tile of
    an iteration. Loads are one-dimensional, so that their order is the lanes' order.
    """
    run, tile = first_run + tl.arange(0, 4 * runs) // 4, tl.arange(0, 4 * runs) % 4
    tiles, own = trellis + (tile * (outputs // 16) + run // 8) * (8 * bits), run % 8 * bits
    left = tl.zeros([runs, real.shape[0] // 4], tl.float32)
    right = tl.zeros([runs, real.shape[0] // 4], tl.float32)
    for turn in range(turns[0], turns[1], turns[2]):
        here = tiles + turn * (_TURN * outputs * bits // 32)
        word = tl.load(here + (own + 8 * bits - 1) % (8 * bits)).to(tl.uint32)
        words: tl.tuple = ()
        for index in tl.static_range(bits):
            before, word = word, tl.load(here + own + index).to(tl.uint32)
            words += (before << 16 | word >> 16, word)
        for half in tl.static_range(2):
            values = _split_eight(
                tl.load(inputs[:, None] + turn * _TURN + 8 * half + tl.arange(0, 8), real[:, None], 0)
            )
            for pair in tl.static_range(4):
                two = tl.join(values[2 * pair], values[2 * pair + 1])
                twice = numerics.opaque(tl.trans(_by_input(two, two)))
                left = tl.dot(_decode(words, 8 * pair + 2 * half, bits), twice, left)
                right = tl.dot(_decode(words, 8 * pair + 2 * half + 4, bits), twice, right)
    return left, right


@triton.jit
def _multiply_trellis(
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
    rows: tl.constexpr,
    runs: tl.constexpr,
) -> None:
    """Multiply one block of pairs by 2 x `runs` outputs of its expert, over one part of the inputs.

    Grid: (projections x outputs / (2 x runs), blocks, parts). A part takes one of every `parts` sets of 64 inputs.

        inputs        fp16 [pairs, projections, width]
        words         int32, all the trellises, laid out as `reference` says
        starts, bits  int64 and int32 [experts, 3], as in `Experts`; the columns from `first_projection` on are used
        pairs         int32 [blocks, rows]
        expert_ids    int32 [blocks]
        out           fp32 [pairs, projections, parts, outputs], written
    """
    block, part, parts = tl.program_id(1), tl.program_id(2), tl.num_programs(2)
    lane = tl.arange(0, 4 * rows)
    expert, pair = tl.load(expert_ids + block), tl.load(pairs + block * rows + lane // 4)
    if expert >= 0:
        projection, first_run = tl.program_id(0) % projections, tl.program_id(0) // projections * runs
        matrix = expert * 3 + first_projection + projection
        trellis, turns = words + tl.load(starts + matrix), (part, width // _TURN, parts)
        sources = inputs + (pair.to(tl.int64) * projections + projection) * width + lane % 4 * 16
        if tl.load(bits + matrix) == 3:
            left, right = _accumulate(trellis, sources, pair >= 0, first_run, turns, runs, outputs, 3)
        else:
            left, right = _accumulate(trellis, sources, pair >= 0, first_run, turns, runs, outputs, 4)
        run, ids = (
            first_run + tl.arange(0, runs)[:, None],
            tl.load(pairs + block * rows + tl.arange(0, rows))[None, :],
        )
        target = (
            out + ((ids.to(tl.int64) * projections + projection) * parts + part) * outputs + run // 8 * 16 + run % 8
        )
        tl.store(target, left, ids >= 0)
        tl.store(target + 8, right, ids >= 0)


def multiply(
    inputs: torch.Tensor, blocks: Blocks, experts: Experts, first_projection: int, outputs: int
) -> torch.Tensor:
    """Multiply contiguous fp16 `inputs` [pairs, projections, width] by each pair's trellises.

    Return fp32 [pairs, projections, parts, outputs], which the caller sums over parts. The grid is (projections x
    outputs / 64, blocks, parts), with more parts when there are few blocks.
    """
    (count, projections, width), (block_count, rows) = inputs.shape, blocks.pairs.shape
    columns = projections * outputs // (2 * _RUNS)
    wanted = current_limits().sms * _PROGRAMS_PER_SM // (columns * block_count)
    parts = 1 << max(min(wanted, width // _TURN.value // _LEAST_TURNS, _MAX_PARTS), 1).bit_length() - 1
    out = inputs.new_empty(count, projections, parts, outputs, dtype=torch.float32)
    _multiply_trellis[columns, block_count, parts](
        *(inputs, experts.words, experts.starts, experts.bits, blocks.pairs, blocks.expert_ids, out),
        *(width, outputs, first_projection, projections, rows, _RUNS),
        num_warps=1,
        num_stages=1,
        maxnreg=96 if rows == 8 else 255,  # Left to itself, ptxas spills to keep more warps resident.
    )
    return out
