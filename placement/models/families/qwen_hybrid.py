"""Describes Qwen3-Next, Qwen3.5 and Qwen3.8.

Most layers have a gated delta network, which is linear attention with a recurrent state. The others attend to all
earlier tokens. The presets have the dimensions of Qwen's checkpoints, with weights in INT4 as most owners run them.
"""

import re
from collections.abc import Iterator, Mapping
from typing import Any, ClassVar, Literal, Self

from pydantic import Field, model_validator

from rigserve.placement.models.families.plain import GroupedQuery
from rigserve.placement.models.family import MAX_LAYERS, Flags, Size, draft_flags, parser_flags
from rigserve.placement.models.layers import (
    Attention,
    Cache,
    CacheSettings,
    Linear,
    context_cache,
    hybrid_block_tokens,
)
from rigserve.placement.models.quantization import int4_block
from rigserve.placement.plan import BLOCK_TOKENS, Layout

_DRAFTER = re.compile(r"(?:model\.)?mtp\.(?:layers\.(\d{1,9})\.)?")

COMMON_SIZES: dict[str, Any] = {
    "max_position_embeddings": 262_144,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "mtp_num_hidden_layers": 1,
}
_NEXT_80B = COMMON_SIZES | {
    "model_type": "qwen3_next",
    "num_hidden_layers": 48,
    "vocab_size": 151_936,
    "hidden_size": 2048,
    "num_experts": 512,
    "num_experts_per_tok": 10,
    "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512,
    "num_attention_heads": 16,
    "num_key_value_heads": 2,
    "linear_num_value_heads": 32,
    "quantization_config": int4_block("Linear", ignore=["lm_head", "mtp", "linear_attn"]),
}
_DENSE_27B = COMMON_SIZES | {
    "model_type": "qwen3_5_text",
    "num_hidden_layers": 64,
    "vocab_size": 248_320,
    "hidden_size": 5120,
    "intermediate_size": 17_408,
    "num_attention_heads": 24,
    "num_key_value_heads": 4,
    "linear_num_value_heads": 48,
    "mamba_ssm_dtype": "float32",
    "quantization_config": int4_block("Linear", ignore=["lm_head", "mtp"]),
}


class QwenHybrid(GroupedQuery):
    NAME = "qwen-hybrid"
    TITLE = "Qwen3-Next, 3.5 and 3.8"
    MODEL_TYPES: ClassVar[Mapping[str, Mapping[str, Any]]] = {
        # Qwen3-Next's checkpoints have an MTP layer, and its config does not say so.
        "qwen3_next": {"head_dim": 256, "mtp_num_hidden_layers": 1},
        **{name: {"head_dim": 256} for name in ("qwen3_5", "qwen3_5_text", "qwen3_5_moe", "qwen3_5_moe_text")},
    }
    PRESETS: ClassVar[Mapping[str, dict[str, Any]]] = {"qwen3-next-80b": _NEXT_80B, "qwen3.8-27b": _DENSE_27B}

    layer_types: tuple[Literal["linear_attention", "full_attention", "indexed_attention"], ...] = ()
    full_attention_interval: Size = 4
    attn_output_gate: bool = True
    linear_num_key_heads: Size
    linear_num_value_heads: Size
    linear_key_head_dim: Size
    linear_value_head_dim: Size
    linear_conv_kernel_dim: Size = 4
    mamba_ssm_dtype: Literal["float32", "bfloat16", "float16"] = "bfloat16"
    mtp_num_hidden_layers: int = Field(0, ge=0, le=MAX_LAYERS)
    mtp_use_dedicated_embeddings: Literal[False] = False

    @model_validator(mode="after")
    def _both_kinds(self) -> Self:
        layers = range(self.num_hidden_layers)
        if 0 < len(self.layer_types) < len(layers) or len(set(map(self.is_linear, layers))) < 2:
            raise ValueError("layer_types must name every layer, and both linear and full attention must occur")
        return self

    def is_linear(self, layer: int) -> bool:
        if layer >= self.num_hidden_layers:
            return False
        if self.layer_types:
            return self.layer_types[layer] == "linear_attention"
        return (layer + 1) % self.full_attention_interval != 0

    @property
    def drafter_layers(self) -> int:
        return self.mtp_num_hidden_layers

    @property
    def _value_width(self) -> int:
        return self.linear_num_value_heads * self.linear_value_head_dim

    @property
    def _convolved_width(self) -> int:
        return 2 * self.linear_num_key_heads * self.linear_key_head_dim + self._value_width

    @property
    def _recurrent_bytes(self) -> int:
        # vLLM reads `mamba_ssm_dtype` for every model here but Qwen3-Next.
        fp32 = self.mamba_ssm_dtype == "float32" and self.model_type != "qwen3_next"
        return self._value_width * self.linear_key_head_dim * (4 if fp32 else 2)

    def attention(self, layer: int) -> Attention:
        if self.is_linear(layer):
            return Attention("linear", tokens_per_key=0, state_bytes=self._recurrent_bytes)
        return super().attention(layer)

    def largest_state_bytes(self, settings: CacheSettings) -> int:
        """Return the size of a layer's state on one rank. The convolution keeps a column more for each draft token."""
        columns = self.linear_conv_kernel_dim - 1 + settings.drafts
        return (self._recurrent_bytes + 2 * self._convolved_width * columns) // settings.tp

    def block_multiple(self, drafts: int) -> int:
        """Return the block size that the launch asks for. vLLM raises it to a multiple that holds a state."""
        return BLOCK_TOKENS

    def block_tokens(self, settings: CacheSettings) -> int:
        state, row = self.largest_state_bytes(settings), self.row_bytes(settings.tp)
        return hybrid_block_tokens(state, row, self.block_multiple(settings.drafts))

    def caches(self, layer: int, settings: CacheSettings) -> Iterator[Cache]:
        block, row = self.block_tokens(settings), self.row_bytes(settings.tp)
        yield Cache("state", block, block * row) if self.is_linear(layer) else context_cache(block, row)

    def linears(self, layer: int) -> Iterator[Linear]:
        yield from self._delta_linears() if self.is_linear(layer) else self.attention_linears(self.attn_output_gate)
        yield from self.mlp(layer)
        if layer >= self.num_hidden_layers:
            yield Linear("fc", self.hidden_size, 2 * self.hidden_size, quantised=False)

    def _delta_linears(self) -> Iterator[Linear]:
        hidden, heads, values = self.hidden_size, self.linear_num_value_heads, self._value_width
        if self.model_type == "qwen3_next":
            inputs = {"qkvz": self._convolved_width + values, "ba": 2 * heads}
        else:
            inputs = {"qkv": self._convolved_width, "z": values, "b": heads, "a": heads}
        yield from (Linear(f"linear_attn.in_proj_{name}", rows, hidden) for name, rows in inputs.items())
        yield Linear("linear_attn.conv1d", self._convolved_width, self.linear_conv_kernel_dim, quantised=False)
        yield Linear("linear_attn.out_proj", hidden, values)

    def standard_name(self, tensor: str) -> str:
        tensor = super().standard_name(tensor)
        if not (match := _DRAFTER.match(tensor)):
            return tensor
        return f"model.layers.{self.num_hidden_layers + int(match[1] or 0)}.{tensor[match.end() :]}"

    def stored_names(self, layer: int, name: str) -> tuple[str, ...]:
        drafter = layer - self.num_hidden_layers
        return super().stored_names(layer, name) + (f"mtp.layers.{drafter}.{name}",) * (drafter >= 0)

    def card_problem(self, sm: int) -> str | None:
        return None if sm >= 80 or sm == 0 else "vLLM's kernels for linear attention need a card of sm_80 or later"

    def stage_problem(self, start: int, end: int) -> str | None:
        all_linear = all(map(self.is_linear, range(start, end)))
        return "each stage needs a layer with full attention, by which vLLM sizes its blocks" if all_linear else None

    def split_sizes(self) -> Iterator[tuple[str, int]]:
        yield from super().split_sizes()
        for heads in (self.linear_num_key_heads, self.linear_num_value_heads):
            yield f"{heads} linear attention heads are", heads

    def vllm_flags(self, layout: Layout) -> Flags:
        flags: Flags = {
            "block-size": self.block_multiple(layout.mtp),
            # On Hopper and Blackwell, vLLM would choose FlashInfer's kernel, which compiles with nvcc.
            "gdn-prefill-backend": "triton",
            "language-model-only": None,
        }
        # Qwen3-Next comes as Instruct, Thinking and Coder models. Their configs are alike, and their parsers differ.
        parsers = (
            parser_flags(None, "hermes") if self.model_type == "qwen3_next" else parser_flags("qwen3", "qwen3_coder")
        )
        return flags | parsers | draft_flags(layout)
