"""Time our attention and indexer against vLLM's Hopper kernels, at the shapes of one TP2 rank of GLM-5.

vLLM's kernels get their inputs ready-made. Our attention also looks up each key's page, which vLLM does in a separate
launch.
"""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from vllm.utils import deep_gemm
from vllm.v1.attention.ops import flashmla

from rigserve.bench import experts, projections
from rigserve.patches.kernels import tuning
from rigserve.patches.kernels.card import current_limits
from rigserve.patches.kernels.formats import FP4_ROW_BYTES, INDEX_ROW_BYTES, LATENT, PAGE, ROW_BYTES
from rigserve.patches.tuning.inputs import POOL_TOKENS, SCALE, IndexQueries, Queries, latent_cache
from rigserve.patches.tuning.timing import KernelTiming, median_us

HEADS, TOP_K, CHUNK, CHUNK_KEYS = 32, 2048, 2048, 65536
_FLASHMLA_HEADS = 64  # vLLM pads to this.

Pair = tuple[Callable[[], object], Callable[[], object]]


def _flashmla(queries: Queries, fp8: torch.Tensor) -> Callable[[], object]:
    slots = queries.tokens.pages[0, queries.selected // PAGE] * PAGE + queries.selected % PAGE
    padded = torch.cat([queries.latent, queries.rotated], -1).repeat(1, 1, _FLASHMLA_HEADS // HEADS, 1)
    arguments = (padded, fp8[:, :, None], None, None, LATENT, flashmla.get_mla_metadata()[0])
    return partial(
        flashmla.flash_mla_with_kvcache, *arguments, softmax_scale=SCALE, is_fp8_kvcache=True, indices=slots[None]
    )


def _indexer(count: int, keys: int) -> Pair:
    """Return calls of our indexer kernel and of DeepGEMM's, for the last `count` tokens of a request of `keys`."""
    ours, e4m3 = (IndexQueries(count, keys, HEADS, each) for each in (tuning.index_format(HEADS), "e4m3"))
    queries, weights, tokens = e4m3.queries, e4m3.weights, e4m3.tokens
    if count == CHUNK:
        flat = ((queries, None), (e4m3.keys, e4m3.scales[:, 0]), weights, tokens.requests, tokens.lengths, keys)
        return ours.logits, partial(deep_gemm.fp8_fp4_mqa_logits, *flat)
    lengths = tokens.lengths[:, None]
    plan = deep_gemm.get_paged_mqa_logits_metadata(lengths, PAGE, current_limits().sms) if _has_deep_gemm() else None
    paged = (queries[:, None], None), e4m3.cache[:, :, None], weights, lengths, tokens.pages.repeat(count, 1)
    return ours.logits, partial(deep_gemm.fp8_fp4_paged_mqa_logits, *paged, plan, POOL_TOKENS)


def _on_hopper() -> bool:
    return bool(torch.cuda.get_device_capability()[0] == 9)


def _has_deep_gemm() -> bool:
    """Return whether DeepGEMM can run. It needs Hopper, and compiles with nvcc, which the host may lack."""
    return _on_hopper() and bool(deep_gemm.is_deep_gemm_supported())


def _attention_rows() -> Iterator[KernelTiming]:
    int8, fp8, nvfp4 = latent_cache("int8"), latent_cache("fp8"), latent_cache("nvfp4")
    four_bit = []
    for count in (1, 3, 12, 24, CHUNK):
        keys, sets = (CHUNK_KEYS, 2) if count == CHUNK else (POOL_TOKENS, 16)
        work = "2,048-token chunk" if count == CHUNK else f"{count} {'query' if count == 1 else 'queries'}"
        batches, rows = [Queries(count, keys, HEADS, TOP_K) for _ in range(sets)], min(count * TOP_K, keys)
        ours = median_us([batch.attention(int8, "int8") for batch in batches])
        peer = median_us([_flashmla(batch, fp8) for batch in batches]) if _on_hopper() else None
        yield KernelTiming(f"Sparse attention, {work}", ours, "FlashMLA", peer, rows * ROW_BYTES)
        small = median_us([batch.attention(nvfp4, "nvfp4") for batch in batches])
        four_bit.append(KernelTiming(f"NVFP4 attention, {work}", small, "Ours, int8", ours, rows * FP4_ROW_BYTES))
    yield from four_bit


def measure() -> Iterator[KernelTiming]:
    """Yield the timings of attention, the indexer, projections and experts on the current card."""
    torch.manual_seed(0)
    with torch.device("cuda"):
        yield from _attention_rows()
        for count, keys, sets in ((3, 131072, 8), (3, POOL_TOKENS, 8), (CHUNK, CHUNK_KEYS, 1)):
            ours, theirs = zip(*(_indexer(count, keys) for _ in range(sets)), strict=True)
            peer, nbytes = median_us(theirs) if _has_deep_gemm() else None, keys * (INDEX_ROW_BYTES + 4 * count)
            yield KernelTiming(f"Indexer logits, {count:,} x {keys:,}", median_us(ours), "DeepGEMM", peer, nbytes)
        yield from projections.measure()
        yield from experts.measure()
