"""Describes Llama-like models: every layer attends to all earlier tokens, and has a gated MLP or experts."""

from collections.abc import Iterator, Mapping
from typing import Any, ClassVar, Literal, Self

from pydantic import model_validator

from rigserve.placement.models.family import Count, ModelFamily
from rigserve.placement.models.layers import Attention, Cache, CacheSettings, Linear, context_cache
from rigserve.placement.plan import BLOCK_TOKENS

_TIED = {"tie_word_embeddings": True}
_WINDOW_OFF = {"use_sliding_window": False}


class GroupedQuery(ModelFamily):
    """The parts of any family with grouped-query attention, which caches a key and a value for each KV head."""

    def attention_linears(self, gated: bool = False) -> Iterator[Linear]:
        """Yield the four projections. With `gated`, the query's also makes a gate for the output."""
        queries, keys = self.num_attention_heads * self.head_width, self.kv_heads * self.head_width
        yield Linear("self_attn.q_proj", queries * (1 + gated), self.hidden_size)
        yield Linear("self_attn.k_proj", keys, self.hidden_size, "kv_heads")
        yield Linear("self_attn.v_proj", keys, self.hidden_size, "kv_heads")
        yield Linear("self_attn.o_proj", self.hidden_size, queries)

    def attention(self, layer: int) -> Attention:
        return Attention("plain", self.head_width, self.head_width, head_bytes=2 * 2 * self.head_width)

    def row_bytes(self, tp: int) -> int:
        """Return the size of a token's keys and values on one rank, which holds at least one KV head."""
        return 2 * 2 * self.head_width * max(1, self.kv_heads // tp)


class Plain(GroupedQuery):
    NAME = "plain"
    TITLE = "Llama-like models"
    MODEL_TYPES: ClassVar[Mapping[str, Mapping[str, Any]]] = {
        **{
            name: {}
            for name in (
                *("llama", "mixtral", "ministral3", "granite", "granitemoe", "olmo", "olmo2", "olmoe", "flex_olmo"),
                *("phi3", "stablelm", "internlm2", "internlm3", "hyperclovax", "glm4_moe", "glm4v_text"),
                "glm4v_moe_text",
            )
        },
        **dict.fromkeys(("qwen2", "qwen2_moe", "qwen3_moe", "qwen3_vl_moe_text"), _WINDOW_OFF),
        **dict.fromkeys(("qwen2_vl", "qwen2_vl_text", "qwen2_5_vl", "qwen2_5_vl_text"), _WINDOW_OFF),
        **dict.fromkeys(("qwen3", "qwen3_vl_text"), _WINDOW_OFF | {"head_dim": 128}),
        **{name: {"head_dim": 128} for name in ("glm", "glm4", "seed_oss", "minimax_m2")},
        "mistral": {"sliding_window": 4096},
        "cohere": _TIED,
        "smollm3": _TIED | _WINDOW_OFF,
        "ernie4_5": _TIED | {"head_dim": 128},
        "gemma": _TIED | {"head_dim": 256},
    }
    # vLLM leaves MiniMax-M2's MTP modules out, and its attention is plain whatever `attn_type_list` says.
    HARMLESS_KEYS = frozenset(
        {"max_window_layers", "no_rope_layers", "no_rope_layer_interval", "rotary_dim"}
        | {"use_mtp", "num_mtp_modules", "mtp_transformer_layers", "attn_type_list", "mlp_intermediate_size"}
    )
    PAGED_ONLY = True

    layer_types: tuple[Literal["full_attention"], ...] = ()
    sliding_window: Count = 0
    use_sliding_window: bool = True

    @model_validator(mode="after")
    def _reads_everything(self) -> Self:
        if self.use_sliding_window and 0 < self.sliding_window < self.max_position_embeddings:
            raise ValueError(f"sliding_window is {self.sliding_window}, and rigserve does not plan such a window")
        return self

    @property
    def vocabulary_on_every_stage(self) -> bool:
        return self.model_type in ("mixtral", "granitemoe")

    def linears(self, layer: int) -> Iterator[Linear]:
        yield from self.attention_linears()
        yield from self.mlp(layer)
        if layer >= self.num_hidden_layers:
            yield Linear("eh_proj", self.hidden_size, 2 * self.hidden_size, "replicated", quantised=False)

    def caches(self, layer: int, settings: CacheSettings) -> Iterator[Cache]:
        yield context_cache(BLOCK_TOKENS, self.row_bytes(settings.tp))
