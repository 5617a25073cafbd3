"""The indexer's logits, read straight from the paged cache for decode and prefill alike.

Up to four tokens of one request share each read of a page, so a step's drafts cost no more bytes than one token.
Keys are read as pairs of bytes, which `ldmatrix` can move, and are decoded in registers. That parts the even
dimensions from the odd ones, so each token's score is the sum of two products.
"""

import torch
import triton
import triton.language as tl

from rigserve.patches.kernels import formats, numerics
from rigserve.patches.kernels.card import current_card
from rigserve.patches.kernels.formats import Span, Tokens
from rigserve.patches.kernels.numerics import E4M3_OVER_FP16, INDEX_DIM, PAGE

MAX_GROUP = 4
_ROW_ALIGNMENT = 256
# Triton shares the stages between a page's number and its keys. Five leave two pages in flight.
_STAGES = tl.constexpr(5)


@triton.jit(do_not_specialize=["start", "stop"])
def _index_logits(
    queries: tl.tensor,
    weights: tl.tensor,
    cache: tl.tensor,
    page_stride: int,
    requests: tl.tensor,
    lengths: tl.tensor,
    pages: tl.tensor,
    pages_stride: int,
    logits: tl.tensor,
    logits_stride: int,
    start: int,
    stop: int,
    top_k: int,
    group: tl.constexpr,
    heads: tl.constexpr,
    block_heads: tl.constexpr,
) -> None:
    first = start + tl.program_id(0) * group
    last = tl.minimum(first + group, stop)
    token = first + tl.arange(0, 4)
    length = tl.max(tl.load(lengths + token, token < last, 0))
    table = pages + tl.load(requests + first).to(tl.int64) * pages_stride
    page_count = tl.cdiv(length, PAGE)
    if length > top_k and tl.program_id(1) < page_count:
        head, key = tl.arange(0, block_heads), tl.arange(0, PAGE)
        members: tl.tuple = ()
        for member in tl.static_range(group):
            real = (first + member < last) & (head < heads)
            vector = (first + member).to(tl.int64) * heads + head
            query = tl.load(queries + vector[:, None] * INDEX_DIM + tl.arange(0, INDEX_DIM), real[:, None], 0.0)
            even, odd = tl.split(tl.reshape(query, (block_heads, INDEX_DIM // 2, 2)))
            members += ((tl.trans(even), tl.trans(odd), tl.load(weights + vector, real, 0.0) * E4M3_OVER_FP16),)
        out = logits + (token - start).to(tl.int64)[None, :] * logits_stride + key[:, None]

        # The grid is fixed under a CUDA graph, so programs take turns at the pages of the real length.
        for number in tl.range(tl.program_id(1), page_count, tl.num_programs(1), num_stages=_STAGES):
            page = cache + tl.load(table + number).to(tl.int64) * page_stride
            pairs_at = page.to(tl.pointer_type(tl.int16)) + key[:, None] * (INDEX_DIM // 2)
            pairs = tl.load(pairs_at + tl.arange(0, INDEX_DIM // 2))
            scales = tl.load((page + PAGE * INDEX_DIM).to(tl.pointer_type(tl.float32)) + key)
            sums: tl.tuple = ()
            for member in tl.static_range(group):
                even_query, odd_query, weight = members[member]
                even_keys, odd_keys = numerics.decode_e4m3_pairs(pairs, member)
                # Chained products keep all of a key's heads in one warp, so their sum needs no shared memory.
                scores = tl.dot(odd_keys, odd_query, tl.dot(even_keys, even_query))
                sums += (tl.sum(tl.maximum(scores, 0.0) * weight[None, :], 1)[:, None],)
            # One store for the group costs fewer barriers than one a token. Its spare columns are masked.
            total = numerics.interleave_four(sums[0], sums[1 % group], sums[2 % group], sums[3 % group])
            tl.store(out + number * PAGE, total * scales[:, None], (token < last)[None, :])


def logits_width(keys: int) -> int:
    return triton.cdiv(keys, _ROW_ALIGNMENT) * _ROW_ALIGNMENT


def index_logits(
    queries: torch.Tensor, weights: torch.Tensor, cache: torch.Tensor, tokens: Tokens, span: Span, top_k: int
) -> torch.Tensor:
    assert span.group <= MAX_GROUP
    count, heads = span.stop - span.start, queries.shape[1]
    logits = weights.new_empty(count, logits_width(span.keys))
    if span.keys > top_k:
        groups = triton.cdiv(count, span.group)
        card = current_card()
        # As many as are resident at once: each takes up to 50 KiB, and nearly a third of the registers.
        programs = card.sms * (3 if card.shared_bytes >= 160 << 10 else 2)
        # A long chunk is cut finer than the card needs, so that its last wave is short.
        parts = max(programs // groups, triton.cdiv(span.keys, 128 * formats.PAGE))
        _index_logits[groups, min(parts, triton.cdiv(span.keys, formats.PAGE))](
            *(queries, weights, cache.view(torch.int8), cache.stride(0)),
            *(tokens.requests, tokens.lengths, tokens.pages, tokens.pages.stride(0), logits, logits.stride(0)),
            *(span.start, span.stop, top_k, span.group, heads, max(16, triton.next_power_of_2(heads))),
        )
    return logits
