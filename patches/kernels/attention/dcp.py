"""These kernels select keys under decode context parallelism (DCP), where each rank holds a part of every request.

Each rank finds its own top-k, and packs each of those candidates into an int64 *offer*. The high half is the logit, as
an integer of the same order, and the low half is 0x7FFFFFFF minus the key's position in the request. Every rank then
chooses the same top-k from all the offers, and extracts the keys that it holds.
"""

import torch
import triton
import triton.language as tl

from rigserve.patches.kernels import formats
from rigserve.patches.kernels.formats import DcpRank

_NO_OFFER = tl.constexpr(formats.NO_OFFER)


@triton.jit
def _store_kept(out: tl.tensor, values: tl.tensor, kept: tl.tensor) -> tl.tensor:
    """Store the `kept` values contiguously at `out`, and return how many there are."""
    tl.store(out + tl.cumsum(kept.to(tl.int32)) - 1, values, kept)
    return tl.sum(kept.to(tl.int32))


@triton.jit(do_not_specialize=["rank"])
def _offer_keys(
    logits: tl.tensor,
    logits_stride: int,
    picks: tl.tensor,
    picks_stride: int,
    offers: tl.tensor,
    top_k: int,
    rank: int,
    ranks: int,
    block: tl.constexpr,
) -> None:
    """Pack this rank's top-k keys and their logits into offers.

    Grid: (tokens,).

        logits  fp32 [tokens, local keys], with rows `logits_stride` apart
        picks   int32 [tokens, top_k], local key numbers or -1, with rows `picks_stride` apart
        offers  int64 [tokens, top_k], written
    """
    token, at = tl.program_id(0).to(tl.int64), tl.arange(0, block)
    pick = tl.load(picks + token * picks_stride + at, at < top_k, -1)
    bits = tl.load(logits + token * logits_stride + pick, pick >= 0, 0.0).to(tl.int32, bitcast=True)
    ordered = tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits)
    offer = ordered.to(tl.int64) << 32 | (0x7FFFFFFF - (pick * ranks + rank))
    tl.store(offers + token * top_k + at, tl.where(pick >= 0, offer, _NO_OFFER), at < top_k)


def offer_keys(logits: torch.Tensor, picks: torch.Tensor, dcp: DcpRank, offers: torch.Tensor) -> None:
    """Fill contiguous int64 `offers` [tokens, top-k] from `picks` [tokens, top-k] and `logits` [tokens, local keys].

    The grid is (tokens,). `reference.offer_keys` holds the contract.
    """
    count, top_k = picks.shape
    _offer_keys[(count,)](
        logits, logits.stride(0), picks, picks.stride(0), offers, top_k, *dcp, triton.next_power_of_2(top_k)
    )


@triton.jit
def _choose_keys(
    offers: tl.tensor,
    rank_stride: int,
    out: tl.tensor,
    out_stride: int,
    top_k: int,
    ranks: int,
    block_ranks: tl.constexpr,
    block: tl.constexpr,
) -> None:
    """Write the positions of each token's `top_k` greatest offers, followed by -1 if there are fewer.

    Grid: (tokens,).

        offers  int64 [ranks, tokens, top_k], with ranks `rank_stride` apart
        out     int32 [tokens, top_k], written, with rows `out_stride` apart
    """
    token, at = tl.program_id(0).to(tl.int64), tl.arange(0, block_ranks * block)
    rank, entry = at // block, at % block
    offered = tl.load(offers + rank * rank_stride + token * top_k + entry, (rank < ranks) & (entry < top_k), _NO_OFFER)
    # Offers are distinct, so some floor has exactly the top-k at or above it. Bisect until one turns up.
    floor, step = tl.full([], _NO_OFFER + 1, tl.int64), tl.full([], 1 << 63, tl.uint64)
    count = tl.sum((offered >= floor).to(tl.int32))
    while (count > top_k) & (step > 0):
        higher = floor + step.to(tl.int64)
        above = tl.sum((offered >= higher).to(tl.int32))
        floor, count, step = tl.where(above >= top_k, higher, floor), tl.where(above >= top_k, above, count), step >> 1
    filled, entry = 0, tl.arange(0, block)
    for source in range(ranks):  # Storing all the ranks' offers at once would spill registers.
        some = tl.load(offers + source * rank_stride + token * top_k + entry, entry < top_k, _NO_OFFER)
        filled += _store_kept(out + token * out_stride + filled, 0x7FFFFFFF - some.to(tl.int32), some >= floor)
    tl.store(out + token * out_stride + entry, -1, (entry >= filled) & (entry < top_k))


def choose_keys(offers: torch.Tensor, out: torch.Tensor) -> None:
    """Fill int32 `out` [tokens, top-k] from `offers` [ranks, tokens, top-k], which is contiguous within each rank.

    The grid is (tokens,). `reference.choose_keys` holds the contract.
    """
    ranks, count, top_k = offers.shape
    blocks = triton.next_power_of_2(ranks), triton.next_power_of_2(top_k)
    _choose_keys[(count,)](offers, offers.stride(0), out, out.stride(0), top_k, ranks, *blocks, num_warps=16)


@triton.jit(do_not_specialize=["rank"])
def _own_keys(
    selected: tl.tensor,
    selected_stride: int,
    out: tl.tensor,
    counts: tl.tensor,
    top_k: int,
    rank: int,
    ranks: tl.constexpr,
    block: tl.constexpr,
) -> None:
    """Keep the selected positions that this rank holds, as local key numbers.

    Grid: (tokens,).

        selected  int32 [tokens, top_k], positions in the request or -1, with rows `selected_stride` apart
        out       int32 [tokens, top_k], written and padded with -1
        counts    int32 [tokens], written
    """
    token, at = tl.program_id(0).to(tl.int64), tl.arange(0, block)
    position = tl.load(selected + token * selected_stride + at, at < top_k, -1)
    own = (position >= 0) & (position % ranks == rank)
    count = _store_kept(out + token * top_k, position // ranks, own)
    tl.store(out + token * top_k + at, -1, (at >= count) & (at < top_k))
    tl.store(counts + token, count)


def own_keys(selected: torch.Tensor, dcp: DcpRank) -> tuple[torch.Tensor, torch.Tensor]:
    """Return this rank's keys [tokens, top-k] and their counts [tokens], from int32 `selected` [tokens, top-k].

    The grid is (tokens,). `reference.own_keys` holds the contract.
    """
    count, top_k = selected.shape
    out, counts = selected.new_empty(count, top_k), selected.new_empty(count)
    _own_keys[(count,)](
        selected, selected.stride(0), out, counts, top_k, *dcp, triton.next_power_of_2(top_k), num_warps=8
    )
    return out, counts
