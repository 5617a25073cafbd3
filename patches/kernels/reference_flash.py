"""Define in plain PyTorch what the kernels that only GLM-5.3-Flash needs must compute."""

import torch
from torch import Tensor
from torch.nn import functional

from rigserve.patches.kernels import reference
from rigserve.patches.kernels.formats import (
    INDEX_DIM,
    PAGE,
    POOL,
    POST_GAIN,
    STREAMS,
    Mix,
    Mixer,
    Norm,
    Ring,
    StateParts,
    Tokens,
)


def write_pooled_keys(
    keys: Tensor, gates: Tensor, gate_bias: Tensor, norm: Norm, ring: Ring, cache: Tensor, tokens: Tokens
) -> None:
    """Store the e4m3 key of each pool that closes, and keep each request's latest `keys` and `gates` in its ring.

    Both are [tokens, 128]. In each channel, a softmax over the pool's gates plus `gate_bias` [4, 128] weights its keys,
    after their layer norm. `tokens.lengths` counts tokens, and `tokens.pages` lists the pages of pools.
    """
    assert norm.bias is not None
    (values, scales), rows = reference.index_cache_views(cache), ring.rows.shape[2]
    for token in ((tokens.lengths > 0) & (ring.slots[: len(tokens.lengths)] >= 0)).nonzero()[:, 0].tolist():
        length, held = int(tokens.lengths[token]), ring.rows[ring.slots[token] // rows]
        held[0, (length - 1) % rows], held[1, (length - 1) % rows] = keys[token], gates[token]
        if length % POOL == 0:
            members, scores = held[:, (length - POOL) % rows :][:, :POOL].float()
            members = functional.layer_norm(members, (INDEX_DIM,), norm.weight.float(), norm.bias.float(), norm.eps)
            codes, scale = reference.round_index_vectors((members * (scores + gate_bias).softmax(0)).sum(0))
            number, row = divmod(length // POOL - 1, PAGE)
            page = tokens.pages[tokens.requests[token], number]
            values[page, row], scales[page, row] = codes.view(torch.uint8), scale[0]


def expand_pools(pools: Tensor, lengths: Tensor, out: Tensor) -> None:
    """Write to each row of `out` the positions in its chosen `pools`, then those in its open pool, then -1.

    `lengths` counts tokens. Of a row of `pools`, only as many entries count as the token has closed pools.
    """
    entry, closed = torch.arange(out.shape[1], device=out.device), lengths[:, None] // POOL
    chosen = closed.clamp(max=pools.shape[1])
    pooled = pools[:, (entry // POOL).clamp(max=pools.shape[1] - 1)] * POOL + entry % POOL
    positions = torch.where(entry // POOL < chosen, pooled, entry + (closed - chosen) * POOL)
    out.copy_(positions.masked_fill(positions >= lengths[:, None], -1))


def copy_states(parts: StateParts, blocks: Tensor, saved: Tensor, kept: Tensor | None) -> None:
    """Copy the `parts` of a request's `blocks` to `saved`, or if `kept` is given, copy back what its next step reads.

    That is the first slot, and the slot of the last of the `kept` tokens. It is nothing if `kept` exceeds the slots.
    """
    for block, slot, start, stride, size, place in parts.table.tolist():
        live, copy = parts.cache[start + int(blocks[block]) * stride :][:size], saved[place : place + size]
        if kept is None:
            copy.copy_(live)
        elif int(kept) <= parts.slots and slot in (0, int(kept) - 1):
            live.copy_(copy)


def spread_output(output: Tensor, streams: Tensor, mix: Mix) -> Tensor:
    """Return `streams` [tokens, 4, width] mixed among themselves, plus their shares of `output` [tokens, width]."""
    return (mix.comb.mT @ streams.float() + mix.post[..., None] * output.float()[:, None]).to(streams.dtype)


def mix_streams(
    output: Tensor | None, streams: Tensor, mix: Mix | None, mixer: Mixer, norm: Norm
) -> tuple[Tensor, Mix, Tensor]:
    """Spread the last block's `output`, if there is one. Return the streams, and the next block's mix and input.

    Sinkhorn's algorithm makes the rows and the columns of the mix's matrix each sum to one.
    """
    if output is not None and mix is not None:
        streams = spread_output(output, streams, mix)
    flat, sizes = streams.flatten(1).float(), (STREAMS, STREAMS, STREAMS**2)
    logits = functional.linear(functional.rms_norm(flat, flat.shape[1:], eps=norm.eps), mixer.weight).split(sizes, 1)
    parts = zip(logits, mixer.scales, mixer.bases.split(sizes), strict=True)
    pre, post, comb = (each * scale + base for each, scale, base in parts)
    comb = comb.unflatten(1, (STREAMS, STREAMS)).softmax(2) + mixer.eps
    for axis in (1, *(2, 1) * (mixer.rounds - 1)):
        comb = comb / (comb.sum(axis, keepdim=True) + mixer.eps)
    mixed = ((pre.sigmoid() + mixer.eps)[..., None] * streams).sum(1)
    normed = functional.rms_norm(mixed, norm.weight.shape, norm.weight.float(), norm.eps)
    return streams, Mix(post.sigmoid() * POST_GAIN, comb), normed.to(streams.dtype)
