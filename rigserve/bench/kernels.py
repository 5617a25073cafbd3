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
from patches.kernels.formats import (
    FP4_ROW_BYTES,
    INDEX_DIM,
    INDEX_ROW_BYTES,
    LATENT,
    PAGE,
    ROTATED,
    ROW_BYTES,
    Span,
    Tokens,
)
from patches.kernels.indexer import MAX_GROUP
from placement.plan import KvCache
from rigserve.bench import experts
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


def latent_cache(kv_cache: KvCache) -> torch.Tensor:
    chunks = (torch.randn(1024, PAGE, LATENT + ROTATED) for _ in range(POOL // PAGE // 1024))
    return torch.cat([reference.pack_rows(keys[..., :LATENT], keys[..., LATENT:], kv_cache) for keys in chunks])


class Attention:
    """Queries, and the scattered keys that they have selected."""

    def __init__(self, count: int, keys: int, heads: int = HEADS) -> None:
        self.tokens, self.heads = _last_tokens(count, keys), heads
        self.selected = torch.randint(keys - count, (count, TOP_K), dtype=torch.int32)
        self.padded = torch.randn(1, count, _FLASHMLA_HEADS, LATENT + ROTATED, dtype=torch.bfloat16)

    def ours(self, cache: torch.Tensor, kv_cache: KvCache) -> Callable[..., tuple[torch.Tensor, torch.Tensor]]:
        latent, rotated = (part.contiguous() for part in self.padded[0, :, : self.heads].split([LATENT, ROTATED], -1))
        return partial(portable.sparse_attention, latent, rotated, cache, self.selected, self.tokens, _SCALE, kv_cache)

    def flashmla(self, fp8: torch.Tensor) -> Callable[[], object]:
        slots = self.tokens.pages[0, self.selected // PAGE] * PAGE + self.selected % PAGE
        plan = flashmla.get_mla_metadata()[0] if _on_hopper() else None
        arguments = (self.padded, fp8[:, :, None], None, None, LATENT, plan)
        return partial(
            flashmla.flash_mla_with_kvcache, *arguments, softmax_scale=_SCALE, is_fp8_kvcache=True, indices=slots[None]
        )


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


def _attention_rows() -> Iterator[Row]:
    int8, fp8, nvfp4 = latent_cache("int8"), latent_cache("fp8"), latent_cache("nvfp4")
    four_bit = []
    for count in (1, 3, 12, 24, CHUNK):
        keys, sets = (CHUNK_KEYS, 2) if count == CHUNK else (POOL, 16)
        work = "2,048-token chunk" if count == CHUNK else f"{count} {'query' if count == 1 else 'queries'}"
        batches, rows = [Attention(count, keys) for _ in range(sets)], min(count * TOP_K, keys)
        ours = median_us([batch.ours(int8, "int8") for batch in batches])
        peer = median_us([batch.flashmla(fp8) for batch in batches]) if _on_hopper() else None
        yield Row(f"Sparse attention, {work}", ours, "FlashMLA", peer, rows * ROW_BYTES)
        small = median_us([batch.ours(nvfp4, "nvfp4") for batch in batches])
        four_bit.append(Row(f"NVFP4 attention, {work}", small, "Ours, int8", ours, rows * FP4_ROW_BYTES))
    yield from four_bit


def measure() -> Iterator[Row]:
    torch.manual_seed(0)
    with torch.device("cuda"):
        yield from _attention_rows()
        for count, keys, sets in ((3, 131072, 8), (3, POOL, 8), (CHUNK, CHUNK_KEYS, 1)):
            ours, theirs = zip(*(_indexer(count, keys) for _ in range(sets)), strict=True)
            peer, nbytes = median_us(theirs) if _on_hopper() else None, keys * (INDEX_ROW_BYTES + 4 * count)
            yield Row(f"Indexer logits, {count:,} x {keys:,}", median_us(ours), "DeepGEMM", peer, nbytes)
        yield from experts.measure()
