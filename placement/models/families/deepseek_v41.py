"""Describes DeepSeek-V4.1-Flash.

It differs from V4 in that only a few layers own compressed rows, which the layers after them read too. Some layers also
look up n-grams in Engram tables, which vLLM keeps in host memory.

The preset has the dimensions and the format of deepseek-ai/DeepSeek-V4.1-Flash.
"""

import math
from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any, ClassVar, Literal, Self

from pydantic import NonNegativeInt, model_validator

from rigserve.placement.models.families.deepseek_v4 import COMMON_SIZES, FP8_PADDING, FP8_ROW_BYTES, CompressedAttention
from rigserve.placement.models.families.glm5 import index_key_bytes
from rigserve.placement.models.family import Count, Flags
from rigserve.placement.models.layers import Attention, Cache, CacheSettings, Linear, context_cache, round_up
from rigserve.placement.plan import KvCache, Layout

_BLOCK_TOKENS = {"nvfp4": 128, "fp8": 64}
_WINDOW_BLOCK_TOKENS = 32
# With the nvfp4 cache, a window's rows are MXFP8, compressed rows are NVFP4, and index keys are MXFP4.
_MXFP8_ROW_BYTES, _NVFP4_ROW_BYTES, _NVFP4_PADDING = 528, 288, 512

_V41_FLASH = COMMON_SIZES | {
    "model_type": "deepseek_v41_text",
    "num_hidden_layers": 40,
    "compress_ratios": [0] * 2 + [2] * 18 + [1] * 20,
    "kv_source_layer_ids": [2, 8, 14, 20],
    "index_source_layer_ids": [2, 8, 14, 20, 24, 28, 32, 36],
    "hidden_size": 5120,
    "n_routed_experts": 384,
    "moe_intermediate_size": 2304,
    "q_lora_rank": 1280,
    "index_n_heads": 32,
    "engram_layer_ids": [1, 14],
    "engram_num_embeddings": [384_006_168, 384_016_682],
    "engram_max_ngram_size": 4,
    "engram_n_heads": 8,
    "engram_head_dim": 256,
    "dspark_block_size": 5,
    "dspark_n_routed_experts": 128,
    "dspark_num_experts_per_tok": 3,
    "quantization_config": {"quant_method": "fp8", "weight_block_size": [32, 32]},
}


class DeepseekV41(CompressedAttention):
    NAME = "deepseek-v4.1"
    TITLE = "DeepSeek-V4.1-Flash"
    MODEL_TYPES: ClassVar[Mapping[str, Mapping[str, Any]]] = {"deepseek_v41": {}, "deepseek_v41_text": {}}
    HARMLESS_KEYS = CompressedAttention.HARMLESS_KEYS | {
        *("engram_vocab_size", "engram_compressed_vocab_size", "candidate_topk_blocks", "candidate_block_size")
    }
    SOURCES: ClassVar[Mapping[str, str]] = {"deepseek-v4.1-flash": "deepseek-ai/DeepSeek-V4.1-Flash"}
    PRESETS: ClassVar[Mapping[str, dict[str, Any]]] = {"deepseek-v4.1-flash": _V41_FLASH}
    COUNTS_HOST_TABLES = False

    compress_ratios: tuple[Literal[0, 1, 2], ...]
    kv_source_layer_ids: tuple[int, ...]
    index_source_layer_ids: tuple[int, ...]
    candidate_source_layer_id: int = -1
    engram_layer_ids: tuple[int, ...] = ()
    engram_num_embeddings: tuple[NonNegativeInt, ...] = ()
    engram_max_ngram_size: Count = 0
    engram_n_heads: Count = 0
    engram_head_dim: Count = 0

    @model_validator(mode="after")
    def _sources_compress(self) -> Self:
        sources = self.kv_source_layer_ids
        if not sources or not all(layer >= 0 and self.ratio(layer) for layer in sources):
            raise ValueError("kv_source_layer_ids must name one or more layers, each with a ratio in compress_ratios")
        if len(self.engram_num_embeddings) != len(self.engram_layer_ids):
            raise ValueError("engram_num_embeddings must have an entry for each of engram_layer_ids")
        return self

    @property
    def drafter_layers(self) -> int:
        return (self.n_mtp_layers or self.num_nextn_predict_layers or 3) if self.dspark_block_size else 0

    def attention(self, layer: int) -> Attention:
        indexer = self.ratio(layer) > 0 and layer in self.index_source_layer_ids
        return self.compressed_attention(layer, sparse=True, indexer=indexer)

    def caches(self, layer: int, settings: CacheSettings) -> Iterator[Cache]:
        if settings.kv_cache == "nvfp4":
            window_row, row, padding = _MXFP8_ROW_BYTES, _NVFP4_ROW_BYTES, _NVFP4_PADDING
            key, stride = self.index_head_dim // 2 + self.index_head_dim // 32, math.lcm(window_row, row)
        else:
            window_row, row, padding = FP8_ROW_BYTES, FP8_ROW_BYTES, FP8_PADDING
            key, stride = index_key_bytes(self.index_head_dim), 1
        page_bytes = round_up(_WINDOW_BLOCK_TOKENS * window_row, padding)
        yield Cache("window", _WINDOW_BLOCK_TOKENS, page_bytes, window=self.sliding_window, stride=stride)
        if layer not in self.kv_source_layer_ids:
            return
        for row_bytes in (row, key):
            yield context_cache(_BLOCK_TOKENS[settings.kv_cache], row_bytes, self.ratio(layer), padding)
        if self.ratio(layer) > 1:  # The row that is still open keeps its tokens' fp32 values and scores.
            slots = max(8, 1 << (settings.drafts + 1).bit_length())
            yield Cache("ring", slots, slots * 2 * 4 * self.head_dim)

    def gathered_bytes(self) -> float:
        return index_key_bytes(self.index_head_dim)

    def linears(self, layer: int) -> Iterator[Linear]:
        yield from super().linears(layer)
        if self.attention(layer).index_products:
            yield from self.indexer_linears()
        if layer in self.kv_source_layer_ids:
            yield from self.compressor_linears("attn", self.head_dim, gated=self.ratio(layer) > 1)
        for rows in (n for at, n in zip(self.engram_layer_ids, self.engram_num_embeddings, strict=True) if at == layer):
            looked_up = max(0, self.engram_max_ngram_size - 1) * self.engram_n_heads * self.engram_head_dim
            yield Linear("engram.embed", rows, self.engram_head_dim, "host")
            yield Linear("engram.wkv", (self.hc_mult + 1) * self.hidden_size, looked_up)

    def cache_formats(self, sm: int) -> tuple[KvCache, ...]:
        return ("fp8",) if sm // 10 in (9, 12) else ("nvfp4",)

    def card_problem(self, sm: int) -> str | None:
        runs = sm == 80 or sm // 10 in (9, 10, 12)
        return None if runs else "vLLM's kernels for DeepSeek-V4.1 need sm_80, or a Hopper or Blackwell card"

    def _may_begin(self, layer: int) -> bool:
        """Return whether no layer from this one on reads the rows or the candidates of an earlier one."""
        later = range(layer, self.num_hidden_layers)
        first_reader = next(filter(self.ratio, later), None)
        candidates = 0 <= self.candidate_source_layer_id < layer and any(
            n in later for n in self.index_source_layer_ids
        )
        return not candidates and (first_reader is None or first_reader in self.kv_source_layer_ids)

    @cached_property
    def _stage_starts(self) -> list[int]:
        return [0, *filter(self._may_begin, range(1, self.num_hidden_layers))]

    def stage_problem(self, start: int, end: int) -> str | None:
        if start in self._stage_starts and end in (*self._stage_starts, self.num_hidden_layers):
            return None
        starts = ", ".join(map(str, self._stage_starts))
        return f"layers that share a cache must stay together, so a stage may begin only at layer {starts}"

    def vllm_flags(self, layout: Layout) -> Flags:
        block = _BLOCK_TOKENS[layout.stages[0].kv_cache]
        return super().vllm_flags(layout) | {"block-size": block, "language-model-only": None}
