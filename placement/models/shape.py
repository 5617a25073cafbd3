"""The sizes of a model, as far as planning needs them."""

from dataclasses import astuple, dataclass, field, replace
from functools import cached_property

from rigserve.placement.models.exl3 import Exl3
from rigserve.placement.models.family import ModelFamily
from rigserve.placement.models.layers import Attention, CacheSettings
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
    host: int = 0
    """Tables that stay in the host's memory. They are not part of the total."""

    @property
    def total(self) -> int:
        return self.split + self.replicated + self.kv_heads + self.experts


@dataclass(frozen=True)
class Layer:
    nbytes: LayerWeights
    params: LayerWeights
    attention: Attention
    expert_share: float = 0
    """The share of its routed experts that one token chooses, or 0 for a dense layer."""
    unpacked_bytes: int = 0
    """The size of the BF16 copy that vLLM keeps of a quantised `kv_b_proj`. It is split over the ranks."""
    trellises: bool = False
    """Whether its routed experts are EXL3."""
    draft_params: LayerWeights = LayerWeights()
    """The parameters of an MTP layer that can be quantised at load."""

    @property
    def indexer(self) -> bool:
        return self.attention.index_products > 0


@dataclass(frozen=True)
class ModelShape:
    family: ModelFamily = field(hash=False)
    blocks: tuple[Layer, ...]
    mtp: Layer | None
    """One of the drafter's layers, which are all alike."""
    mtp_layers: int
    embedding_bytes: int
    head_bytes: int
    exl3: Exl3 | None = None
    multimodal: bool = False
    """Whether the checkpoint has a vision tower, which no size here includes."""

    @property
    def layers(self) -> int:
        return len(self.blocks)

    @property
    def hidden(self) -> int:
        return self.family.hidden_size

    @property
    def max_context(self) -> int:
        return self.family.max_position_embeddings

    @property
    def sparse(self) -> bool:
        """Whether it has DeepSeek sparse attention (DSA), which our own kernels run."""
        return self.family.portable

    @property
    def on_our_kernels(self) -> bool:
        """Whether our plugin runs the model, and can therefore also quantise its drafter."""
        return self.sparse or self.family.KERNELS == "portable"

    @property
    def parameters(self) -> int:
        """Return the size of the language model as its maker counts it, without a drafter or a vision tower."""
        family = self.family
        layers = sum(layer.params.total + family.COUNTS_HOST_TABLES * layer.params.host for layer in self.blocks)
        return layers + family.vocab_size * self.hidden * (2 - family.tie_word_embeddings)

    @property
    def checkpoint_bytes(self) -> int:
        layers = sum(layer.nbytes.total for layer in self.blocks)
        mtp = self.mtp_layers * self.mtp.nbytes.total if self.mtp else 0
        return layers + mtp + self.embedding_bytes + (0 if self.family.tie_word_embeddings else self.head_bytes)

    def kv_bytes_per_token(self, kv_cache: KvCache) -> float:
        """Return what a token adds to the caches of all the layers at TP1, without a drafter or padding."""
        settings = CacheSettings(kv_cache)
        return sum(cache.token_bytes for layer in range(self.layers) for cache in self.family.caches(layer, settings))

    @cached_property
    def forbidden_ends(self) -> list[frozenset[int]]:
        """Return, for each first layer, the ends that vLLM does not allow a stage that starts there."""
        problem, layers = self.family.stage_problem, self.layers
        return [frozenset(n for n in range(start + 1, layers + 1) if problem(start, n)) for start in range(layers)]

    @cached_property
    def most_stages(self) -> int:
        """Return the largest number of stages into which vLLM lets the layers be split."""
        most = {self.layers: 0}
        for start in reversed(range(self.layers)):
            if counts := [count for end, count in most.items() if end not in self.forbidden_ends[start]]:
                most[start] = 1 + max(counts)
        return most[0]

    @property
    def draft_counts(self) -> tuple[int, ...]:
        """Return the numbers of draft tokens that the search tries."""
        if not self.mtp:
            return (0,)
        if self.family.separate_drafter:
            return (self.family.block_drafts,)
        return (0, self.family.block_drafts) if self.family.block_drafts else (0, 1, 2, 3)

    def on_kernels(self, kernels: str | None) -> "ModelShape":
        """Return the shape as these kernels hold the model. It differs for a family whose caches ours lay out anew."""
        family = self.family.on_portable_kernels() if kernels != "stock" else None
        return replace(self, family=family) if family else self

    def needs_relay(self, layer: int) -> bool:
        """Return whether a stage that starts on this layer needs the top-k selection of the stage before it."""
        return self.sparse and not self.blocks[layer].indexer

    def per_rank(self, weights: LayerWeights, tp: int) -> float:
        """Return one rank's share of all the weights but the routed experts."""
        return weights.replicated + weights.split / tp + weights.kv_heads / min(tp, self.family.kv_heads)

    def drafter(self, form: DraftWeights) -> Layer | None:
        """Return the MTP layer with the sizes that it has once it is loaded in this format."""
        if self.mtp is None or form == "bf16":
            return self.mtp
        sizes = zip(astuple(self.mtp.nbytes), astuple(self.mtp.draft_params), strict=True)
        held = (stored - 2 * params + DRAFT_FORMATS[form].nbytes(1, params) for stored, params in sizes)
        return replace(self.mtp, nbytes=LayerWeights(*held))

    def draft_head_bytes(self, form: DraftWeights) -> int:
        """Return the size of the drafter's own copy of the head, or 0 if it uses the target model's."""
        if form == "bf16" or self.head_bytes < self.embedding_bytes:
            return 0
        return DRAFT_FORMATS[form].nbytes(self.family.vocab_size, self.hidden)

    def draft_problem(self, tp: int) -> str | None:
        """Return why the drafter cannot be quantised at load, or None if it can."""
        if not (self.on_our_kernels and self.mtp) or self.family.separate_drafter:
            return "only the MTP layer of GLM-5, DeepSeek-V3.2 or GLM-5.3-Flash on our kernels is quantised at load"
        if self.hidden % INT8.group or self.family.expert_width % (INT8.group * tp):
            width = self.family.expert_width // tp
            return f"at TP{tp} an expert is {self.hidden} x {width}, not a multiple of {INT8.group}"
        for name, _, columns, *_ in self.family.linears(self.layers):
            inputs = columns // tp if name.endswith("o_proj") else columns
            if name.endswith(("q_b_proj", "o_proj")) and inputs % INT8.group:
                return f"at TP{tp} {name} has {inputs} inputs, not a multiple of {INT8.group}"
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
        sizes = [*self.family.split_sizes()]
        if tp % (kv_heads := self.family.kv_heads):  # With fewer KV heads than ranks, each is copied.
            sizes.insert(1, (f"{kv_heads} key-value heads are", kv_heads))
        return next((f"the model's {what} not divisible by {tp}" for what, size in sizes if size % tp), None)
