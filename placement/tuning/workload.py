"""Works out the shapes at which one rank of a stage runs the kernels that can be tuned."""

import hashlib
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

from pydantic import Field

from rigserve.placement.models.config import shape_from_config
from rigserve.placement.models.families.glm5_flash import Glm5Flash
from rigserve.placement.models.family import ModelFamily
from rigserve.placement.models.quantization import INT4, INT8, NVFP4, Quantization
from rigserve.placement.plan import WIDE_CHUNKS, Frozen, KvCache, Layout, Stage

ExpertFormat = Literal["nvfp4", "int4"]

_STREAMS = (1, 2, 3, 4, 6, 8)
_INDEX_DIM = 128
_COLUMN_TILE = 64
"""Marlin pads a weight whose outputs are no multiple of this, and our kernels do not."""


class _Projection(NamedTuple):
    weights: tuple[str, ...]
    """The weights that vLLM fuses into one product."""
    split: str | None
    """The side that tensor parallelism divides."""


_PROJECTIONS = {
    "latents": _Projection(("self_attn.q_a_proj", "self_attn.kv_a_proj_with_mqa"), None),
    "queries": _Projection(("self_attn.q_b_proj",), "outputs"),
    "output": _Projection(("self_attn.o_proj",), "inputs"),
    "shared up": _Projection(("mlp.shared_experts.gate_proj", "mlp.shared_experts.up_proj"), "outputs"),
    "shared down": _Projection(("mlp.shared_experts.down_proj",), "inputs"),
    "dense up": _Projection(("mlp.gate_proj", "mlp.up_proj"), "outputs"),
    "dense down": _Projection(("mlp.down_proj",), "inputs"),
}


class ExpertShape(Frozen):
    experts: int
    per_token: int
    hidden: int
    width: int
    """One rank's share of an expert's intermediate size."""
    format: ExpertFormat = "nvfp4"
    swiglu_limit: float | None = None


class AttentionShape(Frozen):
    kv_cache: KvCache
    heads: int
    """Under context parallelism, a rank attends for all of its group's heads."""
    index_heads: int
    """This is 0 if the index keys have only one format, so that there is nothing to choose."""
    top_k: int
    dcp: int
    token_counts: tuple[int, ...]
    """The numbers of tokens in the usual decode steps."""
    rotary: bool = True
    """Whether queries and keys have a rotary part."""


class KernelShapes(Frozen):
    projections: dict[str, tuple[int, int]] = Field(default_factory=dict)
    """The inputs and outputs of each INT8 projection, by name."""
    experts: ExpertShape | None = None
    """This is set only for experts that our kernel reads."""
    attention: AttentionShape | None = None
    """This is set only on a stage that runs our attention."""

    def __bool__(self) -> bool:
        return bool(self.projections or self.experts or self.attention)

    @property
    def key(self) -> str:
        return hashlib.sha256(self.model_dump_json().encode()).hexdigest()[:16]


def is_tunable(inputs: int, outputs: int) -> bool:
    """Say whether our kernels can read an INT8 projection. Marlin orders the scales of a single group differently."""
    return inputs > INT8.group and outputs > 0 and not (inputs % INT8.group or outputs % _COLUMN_TILE)


def _step_sizes(layout: Layout, others: tuple[int, ...] = ()) -> tuple[int, ...]:
    return tuple(sorted({*(streams * tokens for streams in _STREAMS for tokens in (1, 1 + layout.mtp)), *others}))


def _drafter_projections(family: ModelFamily, tp: int) -> dict[str, tuple[int, int]]:
    """Return the inputs and outputs of the projections that an int8 drafter quantises as it loads."""
    weights, hidden = {each.name: each for each in family.linears(family.num_hidden_layers)}, family.hidden_size
    queries = weights.get("self_attn.q_b_proj")
    return {
        **({"queries": (queries.columns, queries.rows // tp)} if queries else {}),
        "output": (weights["self_attn.o_proj"].columns // tp, hidden),
        "draft input": (2 * hidden, hidden),
        "draft head": (hidden, family.vocab_size // tp),
    }


def _tunable(projections: Mapping[str, tuple[int, int]]) -> dict[str, tuple[int, int]]:
    return {name: sizes for name, sizes in projections.items() if is_tunable(*sizes)}


def _flash_shapes(family: Glm5Flash, layout: Layout) -> KernelShapes:
    """Return the shapes of GLM-5.3-Flash, whose published builds quantise only the routed experts."""
    names = family.stored_names(family.num_hidden_layers - 1, "mlp.experts.0.down_proj")
    stored, width = Quantization(family.quantization()).format_of(*names), family.expert_width // layout.tp
    experts = ExpertShape(
        experts=family.experts,
        per_token=min(family.experts, family.num_experts_per_tok),
        hidden=family.hidden_size,
        width=width,
        format="int4" if stored == INT4 else "nvfp4",
        swiglu_limit=family.swiglu_limit,
    )
    readable = stored == NVFP4 or (stored == INT4 and width > INT4.group)
    attention = AttentionShape(
        kv_cache="bf16",
        heads=family.num_attention_heads // layout.tp,
        index_heads=0,
        top_k=family.index_topk + family.index_kpool,  # A query also reads the pool that is still open.
        dcp=1,
        token_counts=_step_sizes(layout),
        rotary=False,
    )
    whole_groups = not (experts.hidden % INT4.group or width % INT4.group)
    drafter = _drafter_projections(family, layout.tp) if layout.mtp and layout.draft_weights == "int8" else {}
    return KernelShapes(
        projections=_tunable(drafter), experts=experts if readable and whole_groups else None, attention=attention
    )


def kernel_shapes_of(config: Mapping[str, Any], layout: Layout, stage: Stage) -> KernelShapes:
    """Return the shapes to tune for a stage. A model without sparse attention has none.

    The drafter's shapes are included on every stage, so that stages have equal workloads and share one tuning. Raises
    UserError if the planner cannot read `config`.
    """
    shape, tp = shape_from_config(config), layout.tp
    family = shape.family
    if isinstance(family, Glm5Flash) and stage.kernels == "portable":
        return _flash_shapes(family, layout)
    if not shape.sparse:
        return KernelShapes()
    quantization = Quantization({} if shape.exl3 else config.get("quantization_config") or {})
    drafter = layout.draft_weights if layout.mtp and shape.mtp else None
    projections, has_nvfp4 = {}, drafter == "nvfp4"
    for layer in range(shape.layers):
        weights = {each.name: each for each in family.linears(layer)}
        formats = {name: quantization.format_of(f"model.layers.{layer}.{name}") for name in weights}
        has_nvfp4 |= formats.get("mlp.experts.0.down_proj") == NVFP4
        for name, (fused, split) in _PROJECTIONS.items():
            if formats.get(fused[0]) == INT8:
                inputs, outputs = weights[fused[0]].columns, sum(weights[each].rows for each in fused)
                projections[name] = (
                    inputs // (tp if split == "inputs" else 1),
                    outputs // (tp if split == "outputs" else 1),
                )
    if drafter == "int8":
        projections |= _drafter_projections(family, tp)

    per_token = min(family.experts, family.num_experts_per_tok)
    experts = ExpertShape(
        experts=family.experts, per_token=per_token, hidden=shape.hidden, width=family.expert_width // tp
    )
    attention = AttentionShape(
        kv_cache=stage.kv_cache,
        heads=family.num_attention_heads // tp * layout.dcp,
        index_heads=int(shape.blocks[0].attention.index_products) // _INDEX_DIM,
        top_k=shape.blocks[0].attention.top_k,
        dcp=layout.dcp,
        token_counts=_step_sizes(layout, WIDE_CHUNKS if layout.context_drafts else ()),
    )
    return KernelShapes(
        projections=_tunable(projections),
        experts=experts if has_nvfp4 and not (experts.hidden % INT8.group or experts.width % INT8.group) else None,
        attention=attention if stage.kernels == "portable" else None,
    )
