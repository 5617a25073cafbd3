"""Define the base class of our quantisation configs.

Every process loads the plugin, so vLLM's layers are imported only when they are needed.
"""

from typing import Any, Self

import torch
from vllm.model_executor.layers.quantization.base_config import QuantizationConfig


class PlainLayers(QuantizationConfig):
    """This config has vLLM build every layer unquantised."""

    NAME: str

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        return cls()

    def get_name(self) -> str:
        return self.NAME

    def get_supported_act_dtypes(self) -> list[torch.dtype]:
        return [torch.bfloat16, torch.float32]

    @classmethod
    def get_min_capability(cls) -> int:
        return 0

    @staticmethod
    def get_config_filenames() -> list[str]:
        return []

    def get_quant_method(self, layer: torch.nn.Module, prefix: str) -> Any:
        from vllm.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod

        return UnquantizedLinearMethod() if isinstance(layer, LinearBase) else None
