"""Run Flash's indexer, which scores one key for each pool of four tokens, on the portable kernels.

vLLM applies a Hadamard transform to queries and keys before it rounds them. That leaves their products as they are, so
we leave it out, as transformers does.
"""

from typing import Any

import torch
from torch.nn import functional
from vllm.forward_context import get_forward_context
from vllm.models.glm5next.common import attention

from rigserve.patches.attention.indexer import reserve_scratch, top_k
from rigserve.patches.flash.backend import PoolCache, RingCache
from rigserve.patches.kernels.device import flash_kernels_for, kernels_for
from rigserve.patches.kernels.formats import INDEX_DIM, POOL, Norm, Ring
from rigserve.patches.swap import swapped


class PooledIndexer(attention.Indexer):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        caches = {"Glm5NextIndexerCache": PoolCache, "Glm5NextTailCache": RingCache}
        # vLLM's operator needs DeepGEMM, and we never call it.
        with swapped(attention, **caches, SparseAttnIndexerKpool=lambda *args, **kwargs: None):
            super().__init__(*args, **kwargs)

    def prepare(self, hidden: torch.Tensor, query_latents: torch.Tensor) -> tuple[torch.Tensor, ...]:
        """Return the tokens' raw keys and gate scores, and their queries and head weights."""
        keys, weights = self.wk_weights_proj(hidden)
        gates = functional.linear(hidden, self.index_kpool_compress_gate.to(hidden.dtype))
        queries = self.wq_b(query_latents)[0].view(-1, self.n_head, INDEX_DIM)
        return keys, gates, *kernels_for(hidden.device).index_queries(queries, weights, None, None)

    def select(
        self, keys: torch.Tensor, gates: torch.Tensor, queries: torch.Tensor, weights: torch.Tensor, out: torch.Tensor
    ) -> None:
        """Store the pools that close, and write each token's chosen positions to its row of `out`, followed by -1."""
        metadata = get_forward_context().attn_metadata
        if metadata is None:
            reserve_scratch(keys.device)
            return
        batch, kernels = metadata[self.k_cache.prefix], flash_kernels_for(keys.device)
        lengths, cache, chosen = batch.tokens.lengths, self.k_cache.kv_cache, self.topk_tokens // POOL
        if not len(lengths):
            return
        ring = Ring(self.tail_cache.kv_cache, metadata[self.tail_cache.prefix].slot_mapping)
        pooling = (self.index_kpool_compress_ape, Norm(self.k_norm.weight, self.k_norm.eps, self.k_norm.bias))
        kernels.write_pooled_keys(keys, gates, *pooling, ring, cache, batch.tokens)
        closed, pools = batch.tokens._replace(lengths=lengths // POOL), out.new_empty(len(lengths), chosen)
        for span in batch.spans:
            logits = kernels_for(keys.device).index_logits(queries, weights, cache, closed, span, chosen)
            rows = slice(span.start, span.stop)
            top_k(logits, closed.lengths[rows], pools[rows], span.keys)
            del logits  # Only one span's logits were counted when the KV cache was sized.
        kernels.expand_pools(pools, lengths, out[: len(lengths)])
