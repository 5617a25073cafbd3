"""This module hashes all that decides the bytes of a rank's pages, besides their tokens."""

from typing import Any

from rigserve.patches.fingerprint import fingerprint
from rigserve.patches.kernels import tuning
from rigserve.placement.launch.settings import Launch

_CACHE_FIELDS = ("cache_dtype", "mamba_cache_dtype", "mamba_ssm_cache_dtype", "block_size")


def fingerprint_of(vllm_config: Any, rank: int, part_bytes: list[int]) -> bytes:
    """Call this on the rank, once its tuning is active. `part_bytes` gives the size of each part of a page."""
    model, cache = vllm_config.model_config, vllm_config.cache_config
    return fingerprint(
        vllm_config,
        rank,
        lengths=[model.max_model_len, model.disable_sliding_window, Launch.of(vllm_config).plan.layout.mtp],
        cache=[part_bytes, vllm_config.attention_config.backend, *(getattr(cache, name) for name in _CACHE_FIELDS)],
        index_keys=tuning.index_format(getattr(model.hf_text_config, "index_n_heads", 0)),
    )
