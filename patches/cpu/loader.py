"""This module dequantises NVFP4, INT4 and INT8 weights to fp32 as they load.

Activations are never quantised, just as with Marlin on a card.
"""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.model_loader import register_model_loader

from rigserve.patches.cpu.quantised import DEQUANTIZED
from rigserve.patches.loader.stage import StageLoader, Weights
from rigserve.patches.weights.packed import dequantize
from rigserve.placement.models.quantization import Quantization

_PARTS = ("weight_packed", "weight_scale", "weight_scale_2", "weight_global_scale")
_UNUSED = ("weight_shape", "input_scale", "input_global_scale", "k_scale", "v_scale")


def dequantized(weights: Weights, quantization: Quantization) -> Weights:
    """Yield `weights` with each quantised module as one fp32 weight. Its parts may come in any order and shard."""
    waiting: defaultdict[str, dict[str, Tensor]] = defaultdict(dict)
    for name, tensor in weights:
        module, _, part = name.rpartition(".")
        if part in _PARTS or (part == "weight" and tensor.dtype == torch.uint8):
            waiting[module][part] = tensor
            bits = 4 if quantization.format_of(module).bits == 4 else 8
            if (whole := dequantize(waiting[module], bits)) is not None:
                del waiting[module]
                yield f"{module}.weight", whole
        elif part not in _UNUSED:
            yield name, tensor
    for module, parts in waiting.items():
        raise ValueError(f"the checkpoint has only the {' and '.join(sorted(parts))} of {module}")


class DequantizingLoader(StageLoader):
    FORMAT = "rigserve_cpu"

    def get_all_weights(self, model_config: Any, model: torch.nn.Module) -> Weights:
        weights = super().get_all_weights(model_config, model)
        if model_config.quantization != DEQUANTIZED and not self.quantises:
            return weights
        block = getattr(model_config.hf_config, "quantization_config", None) or {}
        packs_integers = block.get("quant_method") == "compressed-tensors" and not self.quantises
        return dequantized(weights, Quantization(block if packs_integers else {}))


register_model_loader(DequantizingLoader.FORMAT)(DequantizingLoader)
