"""Widens NVFP4 and INT8 weights to fp32 as they load. Activations are never quantised, as with Marlin on a card."""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.model_loader import register_model_loader

from patches.cpu.quantised import WIDENED
from patches.loader.packed import widen_int8, widen_nvfp4
from patches.loader.stage import StageLoader, Weights

_PARTS = ("weight_packed", "weight_scale", "weight_scale_2", "weight_global_scale")
_UNUSED = ("weight_shape", "input_scale", "input_global_scale", "k_scale", "v_scale")


def _widen(parts: dict[str, Tensor]) -> Tensor | None:
    """None until every part has come."""
    match parts:
        case {"weight_packed": packed, "weight_scale": scales} if packed.dtype == torch.int32:
            return widen_int8(packed, scales)
        case {"weight_packed": packed, "weight_scale": scales, "weight_global_scale": divisor}:
            return widen_nvfp4(packed, scales, 1 / divisor.item())
        case {"weight": packed, "weight_scale": scales, "weight_scale_2": multiplier}:
            return widen_nvfp4(packed, scales, multiplier.item())
    return None


def widened(weights: Weights) -> Weights:
    """A module's parts may come in any order, and from different shards."""
    waiting: defaultdict[str, dict[str, Tensor]] = defaultdict(dict)
    for name, tensor in weights:
        module, _, part = name.rpartition(".")
        if part in _PARTS or (part == "weight" and tensor.dtype == torch.uint8):
            waiting[module][part] = tensor
            if (whole := _widen(waiting[module])) is not None:
                del waiting[module]
                yield f"{module}.weight", whole
        elif part not in _UNUSED:
            yield name, tensor
    for module, parts in waiting.items():
        raise ValueError(f"the checkpoint has only the {' and '.join(sorted(parts))} of {module}")


class WideningLoader(StageLoader):
    FORMAT = "rigserve_cpu"

    def get_all_weights(self, model_config: Any, model: torch.nn.Module) -> Weights:
        weights = super().get_all_weights(model_config, model)
        return widened(weights) if model_config.quantization == WIDENED else weights


register_model_loader(WideningLoader.FORMAT)(WideningLoader)
