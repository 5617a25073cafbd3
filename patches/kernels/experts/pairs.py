"""A *pair* is a token and one of its chosen experts. An expert's pairs share each read of its weights."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl


class Blocks(NamedTuple):
    """The pairs, sorted into blocks that each have one expert."""

    pairs: torch.Tensor
    """int32 [blocks, rows], padded with -1."""
    owners: torch.Tensor
    """int32 [blocks]: the expert, or -1 for a block that this batch does not need."""


@triton.jit(do_not_specialize=["count", "blocks"])
def _sort_pairs(
    chosen: tl.tensor,
    pairs: tl.tensor,
    owners: tl.tensor,
    count: int,
    blocks: int,
    rows: tl.constexpr,
    bins: tl.constexpr,
    width: tl.constexpr,
) -> None:
    expert, place, at = tl.program_id(0), tl.arange(0, bins), tl.arange(0, width)
    sizes = tl.zeros([bins], tl.int32)
    for first in range(0, count, width):
        ids = tl.load(chosen + first + at, first + at < count, -1).to(tl.int32)
        sizes += tl.histogram(tl.maximum(ids, 0), bins, ids >= 0)
    start = tl.sum(tl.where(place < expert, tl.cdiv(sizes, rows), 0))
    filled = start * rows
    for first in range(0, count, width):
        mine = (tl.load(chosen + first + at, first + at < count, -1) == expert).to(tl.int32)
        tl.store(pairs + filled + tl.cumsum(mine) - 1, first + at, mine > 0)
        filled += tl.sum(mine)
    stop = tl.cdiv(filled, rows)
    tl.store(pairs + filled + at, -1, filled + at < stop * rows)
    end = tl.where(expert == tl.num_programs(0) - 1, blocks, stop)
    for first in range(start, end, width):
        tl.store(owners + first + at, tl.where(first + at < stop, expert, -1), first + at < end)


def sort_pairs(chosen: torch.Tensor, experts: int, rows: int | None = None) -> Blocks:
    """A negative choice is in no block."""
    count = chosen.numel()
    rows = rows or (8 if count <= 4 * experts else 16 if count <= 12 * experts else 32)
    owners = chosen.new_empty(min(count, experts + count // rows), dtype=torch.int32)
    pairs, bins = owners.new_empty(len(owners), rows), max(32, triton.next_power_of_2(experts))
    _sort_pairs[(experts,)](chosen, pairs, owners, count, len(owners), rows, bins, 128 if rows == 8 else 1024)
    return Blocks(pairs, owners)
