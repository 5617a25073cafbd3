"""Multiply up to 32 tokens by an INT8 projection, with loads that Triton pipelines through shared memory.

`projection` reads tokens straight into registers, four bytes at a time, which limits it beyond eight tokens. This
kernel divides the work in the same way, and that module describes the layout.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from rigserve.patches.kernels import epilogue, numerics
from rigserve.patches.kernels.card import DeviceLimits

_TILES = tl.constexpr(4)
"""In one loop iteration, a warp takes this many tiles of 16 inputs: half of a group of scales."""


class AsyncVariant(NamedTuple):
    outputs: int
    """One program computes this many outputs: 16 or 32."""
    warps: int
    depth: int
    """This is the depth of the software pipeline, which Triton calls `num_stages`."""


VARIANTS = (AsyncVariant(16, 4, 4), AsyncVariant(16, 8, 3), AsyncVariant(32, 4, 4), AsyncVariant(32, 8, 3))


def variants_for(inputs: int, limits: DeviceLimits) -> tuple[AsyncVariant, ...]:
    """Return the variants whose inputs per loop iteration divide `inputs`, and that fit the card's shared memory."""
    fitting = VARIANTS if limits.large_shared_memory else VARIANTS[:-1]
    return tuple(variant for variant in fitting if inputs % (variant.warps * _TILES.value * 16) == 0)


@triton.jit(do_not_specialize=["count"])
def _project_async(
    tokens: tl.tensor,
    token_stride: int,
    words: tl.tensor,
    scales: tl.tensor,
    out: tl.tensor,
    count: int,
    groups: int,
    outputs: int,
    rows: tl.constexpr,
    sets: tl.constexpr,
    warps: tl.constexpr,
) -> None:
    """Multiply all `count` tokens, at most `rows`, by the weights of `sets` sets of 16 outputs.

    Grid: (outputs / (16 x sets),). The tensors are those of `projection._project`.
    """
    first = tl.program_id(0) * sets
    # A lane copies 8 bytes. Copies of 16 bytes, with the lanes in the tensor core's order, ran at half the speed.
    lane, warp, load = numerics.threads(_TILES * sets, warps)
    words += (warp * _TILES + load // sets) * (4 * outputs) + (first + load % sets) * 64
    words += lane // 16 * 32 + lane % 4 * 8 + lane // 4 % 4 * 2 + tl.arange(0, 2)
    lane, warp, load = numerics.threads(sets, warps)
    scales += warp * _TILES // 8 * outputs + (first + load) * 16 + lane // 4 * 2 + tl.arange(0, 2)
    token = tl.arange(0, rows)[None, :, None]
    tokens += tl.arange(0, warps)[:, None, None] * _TILES * 16 + token * token_stride + tl.arange(0, 16 * _TILES)

    sums = tl.zeros([warps, 16 * sets, rows], tl.float32)
    for group in range(0, groups, warps * _TILES // 8):
        packed = tl.reshape(tl.load(words + tl.cast(group, tl.int64) * 32 * outputs), (_TILES, 32 * warps * sets, 2))
        weights = numerics.decode_marlin(packed, tl.load(scales + group * outputs)[None])
        weights = tl.permute(tl.reshape(weights, (_TILES, sets, warps, 8, 4, 2, 2, 2)), (2, 1, 5, 3, 0, 7, 4, 6))
        weights = numerics.opaque(tl.reshape(weights, (warps, 16 * sets, 16 * _TILES)))
        sums = tl.dot(weights, tl.permute(tl.load(tokens + group * 128, token < count, 0.0), (0, 2, 1)), sums)

    total = tl.reshape(epilogue.sum_over_warps(sums), (sets, 2, 2, 4, rows))
    total = tl.reshape(tl.permute(total, (4, 3, 1, 0, 2)), (rows, 8, 2 * sets))
    epilogue.store_block(out, total, tl.program_id(0), 0, count, outputs)


def project(tokens: torch.Tensor, words: torch.Tensor, scales: torch.Tensor, variant: AsyncVariant) -> torch.Tensor:
    """Do what `projection.project` does, for at most 32 tokens. The grid is (outputs / `variant.outputs`,)."""
    count, (groups, outputs) = len(tokens), scales.shape
    out, rows = tokens.new_empty(count, outputs), max(8, triton.next_power_of_2(count))
    _project_async[(outputs // variant.outputs,)](
        *(tokens, tokens.stride(0), words, scales, out, count, groups, outputs),
        *(rows, variant.outputs // 16, variant.warps),
        num_warps=variant.warps,
        num_stages=variant.depth,
        maxnreg=168,  # Left to itself, ptxas spills to fit more programs than shared memory has room for.
    )
    return out
