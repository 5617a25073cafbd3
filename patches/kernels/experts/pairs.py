"""Sort a batch's work by expert, as vLLM's `moe_align_block_size` does, so that tokens share each read of weights.

A *pair* is a token and one of its top-k experts. Its number is its index in the flattened `topk_ids`.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl


class Blocks(NamedTuple):
    """These are the pairs, sorted into blocks that each have one expert."""

    pairs: torch.Tensor
    """int32 [blocks, rows]: the pairs' numbers, padded with -1."""
    expert_ids: torch.Tensor
    """int32 [blocks]: the expert, or -1 for a block that this batch does not need."""


class PairsByExpert(NamedTuple):
    """The router gives a few tokens' pairs in this form, which needs no sorting. Each pair counts as a block.

    The block of an expert's last pair takes all of that expert's pairs, and its other blocks do nothing.
    """

    pairs: torch.Tensor
    """int32 [experts, rows]: the pairs' numbers, and -1 anywhere among them."""
    expert_ids: torch.Tensor
    """int32 [pairs]: the flattened `topk_ids`."""


@triton.jit(do_not_specialize=["count", "blocks"])
def _sort_pairs(
    topk_ids: tl.tensor,
    pairs: tl.tensor,
    expert_ids: tl.tensor,
    count: int,
    blocks: int,
    rows: tl.constexpr,
    bins: tl.constexpr,
    width: tl.constexpr,
) -> None:
    """Write one expert's pairs, in order, to the blocks that follow those of all lower experts.

    Grid: (experts,). Each program counts every expert's pairs for itself, and the last also marks the unused blocks.

        topk_ids    integers [count], read `width` at a time
        pairs       int32 [blocks, rows], written
        expert_ids  int32 [blocks], written
    """
    expert, place, at = tl.program_id(0), tl.arange(0, bins), tl.arange(0, width)
    sizes = tl.zeros([bins], tl.int32)
    for first in range(0, count, width):
        ids = tl.load(topk_ids + first + at, first + at < count, -1).to(tl.int32)
        sizes += tl.histogram(tl.maximum(ids, 0), bins, ids >= 0)
    start = tl.sum(tl.where(place < expert, tl.cdiv(sizes, rows), 0))
    filled = start * rows
    for first in range(0, count, width):
        mine = (tl.load(topk_ids + first + at, first + at < count, -1) == expert).to(tl.int32)
        tl.store(pairs + filled + tl.cumsum(mine) - 1, first + at, mine > 0)
        filled += tl.sum(mine)
    stop = tl.cdiv(filled, rows)
    tl.store(pairs + filled + at, -1, filled + at < stop * rows)
    end = tl.where(expert == tl.num_programs(0) - 1, blocks, stop)
    for first in range(start, end, width):
        tl.store(expert_ids + first + at, tl.where(first + at < stop, expert, -1), first + at < end)


def sort_pairs(topk_ids: torch.Tensor, experts: int, rows: int | None = None) -> Blocks:
    """Sort contiguous `topk_ids` [tokens, top-k] into blocks of `rows` pairs, and leave out negative ids.

    By default, `rows` grows with the number of pairs per expert. The grid is (experts,).
    """
    count = topk_ids.numel()
    rows = rows or (8 if count <= 4 * experts else 16 if count <= 12 * experts else 32)
    expert_ids = topk_ids.new_empty(min(count, experts + count // rows), dtype=torch.int32)
    pairs, bins = expert_ids.new_empty(len(expert_ids), rows), max(32, triton.next_power_of_2(experts))
    _sort_pairs[(experts,)](topk_ids, pairs, expert_ids, count, len(expert_ids), rows, bins, 128 if rows == 8 else 1024)
    return Blocks(pairs, expert_ids)
