"""Hold the tuning that this process uses, and build the keys under which a tuning file lists each kind of work."""

from rigserve.patches.kernels.formats import IndexFormat
from rigserve.placement.tuning.tuning_file import Tuning
from rigserve.placement.tuning.workload import ExpertFormat

TUNED_TOKENS = (4, 8, 16, 32)
PREFILL_TOKENS = (64, 128, 256, 512, 1024, 2048)

active = Tuning()
"""A rank sets this once, before it captures any graph."""


def attention_key(kv_cache: str, tokens: int, heads: int, top_k: int) -> str:
    return f"{kv_cache}, {tokens} tokens, {heads} heads, top {top_k}"


def index_key(heads: int) -> str:
    return f"index keys, {heads} heads"


def index_format(heads: int) -> IndexFormat:
    """Return the format of the index cache. It is int8 only where tuning found that faster on this model of card."""
    return "int8" if active.choices.get(index_key(heads)) == "int8" else "e4m3"


def experts_key(tokens: int, hidden: int, width: int, form: ExpertFormat) -> str:
    """Return the key of a layer of experts. Stored files do not name the format if it is NVFP4."""
    return product_key(tokens, hidden, width) + ("" if form == "nvfp4" else f", {form}")


def prefill_key(tokens: int, hidden: int, width: int, form: ExpertFormat) -> str:
    """Return the key of a layer of experts in a prefill. A step beyond the largest tuned size counts as that size."""
    return f"experts, {experts_key(min(tokens, PREFILL_TOKENS[-1]), hidden, width, form)}"


def product_key(tokens: int, inputs: int, outputs: int) -> str:
    """Return the key of a matrix product. The token count is rounded up to a power of two, and to at least 4."""
    return f"{max(TUNED_TOKENS[0], 1 << (tokens - 1).bit_length())} x {inputs} x {outputs}"
