"""Compute the indexer's logits straight from the paged index cache, for decode and prefill alike.

Up to four tokens of one request share each read of a page, so a step's draft tokens cost no more bytes than one token.
The kernel here reads e4m3 keys as pairs of bytes, which `ldmatrix` can move, and decodes them in registers. That
separates the even dimensions from the odd ones, so each token's score is the sum of two products. `indexer_int8` has
the kernel for int8 keys.
"""

import torch
import triton
import triton.language as tl

from rigserve.patches.kernels import formats, numerics
from rigserve.patches.kernels.card import current_limits
from rigserve.patches.kernels.formats import Span, Tokens
from rigserve.patches.kernels.indexer_int8 import index_logits_int8
from rigserve.patches.kernels.numerics import E4M3_OVER_FP16, INDEX_DIM, PAGE

MAX_GROUP = 4
_ROW_ALIGNMENT = 256
# Triton divides its software-pipeline stages between loading a page's number and loading its keys. Five stages keep
# two pages in flight.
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
    """Score the visible keys of tokens `start` to `stop`. Skip a group whose tokens all see at most `top_k` keys.

    Grid: (ceil((stop - start) / group), parts). A program takes `group` tokens and one of every `parts` pages.

        queries            fp16 [tokens, heads, 128]
        weights            fp32 [tokens, heads]
        cache              int8 [pages, 64, 132], the index cache of `formats`, with pages `page_stride` apart
        requests, lengths  int32 [tokens]
        pages              int32 [requests, width], with rows `pages_stride` apart
        logits             fp32 [stop - start, keys], written a whole page at a time, with rows `logits_stride` apart
    """
    first = start + tl.program_id(0) * group
    last = tl.minimum(first + group, stop)
    token = first + tl.arange(0, 4)
    length = tl.max(tl.load(lengths + token, token < last, 0))
    block_table = pages + tl.load(requests + first).to(tl.int64) * pages_stride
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

        # The grid is fixed under a CUDA graph, so each program strides over the pages that are really in use.
        for number in tl.range(tl.program_id(1), page_count, tl.num_programs(1), num_stages=_STAGES):
            page = cache + tl.load(block_table + number).to(tl.int64) * page_stride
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
            # One store for the group costs fewer barriers than one for each token. Its spare columns are masked.
            total = numerics.interleave_four(sums[0], sums[1 % group], sums[2 % group], sums[3 % group])
            tl.store(out + number * PAGE, total * scales[:, None], (token < last)[None, :])


def logits_width(keys: int) -> int:
    """Return the length of a row of logits for `keys` keys. Rows are padded, so they hold whole pages."""
    return triton.cdiv(keys, _ROW_ALIGNMENT) * _ROW_ALIGNMENT


def _int8_pipeline(group: int, roomy: bool) -> tuple[int, int]:
    """Return how many pages the int8 kernel takes at a time, and how many slots it has for them in shared memory."""
    if not roomy:
        return 2, 2  # On sm_120, a full group spills with one page at a time.
    return (1, 4) if group == MAX_GROUP else (2, 3)  # A full group's queries leave no registers for a second page.


def index_logits(
    queries: torch.Tensor, weights: torch.Tensor, cache: torch.Tensor, tokens: Tokens, span: Span, top_k: int
) -> torch.Tensor:
    """Return fp32 logits [span tokens, `logits_width(span.keys)`], as `reference.index_logits` defines them.

    `queries` is fp16 or int8 [tokens, heads, 128] and `weights` is fp32 [tokens, heads], both contiguous and for the
    whole batch. `cache` is the index cache. The grid is (groups of tokens, parts), with enough parts to fill the card.
    """
    assert span.group <= MAX_GROUP
    count, heads = span.stop - span.start, queries.shape[1]
    logits = weights.new_empty(count, logits_width(span.keys))
    if span.keys > top_k:
        groups = triton.cdiv(count, span.group)
        limits = current_limits()
        int8, roomy = queries.dtype == torch.int8, limits.large_shared_memory
        kernel, pipeline = (index_logits_int8, _int8_pipeline(span.group, roomy)) if int8 else (_index_logits, ())
        # This many programs are resident at once. Each takes a third of the registers, or half with int8 keys.
        programs = limits.sms * (3 if roomy and not int8 else 2)
        # A long prefill chunk gets more parts than would fill the card, so that its last wave of programs is short.
        parts = max(programs // groups, triton.cdiv(span.keys, 128 * formats.PAGE))
        kernel[groups, min(parts, triton.cdiv(span.keys, formats.PAGE))](
            *(queries, weights, cache.view(torch.int8), cache.stride(0)),
            *(tokens.requests, tokens.lengths, tokens.pages, tokens.pages.stride(0), logits, logits.stride(0)),
            *(span.start, span.stop, top_k, span.group, heads, max(16, triton.next_power_of_2(heads)), *pipeline),
        )
    return logits
