"""Describe Flash's caches to vLLM, whose blocks hold thousands of tokens because each must also fit a KDA state."""

from dataclasses import replace
from typing import Any

from vllm.models.glm5next.common.attention import Glm5NextIndexerCache, Glm5NextTailCache
from vllm.v1.attention.backend import MultipleOf

from rigserve.patches.attention.backend import PortableBackend
from rigserve.patches.kernels.formats import PAGE, POOL


class LatentBackend(PortableBackend):
    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec: Any = None) -> list[Any]:
        return [MultipleOf(PAGE)]


class PoolBackend(PortableBackend):
    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec: Any = None) -> list[Any]:
        """Return the tokens in a page of pools. vLLM then presents the cache and its block table in such pages."""
        return [PAGE * POOL]


class PoolCache(Glm5NextIndexerCache):
    def get_attn_backend(self) -> type[PoolBackend]:
        return PoolBackend


class RingCache(Glm5NextTailCache):
    def get_kv_cache_config(self, vllm_config: Any) -> Any:
        """Hold the activations' dtype, so that on the CPU engine too a pool is the same however steps divide it."""
        config = super().get_kv_cache_config(vllm_config)
        return replace(config, spec=replace(config.spec, dtype=vllm_config.model_config.dtype))
