"""Defines ModelFamily, through which the planner, the shard lists, the loader and the checkpoint tools know a model.

A family is a pydantic model of the keys that it reads from `config.json`, and its methods work out the rest. Layers are
numbered from 0, and the drafter's layers follow the model's own. CONTRIBUTING.md says how to add a family.
"""

import json
from abc import abstractmethod
from collections.abc import Iterator, Mapping
from typing import Annotated, Any, ClassVar, Literal

from pydantic import AliasChoices, BaseModel, ConfigDict, Field

from rigserve.placement.models.layers import Attention, Cache, CacheSettings, Linear, gated_mlp, round_up
from rigserve.placement.plan import Drafter, Kernels, KvCache, Layout

MAX_LAYERS = 256

Size = Annotated[int, Field(ge=1, le=2**27)]
Count = Annotated[int, Field(ge=0, le=2**20)]
Flags = dict[str, object]
"""vLLM's flags without their dashes. A flag that takes no value maps to None."""


def parser_flags(reasoning: str | None, tools: str) -> Flags:
    """Return the flags that make vLLM parse a model's reasoning and tool calls."""
    flags: Flags = {"reasoning-parser": reasoning} if reasoning else {}
    return flags | {"tool-call-parser": tools, "enable-auto-tool-choice": None}


def draft_flags(layout: Layout, method: str = "mtp", **more: object) -> Flags:
    drafts = {"method": method, "num_speculative_tokens": layout.mtp, **more}
    return {"speculative-config": json.dumps(drafts)} if layout.mtp else {}


def default_flags(model_type: str, layout: Layout) -> Flags:
    """Return the flags of a model whose family adds none, or whose layout names no family."""
    if not model_type.startswith("glm"):
        return draft_flags(layout)
    # GLM-5.3 checkpoints ask for a repetition penalty of 1.1, under which long answers degenerate.
    sampling = {"override-generation-config": json.dumps({"repetition_penalty": 1.0})}
    return parser_flags("glm45", "glm47") | sampling | draft_flags(layout, draft_sample_method="probabilistic")


class ModelFamily(BaseModel):
    model_config = ConfigDict(frozen=True, protected_namespaces=())

    NAME: ClassVar[str]
    """Serve configs store this name, so it must never change."""
    TITLE: ClassVar[str]
    """Messages call the family by this."""
    MODEL_TYPES: ClassVar[Mapping[str, Mapping[str, Any]]]
    """This maps each `model_type` to the values that transformers gives the keys that a config leaves out."""
    HARMLESS_KEYS: ClassVar[frozenset[str]] = frozenset()
    """These keys look as if they changed the model's shape, and do not."""
    PRESETS: ClassVar[Mapping[str, dict[str, Any]]] = {}
    """These configs can be planned by name."""
    SOURCES: ClassVar[Mapping[str, str]] = {}
    """`rigserve init` fetches a preset from this Hugging Face id, unless it is told another."""
    PAGED_ONLY: ClassVar[bool] = False
    """Whether every cache is a `context` cache."""
    KERNELS: ClassVar[Kernels] = "stock"
    """A family that is not `portable` runs on these kernels."""
    USES_MARLIN: ClassVar[bool] = True
    """Whether the launch chooses Marlin for quantised weights. If not, vLLM's code for the model chooses."""
    COUNTS_HOST_TABLES: ClassVar[bool] = True
    """Whether the maker's count of parameters includes the tables that stay in host memory."""

    model_type: str
    num_hidden_layers: int = Field(ge=1, le=MAX_LAYERS)
    hidden_size: Size
    num_attention_heads: Size
    vocab_size: Size
    max_position_embeddings: Size
    num_key_value_heads: Count = 0
    head_dim: Count = 0
    tie_word_embeddings: bool = False
    intermediate_size: Count = 0
    experts: Count = Field(0, validation_alias=AliasChoices("n_routed_experts", "num_local_experts", "num_experts"))
    num_experts_per_tok: Size = 1
    moe_intermediate_size: Count = 0
    n_shared_experts: Count = 0
    shared_expert_intermediate_size: Count = 0
    mlp_layer_types: tuple[Literal["dense", "sparse"], ...] = ()
    first_k_dense_replace: Count = 0
    moe_layer_freq: Size = 1
    decoder_sparse_step: Size = 1
    mlp_only_layers: tuple[int, ...] = ()
    num_nextn_predict_layers: int = Field(0, ge=0, le=MAX_LAYERS)
    quantization_config: dict[str, Any] = {}

    # The layers.

    @abstractmethod
    def attention(self, layer: int) -> Attention: ...

    @abstractmethod
    def caches(self, layer: int, settings: CacheSettings) -> Iterator[Cache]: ...

    @property
    def kv_heads(self) -> int:
        return self.num_key_value_heads or self.num_attention_heads

    @property
    def head_width(self) -> int:
        return self.head_dim or max(1, self.hidden_size // self.num_attention_heads)

    @property
    def expert_width(self) -> int:
        return self.moe_intermediate_size or self.intermediate_size

    def expert_counts(self, layer: int) -> tuple[int, int]:
        """Return how many routed experts the layer has, and how many a token chooses. A dense layer has none."""
        if layer < min(len(self.mlp_layer_types), self.num_hidden_layers):
            sparse = self.mlp_layer_types[layer] == "sparse"
        else:
            sparse = layer >= self.first_k_dense_replace and layer not in self.mlp_only_layers
            sparse &= layer % self.moe_layer_freq == 0 == (layer + 1) % self.decoder_sparse_step
        return (self.experts, min(self.experts, self.num_experts_per_tok)) if sparse else (0, 0)

    @property
    def drafter_layers(self) -> int:
        return self.num_nextn_predict_layers

    @property
    def separate_drafter(self) -> Drafter | None:
        return None

    @property
    def block_drafts(self) -> int:
        """Return the draft tokens that the drafter makes in one pass, or 0 if it takes a pass for each, as MTP does."""
        return 0

    @property
    def residual_streams(self) -> int:
        return 1

    @property
    def hop_bytes(self) -> int:
        """Return what a token takes on a hop: a layer's output and the residual, or else all residual streams."""
        return 2 * self.hidden_size * max(2, self.residual_streams)

    @property
    def vocabulary_on_every_stage(self) -> bool:
        """Whether vLLM builds the embedding and the head on every stage, though only the first and last use them."""
        return False

    def activation_bytes(self, tp: int) -> int:
        """Return the scratch memory that a token of a step takes, beyond what it takes in GLM-5."""
        return 0

    def buffer_bytes(self) -> int:
        """Return the size of any large table that every rank computes for itself."""
        return 0

    def gathered_bytes(self) -> float:
        """Return the bytes of index keys that vLLM's own indexer gathers for each token of context."""
        return 0

    # The tensors.

    @abstractmethod
    def linears(self, layer: int) -> Iterator[Linear]: ...

    def vectors(self, layer: int) -> dict[str, int]:
        """Return the length of each norm and bias. Only a family that the checkpoint tools take must list them all."""
        return dict.fromkeys(("input_layernorm.weight", "post_attention_layernorm.weight"), self.hidden_size)

    def plain_tensors(self, layer: int) -> dict[str, tuple[int, ...]]:
        """Return the shape of each tensor that is never quantised and is not named as a matrix's `.weight`."""
        return {name: (length,) for name, length in self.vectors(layer).items()}

    def mlp(self, layer: int) -> Iterator[Linear]:
        hidden, (experts, _) = self.hidden_size, self.expert_counts(layer)
        if not experts:
            yield from gated_mlp("mlp", hidden, self.intermediate_size)
            return
        yield Linear("mlp.gate", experts, hidden, "replicated", quantised=False)
        yield from gated_mlp("mlp.experts.0", hidden, self.expert_width, "experts")
        if self.shared_expert_intermediate_size:
            yield from gated_mlp("mlp.shared_expert", hidden, self.shared_expert_intermediate_size)
        else:
            yield from gated_mlp("mlp.shared_experts", hidden, self.n_shared_experts * self.expert_width)

    def standard_name(self, tensor: str) -> str:
        """Return a name from the checkpoint as `model.layers.N...`, `model.embed_tokens...` or `lm_head...`.

        A name that belongs to none of these may come back in any other form.
        """
        return tensor.replace("model.language_model.", "model.", 1).removeprefix("language_model.")

    def stored_names(self, layer: int, name: str) -> tuple[str, ...]:
        """Return the names by which a quantisation block may know a layer's matrix. The first is the standard one."""
        return f"model.layers.{layer}.{name}", f"model.language_model.layers.{layer}.{name}"

    def quantization(self) -> Mapping[str, Any]:
        """Return the quantisation block, in a form that `Quantization` reads."""
        return self.quantization_config

    # Where it runs.

    @property
    def portable(self) -> bool:
        """Whether our own attention kernels run it."""
        return False

    @property
    def restores_caches(self) -> bool:
        """Whether we can save and restore all of its caches, as PipeSpec and the host cache need."""
        return self.PAGED_ONLY

    def snapshot_bytes(self, layer: int, settings: CacheSettings) -> int:
        """Return how much of a layer's caches a stage saves before a speculative chunk, so that it can undo that."""
        return 0

    def on_portable_kernels(self) -> "ModelFamily | None":
        """Return this family as our kernels run it, if they do so only when `--kernels portable` asks."""
        return None

    def with_drafter(self, drafter: Drafter) -> "ModelFamily | None":
        """Return this family with a separate drafter's layers in place of its own drafter's, if it can take one."""
        return None

    def cache_formats(self, sm: int) -> tuple[KvCache, ...]:
        """Return the KV cache formats that vLLM's own kernels read on such a card, the default first."""
        return ("bf16",)

    def card_problem(self, sm: int) -> str | None:
        """Return why vLLM's own kernels cannot run it on such a card, or None. The CPU engine's `sm` is 0."""
        return None

    def needs_nvcc(self, sm: int) -> bool:
        """Return whether vLLM's own kernels for it compile with nvcc on such a card."""
        return False

    def pipeline_problem(self) -> str | None:
        """Return why vLLM cannot run it as several stages, or None."""
        return None

    def stage_problem(self, start: int, end: int) -> str | None:
        """Return why no stage may hold just the layers `[start, end)`, or None."""
        return None

    def split_sizes(self) -> Iterator[tuple[str, int]]:
        """Yield each size that tensor parallelism must divide, with words for it."""
        yield f"{self.num_attention_heads} attention heads are", self.num_attention_heads
        layers = range(self.num_hidden_layers)
        for width in sorted(
            {self.expert_width if self.expert_counts(n)[0] else self.intermediate_size for n in layers}
        ):
            yield f"MLP width of {width} is", width
        yield f"padded vocabulary of {round_up(self.vocab_size, 64)} is", round_up(self.vocab_size, 64)

    def vllm_flags(self, layout: Layout) -> Flags:
        """Return the flags that the model adds to those of the plan, or that replace them."""
        return default_flags(self.model_type, layout)
