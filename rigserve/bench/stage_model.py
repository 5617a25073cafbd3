"""One TP2 rank's share of GLM-5's last stage, as a model of its own with random weights in the hybrid format."""

from typing import Any

import torch
from vllm.model_executor.model_loader import register_model_loader
from vllm.model_executor.model_loader.dummy_loader import DummyModelLoader

from placement.presets import GLM_5
from rigserve.checkpoint.sample import sample_config

LAYERS = 12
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


@register_model_loader(LOAD_FORMAT)
class RandomLoader(DummyModelLoader):
    """vLLM's dummy values send every token to the same experts, which would then be read only once a step."""

    def load_weights(self, model: torch.nn.Module, model_config: Any) -> None:
        super().load_weights(model, model_config)
        torch.manual_seed(0)
        for name, parameter in model.named_parameters():
            _fill(name, parameter.data)


def _fill(name: str, tensor: torch.Tensor) -> None:
    """Layers add little to the embedding, so tokens stay apart and activations stay finite."""
    if name.endswith("bias"):
        tensor.zero_()
    elif name.endswith("global_scale"):
        tensor.fill_(1000)  # A divisor.
    elif tensor.dtype == torch.float8_e4m3fn or "norm" in name:
        tensor.fill_(1)
    elif name.endswith("scale") and tensor.ndim == 2:
        tensor.fill_(5e-5)
    elif name.endswith("packed"):
        tensor.view(torch.uint8).random_(256)
    elif name.endswith("weight"):
        tensor.normal_(0, 1 if "embed_tokens" in name else 0.5 * tensor.shape[-1] ** -0.5)
