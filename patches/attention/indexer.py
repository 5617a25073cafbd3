"""The lightning indexer, which picks the keys that each token attends to."""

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
from rigserve.patches.attention.context import choose_among_ranks, own_share
from rigserve.patches.kernels import reference
from rigserve.patches.kernels.device import kernels_for
from rigserve.patches.kernels.formats import INDEX_DIM, NO_OFFER, Norm, Rope

_PERSISTENT_TOP_KS = (512, 1024, 2048)
_PERSISTENT_MAX_ROWS = 64  # It spreads a few rows over the card. Past that, one program a row fills it anyway.


class PortableIndexCache(DeepseekV32IndexerCache):
    def get_attn_backend(self) -> type[PortableBackend]:
        return PortableBackend


class PortableIndexer(DeepseekV32Indexer):
    indexer_cache_cls = PortableIndexCache

    def __init__(self, vllm_config: Any, *args: Any, **kwargs: Any) -> None:
        # vLLM's indexer asks for a warm-up of FP8 kernels, which sm_80 cannot compile and we never launch.
        cold = copy.copy(vllm_config)
        cold.kernel_config = copy.copy(vllm_config.kernel_config)
        cold.kernel_config.enable_jit_warmup = False
        with set_current_vllm_config(cold):
            super().__init__(cold, *args, **kwargs)
        self.share = own_share(vllm_config)

    def prepare(
        self, hidden: torch.Tensor, query_latents: torch.Tensor, positions: torch.Tensor, rope: Rope
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Store the tokens' keys, and return their queries and head weights."""
        kernels, context = kernels_for(hidden.device), get_forward_context()
        keys, weights = self.wk_weights_proj(hidden)[0].split([INDEX_DIM, self.n_head], -1)
        if context.attn_metadata is not None:
            norm = Norm(self.k_norm.weight, self.k_norm.eps, self.k_norm.bias)
            slots = context.slot_mapping[self.k_cache.prefix]
            kernels.write_index_keys(keys, positions, norm, rope, self.k_cache.kv_cache, slots)
        queries = self.wq_b(query_latents)[0].view(-1, self.n_head, INDEX_DIM)
        return kernels.index_queries(queries, weights, positions, rope)

    def select(self, queries: torch.Tensor, weights: torch.Tensor, out: torch.Tensor) -> None:
        """Write each token's chosen positions to its row of `out`, followed by -1."""
        metadata = get_forward_context().attn_metadata
        if metadata is None:
            self._claim_scratch(queries.device)
            return
        batch, kernels = metadata[self.k_cache.prefix], kernels_for(queries.device)
        count, ranks = len(batch.tokens.lengths), self.share.ranks
        # A token that sees more than the top-k keys in all sees more than this on every rank.
        unscored = self.topk_tokens if ranks == 1 else self.topk_tokens // ranks - 1
        offers = torch.full_like(out[:count], NO_OFFER, dtype=torch.int64) if ranks > 1 else None
        for span in batch.spans:
            logits = kernels.index_logits(queries, weights, self.k_cache.kv_cache, batch.tokens, span, unscored)
            rows = slice(span.start, span.stop)
            top_k(logits, batch.tokens.lengths[rows], out[rows], span.keys)
            if offers is not None:
                kernels.offer_keys(logits, out[rows], self.share, offers[rows])
            del logits  # Only one span's logits were counted when the pool was sized.
        if offers is not None and count:
            choose_among_ranks(offers, out[:count])

    @staticmethod
    def _claim_scratch(device: torch.device) -> None:
        """vLLM sizes the KV pool from the peak memory of a run that has no batch."""
        if device.type == "cuda":
            current_workspace_manager().get_simultaneous(((RADIX_TOPK_WORKSPACE_SIZE,), torch.uint8))
            torch.empty(logits_budget_bytes(), dtype=torch.uint8, device=device)


def top_k(logits: torch.Tensor, lengths: torch.Tensor, out: torch.Tensor, longest: int) -> None:
    """`reference.select_keys` in any order, on a card by the two top-k kernels that vLLM builds for sm_80."""
    count = out.shape[1]
    if not logits.is_cuda:
        reference.select_keys(logits, lengths, out)
    elif count in _PERSISTENT_TOP_KS and len(logits) <= _PERSISTENT_MAX_ROWS:
        get_indexer_topk("persistent").forward(logits, lengths, 1, out, count, longest)
    else:
        get_indexer_topk("per_row").forward_prefill(logits, None, lengths, out, count)
