"""Our attention and indexer beside vLLM's Hopper kernels, at the shapes of one TP2 rank of GLM-5.

The peers get their inputs ready-made. Ours also looks up each key's page, which vLLM does in a launch of its own.
"""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from vllm.utils import deep_gemm
from vllm.v1.attention.ops import flashmla

from patches.kernels import portable, reference
from patches.kernels.card import current_card
from patches.kernels.formats import INDEX_DIM, INDEX_ROW_BYTES, LATENT, PAGE, ROTATED, Span, Tokens
from patches.kernels.indexer import MAX_GROUP
from rigserve.bench.results import Row
from rigserve.bench.timing import median_us

HEADS, TOP_K, POOL, CHUNK, CHUNK_KEYS = 32, 2048, 524288, 2048, 65536
_FLASHMLA_HEADS = 64  # vLLM pads to this.
_SCALE = 0.0625

Pair = tuple[Callable[[], object], Callable[[], object]]


def _last_tokens(count: int, keys: int) -> Tokens:
    """The last `count` tokens of one request, whose pages are scattered."""
    lengths = torch.arange(keys - count + 1, keys + 1, dtype=torch.int32)
    return Tokens(torch.zeros_like(lengths), lengths, torch.randperm(keys // PAGE, dtype=torch.int32)[None])


def _attention(count: int, keys: int, int8: torch.Tensor, fp8: torch.Tensor) -> Pair:
    tokens = _last_tokens(count, keys)
    selected = torch.randint(keys - count, (count, TOP_K), dtype=torch.int32)
    slots = tokens.pages[0, selected // PAGE] * PAGE + selected % PAGE
    padded = torch.randn(1, count, _FLASHMLA_HEADS, LATENT + ROTATED, dtype=torch.bfloat16)
    latent, rotated = (part.contiguous() for part in padded[0, :, :HEADS].split([LATENT, ROTATED], -1))
    plan = flashmla.get_mla_metadata()[0] if _on_hopper() else None

    def peer() -> object:
        return flashmla.flash_mla_with_kvcache(
            padded,
            fp8[:, :, None],
            None,
            None,
            LATENT,
            plan,
            softmax_scale=_SCALE,
            is_fp8_kvcache=True,
            indices=slots[None],
        )

    return partial(portable.sparse_attention, latent, rotated, int8, selected, tokens, _SCALE, "int8"), peer


def _indexer(count: int, keys: int) -> Pair:
    tokens, cache = _last_tokens(count, keys), torch.empty(keys // PAGE, PAGE, INDEX_ROW_BYTES, dtype=torch.uint8)
    values, scales = reference.round_index_vectors(torch.randn(keys, INDEX_DIM))
    for view, content in zip(reference.index_cache_views(cache), (values.view(torch.uint8), scales), strict=True):
        view.copy_(content.view(view.shape))
    queries, weights = reference.round_index_vectors(torch.randn(count, HEADS, INDEX_DIM))[0], torch.randn(count, HEADS)
    span = Span(0, count, min(count, MAX_GROUP), keys if count == CHUNK else POOL)
    ours = partial(portable.index_logits, queries.half(), weights, cache, tokens, span, TOP_K)
    if count == CHUNK:
        flat = ((queries, None), (values, scales[:, 0]), weights, tokens.requests, tokens.lengths, keys)
        return ours, partial(deep_gemm.fp8_fp4_mqa_logits, *flat)
    lengths = tokens.lengths[:, None]
    plan = deep_gemm.get_paged_mqa_logits_metadata(lengths, PAGE, current_card().sms) if _on_hopper() else None
    paged = ((queries[:, None], None), cache[:, :, None], weights, lengths, tokens.pages.repeat(count, 1), plan, POOL)
    return ours, partial(deep_gemm.fp8_fp4_paged_mqa_logits, *paged)


def _on_hopper() -> bool:
    return bool(torch.cuda.get_device_capability()[0] == 9)


def _time(work: str, peer: str, make: Callable[[], Pair], sets: int) -> Row:
    ours, theirs = zip(*(make() for _ in range(sets)), strict=True)
    return Row(work, median_us(ours), peer, median_us(theirs) if _on_hopper() else None)


def measure() -> Iterator[Row]:
    torch.manual_seed(0)
    with torch.device("cuda"):
        latent, rotated = torch.randn(POOL // PAGE, PAGE, LATENT + ROTATED).split([LATENT, ROTATED], -1)
        caches = reference.pack_rows(latent, rotated, "int8"), reference.pack_rows(latent, rotated, "fp8")
        for count in (1, 3, 12, 24):
            work = f"Sparse attention, {count} {'query' if count == 1 else 'queries'}"
            yield _time(work, "FlashMLA", partial(_attention, count, POOL, *caches), sets=16)
        yield _time(
            "Sparse attention, 2,048-token chunk", "FlashMLA", partial(_attention, CHUNK, CHUNK_KEYS, *caches), sets=2
        )
        for count, length, sets in ((3, 131072, 8), (3, POOL, 8), (CHUNK, CHUNK_KEYS, 1)):
            yield _time(f"Indexer logits, {count:,} x {length:,}", "DeepGEMM", partial(_indexer, count, length), sets)
