"""Hold the tuning that this process uses, and build the keys under which a tuning file lists each kind of work."""

from rigserve.placement.tuning.tuning_file import Tuning

TUNED_TOKENS = (4, 8, 16, 32)

active = Tuning()
"""A rank sets this once, before it captures any graph."""


def attention_key(kv_cache: str, tokens: int, heads: int, top_k: int) -> str:
    return f"{kv_cache}, {tokens} tokens, {heads} heads, top {top_k}"


def product_key(tokens: int, inputs: int, outputs: int) -> str:
    """Return the key of a matrix product. The token count is rounded up to a power of two, and to at least 4."""
    return f"{max(TUNED_TOKENS[0], 1 << (tokens - 1).bit_length())} x {inputs} x {outputs}"
