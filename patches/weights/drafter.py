"""Quantise the drafter's experts, large projections and head as they load.

This cannot change an answer, because the target model verifies every draft token. vLLM is told that the weights are in
the hybrid format, and runs them on Marlin. The CPU engine dequantizes them again.
"""

import re
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.fused_moe.unquantized_fused_moe_method import UnquantizedFusedMoEMethod
from vllm.model_executor.layers.linear import ReplicatedLinear
from vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors import CompressedTensorsConfig
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding

from rigserve.patches.weights import packed
from rigserve.placement.launch.settings import Launch
from rigserve.placement.models.shards import layer_of
from rigserve.placement.plan import DraftWeights

_EXPERT = re.compile(r".*\.mlp\.experts\.\d+\.(gate|up|down)_proj\.weight")
_ROWS_AT_ONCE = 4096
_SAMPLER_BLOCK = 1024
_SCHEMES = {
    "int8": ("pack-quantized", {"type": "int", "num_bits": 8, "strategy": "group", "group_size": packed.INT8_GROUP}),
    "nvfp4": ("nvfp4-pack-quantized", {"type": "float", "num_bits": 4, "strategy": "tensor_group", "group_size": 16}),
}


def _config(form: DraftWeights) -> Any:
    """Return a compressed-tensors config that quantises every layer to `form`."""
    packing, weights = _SCHEMES[form]
    group = {"format": packing, "targets": ["re:.*"], "weights": weights | {"symmetric": True, "dynamic": False}}
    return CompressedTensorsConfig.from_config({"format": packing, "config_groups": {"drafter": group}})


def _parts(weight: Tensor, form: DraftWeights, largest: Tensor) -> dict[str, Tensor]:
    """Quantise `weight`, and return its tensors under compressed-tensors' names. Only NVFP4 uses `largest`."""
    if form == "int8":
        return dict(zip(("weight_packed", "weight_scale"), packed.pack_int8(weight), strict=True))
    values, scales, multiplier = packed.pack_nvfp4(weight, largest)
    return {"weight_packed": values, "weight_scale": scales, "weight_global_scale": 1 / multiplier[None]}


def quantised_experts(
    weights: Iterator[tuple[str, Tensor]], form: DraftWeights, device: torch.device
) -> Iterator[tuple[str, Tensor]]:
    """Yield `weights` with each expert quantised. Other tensors, and experts already quantised, pass unchanged."""
    waiting: dict[str, Tensor] = {}
    for name, tensor in weights:
        if not (_EXPERT.fullmatch(name) and _is_plain(tensor)):
            yield name, tensor
            continue
        # vLLM fuses an expert's gate and up projections, so they must share a multiplier.
        waiting[name], fused = tensor, {name.replace("up_proj", "gate_proj"), name.replace("gate_proj", "up_proj")}
        if fused <= waiting.keys():
            ready = {each: waiting.pop(each).to(device) for each in sorted(fused)}
            largest = torch.stack([each.abs().max() for each in ready.values()]).max().float()
            for each, weight in ready.items():
                for part, values in _parts(weight, form, largest).items():
                    yield each.removesuffix("weight") + part, values


@RoutedExperts.register_oot
class PlannedRoutedExperts(RoutedExperts):
    """This builds the drafter's unquantised experts in the plan's format, and keeps unquantised experts off Marlin."""

    def _get_quant_method(self, prefix: str, quant_config: Any, moe_config: Any) -> Any:
        method, config = super()._get_quant_method(prefix, quant_config, moe_config), get_current_vllm_config()
        launch = Launch.of(config)
        form, drafts = launch.plan.layout.draft_weights, (layer_of(prefix) or 0) >= sum(launch.plan.layout.split)
        if launch.on_cpu or not isinstance(method, UnquantizedFusedMoEMethod):
            return method
        if drafts and form != "bf16":
            return _config(form).get_quant_method(self, prefix)
        if moe_config.moe_backend == "marlin":
            # Marlin has no kernel for unquantised experts, and vLLM would take FlashInfer's wherever it finds nvcc.
            moe_config.moe_backend = "triton"
            return UnquantizedFusedMoEMethod(moe_config)
        return method


class PackedLinear(torch.nn.Module):
    """This is a quantised copy of a rank's weight. Its `method` can stand in for a layer's quantisation method."""

    weight = None

    def __init__(self, weight: Tensor, form: DraftWeights) -> None:
        super().__init__()
        largest = torch.stack(weight.aminmax()).abs().max().float()
        with weight.device:
            self.linear = ReplicatedLinear(
                *reversed(weight.shape),
                bias=False,
                params_dtype=weight.dtype,
                quant_config=_config(form) if weight.is_cuda else None,
                prefix="drafter",
            )
        for start in range(0, len(weight), _ROWS_AT_ONCE):
            parts = _parts(weight[start : start + _ROWS_AT_ONCE], form, largest)
            held: dict[str, Any] = parts if weight.is_cuda else {"weight": packed.dequantize(parts)}
            for name, values in held.items():
                first = start if values.ndim == 2 else 0
                getattr(self.linear, name).data[first : first + len(values)] = values
        self.linear.quant_method.process_weights_after_loading(self.linear)
        self.method = SimpleNamespace(apply=lambda layer, inputs, bias=None: self(inputs))

    def forward(self, inputs: Tensor) -> Tensor:
        return self.linear(inputs)[0]


def _is_plain(weight: Tensor | None) -> bool:
    """Return whether `weight` is present and unquantised."""
    return weight is not None and weight.is_floating_point() and weight.itemsize > 1


def quantise_projections(drafter: Any, form: DraftWeights) -> int:
    """Quantise the head and each layer's three large projections. Return the net bytes that this adds."""
    before, head = _nbytes(drafter), drafter.lm_head
    if _is_plain(getattr(head, "weight", None)):
        # The target model keeps its own head. The copy needs only what vLLM's logits processor reads.
        copy = PackedLinear(head.weight.data, form)
        copy.quant_method, copy.tp_size, copy.shard_indices = copy.method, head.tp_size, head.shard_indices
        head = copy
    for layer in drafter.model.layers.values():
        layer.shared_head.head = head
        layer.eh_proj, layer._eh_plan = PackedLinear(layer.eh_proj.weight.data, form), None
        for module in (layer.mtp_block.self_attn.q_b_proj, layer.mtp_block.self_attn.o_proj):
            if _is_plain(getattr(module, "weight", None)):
                module.packed = PackedLinear(module.weight.data, form)
                module.weight, module.quant_method = None, module.packed.method
    return _nbytes(drafter) - before


def guard_small_vocabulary(drafter: torch.nn.Module) -> None:
    """Keep draft ids inside a vocabulary that is smaller than a block of vLLM's sampler, as a sample model's is.

    vLLM's trial steps may give NaN logits. Its sampler then picks any place in its first block, and an id past the
    embedding's end is a fault on the card.
    """
    for module in drafter.modules():
        if isinstance(module, VocabParallelEmbedding) and module.org_vocab_size < _SAMPLER_BLOCK:
            module.register_forward_pre_hook(lambda embedding, ids: ids[0].clamp(0, embedding.org_vocab_size - 1))


def _nbytes(model: torch.nn.Module) -> int:
    return sum(parameter.nbytes for parameter in model.parameters())
