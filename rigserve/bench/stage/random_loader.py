"""Register a vLLM loader that fills a model with random weights, for the stage benchmarks."""

from typing import Any

import torch
from vllm.model_executor.model_loader import register_model_loader
from vllm.model_executor.model_loader.dummy_loader import DummyModelLoader

LOAD_FORMAT = "rigserve_random"


@register_model_loader(LOAD_FORMAT)
class RandomLoader(DummyModelLoader):
    """This loader draws random weights that spread tokens over the experts.

    vLLM's dummy values send every token to the same experts, which would then be read only once per step.
    """

    overhead_bytes = 0
    """This is the most temporary memory that repacking any model's weights has needed, beyond what the model kept."""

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
    """Fill a parameter so that layers add little to the embedding. Tokens then stay distinct and activations finite."""
    if name.endswith("bias"):
        tensor.zero_()
    elif name.endswith("global_scale"):
        tensor.fill_(1000)  # Weights are divided by this scale.
    elif tensor.dtype == torch.float8_e4m3fn or "norm" in name:
        tensor.fill_(1)
    elif name.endswith("scale") and tensor.ndim >= 2:
        tensor.fill_(5e-5)
    elif name.endswith("packed"):
        tensor.view(torch.uint8).random_(256)
    elif name.endswith("weight"):
        tensor.normal_(0, 1 if "embed_tokens" in name else 0.5 * tensor.shape[-1] ** -0.5)
