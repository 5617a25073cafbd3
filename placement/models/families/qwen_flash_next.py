"""Describes Qwen3.8-Flash-Next.

It is a Qwen hybrid whose attention is sparse and whose layers mix four residual streams. One layer also looks up
n-grams in a large table, which vLLM keeps in host memory. The preset has routed experts in INT4.
"""

import math
from collections.abc import Iterator, Mapping
from typing import Any, ClassVar, Literal

from rigserve.placement.models.families.qwen_hybrid import COMMON_SIZES, QwenHybrid
from rigserve.placement.models.family import Size
from rigserve.placement.models.layers import Attention, Cache, CacheSettings, Linear, context_cache, round_up
from rigserve.placement.models.quantization import int4_block
from rigserve.placement.plan import BLOCK_TOKENS

_POSITION_BYTES = 3 * 8
"""A raw index key is kept with its token's three rotary positions."""

_FLASH_NEXT = COMMON_SIZES | {
    "model_type": "qwen4_exp_text",
    "num_hidden_layers": 48,
    "vocab_size": 248_320,
    "hidden_size": 2560,
    "num_experts": 512,
    "num_experts_per_tok": 10,
    "moe_intermediate_size": 640,
    "shared_expert_intermediate_size": 640,
    "num_attention_heads": 24,
    "num_key_value_heads": 2,
    "linear_num_value_heads": 48,
    "mamba_ssm_dtype": "float32",
    "indexer_n_heads": 4,
    "indexer_head_dim": 128,
    "indexer_compress_ratio": 4,
    "indexer_budget": 2048,
    "ple_layer_ids": [2],
    "quantization_config": int4_block("experts", ignore=["mtp"]),
}


class QwenFlashNext(QwenHybrid):
    NAME = "qwen3.8-flash-next"
    TITLE = "Qwen3.8-Flash-Next"
    MODEL_TYPES: ClassVar[Mapping[str, Mapping[str, Any]]] = {
        name: {"head_dim": 256} for name in ("qwen4_exp", "qwen4_exp_text")
    }
    HARMLESS_KEYS = frozenset(
        {"mtp", "make_ngram_vocab_size_divisible_by", "split_ngram_parts", "heads_per_ngram", "number_of_conv_states"}
    )
    PRESETS: ClassVar[Mapping[str, dict[str, Any]]] = {"qwen3.8-flash-next": _FLASH_NEXT}

    indexer_n_heads: Size
    indexer_kv_heads: Literal[1] = 1
    indexer_head_dim: Size
    indexer_compress_ratio: Literal[2, 4, 8, 16]
    indexer_budget: Size
    hc_count: Size = 4
    hc_lowrank: Size = 320
    ple_layer_ids: tuple[int, ...] = ()
    """These layers look up n-grams. They are counted from 1."""
    ple_embed_dim: int = 0
    ple_conv_kernel_size: Size = 4
    ngram_size: Size = 3
    ngram_vocab_size_base: Size = 20_000_000

    @property
    def residual_streams(self) -> int:
        return self.hc_count

    def card_problem(self, sm: int) -> str | None:
        return None if sm >= 80 else "vLLM's kernels for Qwen3.8-Flash-Next need a card of sm_80 or later"

    def _has_ngrams(self, layer: int) -> bool:
        return layer < self.num_hidden_layers and layer + 1 in self.ple_layer_ids

    def attention(self, layer: int) -> Attention:
        if self.is_linear(layer):
            return super().attention(layer)
        products = self.indexer_n_heads * self.indexer_head_dim / self.indexer_compress_ratio
        return super().attention(layer)._replace(top_k=self.indexer_budget, index_products=products)

    def _ring_slots(self, drafts: int) -> int:
        return round_up(self.indexer_compress_ratio + drafts, self.indexer_compress_ratio)

    def block_multiple(self, drafts: int) -> int:
        """vLLM requires that the ring of raw index keys divide a block."""
        return math.lcm(BLOCK_TOKENS, self._ring_slots(drafts))

    def largest_state_bytes(self, settings: CacheSettings) -> int:
        columns = (self.ple_conv_kernel_size - 1) * self.ngram_size + settings.drafts
        return max(super().largest_state_bytes(settings), 2 * self.hc_count * self.hidden_size * columns)

    def caches(self, layer: int, settings: CacheSettings) -> Iterator[Cache]:
        block, key = self.block_tokens(settings), 2 * self.indexer_head_dim
        if self._has_ngrams(layer):
            yield Cache("state", block, block * self.row_bytes(settings.tp), replicated=True)
        if not self.is_linear(layer):
            slots = self._ring_slots(settings.drafts)
            yield Cache("ring", slots, slots * (key + _POSITION_BYTES))
            yield context_cache(block, key, self.indexer_compress_ratio)
        yield from super().caches(layer, settings)

    def linears(self, layer: int) -> Iterator[Linear]:
        yield from super().linears(layer)
        hidden, streams = self.hidden_size, self.hc_count * self.hidden_size
        if not self.is_linear(layer):
            rows = (self.indexer_n_heads + 1) * self.indexer_head_dim
            yield Linear("self_attn.indexer.index_qk_proj", rows, hidden, "replicated")
        for mixer in ("attn_hyper_connection", "mlp_hyper_connection"):
            yield Linear(f"{mixer}.input_mix_weight_down", self.hc_lowrank, streams, "replicated", quantised=False)
            yield Linear(f"{mixer}.input_mix_weight_up", streams, self.hc_lowrank, "replicated", quantised=False)
        if self._has_ngrams(layer):
            width = self.ple_embed_dim or hidden
            yield Linear("ple.key_proj", streams, width, "replicated")
            yield Linear("ple.value_proj", hidden, width, "replicated")
            # Each of the table's heads has about `ngram_vocab_size_base` rows, and together they fill the width.
            yield Linear(
                "ple.ple_embedding.ngram_embedding", self.ngram_vocab_size_base, width, "host", quantised=False
            )
