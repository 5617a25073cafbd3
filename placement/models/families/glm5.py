"""Describes GLM-5 and the DeepSeek models from which it descends, which have multi-head latent attention (MLA).

With DeepSeek sparse attention (DSA), an indexer selects the keys that a query reads. Our own kernels run those models.

The presets' dimensions are those in zai-org/GLM-5.2's config.json, which GLM-5.3 shares. Their format is the hybrid one
of cebeuq/glm53-cmp170hx-recipe: NVFP4 routed experts, INT8 attention and other MLPs, and BF16 for the rest.
`glm-5.2-exl3` is brandonmusic/GLM-5.2-EXL3-TR3-3.0bpw, from a public report on its headers.
"""

from collections.abc import Iterator, Mapping
from typing import Any, ClassVar, Literal

from rigserve.placement.models import exl3
from rigserve.placement.models.family import Count, ModelFamily, Size
from rigserve.placement.models.layers import Attention, Cache, CacheSettings, Linear, context_cache
from rigserve.placement.models.quantization import method_of
from rigserve.placement.plan import BLOCK_TOKENS, KvCache

GLM_5: dict[str, Any] = {
    "model_type": "glm_moe_dsa",
    "num_hidden_layers": 78,
    "num_nextn_predict_layers": 1,
    "max_position_embeddings": 1_048_576,
    "vocab_size": 154_880,
    "hidden_size": 6144,
    "intermediate_size": 12_288,
    "first_k_dense_replace": 3,
    "n_routed_experts": 256,
    "n_shared_experts": 1,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 2048,
    "num_attention_heads": 64,
    "q_lora_rank": 2048,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 192,
    "qk_rope_head_dim": 64,
    "v_head_dim": 256,
    "index_topk": 2048,
    "index_n_heads": 32,
    "index_head_dim": 128,
    "index_topk_freq": 4,
    "index_skip_topk_offset": 3,
}

CONVERTED_METHODS = ("nvfp4", "modelopt", "modelopt-fp4")
HYBRID: dict[str, Any] = {
    "quant_method": "compressed-tensors",
    "config_groups": {
        "experts": {"targets": ["experts"], "weights": {"type": "float", "num_bits": 4, "group_size": 16}},
        "others": {"targets": ["Linear"], "weights": {"type": "int", "num_bits": 8, "group_size": 128}},
    },
    "ignore": ["lm_head", "indexer", "model.layers.78"],
}


def as_converted(config: Mapping[str, Any]) -> dict[str, Any] | None:
    """Return a config with the hybrid's sizes if this is a GLM-5 with ModelOpt's NVFP4 experts, or else None."""
    block = config.get("quantization_config")
    if config.get("model_type") != "glm_moe_dsa" or exl3.KEY in config or not isinstance(block, dict):
        return None
    if method_of(block) not in CONVERTED_METHODS:
        return None
    ignored = ["lm_head", "indexer", f"model.layers.{config.get('num_hidden_layers')}"]
    return {**config, "quantization_config": HYBRID | {"ignore": ignored}}


def index_key_bytes(width: int) -> int:
    """Return the size of an indexer's key: FP8 values and an fp32 scale for each 128, in any KV cache format."""
    return width + 4 * -(-width // 128)


def stock_sparse_caches(sm: int) -> tuple[KvCache, ...]:
    """Return the KV cache formats that vLLM's own sparse latent attention reads on such a card."""
    by_generation: dict[int, tuple[KvCache, ...]] = {9: ("bf16", "fp8"), 10: ("bf16", "fp8"), 12: ("fp8",)}
    return by_generation.get(sm // 10, ())


class LatentAttention(ModelFamily):
    """The parts of any family with MLA, which caches one latent for all heads. TP does not split a latent."""

    q_lora_rank: Count = 0
    kv_lora_rank: Size
    qk_nope_head_dim: Count
    qk_rope_head_dim: Count
    v_head_dim: Count
    index_topk: Count = 0
    index_n_heads: Count = 0
    index_head_dim: Count = 0

    def attention_linears(self, indexer: bool) -> Iterator[Linear]:
        hidden, heads, latent = self.hidden_size, self.num_attention_heads, self.kv_lora_rank
        query = heads * (self.qk_nope_head_dim + self.qk_rope_head_dim)
        if self.q_lora_rank:
            yield Linear("self_attn.q_a_proj", self.q_lora_rank, hidden, "replicated")
            yield Linear("self_attn.q_b_proj", query, self.q_lora_rank)
        else:
            yield Linear("self_attn.q_proj", query, hidden)
        yield Linear("self_attn.kv_a_proj_with_mqa", latent + self.qk_rope_head_dim, hidden, "replicated")
        yield Linear("self_attn.kv_b_proj", heads * (self.qk_nope_head_dim + self.v_head_dim), latent)
        yield Linear("self_attn.o_proj", hidden, heads * self.v_head_dim)
        if indexer:
            yield Linear("self_attn.indexer.wq_b", self.index_width, self.q_lora_rank, "replicated")
            yield Linear("self_attn.indexer.wk", self.index_head_dim, hidden, "replicated")
            yield Linear("self_attn.indexer.weights_proj", self.index_n_heads, hidden, "replicated", quantised=False)

    def attention_vectors(self, indexer: bool) -> dict[str, int]:
        sizes = {"self_attn.kv_a_layernorm.weight": self.kv_lora_rank}
        if self.q_lora_rank:
            sizes["self_attn.q_a_layernorm.weight"] = self.q_lora_rank
        if indexer:
            sizes |= {f"self_attn.indexer.k_norm.{part}": self.index_head_dim for part in ("weight", "bias")}
        return sizes

    def layer_vectors(self, layer: int) -> dict[str, int]:
        """Return the lengths of the norms and biases outside attention."""
        sizes = super().vectors(layer)
        if layer >= self.num_hidden_layers:
            sizes |= {f"{name}.weight": self.hidden_size for name in ("enorm", "hnorm", "shared_head.norm")}
        if experts := self.expert_counts(layer)[0]:
            sizes["mlp.gate.e_score_correction_bias"] = experts
        return sizes

    @property
    def index_width(self) -> int:
        return self.index_n_heads * self.index_head_dim

    def latent_attention(self, index_products: float) -> Attention:
        widths = self.kv_lora_rank + self.qk_rope_head_dim, self.kv_lora_rank
        return Attention("latent", *widths, top_k=self.index_topk, index_products=index_products)

    def row_bytes(self, cache: KvCache) -> int:
        """Return what a token adds to one layer's latent cache."""
        latent, rotary = self.kv_lora_rank, self.qk_rope_head_dim
        if cache == "bf16":
            return 2 * (latent + rotary)
        if cache == "nvfp4":
            return latent // 2 + latent // 16 + rotary
        return latent + 4 * -(-latent // 128) + 2 * rotary

    def needs_nvcc(self, sm: int) -> bool:
        return self.index_topk > 0


class Glm5(LatentAttention):
    NAME = "glm-5"
    TITLE = "GLM-5 and DeepSeek-V2 to V3.2"
    MODEL_TYPES: ClassVar[Mapping[str, Mapping[str, Any]]] = {
        **{name: {} for name in ("glm_moe_dsa", "glm4_moe_lite", "kimi_k2", "axk1")},
        **{name: {} for name in ("deepseek_v2", "deepseek_v3", "deepseek_v32")},
        "youtu": {"tie_word_embeddings": True},
    }
    HARMLESS_KEYS = frozenset({"qk_head_dim", "index_share_for_mtp_iteration", exl3.KEY})
    PRESETS: ClassVar[Mapping[str, dict[str, Any]]] = {
        **dict.fromkeys(("glm-5.3", "glm-5.2"), GLM_5 | {"quantization_config": HYBRID}),
        "glm-5.2-exl3": GLM_5 | {exl3.KEY: {"format": "exl3-trellis", "tp": 4}},
    }
    SOURCES: ClassVar[Mapping[str, str]] = {
        "glm-5.3": "nvidia/GLM-5.3-NVFP4",
        "glm-5.2": "nvidia/GLM-5.2-NVFP4",
        "glm-5.2-exl3": "brandonmusic/GLM-5.2-EXL3-TR3-3.0bpw",
    }
    PAGED_ONLY = True

    layer_types: tuple[Literal["full_attention", "indexed_attention", "deepseek_sparse_attention"], ...] = ()
    indexer_types: tuple[Literal["full", "shared"], ...] = ()
    index_topk_pattern: str | tuple[str, ...] = ""
    index_topk_freq: Size = 1
    index_skip_topk_offset: Count = 2

    @property
    def portable(self) -> bool:
        return self.index_topk > 0

    @property
    def hop_bytes(self) -> int:
        """vLLM's code for the sparse models adds the residual to a layer's output before it sends that."""
        return 2 * self.hidden_size if self.portable else super().hop_bytes

    def has_indexer(self, layer: int) -> bool:
        """Read the config's keys in the same order of precedence as vLLM. An MTP layer always has an indexer."""
        if not self.index_topk or layer >= self.num_hidden_layers:
            return bool(self.index_topk)
        if marks := self.indexer_types or self.index_topk_pattern:
            return layer >= len(marks) or marks[layer] not in ("shared", "S")
        return max(layer - self.index_skip_topk_offset + 1, 0) % self.index_topk_freq == 0

    def attention(self, layer: int) -> Attention:
        return self.latent_attention(self.has_indexer(layer) * self.index_width)

    def caches(self, layer: int, settings: CacheSettings) -> Iterator[Cache]:
        yield context_cache(BLOCK_TOKENS, self.row_bytes(settings.kv_cache))
        if self.has_indexer(layer):
            yield context_cache(BLOCK_TOKENS, index_key_bytes(self.index_head_dim))

    def gathered_bytes(self) -> float:
        return self.portable * index_key_bytes(self.index_head_dim)

    def linears(self, layer: int) -> Iterator[Linear]:
        yield from self.attention_linears(self.has_indexer(layer))
        yield from self.mlp(layer)
        if layer >= self.num_hidden_layers:
            yield Linear("eh_proj", self.hidden_size, 2 * self.hidden_size, "replicated", quantised=False)

    def vectors(self, layer: int) -> dict[str, int]:
        return self.layer_vectors(layer) | self.attention_vectors(self.has_indexer(layer))

    def cache_formats(self, sm: int) -> tuple[KvCache, ...]:
        return stock_sparse_caches(sm) if self.portable else ("bf16",)
