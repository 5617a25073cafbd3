"""Export the launchers under the names that `reference` uses, so that a caller can take either module."""

from rigserve.patches.kernels.attention.dcp import choose_keys, offer_keys, own_keys
from rigserve.patches.kernels.attention.queries import absorb_queries, index_queries
from rigserve.patches.kernels.attention.sparse import merge_attention, sparse_attention
from rigserve.patches.kernels.attention.tokens import locate_tokens
from rigserve.patches.kernels.attention.writers import write_index_keys, write_latents
from rigserve.patches.kernels.experts.router import route
from rigserve.patches.kernels.indexer import index_logits

__all__ = [
    "absorb_queries",
    "choose_keys",
    "index_logits",
    "index_queries",
    "locate_tokens",
    "merge_attention",
    "offer_keys",
    "own_keys",
    "route",
    "sparse_attention",
    "write_index_keys",
    "write_latents",
]
