"""The indexer's logits, read straight from the paged cache for decode and prefill alike.

Up to four tokens of one request share each read of a page, so a step's drafts cost no more bytes than one token.
"""

import torch
import triton
import triton.language as tl

from patches.kernels import formats, numerics
from patches.kernels.card import current_card
from patches.kernels.formats import Span, Tokens
from patches.kernels.numerics import E4M3_OVER_FP16, INDEX_DIM, PAGE

MAX_GROUP = 4
_PROGRAMS_PER_SM = 4
_ROW_ALIGNMENT = 256


@triton.jit(do_not_specialize=["start", "stop", "group"])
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
    group: int,
    top_k: int,
    heads: tl.constexpr,
    block_heads: tl.constexpr,
    block_tokens: tl.constexpr,
) -> None:
    first = start + tl.program_id(0) * group
    last = tl.minimum(first + group, stop)
    token = first + tl.arange(0, block_tokens)
    length = tl.max(tl.load(lengths + token, token < last, 0))
    # The grid is fixed under a CUDA graph, so each program finds its share of the real length here.
    page_count = tl.cdiv(length, PAGE)
    share = tl.cdiv(page_count, tl.num_programs(1))
    first_page = tl.program_id(1) * share
    if length > top_k and first_page < page_count:
        column = tl.arange(0, block_tokens * block_heads)
        owner, head = first + column // block_heads, column % block_heads
        real = (owner < last) & (head < heads)
        vector = owner.to(tl.int64) * heads + head
        dim, key = tl.arange(0, INDEX_DIM), tl.arange(0, PAGE)
        query = tl.load(queries + vector[None, :] * INDEX_DIM + dim[:, None], real[None, :], 0.0)
        weight = tl.load(weights + vector, real, 0.0) * E4M3_OVER_FP16
        table = pages + tl.load(requests + first).to(tl.int64) * pages_stride
        out = logits + (token - start).to(tl.int64)[None, :] * logits_stride + key[:, None]

        for number in range(first_page, tl.minimum(first_page + share, page_count)):
            page = cache + tl.load(table + number).to(tl.int64) * page_stride
            codes = tl.load(page + key[:, None] * INDEX_DIM + dim[None, :])
            scales = tl.load((page + PAGE * INDEX_DIM).to(tl.pointer_type(tl.float32)) + key)
            scores = tl.maximum(tl.dot(numerics.decode_e4m3(codes), query), 0.0) * weight[None, :]
            total = tl.sum(tl.reshape(scores, (PAGE, block_tokens, block_heads)), 2)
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
        programs = _PROGRAMS_PER_SM * current_card().sms
        # A long chunk is cut finer than the card needs, so that its last wave is short.
        parts = max(programs // groups, triton.cdiv(span.keys, 128 * formats.PAGE))
        _index_logits[groups, min(parts, triton.cdiv(span.keys, formats.PAGE))](
            *(queries, weights, cache.view(torch.int8), cache.stride(0)),
            *(tokens.requests, tokens.lengths, tokens.pages, tokens.pages.stride(0), logits, logits.stride(0)),
            *(span.start, span.stop, span.group, top_k, heads, max(16, triton.next_power_of_2(heads))),
            1 if span.group == 1 else MAX_GROUP,
            num_stages=3,
        )
    return logits
