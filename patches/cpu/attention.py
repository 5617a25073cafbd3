"""This module implements dense attention in PyTorch, for Llama-like models and for DFlash drafters."""

from typing import Any, ClassVar, NamedTuple

import torch
from torch.nn import functional
from vllm.v1.attention.backend import AttentionBackend, AttentionImpl, AttentionMetadataBuilder, CommonAttentionMetadata
from vllm.v1.kv_cache_interface import KVCacheLayout


class Request(NamedTuple):
    """Holds one request's attention metadata, which is built once a step and shared by all layers."""

    rows: slice
    pages: torch.Tensor
    length: int
    slots: torch.Tensor
    """These are the places of the request's new tokens in the KV cache."""
    visible: torch.Tensor | None
    """This mask is bool [tokens, keys]. It is None if every token sees every key."""


class RequestsBuilder(AttentionMetadataBuilder):
    def __init__(self, *args: Any, **kwargs: Any) -> None:  # vLLM declares it abstract.
        super().__init__(*args, **kwargs)

    def build(
        self, common_prefix_len: int, common_attn_metadata: CommonAttentionMetadata, fast_build: bool = False
    ) -> list[Request]:
        step, requests = common_attn_metadata, []
        starts, size = step.query_start_loc.tolist(), self.kv_cache_spec.block_size
        for row, length in enumerate(step.seq_lens.tolist()):
            rows = slice(starts[row], starts[row + 1])
            slots, count = step.slot_mapping[rows], rows.stop - rows.start
            if count and slots[0] >= 0:  # A dummy batch has no slots.
                pages = step.block_table_tensor[row, : -(-length // size)].long()
                masked = count > 1 and step.causal
                visible = torch.ones(count, length, dtype=torch.bool).tril(length - count) if masked else None
                requests.append(Request(rows, pages, length, slots, visible))
        return requests


class DenseImpl(AttentionImpl):
    """Attends one request at a time. The KV cache is [pages, heads, page size, key then value]."""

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
        if alibi_slopes or logits_soft_cap or extras.get("sinks") is not None:
            raise ValueError("the CPU engine has only plain attention: no ALiBi, cap or sinks")
        self.num_heads, self.head_size, self.scale, self._window = num_heads, head_size, scale, sliding_window

    def do_kv_cache_update(
        self, layer: Any, key: torch.Tensor, value: torch.Tensor, kv_cache: torch.Tensor, slots: torch.Tensor
    ) -> None:
        """Store the keys and values whose slot is not negative."""
        (rows,), size = (slots[: len(key)] >= 0).nonzero(as_tuple=True), kv_cache.shape[2]
        kv_cache[slots[rows] // size, :, slots[rows] % size] = torch.cat([key[rows], value[rows]], -1)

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
        for rows, pages, length, slots, visible in attn_metadata or ():
            self.do_kv_cache_update(layer, key[rows], value[rows], kv_cache, slots)
            mask = visible
            if self._window:
                near = torch.ones(len(slots), length, dtype=torch.bool).triu(length - len(slots) - self._window + 1)
                mask = near if visible is None else near & visible
            keys, values = kv_cache.transpose(0, 1)[:, pages].flatten(1, 2)[None, :, :length].chunk(2, -1)
            mixed = functional.scaled_dot_product_attention(
                query[rows].transpose(0, 1)[None], keys, values, mask, scale=self.scale, enable_gqa=True
            )
            output[rows] = mixed[0].transpose(0, 1)
        return output


class DenseBackend(AttentionBackend):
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
        return (KVCacheLayout.LBHNC, KVCacheLayout.BLHNC)
