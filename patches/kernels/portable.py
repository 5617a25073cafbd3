"""The Triton kernels under one roof, so that a caller can take this module or `reference`."""

from patches.kernels.attention import merge_attention, sparse_attention
from patches.kernels.indexer import index_logits
from patches.kernels.queries import absorb_queries, index_queries
from patches.kernels.shares import choose_keys, offer_keys, own_keys
from patches.kernels.tokens import locate_tokens
from patches.kernels.writers import write_index_keys, write_latents

__all__ = [
    "absorb_queries",
    "choose_keys",
    "index_logits",
    "index_queries",
    "locate_tokens",
    "merge_attention",
    "offer_keys",
    "own_keys",
    "sparse_attention",
    "write_index_keys",
    "write_latents",
]
