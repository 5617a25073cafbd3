"""Run DeepSeek's lightning indexer, which selects the keys that each token attends to, on the portable kernels."""

import copy
from typing import Any

import torch
from vllm.config import set_current_vllm_config
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.indexer_topk import RADIX_TOPK_WORKSPACE_SIZE, get_indexer_topk
from vllm.model_executor.models.deepseek_v2 import DeepseekV32IndexerCache
from vllm.models.deepseek_v32.attention import DeepseekV32Indexer
from vllm.v1.worker.workspace import current_workspace_manager

from rigserve.patches.attention.backend import PortableBackend, logits_budget_bytes
from rigserve.patches.attention.dcp import choose_among_ranks, own_dcp_rank
from rigserve.patches.kernels import reference, tuning
from rigserve.patches.kernels.device import kernels_for
from rigserve.patches.kernels.formats import INDEX_DIM, NO_OFFER, Norm, Rope

_PERSISTENT_TOP_KS = (512, 1024, 2048)
# The persistent kernel spreads a few rows over the whole card. With more rows, one program per row fills it anyway.
_PERSISTENT_MAX_ROWS = 64


class PortableIndexCache(DeepseekV32IndexerCache):
    def get_attn_backend(self) -> type[PortableBackend]:
        return PortableBackend


class PortableIndexer(DeepseekV32Indexer):
    indexer_cache_cls = PortableIndexCache

    def __init__(self, vllm_config: Any, *args: Any, **kwargs: Any) -> None:
        # vLLM's indexer asks for a warm-up of FP8 kernels, which sm_80 cannot compile and we never launch.
        no_warmup = copy.copy(vllm_config)
        no_warmup.kernel_config = copy.copy(vllm_config.kernel_config)
        no_warmup.kernel_config.enable_jit_warmup = False
        with set_current_vllm_config(no_warmup):
            super().__init__(no_warmup, *args, **kwargs)
        self.dcp = own_dcp_rank(vllm_config)

    def prepare(
        self, hidden: torch.Tensor, query_latents: torch.Tensor, positions: torch.Tensor, rope: Rope
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Store the tokens' keys, and return their queries and head weights."""
        kernels, context = kernels_for(hidden.device), get_forward_context()
        index_format = tuning.index_format(self.n_head)
        keys, weights = self.wk_weights_proj(hidden)[0].split([INDEX_DIM, self.n_head], -1)
        if context.attn_metadata is not None:
            norm = Norm(self.k_norm.weight, self.k_norm.eps, self.k_norm.bias)
            slots = context.slot_mapping[self.k_cache.prefix]
            kernels.write_index_keys(keys, positions, norm, rope, self.k_cache.kv_cache, slots, index_format)
        queries = self.wq_b(query_latents)[0].view(-1, self.n_head, INDEX_DIM)
        return kernels.index_queries(queries, weights, positions, rope, index_format)

    def select(self, queries: torch.Tensor, weights: torch.Tensor, out: torch.Tensor) -> None:
        """Write each token's chosen positions to its row of `out`, followed by -1."""
        metadata = get_forward_context().attn_metadata
        if metadata is None:
            reserve_scratch(queries.device)
            return
        batch, kernels = metadata[self.k_cache.prefix], kernels_for(queries.device)
        count, ranks = len(batch.tokens.lengths), self.dcp.ranks
        # A token with at most `unscored` keys on this rank needs no logits. One that sees more than the top-k over
        # all ranks sees more than `unscored` on each.
        unscored = self.topk_tokens if ranks == 1 else self.topk_tokens // ranks - 1
        offers = torch.full_like(out[:count], NO_OFFER, dtype=torch.int64) if ranks > 1 else None
        for span in batch.spans:
            logits = kernels.index_logits(queries, weights, self.k_cache.kv_cache, batch.tokens, span, unscored)
            rows = slice(span.start, span.stop)
            top_k(logits, batch.tokens.lengths[rows], out[rows], span.keys)
            if offers is not None:
                kernels.offer_keys(logits, out[rows], self.dcp, offers[rows])
            del logits  # Only one span's logits were counted when the KV cache was sized.
        if offers is not None and count:
            choose_among_ranks(offers, out[:count])


def reserve_scratch(device: torch.device) -> None:
    """Allocate what selecting needs, because vLLM sizes the KV cache from the peak memory of a profiling run."""
    if device.type == "cuda":
        current_workspace_manager().get_simultaneous(((RADIX_TOPK_WORKSPACE_SIZE,), torch.uint8))
        torch.empty(logits_budget_bytes(), dtype=torch.uint8, device=device)


def top_k(logits: torch.Tensor, lengths: torch.Tensor, out: torch.Tensor, longest: int) -> None:
    """Select keys as `reference.select_keys` does, but in any order. No length may exceed `longest`.

    On a card, this uses one of the two top-k kernels that vLLM builds for sm_80.
    """
    count = out.shape[1]
    if not logits.is_cuda:
        reference.select_keys(logits, lengths, out)
    elif count in _PERSISTENT_TOP_KS and len(logits) <= _PERSISTENT_MAX_ROWS:
        get_indexer_topk("persistent").forward(logits, lengths, 1, out, count, longest)
    else:
        get_indexer_topk("per_row").forward_prefill(logits, None, lengths, out, count)
