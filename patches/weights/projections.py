"""Send INT8 projections to our kernel at the sizes where tuning found it faster than Marlin on this model of card."""

from typing import Any

import torch
from vllm.model_executor.kernels.linear.mixed_precision.marlin import MarlinLinearKernel
from vllm.scalar_type import scalar_types

from rigserve.patches.kernels import projection, tuning
from rigserve.patches.kernels.experts.shared import Int8Weight
from rigserve.placement.tuning.workload import is_tunable


class TunedKernel(MarlinLinearKernel):
    """This takes over a Marlin kernel's state, and falls back to Marlin for any call that our kernel does not cover."""

    def __init__(self, marlin: MarlinLinearKernel) -> None:
        self.__dict__ |= vars(marlin)

    def apply_weights(self, layer: Any, x: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
        variant = projection.tuned_variant(len(x), *self.config.partition_weight_shape)
        if variant is None or bias is not None or x.ndim != 2 or x.stride(1) != 1:
            return super().apply_weights(layer, x, bias)
        words, scales, _ = self._get_weight_params(layer)
        return projection.project(x, words, scales, variant)


def int8_weight(layer: Any) -> Int8Weight | None:
    """Return the weight of a projection without a bias, or None if it is not in a form that our kernels read."""
    kernel = getattr(getattr(layer, "scheme", None), "kernel", None)
    if isinstance(kernel, MarlinLinearKernel) and _is_readable(kernel.config):
        return Int8Weight(*kernel._get_weight_params(layer)[:2])
    return None


def use_tuned(model: torch.nn.Module) -> int:
    """Switch each Marlin projection that has a tuned variant to TunedKernel. Return how many changed."""
    changed = 0
    for module in model.modules():
        kernel: Any = getattr(getattr(module, "scheme", None), "kernel", None)
        if type(kernel) is MarlinLinearKernel and _is_tuned(kernel.config):
            module.scheme.kernel, changed = TunedKernel(kernel), changed + 1
    return changed


def _is_readable(config: Any) -> bool:
    form = (config.weight_type, config.act_type, config.group_size, config.zero_points)
    ours = (scalar_types.uint8b128, torch.bfloat16, projection.GROUP, False)
    return form == ours and is_tunable(*config.partition_weight_shape)


def _is_tuned(config: Any) -> bool:
    return _is_readable(config) and any(
        projection.tuned_variant(count, *config.partition_weight_shape) for count in tuning.TUNED_TOKENS
    )
