"""The sizes of a model, as far as planning needs them."""

from dataclasses import astuple, dataclass, replace

from rigserve.placement.models.exl3 import Exl3
from rigserve.placement.models.quantization import DRAFT_FORMATS, INT8
from rigserve.placement.plan import DraftWeights, KvCache


@dataclass(frozen=True)
class LayerWeights:
    """One layer's weights, by how tensor parallelism shares them. Counted in bytes or in parameters."""

    split: int = 0
    replicated: int = 0
    kv_heads: int = 0
    """The key and value projections, which are split no further than one head for each rank."""
    experts: int = 0
    """All the routed experts. Each of them is split over the ranks."""

    @property
    def total(self) -> int:
        return self.split + self.replicated + self.kv_heads + self.experts


@dataclass(frozen=True)
class Layer:
    nbytes: LayerWeights
    params: LayerWeights
    indexer: bool = False
    unpacked_bytes: int = 0
    """The size of the BF16 copy that vLLM keeps of a quantised `kv_b_proj`. It is split over the ranks."""
    trellises: bool = False
    """Whether its routed experts are EXL3."""
    draft_params: LayerWeights = LayerWeights()
    """The parameters of an MTP layer that can be quantised at load."""


@dataclass(frozen=True)
class ModelShape:
    model_type: str
    blocks: tuple[Layer, ...]
    mtp: Layer | None
    mtp_layers: int
    max_context: int
    hidden: int
    heads: int
    kv_heads: int
    head_dim: int
    vocab: int
    mlp_widths: tuple[int, ...]
    embedding_bytes: int
    head_bytes: int
    tied_head: bool
    latent_dim: int = 0
    """The width of the compressed KV in multi-head latent attention, or 0 for other attention."""
    rope_dim: int = 0
    experts: int = 0
    active_experts: int = 0
    index_topk: int = 0
    index_heads: int = 0
    index_dim: int = 0
    expert_width: int = 0
    exl3: Exl3 | None = None

    @property
    def layers(self) -> int:
        return len(self.blocks)

    @property
    def sparse(self) -> bool:
        """Whether attention reads only the keys that a DSA indexer selects."""
        return self.index_topk > 0

    @property
    def checkpoint_bytes(self) -> int:
        layers = sum(layer.nbytes.total for layer in self.blocks)
        mtp = self.mtp_layers * self.mtp.nbytes.total if self.mtp else 0
        return layers + mtp + self.embedding_bytes + (0 if self.tied_head else self.head_bytes)

    @property
    def index_key_bytes(self) -> int:
        """Return the size of one indexer key: FP8 values and an fp32 scale for each 128, in any KV cache format."""
        return self.index_dim + 4 * -(-self.index_dim // 128)

    def needs_relay(self, layer: int) -> bool:
        """Return whether a stage that starts on this layer needs the top-k selection of the stage before it."""
        return self.sparse and not self.blocks[layer].indexer

    def per_rank(self, weights: LayerWeights, tp: int) -> float:
        """Return one rank's share of all the weights but the routed experts."""
        return weights.replicated + weights.split / tp + weights.kv_heads / min(tp, self.kv_heads)

    def row_bytes(self, cache: KvCache, tp: int) -> int:
        """Return what a token adds to one layer's KV cache on one rank. TP does not split a latent."""
        if not self.latent_dim:
            return 2 * 2 * self.head_dim * max(1, self.kv_heads // tp)
        if cache == "bf16":
            return 2 * (self.latent_dim + self.rope_dim)
        if cache == "nvfp4":
            return self.latent_dim // 2 + self.latent_dim // 16 + self.rope_dim
        return self.latent_dim + 4 * -(-self.latent_dim // 128) + 2 * self.rope_dim

    def drafter(self, form: DraftWeights) -> Layer | None:
        """Return the MTP layer with the sizes that it has once it is loaded in this format."""
        if self.mtp is None:
            return None
        sizes = zip(astuple(self.mtp.nbytes), astuple(self.mtp.draft_params), strict=True)
        held = (stored - 2 * params + DRAFT_FORMATS[form].nbytes(1, params) for stored, params in sizes)
        return replace(self.mtp, nbytes=LayerWeights(*held))

    def draft_head_bytes(self, form: DraftWeights) -> int:
        """Return the size of the drafter's own copy of the head, or 0 if it uses the target model's."""
        if form == "bf16" or self.head_bytes < self.embedding_bytes:
            return 0
        return DRAFT_FORMATS[form].nbytes(self.vocab, self.hidden)

    def draft_problem(self, tp: int) -> str | None:
        """Return why the drafter cannot be quantised at load, or None if it can."""
        if not (self.sparse and self.mtp):
            return "only a sparse (DSA) model's MTP layer is quantised at load"
        if self.hidden % INT8.group or self.expert_width % (INT8.group * tp):
            return f"at TP{tp} an expert is {self.hidden} x {self.expert_width // tp}, not a multiple of {INT8.group}"
        return None

    def default_draft_weights(self, tp: int) -> DraftWeights:
        """Return int8 if the drafter's experts can be quantised at load, and otherwise bf16.

        If they are quantised already, int8 would only add a copy of the head.
        """
        return "int8" if self.mtp and self.mtp.draft_params.experts and not self.draft_problem(tp) else "bf16"

    def tp_problem(self, tp: int) -> str | None:
        """Return why vLLM cannot split this model `tp` ways, or None if it can."""
        if self.exl3 and (problem := self.exl3.tp_problem(tp)):
            return problem
        if self.heads % tp:
            return f"the model's {self.heads} attention heads are not divisible by {tp}"
        if self.kv_heads % tp and tp % self.kv_heads:
            return f"the model's {self.kv_heads} key-value heads are not divisible by {tp}"
        for width in self.mlp_widths:
            if width % tp:
                return f"the model's MLP width of {width} is not divisible by {tp}"
        if (padded := -(-self.vocab // 64) * 64) % tp:
            return f"the model's padded vocabulary of {padded} is not divisible by {tp}"
        return None
