"""Tell vLLM which layers of a checkpoint have EXL3 experts, which run on our kernels."""

from pathlib import Path
from typing import Any, Self

import torch
from vllm.model_executor.layers.quantization import register_quantization_config

from rigserve.common.errors import UserError
from rigserve.patches.weights.plain import PlainLayers
from rigserve.placement.models import exl3
from rigserve.placement.models.shards import layer_of, read_index


@register_quantization_config("rigserve_exl3")
class Exl3Config(PlainLayers):
    NAME = "rigserve_exl3"

    def __init__(self, format: exl3.Exl3 | None = None, layers: frozenset[int] = frozenset()) -> None:
        """The defaults serve processes that build no layers. Each rank makes a full config with `of_folder`."""
        super().__init__()
        self.format, self.layers = format, layers

    @classmethod
    def override_quantization_method(cls, block: dict[str, Any], user_quant: str | None, **kwargs: Any) -> str | None:
        """Claim any checkpoint with an EXL3 block, even if it also has a quantisation block for another engine."""
        return cls.NAME if getattr(kwargs.get("hf_config"), exl3.KEY, None) else None

    @classmethod
    def of_folder(cls, folder: Path, format: exl3.Exl3, tp: int) -> Self:
        """Find the EXL3 layers in a checkpoint's index. Raise UserError for a missing folder or another TP size."""
        if problem := format.tp_problem(tp):
            raise UserError(problem)
        if not folder.is_dir():
            raise UserError(f"an EXL3 checkpoint must be a folder on each host; download {folder} and set model_path")
        # Only the names tell whether the MTP layer is EXL3 too.
        parts = (exl3.part_of(tensor) for tensor in read_index(folder) if tensor.endswith(".trellis"))
        return cls(format, frozenset(part.layer for part in parts if part))

    def get_quant_method(self, layer: torch.nn.Module, prefix: str) -> Any:
        from vllm.model_executor.layers.fused_moe import RoutedExperts

        from rigserve.patches.weights.exl3 import Exl3Method

        if self.format and isinstance(layer, RoutedExperts) and layer_of(prefix) in self.layers:
            return Exl3Method(layer.moe_config, self.format)
        return super().get_quant_method(layer, prefix)
