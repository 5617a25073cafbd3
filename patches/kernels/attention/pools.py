"""These kernels keep GLM-5.3-Flash's pooled index keys, and turn the chosen pools back into tokens.

A *pool* is four neighbouring tokens, and the indexer scores one key for each. A pool may span two steps, so each
request has a *ring* with the raw keys and gate scores of its latest tokens. The ring is long enough that rejected draft
tokens cannot overwrite those of the pool that is still open.
"""

import torch
import triton
import triton.language as tl

from rigserve.patches.kernels import formats, numerics
from rigserve.patches.kernels.formats import Norm, Ring, Tokens
from rigserve.patches.kernels.numerics import INDEX_DIM, PAGE

_POOL, _ENTRIES = tl.constexpr(formats.POOL), tl.constexpr(512)


@triton.jit
def _close_pools(
    keys: tl.tensor,
    key_stride: int,
    gates: tl.tensor,
    gate_bias: tl.tensor,
    weight: tl.tensor,
    eps: float,
    bias: tl.tensor,
    ring: tl.tensor,
    ring_stride: int,
    slots: tl.tensor,
    requests: tl.tensor,
    lengths: tl.tensor,
    pages: tl.tensor,
    pages_stride: int,
    cache: tl.tensor,
    page_stride: int,
    ring_rows: tl.constexpr,
) -> None:
    """Store the key of the pool that ends with each token, if one does.

    Grid: (tokens,).

        keys               [tokens, 128], with rows `key_stride` apart
        gates              [tokens, 128]
        gate_bias          fp32 [4, 128]
        weight, bias       fp32 [128], of the keys' layer norm
        ring               [rings, 2, ring_rows, 128], with rings `ring_stride` apart
        slots              int64 [tokens], ring x ring_rows + row, or negative to skip a token
        requests, lengths  int32 [tokens]; the lengths count tokens
        pages              int32 [requests, width], the pages of pools, with rows `pages_stride` apart
        cache              uint8 [pages, 64, 132], the index cache of `formats`, written, with pages `page_stride` apart
    """
    token = tl.program_id(0).to(tl.int64)
    length, request, slot = tl.load(lengths + token), tl.load(requests + token), tl.load(slots + token)
    if length > 0 and length % _POOL == 0 and slot >= 0:
        member, dim = tl.arange(0, _POOL)[:, None], tl.arange(0, INDEX_DIM)
        source = token - (_POOL - 1) + member
        in_step = tl.load(requests + source, source >= 0, -1) == request
        held = ring + slot // ring_rows * ring_stride + (length - _POOL + member) % ring_rows * INDEX_DIM + dim
        values = tl.load(tl.where(in_step, keys + source * key_stride + dim, held)).to(tl.float32)
        scores = tl.load(tl.where(in_step, gates + source * INDEX_DIM + dim, held + ring_rows * INDEX_DIM))

        values -= tl.sum(values, 1, keep_dims=True) / INDEX_DIM
        values *= tl.rsqrt(tl.sum(values * values, 1, keep_dims=True) / INDEX_DIM + eps)
        values = values * tl.load(weight + dim) + tl.load(bias + dim)
        scores = scores.to(tl.float32) + tl.load(gate_bias + member * INDEX_DIM + dim)
        shares = tl.exp(scores - tl.max(scores, 0))
        pooled = tl.sum(values * shares, 0) / tl.sum(shares, 0)

        pool, scale = length // _POOL - 1, numerics.index_scale(tl.max(tl.abs(pooled)), "e4m3")
        page = cache + tl.load(pages + request.to(tl.int64) * pages_stride + pool // PAGE).to(tl.int64) * page_stride
        codes = (page + pool % PAGE * INDEX_DIM).to(tl.pointer_type(tl.int8))
        tl.store(codes + dim, numerics.encode_e4m3(tl.div_rn(pooled, scale)))
        tl.store((page + PAGE * INDEX_DIM).to(tl.pointer_type(tl.float32)) + pool % PAGE, scale)


@triton.jit(do_not_specialize=["count"])
def _fill_rings(
    keys: tl.tensor,
    key_stride: int,
    gates: tl.tensor,
    ring: tl.tensor,
    ring_stride: int,
    slots: tl.tensor,
    requests: tl.tensor,
    lengths: tl.tensor,
    count: int,
    ring_rows: tl.constexpr,
) -> None:
    """Copy each request's last `ring_rows` tokens to its ring. Grid: (count,). The tensors are `_close_pools`'s."""
    token, dim = tl.program_id(0).to(tl.int64), tl.arange(0, INDEX_DIM)
    later, slot = token + ring_rows, tl.load(slots + token)
    same_request = tl.load(requests + later, later < count, -1) == tl.load(requests + token)
    replaced = same_request & (tl.load(lengths + later, later < count, 0) > 0)
    if tl.load(lengths + token) > 0 and slot >= 0 and not replaced:
        row = ring + slot // ring_rows * ring_stride + slot % ring_rows * INDEX_DIM + dim
        tl.store(row, tl.load(keys + token * key_stride + dim))
        tl.store(row + ring_rows * INDEX_DIM, tl.load(gates + token * INDEX_DIM + dim))


def write_pooled_keys(
    keys: torch.Tensor,
    gates: torch.Tensor,
    gate_bias: torch.Tensor,
    norm: Norm,
    ring: Ring,
    cache: torch.Tensor,
    tokens: Tokens,
) -> None:
    """Store the keys of the pools that close in this step, and then fill the rings, which the first launch reads.

    `keys` needs a last stride of 1. `reference_flash` holds the contract.
    """
    count, rows = len(tokens.lengths), ring.rows.shape[2]
    raw, held = (keys, keys.stride(0), gates), (ring.rows, ring.rows.stride(0), ring.slots, *tokens[:2])
    target = (tokens.pages, tokens.pages.stride(0), cache, cache.stride(0))
    _close_pools[(count,)](*raw, gate_bias, *norm, *held, *target, rows, num_warps=1)
    _fill_rings[(count,)](*raw, *held, count, rows, num_warps=1)


@triton.jit
def _expand_pools(
    pools: tl.tensor, lengths: tl.tensor, out: tl.tensor, out_stride: int, top_k: tl.constexpr, width: tl.constexpr
) -> None:
    """Grid: (tokens, ceil(width / 512)).

    pools    int32 [tokens, top_k]
    lengths  int32 [tokens]
    out      int32 [tokens, width], written, with rows `out_stride` apart
    """
    token, entry = tl.program_id(0).to(tl.int64), tl.program_id(1) * _ENTRIES + tl.arange(0, _ENTRIES)
    length = tl.load(lengths + token)
    closed = length // _POOL
    chosen = tl.minimum(closed, top_k)
    pool = tl.load(pools + token * top_k + entry // _POOL, entry // _POOL < chosen, 0)
    position = tl.where(entry // _POOL < chosen, pool * _POOL + entry % _POOL, entry + (closed - chosen) * _POOL)
    tl.store(out + token * out_stride + entry, tl.where(position < length, position, -1), entry < width)


def expand_pools(pools: torch.Tensor, lengths: torch.Tensor, out: torch.Tensor) -> None:
    """Launch `_expand_pools` on contiguous `pools`. `reference_flash` holds the contract."""
    _expand_pools[len(pools), triton.cdiv(out.shape[1], _ENTRIES.value)](
        pools, lengths, out, out.stride(0), pools.shape[1], out.shape[1]
    )
