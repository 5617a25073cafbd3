"""Dense attention in PyTorch, for Llama-like models such as the demo's."""

from typing import Any, ClassVar, NamedTuple

import torch
from torch.nn import functional
from vllm.v1.attention.backend import AttentionBackend, AttentionImpl, AttentionMetadataBuilder, CommonAttentionMetadata
from vllm.v1.kv_cache_interface import KVCacheLayout


class Request(NamedTuple):
    rows: slice
    pages: torch.Tensor
    visible: torch.Tensor
    """bool [tokens, keys]."""


class RequestsBuilder(AttentionMetadataBuilder):
    def __init__(self, *args: Any, **kwargs: Any) -> None:  # vLLM declares it abstract.
        super().__init__(*args, **kwargs)

    def build(
        self, common_prefix_len: int, common_attn_metadata: CommonAttentionMetadata, fast_build: bool = False
    ) -> list[Request]:
        step, requests = common_attn_metadata, []
        starts = step.query_start_loc.tolist()
        for start, stop, length, pages in zip(
            starts, starts[1:], step.seq_lens.tolist(), step.block_table_tensor, strict=False
        ):
            if stop > start:
                used = pages[: -(-length // self.kv_cache_spec.block_size)].long()
                visible = torch.ones(stop - start, length, dtype=torch.bool).tril(length - (stop - start))
                requests.append(Request(slice(start, stop), used, visible))
        return requests


class DenseImpl(AttentionImpl):
    """The cache is [pages, heads, page size, key then value]."""

    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int,
        alibi_slopes: list[float] | None = None,
        sliding_window: int | None = None,
        kv_cache_dtype: str = "auto",
        logits_soft_cap: float | None = None,
        *args: Any,
        **extras: Any,
    ) -> None:
        if alibi_slopes or sliding_window or logits_soft_cap or extras.get("sinks") is not None:
            raise ValueError("the CPU engine has only plain causal attention: no ALiBi, window, cap or sinks")
        self.num_heads, self.head_size, self.scale = num_heads, head_size, scale

    def do_kv_cache_update(
        self, layer: Any, key: torch.Tensor, value: torch.Tensor, kv_cache: torch.Tensor, slot_mapping: torch.Tensor
    ) -> None:
        kept = (slot_mapping >= 0).nonzero()[:, 0]
        slots, size = slot_mapping[kept], kv_cache.shape[2]
        kv_cache[slots // size, :, slots % size] = torch.cat([key, value], -1)[kept]

    def forward(
        self,
        layer: Any,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        kv_cache: torch.Tensor,
        attn_metadata: list[Request] | None,
        output: torch.Tensor,
        *args: Any,
        **kwargs: Any,
    ) -> torch.Tensor:
        output.zero_()
        for rows, pages, visible in attn_metadata or ():
            keys, values = kv_cache[pages].transpose(0, 1).flatten(1, 2)[None, :, : visible.shape[1]].chunk(2, -1)
            mixed = functional.scaled_dot_product_attention(
                query[rows].transpose(0, 1)[None], keys, values, visible, scale=self.scale, enable_gqa=True
            )
            output[rows] = mixed[0].transpose(0, 1)
        return output


class DenseBackend(AttentionBackend):
    forward_includes_kv_cache_update = False
    supported_dtypes: ClassVar[list[torch.dtype]] = [torch.float32]

    @staticmethod
    def get_name() -> str:
        return "CUSTOM"

    @staticmethod
    def get_impl_cls() -> type[DenseImpl]:
        return DenseImpl

    @staticmethod
    def get_builder_cls() -> type[RequestsBuilder]:
        return RequestsBuilder

    @classmethod
    def supported_kv_cache_layouts(cls) -> tuple[KVCacheLayout, ...]:
        return (KVCacheLayout.LBHNC,)
