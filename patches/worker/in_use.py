"""This module names the kernels that a rank's loaded layers really run, for the log and for `rigserve status`."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod

from rigserve.patches.attention.backend import PortableBackend
from rigserve.patches.weights.experts import TunedExperts, expert_kernel

_NAMES = {
    "TunedKernel": "tuned INT8 and Marlin",
    "Exl3Method": "portable EXL3",
    "UnquantizedLinearMethod": "unquantised",
}
_SUFFIXES = ("LinearKernel", "Experts", "Method")


def kernels_in_use(models: Iterable[torch.nn.Module]) -> dict[str, str]:
    """Return the kernels' names for attention, experts and projections, or "none" where there is no such layer."""
    modules = [module for model in models for module in model.modules()]
    found = {
        "attention": (_attention_name(module.attn_backend) for module in attention_layers(modules)),
        "experts": (_name(expert_kernel(module)) for module in modules if isinstance(module, RoutedExperts)),
        "projections": map(_name, _projection_kernels(modules)),
    }
    return {kind: ", ".join(sorted(set(names), key=str.lower)) or "none" for kind, names in found.items()}


def attention_layers(modules: Iterable[Any]) -> Iterator[Any]:
    return (module for module in modules if hasattr(module, "attn_backend") and hasattr(module, "kv_cache_dtype"))


def _attention_name(backend: Any) -> str:
    return "portable" if issubclass(backend, PortableBackend) else str(backend.get_name())


def _projection_kernels(modules: Iterable[Any]) -> Iterator[object]:
    for layer in modules:
        # A layer of the drafter that was quantised at load hands its work to a module of its own.
        if isinstance(layer, LinearBase) and not hasattr(layer, "packed"):
            method = getattr(layer, "scheme", None) or layer.quant_method
            kernel = getattr(method, "kernel", None) or getattr(method, "fp8_linear", None)
            yield UnquantizedLinearMethod() if isinstance(method, UnquantizedLinearMethod) else kernel or method


def _name(kernel: object) -> str:
    if isinstance(kernel, TunedExperts):
        return f"tuned {kernel.format.upper()} and Marlin"
    name = _NAMES.get(type(kernel).__name__, type(kernel).__name__)
    for suffix in _SUFFIXES:
        name = name.removesuffix(suffix)
    return name
