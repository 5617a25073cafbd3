"""Describes DeepSeek-V4-Flash.

Every layer attends to a window of the latest tokens. Most also compress the whole context into one row for every 4 or
128 tokens, and at 4 an indexer selects among the rows. Every layer mixes four residual streams. The drafter is an MTP
layer, or in later checkpoints DSpark, which makes all its draft tokens in one pass.

The preset has the dimensions and the format of deepseek-ai/DeepSeek-V4-Flash.
"""

import re
from collections.abc import Iterator, Mapping
from typing import Any, ClassVar, Literal, Self

from pydantic import Field, model_validator

from rigserve.placement.models.families.glm5 import index_key_bytes
from rigserve.placement.models.family import MAX_LAYERS, Count, Flags, ModelFamily, Size, draft_flags, parser_flags
from rigserve.placement.models.layers import (
    Attention,
    Cache,
    CacheSettings,
    Linear,
    Role,
    context_cache,
    round_up,
    stream_mixers,
)
from rigserve.placement.plan import KvCache, Layout

FP8_ROW_BYTES, FP8_PADDING = 584, 576
"""An fp8 row has 448 FP8 values, 64 BF16 rotary ones and 8 bytes of scales. FlashMLA pads pages to the second size."""
_BLOCK_TOKENS, _WINDOW_BLOCK_TOKENS = 256, 64
_STATE_BLOCK_TOKENS = {4: 4, 128: 8}
_OUTER_NAMES = {"layers": "model.layers", "embed": "model.embed_tokens", "norm": "model.norm", "head": "lm_head"}
_DRAFTER = re.compile(r"(?:model\.)?mtp\.(\d{1,9})\.")

COMMON_SIZES: dict[str, Any] = {
    "max_position_embeddings": 1_048_576,
    "vocab_size": 129_280,
    "n_shared_experts": 1,
    "num_experts_per_tok": 6,
    "num_attention_heads": 64,
    "o_groups": 8,
    "o_lora_rank": 1024,
    "sliding_window": 128,
    "index_topk": 512,
    "index_head_dim": 128,
}
_V4_FLASH = COMMON_SIZES | {
    "model_type": "deepseek_v4",
    "num_hidden_layers": 43,
    "compress_ratios": [0, 0, *[4, 128] * 20, 4],
    "num_nextn_predict_layers": 1,
    "hidden_size": 4096,
    "n_routed_experts": 256,
    "moe_intermediate_size": 2048,
    "q_lora_rank": 1024,
    "index_n_heads": 64,
    "quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]},
}


class CompressedAttention(ModelFamily):
    """The parts that DeepSeek-V4 and V4.1 share."""

    HARMLESS_KEYS = frozenset({"num_hash_layers", "dspark_target_layer_ids"})
    USES_MARLIN = False

    # vLLM's packed rows have these sizes and no others.
    head_dim: Literal[512] = 512
    qk_rope_head_dim: Literal[64] = 64
    num_key_value_heads: Literal[1] = 1
    q_lora_rank: Size
    o_groups: Size
    o_lora_rank: Size
    sliding_window: Size
    compress_ratios: tuple[int, ...]
    index_topk: Size
    index_n_heads: Size
    index_head_dim: Size
    hc_mult: Size = 4
    expert_dtype: Literal["fp4", "fp8"] = "fp4"
    dspark_block_size: int = Field(0, ge=0, le=8)
    n_mtp_layers: int = Field(0, ge=0, le=MAX_LAYERS)
    dspark_markov_rank: Count = 256
    dspark_n_routed_experts: Count = 0
    dspark_num_experts_per_tok: Count = 0

    @model_validator(mode="after")
    def _every_layer_has_a_ratio(self) -> Self:
        if len(self.compress_ratios) < self.num_hidden_layers:
            raise ValueError(f"compress_ratios must have an entry for each of the {self.num_hidden_layers} layers")
        return self

    def ratio(self, layer: int) -> int:
        """Return how many tokens the layer compresses into a row, or 0 if it has only its window."""
        return self.compress_ratios[layer] if layer < self.num_hidden_layers else 0

    def compressed_attention(self, layer: int, sparse: bool, indexer: bool) -> Attention:
        ratio, top_k = self.ratio(layer), sparse * self.index_topk
        products = self.index_n_heads * self.index_head_dim / ratio if indexer else 0
        return Attention("latent", self.head_dim, self.head_dim, 0, ratio, top_k, self.sliding_window, products)

    @property
    def drafter_layers(self) -> int:
        return (self.n_mtp_layers or 3) if self.dspark_block_size else self.num_nextn_predict_layers

    @property
    def block_drafts(self) -> int:
        return self.dspark_block_size

    @property
    def residual_streams(self) -> int:
        return self.hc_mult

    def expert_counts(self, layer: int) -> tuple[int, int]:
        if layer >= self.num_hidden_layers and self.dspark_n_routed_experts:
            return self.dspark_n_routed_experts, self.dspark_num_experts_per_tok or self.num_experts_per_tok
        return self.experts, min(self.experts, self.num_experts_per_tok)

    def activation_bytes(self, tp: int) -> int:
        """Assume two copies of the residual streams."""
        return 2 * 2 * self.hc_mult * self.hidden_size

    def buffer_bytes(self) -> int:
        """Count the fp32 rotary tables of the windows and of the compressed rows."""
        return 2 * 4 * self.max_position_embeddings * self.qk_rope_head_dim

    def linears(self, layer: int) -> Iterator[Linear]:
        hidden, queries = self.hidden_size, self.num_attention_heads * self.head_dim
        yield Linear("attn.wq_a", self.q_lora_rank, hidden, "replicated")
        yield Linear("attn.wkv", self.head_dim, hidden, "replicated")
        yield Linear("attn.wq_b", queries, self.q_lora_rank)
        yield Linear("attn.wo_a", self.o_groups * self.o_lora_rank, queries // self.o_groups)
        yield Linear("attn.wo_b", hidden, self.o_groups * self.o_lora_rank)
        yield Linear("ffn.gate", self.expert_counts(layer)[0], hidden, "replicated", quantised=False)
        yield from self._expert("ffn.experts.0", self.expert_width, "experts")
        yield from self._expert("ffn.shared_experts", self.n_shared_experts * self.expert_width, "split")
        yield from stream_mixers(hidden, self.hc_mult)
        if layer >= self.num_hidden_layers and self.dspark_block_size:
            # DSpark has one input projection and one Markov head. Each of its layers is charged an equal part of them.
            yield Linear("main_proj_part", hidden, hidden, "replicated")
            columns = 2 * self.dspark_markov_rank // self.drafter_layers
            yield Linear("markov_head_part", self.vocab_size, columns, "replicated", quantised=False)
        elif layer >= self.num_hidden_layers:
            yield from (Linear(name, hidden, hidden, "replicated") for name in ("e_proj", "h_proj"))

    def _expert(self, prefix: str, width: int, role: Role) -> Iterator[Linear]:
        yield from (Linear(f"{prefix}.{name}", width, self.hidden_size, role) for name in ("w1", "w3"))
        yield Linear(f"{prefix}.w2", self.hidden_size, width, role)

    def indexer_linears(self) -> Iterator[Linear]:
        yield Linear("attn.indexer.wq_b", self.index_n_heads * self.index_head_dim, self.q_lora_rank, "replicated")
        yield Linear("attn.indexer.weights_proj", self.index_n_heads, self.hidden_size, "replicated", quantised=False)

    def compressor_linears(self, prefix: str, width: int, gated: bool = True) -> Iterator[Linear]:
        for name in ("wkv", "wgate")[: 1 + gated]:
            yield Linear(f"{prefix}.compressor.{name}", width, self.hidden_size, "replicated", quantised=False)

    def standard_name(self, tensor: str) -> str:
        if match := _DRAFTER.match(tensor):
            return f"model.layers.{self.num_hidden_layers + int(match[1])}.{tensor[match.end() :]}"
        first, dot, rest = tensor.partition(".")
        return f"{_OUTER_NAMES.get(first, first)}{dot}{rest}"

    def stored_names(self, layer: int, name: str) -> tuple[str, ...]:
        drafter = layer - self.num_hidden_layers
        return f"model.layers.{layer}.{name}", f"layers.{layer}.{name}" if drafter < 0 else f"mtp.{drafter}.{name}"

    def quantization(self) -> Mapping[str, Any]:
        """DeepSeek's own checkpoints call themselves FP8, though their routed experts are MXFP4."""
        block = self.quantization_config
        if block.get("quant_method") != "fp8":
            return block
        # vLLM gives every row its own scales if the checkpoint's blocks are small.
        fp8 = {"group_size": 32} if block.get("weight_block_size") == [32, 32] else {"block_structure": [128, 128]}
        groups = {"others": {"targets": ["Linear"], "weights": {"type": "float", "num_bits": 8, **fp8}}}
        if block.get("expert_dtype", self.expert_dtype) == "fp4":
            groups["experts"] = {"targets": ["experts"], "weights": {"type": "float", "num_bits": 4, "group_size": 32}}
        return {"config_groups": groups}

    def needs_nvcc(self, sm: int) -> bool:
        return sm >= 90

    def split_sizes(self) -> Iterator[tuple[str, int]]:
        yield from super().split_sizes()
        yield f"{self.o_groups} output groups are", self.o_groups

    def vllm_flags(self, layout: Layout) -> Flags:
        parser = self.model_type.removesuffix("_text")
        return parser_flags(parser, parser) | draft_flags(layout, "dspark" if self.dspark_block_size else "mtp")


class DeepseekV4(CompressedAttention):
    NAME = "deepseek-v4"
    TITLE = "DeepSeek-V4-Flash"
    MODEL_TYPES: ClassVar[Mapping[str, Mapping[str, Any]]] = {"deepseek_v4": {}}
    SOURCES: ClassVar[Mapping[str, str]] = {"deepseek-v4-flash": "deepseek-ai/DeepSeek-V4-Flash"}
    PRESETS: ClassVar[Mapping[str, dict[str, Any]]] = {"deepseek-v4-flash": _V4_FLASH}

    compress_ratios: tuple[Literal[0, 4, 128], ...]
    mlp_layer_types: tuple[Literal["moe", "hash_moe"], ...] = ()  # type: ignore[assignment]
    layer_types: tuple[
        Literal["sliding_attention", "compressed_sparse_attention", "heavily_compressed_attention"], ...
    ] = ()
    compress_rates: dict[str, int] | None = None

    @model_validator(mode="before")
    @classmethod
    def _as_transformers_saves_it(cls, config: dict[str, Any]) -> dict[str, Any]:
        """transformers replaces DeepSeek's list of ratios by a type for each layer, and a ratio for each type."""
        kinds, rates = config.get("layer_types"), config.get("compress_rates")
        if isinstance(kinds, list) and isinstance(rates, dict):
            return config | {"compress_ratios": [rates.get(str(kind), 0) for kind in kinds]}
        return config

    def attention(self, layer: int) -> Attention:
        return self.compressed_attention(layer, sparse=self.ratio(layer) == 4, indexer=self.ratio(layer) == 4)

    def caches(self, layer: int, settings: CacheSettings) -> Iterator[Cache]:
        page_bytes = round_up(_WINDOW_BLOCK_TOKENS * FP8_ROW_BYTES, FP8_PADDING)
        yield Cache("window", _WINDOW_BLOCK_TOKENS, page_bytes, window=self.sliding_window)
        if (ratio := self.ratio(layer)) == 4:
            yield from self._compressed(ratio, self.index_head_dim, index_key_bytes(self.index_head_dim))
        if ratio:
            yield from self._compressed(ratio, self.head_dim, FP8_ROW_BYTES)

    @staticmethod
    def _compressed(ratio: int, width: int, row_bytes: int) -> Iterator[Cache]:
        """Yield the cache of compressed rows, and the window of fp32 values and scores from which they are made."""
        yield context_cache(_BLOCK_TOKENS, row_bytes, ratio, FP8_PADDING)
        overlap, block = 1 + (ratio == 4), _STATE_BLOCK_TOKENS[ratio]
        yield Cache("window", block, round_up(block * 2 * 4 * overlap * width, FP8_PADDING), window=overlap * ratio)

    def gathered_bytes(self) -> float:
        return index_key_bytes(self.index_head_dim) / 4

    def linears(self, layer: int) -> Iterator[Linear]:
        yield from super().linears(layer)
        if (ratio := self.ratio(layer)) == 4:
            yield from self.indexer_linears()
            yield from self.compressor_linears("attn.indexer", 2 * self.index_head_dim)
        if ratio:
            yield from self.compressor_linears("attn", self.head_dim * (1 + (ratio == 4)))

    def cache_formats(self, sm: int) -> tuple[KvCache, ...]:
        return ("fp8",)

    def card_problem(self, sm: int) -> str | None:
        return None if sm // 10 in (9, 10, 12) else "vLLM's kernels for DeepSeek-V4 need a Hopper or Blackwell card"

    def vllm_flags(self, layout: Layout) -> Flags:
        return super().vllm_flags(layout) | {"block-size": _BLOCK_TOKENS}
