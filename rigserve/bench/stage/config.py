"""Describe one rank's share of a stage as a model of its own, and predict its memory and the bytes that it reads."""

from typing import Any

from rigserve.checkpoint.sample import flash
from rigserve.checkpoint.sample.int4 import int4_config
from rigserve.checkpoint.sample.model import sample_config
from rigserve.placement.cost.memory import EngineSettings, MemoryModel, StageMemory
from rigserve.placement.cost.stage_config import stage_config_for
from rigserve.placement.hardware.groups import group_of
from rigserve.placement.hardware.rig import Host
from rigserve.placement.models.config import shape_from_config
from rigserve.placement.models.families.glm5 import GLM_5
from rigserve.placement.models.presets import PRESETS
from rigserve.placement.options import PlanOptions
from rigserve.placement.plan import Layout


def _group(packing: str, targets: list[str], **weights: object) -> dict[str, Any]:
    return {"format": packing, "targets": targets, "weights": weights | {"symmetric": True, "dynamic": False}}


def stage_config(layers: int) -> dict[str, Any]:
    """Return `config.json` for half of a TP2 last stage of GLM-5, with its embedding, output head and MTP layer."""
    halved = {key: GLM_5[key] // 2 for key in ("num_attention_heads", "moe_intermediate_size", "vocab_size")}
    nvfp4 = {"type": "float", "num_bits": 4, "strategy": "tensor_group", "group_size": 16}
    int8 = {"type": "int", "num_bits": 8, "strategy": "group", "group_size": 128}
    experts = _group("nvfp4-pack-quantized", [r"re:.*mlp\.experts\..*"], **nvfp4)
    others = _group("pack-quantized", [r"re:.*self_attn\.\w+_proj\w*$", r"re:.*shared_experts\..*"], **int8)
    stage = {
        "num_hidden_layers": layers,
        "num_key_value_heads": halved["num_attention_heads"],
        "first_k_dense_replace": 0,
        "mlp_layer_types": ["sparse"] * layers,
        "indexer_types": ["shared" if layer % GLM_5["index_topk_freq"] else "full" for layer in range(layers)],
        "index_skip_topk_offset": 1,
        "moe_router_dtype": "float32",
        "quantization_config": {
            "quant_method": "compressed-tensors",
            "format": "mixed-precision",
            "quantization_status": "compressed",
            "config_groups": {"group_0": experts, "group_1": others},
            "ignore": ["lm_head", r"re:.*mlp\.gate$", "re:.*indexer.*", rf"re:.*layers\.{layers}\..*"],
        },
    }
    return sample_config(layers, real_attention=True) | GLM_5 | halved | stage


def flash_stage_config(layers: int) -> dict[str, Any]:
    """Return `config.json` for a whole last stage of GLM-5.3-Flash, whose routed experts are INT4."""
    sample, real = flash.sample_config(layers, real_attention=True), PRESETS["glm-5.3-flash"]
    stage = {
        "num_hidden_layers": layers,
        "layer_types": real["layer_types"][:layers],
        "first_k_dense_replace": 0,
        "mlp_layer_types": ["sparse"] * layers,
    }
    text = sample["text_config"] | {key: value for key, value in real.items() if key != "quantization_config"} | stage
    return sample | {"text_config": text, "quantization_config": int4_config(layers)}


def planned_memory(config: dict[str, Any], layout: Layout) -> StageMemory:
    """Return the planner's memory figures for the model as one stage on one card. It needs the same on any card."""
    shape, host = shape_from_config(config).on_kernels("portable"), Host(name="local", gpu="h200", count=1)
    options = PlanOptions(kv_cache=layout.stages[0].kv_cache, kernels="portable")
    stage = stage_config_for(group_of(host, (0,)), shape, options, eight_bit=shape.sparse)
    return MemoryModel(shape, stage, EngineSettings.of(layout)).stage(0, shape.layers, layout.context)


def bytes_read(config: dict[str, Any], layout: Layout, streams: int, queries: int, drafts: int) -> float:
    """Return the bytes of weights and of recurrent states that one step must read, and write once.

    Tokens are assumed to choose their experts independently. The drafter makes `drafts` passes: the first over all
    of a stream's `queries` tokens, and the others over one.
    """
    shape = shape_from_config(config)
    drafter = shape.drafter(layout.draft_weights)
    assert drafter is not None
    passes = [*((layer, queries) for layer in (*shape.blocks, drafter)), *[(drafter, 1)] * (drafts - 1)]
    missed = 1 - drafter.expert_share
    layers = sum(layer.nbytes.total - layer.nbytes.experts * missed ** (streams * each) for layer, each in passes)
    states = 2 * streams * sum(layer.attention.state_bytes for layer in shape.blocks)
    heads = shape.head_bytes + drafts * (shape.draft_head_bytes(layout.draft_weights) or shape.head_bytes)
    return layers + states + heads
