"""Define in plain PyTorch what attention, the indexer and the router must compute. The CPU engine runs these."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from rigserve.patches.kernels import formats
from rigserve.patches.kernels.attention.rows import pack_rows, round_up, unpack_rows
from rigserve.patches.kernels.formats import (
    BLOCK_PAIRS,
    INDEX_DIM,
    LATENT,
    NO_DCP,
    PAGE,
    ROTATED,
    DcpRank,
    IndexFormat,
    Norm,
    Rope,
    Router,
    Routing,
    Span,
    Tokens,
)
from rigserve.placement.plan import KvCache

_ROWS_AT_ONCE = 32  # This bounds the gathered keys, which take 4.5 MiB for each token at the real top-k.


def locate_tokens(starts: Tensor, seq_lens: Tensor, tokens: Tokens, dcp: DcpRank = NO_DCP) -> None:
    """Fill in `tokens`. Request r owns tokens starts[r] to starts[r + 1], and any after the last are padding."""
    token = torch.arange(len(tokens.lengths), device=starts.device)
    real = token < starts[-1]
    request = torch.searchsorted(starts[1:].long(), token, right=True) * real
    tokens.requests.copy_(request)
    lengths = (seq_lens[request] - starts[request + 1] + token + 1).clamp(min=0) * real
    tokens.lengths.copy_((lengths + dcp.ranks - 1 - dcp.rank) // dcp.ranks)


def write_latents(
    projected: Tensor,
    positions: Tensor,
    q_norm: Norm,
    kv_norm: Norm,
    rope: Rope | None,
    cache: Tensor,
    slots: Tensor | None,
    kv_cache: KvCache,
) -> Tensor:
    """Store each token's key in its slot, and return its normalised query.

    `projected` is [tokens, query + 512 + 64], or lacks the 64 if there is no `rope`. A negative slot stores nothing,
    and so does `slots=None`. Only `bf16` rows may lack the rotary part, or have pages of another size than 64.
    """
    query, latent, rotated = projected.float().split([len(q_norm.weight), LATENT, ROTATED if rope else 0], -1)
    if slots is not None:
        rows = pack_rows(_rms_norm(latent, kv_norm), _rotate(rotated, positions, rope), kv_cache)
        kept = slots[: len(rows)] >= 0
        at = slots[: len(rows)][kept]
        cache[at // cache.shape[1], at % cache.shape[1]] = rows[kept].to(cache.dtype)
    return _rms_norm(query, q_norm).to(projected.dtype)


def write_index_keys(
    keys: Tensor,
    positions: Tensor,
    norm: Norm,
    rope: Rope,
    cache: Tensor,
    slots: Tensor,
    index_format: IndexFormat = "e4m3",
) -> None:
    """Normalise, rotate and quantise `keys` [tokens, 128] into their slots. A negative slot stores nothing."""
    assert norm.bias is not None
    normed = functional.layer_norm(keys.float(), (INDEX_DIM,), norm.weight.float(), norm.bias.float(), norm.eps)
    values, scales = round_index_vectors(_rotate(normed, positions, rope), index_format)
    kept = slots[: len(keys)] >= 0
    at = slots[: len(keys)][kept]
    stored_values, stored_scales = index_cache_views(cache)
    stored_values[at // PAGE, at % PAGE] = values.view(torch.uint8)[kept]
    stored_scales[at // PAGE, at % PAGE] = scales[kept, 0]


def absorb_queries(queries: Tensor, weight: Tensor, positions: Tensor, rope: Rope) -> tuple[Tensor, Tensor]:
    """Multiply the front of `queries` [tokens, heads, n + 64] by `weight` [heads, n, 512], and rotate the rest."""
    nope, rotary = queries.tensor_split([weight.shape[1]], -1)
    return torch.einsum("thp,hpl->thl", nope, weight), _rotate(rotary.float(), positions, rope).to(queries.dtype)


def index_queries(
    queries: Tensor, weights: Tensor, positions: Tensor | None, rope: Rope | None, index_format: IndexFormat = "e4m3"
) -> tuple[Tensor, Tensor]:
    """Rotate `queries` [tokens, heads, 128] and round them to int8, or to e4m3 held in fp16.

    Also return `weights` [tokens, heads] in fp32, with the queries' scales and the score's constant folded in.
    """
    values, scales = round_index_vectors(_rotate(queries.float(), positions, rope), index_format)
    held = values if index_format == "int8" else values.half()
    return held, weights.float() * scales[..., 0] * (INDEX_DIM * queries.shape[1]) ** -0.5


def index_logits(queries: Tensor, weights: Tensor, cache: Tensor, tokens: Tokens, span: Span, top_k: int) -> Tensor:
    """Score every visible key for the span's tokens, as fp32 [span tokens, at least `span.keys`].

    Entries past a token's length are undefined. So is the whole row of a token that sees at most `top_k` keys,
    since it attends to them all. The keys are read as int8 if the queries are int8, and as e4m3 otherwise.
    """
    values, scales = index_cache_views(cache)
    stored = torch.int8 if queries.dtype == torch.int8 else torch.float8_e4m3fn
    logits = weights.new_full((span.stop - span.start, span.keys), -torch.inf)
    for start in range(span.start, span.stop, span.group):
        rows = slice(start, min(start + span.group, span.stop))
        length = int(tokens.lengths[rows].max())
        if length > top_k:
            pages = tokens.pages[tokens.requests[start], : -(-length // PAGE)].long()
            keys = values[pages].view(stored).float().flatten(0, 1)[:length]
            scores = ((queries[rows].float() @ keys.T).relu() * weights[rows, :, None]).sum(1)
            logits[start - span.start : rows.stop - span.start, :length] = scores * scales[pages].flatten()[:length]
    return logits


def select_keys(logits: Tensor, lengths: Tensor, out: Tensor) -> None:
    """Write each row's best positions below its length to the front of `out`, then -1. Ties go to the earlier key."""
    hidden = torch.arange(logits.shape[1], device=logits.device) >= lengths[:, None]
    best = logits.masked_fill(hidden, -torch.inf).argsort(descending=True, stable=True)[:, : out.shape[1]]
    out.fill_(-1)
    out[:, : best.shape[1]] = best.masked_fill(best >= lengths[:, None], -1)


def offer_keys(logits: Tensor, picks: Tensor, dcp: DcpRank, offers: Tensor) -> None:
    """Write an int64 offer for each of this rank's `picks`. A higher logit, then an earlier position, is greater."""
    bits = logits.gather(1, picks.clamp(min=0).long()).view(torch.int32).long()
    ordered = torch.where(bits < 0, -(bits & 0x7FFFFFFF), bits)
    offered = ordered << 32 | (0x7FFFFFFF - (picks.long() * dcp.ranks + dcp.rank))
    offers.copy_(offered.masked_fill(picks < 0, formats.NO_OFFER))


def choose_keys(offers: Tensor, out: Tensor) -> None:
    """Write the positions of the best of `offers` [ranks, tokens, top-k] to `out`, in the order offered, then -1."""
    offered = offers.transpose(0, 1).flatten(1)
    kept = (offered >= offered.topk(out.shape[1]).values[:, -1:]) & (offered != formats.NO_OFFER)
    out.copy_(_to_front(0x7FFFFFFF - (offered & 0x7FFFFFFF), kept)[:, : out.shape[1]])


def own_keys(selected: Tensor, dcp: DcpRank) -> tuple[Tensor, Tensor]:
    """Return the local numbers of the selected keys that this rank holds, padded with -1, and each token's count."""
    own = (selected >= 0) & (selected % dcp.ranks == dcp.rank)
    return _to_front(selected // dcp.ranks, own), own.sum(1).int()


def sparse_attention(
    latent: Tensor,
    rotated: Tensor | None,
    cache: Tensor,
    selected: Tensor,
    tokens: Tokens,
    scale: float,
    kv_cache: KvCache,
    counts: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Attend from queries `latent` [tokens, heads, 512] and `rotated` [tokens, heads, 64] to their selected keys.

    `selected` [tokens, top-k] holds positions within the request. Only a token's first `counts` entries count, by
    default its first `length`, and of those only the ones from 0 to `length - 1`. A token with no key gets zeros.

    Also return the base-2 logarithm of each softmax's sum, as fp32 [tokens, heads]. With no key it is hugely
    negative, but finite.
    """
    counts = tokens.lengths if counts is None else counts
    queries = latent if rotated is None else torch.cat([latent, rotated], -1)
    log_sums = latent.new_empty(latent.shape[:2], dtype=torch.float32)
    out = torch.zeros_like(latent, memory_format=torch.contiguous_format)
    for start in range(0, len(latent), _ROWS_AT_ONCE):
        rows = slice(start, min(start + _ROWS_AT_ONCE, len(latent)))
        lengths, count = tokens.lengths[rows, None], counts[rows, None]
        picks = selected[rows, : int(count.max())].long()
        valid = (picks >= 0) & (picks < lengths) & (torch.arange(picks.shape[1], device=picks.device) < count)
        picks = picks * valid
        pages = tokens.pages[tokens.requests[rows, None].long(), picks // cache.shape[1]].long()
        keys = unpack_rows(cache[pages, picks % cache.shape[1]], kv_cache).masked_fill(~valid[..., None], 0)
        scores = queries[rows].float() @ keys.mT * scale
        scores = scores.masked_fill(~valid[:, None], -torch.inf)
        out[rows] = scores.softmax(-1).masked_fill(~valid[:, None], 0) @ keys[..., :LATENT]
        log_sums[rows] = (scores.logsumexp(-1) / math.log(2)).clamp(min=formats.LOWEST)
    return out, log_sums


def merge_attention(partial: Tensor, log_sums: Tensor) -> tuple[Tensor, Tensor]:
    """Merge attention over disjoint parts of the keys into attention over all of them.

    `partial` is [vectors, parts, 512], and `log_sums` [vectors, parts] is as `sparse_attention` returns it. Both
    results lack the parts axis.
    """
    natural = log_sums * math.log(2)
    return (natural.softmax(1)[..., None] * partial).sum(1).to(partial.dtype), natural.logsumexp(1) / math.log(2)


def route(hidden: Tensor, residual: Tensor, norm: Norm, router: Router, is_padding: Tensor | None) -> Routing:
    """Add `hidden` to `residual` [tokens, width], normalise the sum, and choose each token's experts from it.

    Ties go to the lower expert. A token for which `is_padding` [tokens] is true gets no experts.
    """
    residual = hidden + residual
    normed = _rms_norm(residual.float(), norm)
    scores = functional.linear(normed, router.weight.float()).sigmoid()
    ids = (scores + router.bias).argsort(descending=True, stable=True)[:, : router.top_k]
    weights = scores.gather(1, ids)
    weights *= router.scale / (weights.sum(1, keepdim=True) + 1e-20)
    if is_padding is not None:
        ids, weights = ids.masked_fill(is_padding[:, None], -1), weights.masked_fill(is_padding[:, None], 0)
    ids = ids.int().contiguous()
    return Routing(normed.to(hidden.dtype), residual, weights, ids, pairs_by_expert(ids, len(router.weight)))


def pairs_by_expert(topk_ids: Tensor, experts: int) -> Tensor | None:
    """Return the table that `Routing.pairs` describes."""
    if len(topk_ids) > BLOCK_PAIRS:
        return None
    pairs, (token, choice) = topk_ids.new_full((experts, BLOCK_PAIRS), -1), (topk_ids >= 0).nonzero(as_tuple=True)
    pairs[topk_ids[token, choice], token] = (token * topk_ids.shape[1] + choice).int()
    return pairs


def index_cache_views(cache: Tensor) -> tuple[Tensor, Tensor]:
    """Return views of the index cache: its keys' bytes [pages, 64, 128] and their scales [pages, 64]."""
    values, scales = cache.view(len(cache), -1).split([PAGE * INDEX_DIM, PAGE * 4], 1)
    return values.unflatten(1, (PAGE, INDEX_DIM)), scales.view(torch.float32)


def round_index_vectors(vectors: Tensor, index_format: IndexFormat = "e4m3") -> tuple[Tensor, Tensor]:
    """Quantise each vector, and return its values and its scale. An e4m3 scale is a power of two."""
    if index_format == "int8":
        scales = (vectors.abs().amax(-1, keepdim=True) / 127).clamp(min=formats.INT8_SCALE_FLOOR)
        return (vectors / scales).round().to(torch.int8), scales
    peaks = vectors.abs().amax(-1, keepdim=True).clamp(min=formats.INDEX_PEAK_FLOOR)
    scales = round_up(peaks / formats.E4M3_MAX, dropped_bits=23)
    return (vectors / scales).to(torch.float8_e4m3fn), scales


def _to_front(values: Tensor, kept: Tensor) -> Tensor:
    """Move each row's kept values to its front, in order, and fill the rest with -1."""
    return values.masked_fill(~kept, -1).gather(1, kept.byte().argsort(dim=1, descending=True, stable=True))


def _rms_norm(values: Tensor, norm: Norm) -> Tensor:
    return functional.rms_norm(values, norm.weight.shape, norm.weight.float(), norm.eps)


def _rotate(vectors: Tensor, positions: Tensor | None, rope: Rope | None) -> Tensor:
    """Rotate the first 64 values of each vector [tokens, ..., width], if there is a `rope`."""
    if rope is None:
        return vectors
    cos, sin = rope.cos_sin[positions].float().view(len(vectors), *[1] * (vectors.ndim - 2), ROTATED).chunk(2, -1)
    first = slice(0, ROTATED, 2) if rope.interleaved else slice(0, ROTATED // 2)
    second = slice(1, ROTATED, 2) if rope.interleaved else slice(ROTATED // 2, ROTATED)
    out = vectors.clone()
    out[..., first] = vectors[..., first] * cos - vectors[..., second] * sin
    out[..., second] = vectors[..., second] * cos + vectors[..., first] * sin
    return out
