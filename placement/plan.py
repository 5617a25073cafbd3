"""Defines the Plan, which the planner makes and every other package reads.

Its Layout is stored in Serve configs, so a field may be added with a default but never renamed or removed. Its
Assignment is made anew whenever a replica claims cards, and is never stored in them.
"""

from typing import Annotated, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, PositiveInt, model_validator

from rigserve.common.yaml_file import check_keys

KvCache = Literal["bf16", "int8", "fp8", "nvfp4"]
DraftWeights = Literal["bf16", "int8", "nvfp4"]
Kernels = Literal["portable", "stock"]
AllReduce = Literal["nccl", "custom"]
Link = Annotated[str, Field(pattern=r"^(X|NV[1-9]\d?|PIX|PXB|PHB|NODE|SYS)$")]
"""A cell of `nvidia-smi topo -m`. `X`, a card's link to itself, stands for a stage of one card."""

PORTABLE_CACHES = ("int8", "nvfp4")
VLLM_CACHE_TYPES = {"bf16": "bfloat16", "int8": "fp8_ds_mla", "fp8": "fp8_ds_mla", "nvfp4": "nvfp4_ds_mla"}
"""vLLM has one cache type for an engine. Our int8 rows pass as its fp8 rows, whose size they share."""

WIDE_CHUNKS = (6, 10, 16)
"""A chunk of context drafts has as many tokens as an ordinary step, or one of these numbers."""

BLOCK_TOKENS = 64
"""The number of tokens in a page of the KV cache, unless the model's family needs another. All stages must agree, and
GLM-5's indexer takes no other size."""


class Frozen(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", protected_namespaces=(), coerce_numbers_to_str=True)


class FileSection(Frozen):
    """A part of a file that users type. An unknown key is refused with the name of the nearest known one."""

    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, data: object) -> object:
        return check_keys(data, cls)


class Stage(Frozen):
    """What one stage runs, and what it demands of its cards."""

    gpu: str
    """The card type, as the catalogue or the rig file names it."""
    layers: PositiveInt
    link: Link = "SYS"
    """The worst link that a replica may accept between this stage's cards."""
    kv_cache: KvCache = "bf16"
    """`bf16` means unquantised: the model's own type on a GPU, fp32 on the CPU engine."""
    kernels: Kernels = "stock"
    all_reduce: AllReduce = "nccl"
    host: str | None = None
    """This is set only if the user named the host. Otherwise any host with such cards will do."""

    @model_validator(mode="after")
    def _cache_has_a_reader(self) -> Self:
        if self.kv_cache == "int8" and self.kernels == "stock":  # vLLM has an nvfp4 cache of its own for some models.
            raise ValueError("only the portable kernels read the int8 cache")
        return self


_Size = Annotated[int, Field(ge=1, le=2**20)]
_Count = Annotated[int, Field(ge=0, le=2**20)]


class Drafter(Frozen):
    """A separate DFlash drafter. Its sizes are named as in its config.json, so that a layout can be planned alone."""

    path: str
    """This folder holds the drafter on the last stage's host, and at least its config.json on the others."""
    num_hidden_layers: int = Field(ge=1, le=64)
    hidden_size: _Size
    intermediate_size: _Size
    vocab_size: _Size
    num_attention_heads: _Size
    num_key_value_heads: _Size
    head_dim: _Size = 128
    sliding_window: _Count = 0
    target_layer_ids: tuple[_Count, ...] = Field(min_length=1, max_length=64)
    """It reads the hidden states after these layers of the target model."""
    conv_kernel_size: _Count = 0
    conv_group_size: _Size = 1
    selector_rank: _Count = 0


class Layout(Frozen):
    """A pipeline described by card types and layers. It names no particular card, so it suits every replica."""

    version: int = Field(1, ge=1, le=1)
    family: str | None = None
    """The name of the model's family, which adds flags of its own. The first release's layouts name none."""
    tp: PositiveInt
    dcp: PositiveInt = 1
    """The number of a stage's ranks over which each request's KV cache is split."""
    stages: tuple[Stage, ...] = Field(min_length=1)
    context: PositiveInt
    max_seqs: PositiveInt = 8
    max_batched_tokens: PositiveInt = 2048
    mtp: NonNegativeInt = 0
    """The number of draft tokens in a step. The MTP layer, which proposes them, is on the last stage."""
    drafter: Drafter | None = None
    """If this is set, it proposes the draft tokens in place of the MTP layer."""
    draft_weights: DraftWeights = "bf16"
    """At load, the drafter's unquantised experts and large projections, and its copy of the head, get this format."""
    pipespec: bool = False
    context_drafts: bool = False
    """If true, PipeSpec also drafts text that a request copies from its context, up to a chunk on every stage."""
    host_cache_tokens: NonNegativeInt = 0
    """How many tokens of prefixes the hosts' memory keeps after the cards have evicted them."""
    disk_cache_bytes: NonNegativeInt = 0
    """How much of each host's disk a replica may fill with prefixes, which outlast its engine."""

    @property
    def offloads_kv(self) -> bool:
        return bool(self.host_cache_tokens or self.disk_cache_bytes)

    @property
    def weight_settings(self) -> str:
        """Return, as text, the settings that decide which weights each rank holds and how it lays them out."""
        fields = {"family", "tp", "dcp", "stages", "drafter", "draft_weights"}
        return f"{self.model_dump_json(include=fields)} {'with' if self.mtp else 'without'} drafts"

    @model_validator(mode="after")
    def _drafts_agree(self) -> Self:
        if self.pipespec and not self.mtp:
            raise ValueError("pipespec needs drafts; set mtp to 1 or more, or pipespec to false")
        if self.drafter and (not self.mtp or self.pipespec or self.draft_weights != "bf16"):
            raise ValueError("a drafter needs mtp of 1 or more, pipespec false and draft_weights bf16")
        if self.context_drafts and not self.pipespec:
            raise ValueError("context_drafts needs pipespec; set pipespec to true, or context_drafts to false")
        return self

    @model_validator(mode="after")
    def _rows_agree(self) -> Self:
        if len({VLLM_CACHE_TYPES[stage.kv_cache] for stage in self.stages}) > 1:
            raise ValueError("stages may mix the int8 and fp8 caches, but not either with bf16 or nvfp4")
        return self

    @model_validator(mode="after")
    def _context_can_be_shared(self) -> Self:
        if self.tp % self.dcp:
            raise ValueError(f"dcp {self.dcp} does not divide tp {self.tp}")
        if self.dcp > 1 and any(stage.kernels == "stock" for stage in self.stages):
            raise ValueError("dcp above 1 needs the portable kernels on every stage")
        return self

    @property
    def page_tokens(self) -> int:
        """Return the number of tokens in one page, counted over all the DCP ranks that share it."""
        return BLOCK_TOKENS * self.dcp

    @property
    def ranks(self) -> int:
        return self.tp * len(self.stages)

    @property
    def split(self) -> tuple[int, ...]:
        """Return the number of layers in each stage."""
        return tuple(stage.layers for stage in self.stages)


class StagePlacement(Frozen):
    """The host and cards on which one stage runs. The cards are in tensor-parallel order."""

    host: str
    gpus: tuple[NonNegativeInt, ...] = Field(min_length=1)
    """Indices in the host's topology, which is in PCI bus order."""
    uuids: tuple[str, ...] = ()
    """This is empty if the host was described by hand instead of probed."""
    link: Link
    """The worst link between these cards."""


class Assignment(Frozen):
    """The cards that one replica uses, stage by stage."""

    model_config = ConfigDict(validate_by_name=True, serialize_by_alias=True)

    placements: tuple[StagePlacement, ...] = Field(alias="seats")
    """Validation runs and JSON output hold these under the key `seats`."""

    @model_validator(mode="after")
    def _no_card_twice(self) -> Self:
        cards = [(placement.host, gpu) for placement in self.placements for gpu in placement.gpus]
        if len(set(cards)) < len(cards):
            raise ValueError(f"a card is given to two ranks: {cards}")
        return self

    @property
    def hosts(self) -> tuple[str, ...]:
        """Return each host once, in pipeline order."""
        return tuple(dict.fromkeys(placement.host for placement in self.placements))


class Plan(Frozen):
    """A Layout together with the cards that run it."""

    layout: Layout
    assignment: Assignment

    @model_validator(mode="after")
    def _halves_agree(self) -> Self:
        sizes = [len(placement.gpus) for placement in self.assignment.placements]
        if sizes != [self.layout.tp] * len(self.layout.stages):
            raise ValueError(
                f"{len(self.layout.stages)} stages of {self.layout.tp} cards cannot sit on groups of {sizes}"
            )
        return self

    def stage_of(self, rank: int) -> Stage:
        return self.layout.stages[rank // self.layout.tp]

    def placement_of(self, rank: int) -> StagePlacement:
        return self.assignment.placements[rank // self.layout.tp]

    def gpu_of(self, rank: int) -> int:
        """Return the index of the rank's card on its host."""
        return self.placement_of(rank).gpus[rank % self.layout.tp]
