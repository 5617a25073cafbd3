"""Defines the terms in which a model family describes a layer: its matrices, its attention and its caches."""

from collections.abc import Iterator
from typing import Literal, NamedTuple

from rigserve.placement.plan import KvCache

Role = Literal["split", "replicated", "kv_heads", "experts", "host"]


class Linear(NamedTuple):
    """One weight matrix. Its name is the checkpoint's, without the layer's prefix."""

    name: str
    rows: int
    columns: int
    role: Role = "split"
    """This names the field of LayerWeights that it counts towards. Expert 0 stands for all the routed experts."""
    quantised: bool = True
    """False if no checkpoint quantises it, whatever the quantisation block says."""
    item_bytes: int = 2
    """The size of one weight, if it is not quantised."""


def gated_mlp(prefix: str, hidden: int, width: int, role: Role = "split") -> Iterator[Linear]:
    yield Linear(f"{prefix}.gate_proj", width, hidden, role)
    yield Linear(f"{prefix}.up_proj", width, hidden, role)
    yield Linear(f"{prefix}.down_proj", hidden, width, role)


def stream_mixers(hidden: int, streams: int) -> Iterator[Linear]:
    """Yield the fp32 matrices with which manifold-constrained hyper-connections (mHC) mix the residual streams."""
    for name in ("hc_attn_fn", "hc_ffn_fn"):
        yield Linear(name, (2 + streams) * streams, streams * hidden, "replicated", quantised=False, item_bytes=4)


class Attention(NamedTuple):
    """What one token reads and computes in a layer's attention."""

    kind: Literal["plain", "latent", "linear"]
    key_width: int = 0
    value_width: int = 0
    head_bytes: int = 0
    """The bytes of one key and value in one KV head. A latent is read once for all heads, and counts as none."""
    tokens_per_key: int = 1
    """The layer keeps one key for this many tokens of the context, or none if this is 0."""
    top_k: int = 0
    """A query reads at most this many of those keys, or all of them if this is 0."""
    window: int = 0
    """A query also reads this many of the latest tokens."""
    index_products: float = 0
    """The products that the layer's indexer computes for each token of context, or 0 if it has no indexer."""
    state_bytes: int = 0
    """The size of linear attention's recurrent state, over all heads."""

    def keys(self, context: float) -> float:
        """Return the number of keys that a query reads."""
        kept = context / self.tokens_per_key if self.tokens_per_key else 0
        return min(context, self.window) + min(kept, self.top_k or kept)


class CacheSettings(NamedTuple):
    """The engine's settings on which the size of a cache depends."""

    kv_cache: KvCache
    tp: int = 1
    drafts: int = 0


class Cache(NamedTuple):
    """One cache of one layer on one rank. vLLM allots it in blocks, and a block holds one page of the cache."""

    kind: Literal["context", "window", "ring", "state"]
    """A `context` cache grows with the request, and a `window` keeps only its latest tokens. A `ring` is one block
    that is written in a circle. A `state` is a recurrent state, which takes a block for each copy that vLLM keeps."""
    block_tokens: int
    page_bytes: int
    """This includes any padding."""
    token_bytes: float = 0
    """What one token adds to a `context` cache, without padding."""
    window: int = 0
    stride: int = 1
    """The size of a whole block must be a multiple of this, for the kernels that read the cache."""
    replicated: bool = False
    """Whether a `state` is whole on every rank. vLLM keeps such states apart from those that are split."""


def round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


def context_cache(block_tokens: int, row_bytes: int, tokens_per_row: int = 1, padding: int = 1) -> Cache:
    """Return a cache that gains a row for every `tokens_per_row` tokens. Its pages are multiples of `padding`."""
    page_bytes = round_up(block_tokens // tokens_per_row * row_bytes, padding)
    return Cache("context", block_tokens, page_bytes, row_bytes / tokens_per_row)


def hybrid_block_tokens(state_bytes: int, row_bytes: int, multiple: int) -> int:
    """Return vLLM's block size for a model with recurrent states: the least at which a page of rows holds a state."""
    return round_up(-(-state_bytes // row_bytes), multiple)
