"""One TP2 rank's share of GLM-5's last stage, as a model of its own with random weights in the hybrid format."""

from typing import Any

import torch
from vllm.model_executor.model_loader import register_model_loader
from vllm.model_executor.model_loader.dummy_loader import DummyModelLoader

from placement.groups import group_of
from placement.memory import Engine, MemoryModel, StageMemory
from placement.model_config import shape_from_config
from placement.options import PlanOptions
from placement.plan import Layout
from placement.presets import GLM_5
from placement.rig import Host
from placement.station import station_for
from rigserve.bench.stage import LAYERS
from rigserve.checkpoint.sample import sample_config

LOAD_FORMAT = "rigserve_random"


def _group(packing: str, targets: list[str], **weights: object) -> dict[str, Any]:
    return {"format": packing, "targets": targets, "weights": weights | {"symmetric": True, "dynamic": False}}


def stage_config() -> dict[str, Any]:
    halved = {key: GLM_5[key] // 2 for key in ("num_attention_heads", "moe_intermediate_size", "vocab_size")}
    experts = _group(
        "nvfp4-pack-quantized",
        [r"re:.*mlp\.experts\..*"],
        type="float",
        num_bits=4,
        strategy="tensor_group",
        group_size=16,
    )
    others = _group(
        "pack-quantized",
        [r"re:.*self_attn\.\w+_proj\w*$", r"re:.*shared_experts\..*"],
        type="int",
        num_bits=8,
        strategy="group",
        group_size=128,
    )
    stage = {
        "num_hidden_layers": LAYERS,
        "num_key_value_heads": halved["num_attention_heads"],
        "first_k_dense_replace": 0,
        "mlp_layer_types": ["sparse"] * LAYERS,
        "indexer_types": ["shared" if layer % GLM_5["index_topk_freq"] else "full" for layer in range(LAYERS)],
        "index_skip_topk_offset": 1,
        "moe_router_dtype": "float32",
        "quantization_config": {
            "quant_method": "compressed-tensors",
            "format": "mixed-precision",
            "quantization_status": "compressed",
            "config_groups": {"group_0": experts, "group_1": others},
            "ignore": ["lm_head", r"re:.*mlp\.gate$", "re:.*indexer.*", rf"re:.*layers\.{LAYERS}\..*"],
        },
    }
    return sample_config(LAYERS, real_attention=True) | GLM_5 | halved | stage


def planned_memory(layout: Layout) -> StageMemory:
    """What the planner says that the stage needs. That does not depend on the card."""
    shape, host = shape_from_config(stage_config()), Host(name="local", gpu="h200", topology={"links": [["X"]]})
    station = station_for(group_of(host, (0,)), shape, PlanOptions(kv_cache="int8"), eight_bit=True)
    return MemoryModel(shape, station, Engine.of(layout)).stage(0, LAYERS, layout.context)


def bytes_read(layout: Layout, streams: int, queries: int) -> float:
    """The weights that one step reads, if tokens choose their experts independently."""
    shape = shape_from_config(stage_config())
    drafter, drafts = shape.drafter(layout.draft_weights), layout.mtp if queries <= layout.mtp + 1 else 1
    assert drafter is not None
    passes = [*((layer, queries) for layer in (*shape.blocks, drafter)), *[(drafter, 1)] * (drafts - 1)]
    missed = 1 - shape.active_experts / shape.experts
    layers = sum(layer.nbytes.total - layer.nbytes.experts * missed ** (streams * each) for layer, each in passes)
    return layers + shape.head_bytes + drafts * (shape.draft_head_bytes(layout.draft_weights) or shape.head_bytes)


@register_model_loader(LOAD_FORMAT)
class RandomLoader(DummyModelLoader):
    """vLLM's dummy values send every token to the same experts, which would then be read only once a step."""

    overhead_bytes = 0
    """The most that laying out a model's weights has held beyond what it then kept."""

    def load_model(self, *args: Any, **kwargs: Any) -> torch.nn.Module:
        model = super().load_model(*args, **kwargs)
        overhead = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
        RandomLoader.overhead_bytes = max(RandomLoader.overhead_bytes, overhead)
        return model

    def load_weights(self, model: torch.nn.Module, model_config: Any) -> None:
        super().load_weights(model, model_config)
        torch.manual_seed(0)
        for name, parameter in model.named_parameters():
            _fill(name, parameter.data)
        torch.cuda.reset_peak_memory_stats()


def _fill(name: str, tensor: torch.Tensor) -> None:
    """Layers add little to the embedding, so tokens stay apart and activations stay finite."""
    if name.endswith("bias"):
        tensor.zero_()
    elif name.endswith("global_scale"):
        tensor.fill_(1000)  # A divisor.
    elif tensor.dtype == torch.float8_e4m3fn or "norm" in name:
        tensor.fill_(1)
    elif name.endswith("scale") and tensor.ndim >= 2:
        tensor.fill_(5e-5)
    elif name.endswith("packed"):
        tensor.view(torch.uint8).random_(256)
    elif name.endswith("weight"):
        tensor.normal_(0, 1 if "embed_tokens" in name else 0.5 * tensor.shape[-1] ** -0.5)
