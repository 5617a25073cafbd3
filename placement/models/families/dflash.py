"""Describes the layers of a DFlash drafter, which makes all of a step's draft tokens in one pass.

It reads the hidden states of a few of the target model's layers, and shares that model's embedding and head.
"""

from collections.abc import Iterator

from rigserve.placement.models.layers import Attention, Cache, CacheSettings, Linear, context_cache, gated_mlp
from rigserve.placement.plan import Drafter


def attention(drafter: Drafter) -> Attention:
    width, window = drafter.head_dim, drafter.sliding_window
    return Attention("plain", width, width, 2 * 2 * width, tokens_per_key=int(not window), window=window)


def cache(drafter: Drafter, settings: CacheSettings, block_tokens: int) -> Cache:
    """Return a layer's cache. vLLM gives it blocks as long as the target model's, and room for the draft tokens."""
    row_bytes = 2 * 2 * drafter.head_dim * max(1, drafter.num_key_value_heads // settings.tp)
    if not drafter.sliding_window:
        return context_cache(block_tokens, row_bytes)
    return Cache("window", block_tokens, block_tokens * row_bytes, window=drafter.sliding_window + settings.drafts + 1)


def linears(drafter: Drafter) -> Iterator[Linear]:
    """Yield one layer's matrices. Each layer is charged an equal part of those that the drafter has only once."""
    hidden, layers = drafter.hidden_size, drafter.num_hidden_layers
    queries, keys = (heads * drafter.head_dim for heads in (drafter.num_attention_heads, drafter.num_key_value_heads))
    yield Linear("self_attn.q_proj", queries, hidden)
    yield Linear("self_attn.kv_proj", 2 * keys, hidden, "kv_heads")
    yield Linear("self_attn.o_proj", hidden, queries)
    yield from gated_mlp("mlp", hidden, drafter.intermediate_size)
    yield Linear(
        "kernel_projections", 4 * drafter.conv_kernel_size * hidden // drafter.conv_group_size, hidden, "replicated"
    )
    yield Linear("fc_part", hidden, hidden * len(drafter.target_layer_ids) // layers, "replicated")
    yield Linear("selector_part", (2 * drafter.vocab_size + hidden) // layers, drafter.selector_rank, "replicated")
