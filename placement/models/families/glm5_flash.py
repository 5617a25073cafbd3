"""Describes GLM-5.3-Flash.

Most layers have Kimi delta attention (KDA), which is linear and keeps a recurrent state. The others have sparse latent
attention, whose indexer pools the keys of several tokens into one. Every layer mixes four residual streams.

The preset has the dimensions of zai-org/GLM-5.3-Flash, and the format that most owners run: routed experts in INT4.
"""

from collections.abc import Iterator, Mapping
from typing import Any, ClassVar, Literal, Self

from pydantic import AliasChoices, AliasPath, Field, model_validator

from rigserve.placement.models.families import dflash
from rigserve.placement.models.families.glm5 import LatentAttention, index_key_bytes
from rigserve.placement.models.family import Count, Flags, Size, default_flags, draft_flags
from rigserve.placement.models.layers import (
    Attention,
    Cache,
    CacheSettings,
    Linear,
    context_cache,
    hybrid_block_tokens,
    stream_mixers,
)
from rigserve.placement.models.quantization import int4_block
from rigserve.placement.plan import Drafter, Kernels, KvCache, Layout

_FP8_SIZING_ROW = 656
"""vLLM chooses the block size by GLM-5's fp8 row, although this model's rows have no rotary part and are shorter."""
_KERNEL_ROWS = 64
"""The indexer, and the attention that reads fp8, take a page in parts of this many rows."""

_OURS = " (ours, which `--kernels auto` gives its published head sizes, have no such limit)"

_FLASH: dict[str, Any] = {
    "model_type": "glm5_next_text",
    "num_hidden_layers": 45,
    "layer_types": ["deepseek_sparse_attention" if layer % 4 == 3 else "linear_attention" for layer in range(45)],
    "num_nextn_predict_layers": 1,
    "max_position_embeddings": 1_048_576,
    "vocab_size": 154_880,
    "hidden_size": 4096,
    "intermediate_size": 12_288,
    "first_k_dense_replace": 3,
    "n_routed_experts": 288,
    "n_shared_experts": 1,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 2048,
    "num_attention_heads": 64,
    "q_lora_rank": 1536,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 256,
    "qk_rope_head_dim": 0,
    "v_head_dim": 256,
    "index_topk": 2048,
    "index_n_heads": 32,
    "index_head_dim": 128,
    "index_kpool": 4,
    "linear_num_heads": 64,
    "linear_head_dim": 128,
}


def _nested(inner: str, flat: str, **field: Any) -> Any:
    """Return a field that a config gives under `linear_attn_config`, or else by a name of its own."""
    return Field(validation_alias=AliasChoices(AliasPath("linear_attn_config", inner), flat), **field)


class Glm5Flash(LatentAttention):
    NAME = "glm-5.3-flash"
    TITLE = "GLM-5.3-Flash"
    MODEL_TYPES: ClassVar[Mapping[str, Mapping[str, Any]]] = {"glm5_next": {}, "glm5_next_text": {}}
    HARMLESS_KEYS = frozenset(
        {"qk_head_dim", "index_share_for_mtp_iteration", "index_kpool_always_select_tail", "linear_lower_bound"}
    )
    PRESETS: ClassVar[Mapping[str, dict[str, Any]]] = {
        "glm-5.3-flash": _FLASH | {"quantization_config": int4_block("experts", ignore=["model.layers.45"])}
    }

    layer_types: tuple[Literal["linear_attention", "deepseek_sparse_attention", "indexed_attention"], ...]
    indexer_types: tuple[Literal["full"], ...] = ()
    index_topk: Size
    index_kpool: Literal[2, 4, 8, 16]
    index_kpool_compress: Literal[True] = True
    linear_num_heads: Size = _nested("num_heads", "linear_num_heads")
    linear_head_dim: Size = _nested("head_dim", "linear_head_dim")
    linear_conv_kernel_dim: Size = _nested("short_conv_kernel_size", "linear_conv_kernel_dim", default=4)
    mhc: Literal[True] = True
    hc_mult: Count = 4
    swiglu_limit: float | None = 10.0

    @model_validator(mode="after")
    def _both_kinds(self) -> Self:
        kinds = [kind == "linear_attention" for kind in self.layer_types[: self.num_hidden_layers]]
        if len(kinds) < self.num_hidden_layers or len(set(kinds)) < 2:
            raise ValueError("layer_types must name every layer, and both linear and sparse attention must occur")
        return self

    def _is_linear(self, layer: int) -> bool:
        return layer < self.num_hidden_layers and self.layer_types[layer] == "linear_attention"

    @property
    def _linear_width(self) -> int:
        return self.linear_num_heads * self.linear_head_dim

    @property
    def residual_streams(self) -> int:
        return self.hc_mult

    def attention(self, layer: int) -> Attention:
        if self._is_linear(layer):
            return Attention("linear", tokens_per_key=0, state_bytes=4 * self._linear_width * self.linear_head_dim)
        return self.latent_attention(self.index_width / self.index_kpool)

    def _state_bytes(self, settings: CacheSettings) -> tuple[int, int]:
        """Return the size of the fp32 state, and of the convolution's BF16 window, which grows with the drafts."""
        width, columns = self._linear_width // settings.tp, self.linear_conv_kernel_dim - 1 + settings.drafts
        return 4 * width * self.linear_head_dim, 2 * 3 * width * columns

    def caches(self, layer: int, settings: CacheSettings) -> Iterator[Cache]:
        state, row = sum(self._state_bytes(settings)), self.row_bytes(settings.kv_cache)
        sizing_row = row if settings.kv_cache == "bf16" else _FP8_SIZING_ROW
        key, pool = index_key_bytes(self.index_head_dim), self.index_kpool
        whole_pages = settings.kv_cache != "bf16" or self.KERNELS == "portable"
        block = hybrid_block_tokens(state, sizing_row, _KERNEL_ROWS * pool if whole_pages else 128)
        if self._is_linear(layer):
            yield Cache("state", block, block * sizing_row)
            return
        yield context_cache(block, key, pool)._replace(stride=_KERNEL_ROWS * key)
        stride = 1 if self.KERNELS == "portable" else row if settings.kv_cache == "bf16" else _KERNEL_ROWS * row
        yield context_cache(block, row)._replace(stride=stride)
        # The pool that is still open keeps its tokens' BF16 keys and gate scores, with room for rejected drafts.
        slots = pool << (-(-settings.drafts // pool)).bit_length()
        yield Cache("ring", slots, slots * 2 * 2 * self.index_head_dim)

    def activation_bytes(self, tp: int) -> int:
        """Count 24 copies of KDA's queries, keys and values. canoziia/vllm-cmp170hx saw 5.8 GiB for 4,480 tokens."""
        return 24 * 2 * 3 * self._linear_width // tp

    def gathered_bytes(self) -> float:
        return index_key_bytes(self.index_head_dim) / self.index_kpool

    def linears(self, layer: int) -> Iterator[Linear]:
        hidden = self.hidden_size
        if self._is_linear(layer):
            yield from self._kda_linears()
        else:
            yield from self.attention_linears(indexer=True)
            yield Linear(
                "self_attn.indexer.index_kpool_compress_gate", self.index_head_dim, hidden, "replicated", False
            )
        yield from self.mlp(layer)
        if layer < self.num_hidden_layers:
            yield from stream_mixers(hidden, self.hc_mult)
        else:
            yield Linear("eh_proj", hidden, 2 * hidden, "replicated", quantised=False)

    def _kda_linears(self) -> Iterator[Linear]:
        hidden, width, head = self.hidden_size, self._linear_width, self.linear_head_dim
        yield from (Linear(f"self_attn.{part}_proj", width, hidden) for part in "qkv")
        yield Linear("self_attn.b_proj", self.linear_num_heads, hidden)
        for gate in "fg":
            yield Linear(f"self_attn.{gate}_a_proj", head, hidden, "replicated")
            yield Linear(f"self_attn.{gate}_b_proj", width, head)
        yield Linear("self_attn.o_proj", hidden, width)

    def plain_tensors(self, layer: int) -> dict[str, tuple[int, ...]]:
        lengths, shapes = self.layer_vectors(layer), dict[str, tuple[int, ...]]()
        if self._is_linear(layer):
            lengths |= {"self_attn.A_log": self.linear_num_heads, "self_attn.dt_bias": self._linear_width}
            lengths["self_attn.o_norm.weight"] = self.linear_head_dim
            window = (self._linear_width, 1, self.linear_conv_kernel_dim)
            shapes |= {f"self_attn.{part}_conv1d.weight": window for part in "qkv"}
        else:
            lengths |= self.attention_vectors(indexer=True)
            shapes["self_attn.indexer.index_kpool_compress_ape"] = (self.index_kpool, self.index_head_dim)
            shapes["self_attn.indexer.index_kpool_compress_gate"] = (self.index_head_dim, self.hidden_size)
        mixers = stream_mixers(self.hidden_size, self.hc_mult) if layer < self.num_hidden_layers else ()
        for name, rows, columns, *_ in mixers:
            shapes[name] = (rows, columns)
            lengths |= {name.replace("_fn", "_base"): rows, name.replace("_fn", "_scale"): 3}
        return {name: (length,) for name, length in lengths.items()} | shapes

    def quantization(self) -> Mapping[str, Any]:
        """NVIDIA's NVFP4 build keeps the MTP layer in BF16, and does not list it among its exceptions."""
        block = self.quantization_config
        if str(block.get("quant_algo")).lower() != "nvfp4":
            return block
        return block | {"ignored_layers": [f"model.layers.{self.num_hidden_layers}"]}

    def on_portable_kernels(self) -> "Glm5Flash | None":
        sizes = (self.kv_lora_rank, self.qk_rope_head_dim, self.index_head_dim, self.index_kpool, self.hc_mult)
        fits = sizes == (512, 0, 128, 4, 4) and self.q_lora_rank and not self.hidden_size % 64
        return _PortableFlash.model_construct(**vars(self)) if fits else None

    def cache_formats(self, sm: int) -> tuple[KvCache, ...]:
        return ("fp8",) if sm // 10 == 12 else ("bf16",)

    def card_problem(self, sm: int) -> str | None:
        return (
            None
            if sm // 10 in (9, 10, 12)
            else f"vLLM's kernels for GLM-5.3-Flash need a Hopper or Blackwell card{_OURS}"
        )

    def pipeline_problem(self) -> str | None:
        return f"vLLM runs GLM-5.3-Flash only as one stage{_OURS}"

    def stage_problem(self, start: int, end: int) -> str | None:
        all_linear = all(map(self._is_linear, range(start, end)))
        return "each stage needs a layer with sparse attention, by which vLLM sizes its blocks" if all_linear else None

    def split_sizes(self) -> Iterator[tuple[str, int]]:
        yield from super().split_sizes()
        yield f"{self.linear_num_heads} linear attention heads are", self.linear_num_heads

    def vllm_flags(self, layout: Layout) -> Flags:
        return default_flags(self.model_type, layout) | {"language-model-only": None}


class _PortableFlash(Glm5Flash):
    """This is the model on our kernels, which also join its stages. They keep its latents in BF16."""

    KERNELS: ClassVar[Kernels] = "portable"

    @property
    def restores_caches(self) -> bool:
        return True

    def activation_bytes(self, tp: int) -> int:
        """Count 4 copies of KDA's queries, keys and values. A prefill took 3.3 more than vLLM's trial step does."""
        return 4 * 2 * 3 * self._linear_width // tp

    def snapshot_bytes(self, layer: int, settings: CacheSettings) -> int:
        if not self._is_linear(layer):
            return sum(cache.page_bytes for cache in self.caches(layer, settings) if cache.kind == "ring")
        state, window = self._state_bytes(settings)
        return (1 + settings.drafts) * state + window

    def cache_formats(self, sm: int) -> tuple[KvCache, ...]:
        return ("bf16",)

    def card_problem(self, sm: int) -> str | None:
        return "our kernels need sm_80 or later" if 0 < sm < 80 else None

    def needs_nvcc(self, sm: int) -> bool:
        return False

    def pipeline_problem(self) -> str | None:
        return None

    def vllm_flags(self, layout: Layout) -> Flags:
        flags = super().vllm_flags(layout) | {
            # vLLM rounds its block up to a multiple of this size, so that the block holds whole pages of pools.
            "block-size": _KERNEL_ROWS * self.index_kpool,
            # Every card then runs the linear attention that an sm_80 one does, which is the one that we have tested.
            "kda-prefill-backend": "triton",
            "kda-decode-backend": "triton",
        }
        return flags | (draft_flags(layout, "dflash", model=layout.drafter.path) if layout.drafter else {})

    def with_drafter(self, drafter: Drafter) -> Glm5Flash:
        values: dict[str, Any] = vars(self) | {"drafter": drafter}
        return _FlashWithDrafter.model_construct(**values)


class _FlashWithDrafter(_PortableFlash):
    """The layers after the model's own are those of a DFlash drafter."""

    drafter: Drafter

    @property
    def separate_drafter(self) -> Drafter:
        return self.drafter

    @property
    def block_drafts(self) -> int:
        """Return the number that the fastest owners use under load."""
        return 3

    @property
    def restores_caches(self) -> bool:
        return False

    @property
    def hop_bytes(self) -> int:
        """A hop also carries the drafter's inputs from the earlier layers, which are half of them on average."""
        return super().hop_bytes + self.hidden_size * len(self.drafter.target_layer_ids)

    def expert_counts(self, layer: int) -> tuple[int, int]:
        return super().expert_counts(layer) if layer < self.num_hidden_layers else (0, 0)

    def attention(self, layer: int) -> Attention:
        return super().attention(layer) if layer < self.num_hidden_layers else dflash.attention(self.drafter)

    def caches(self, layer: int, settings: CacheSettings) -> Iterator[Cache]:
        if layer < self.num_hidden_layers:
            yield from super().caches(layer, settings)
        else:
            yield dflash.cache(self.drafter, settings, next(super().caches(0, settings)).block_tokens)

    def linears(self, layer: int) -> Iterator[Linear]:
        return super().linears(layer) if layer < self.num_hidden_layers else dflash.linears(self.drafter)

    def split_sizes(self) -> Iterator[tuple[str, int]]:
        yield from super().split_sizes()
        yield f"drafter's {self.drafter.num_attention_heads} heads are", self.drafter.num_attention_heads
