"""Repack experts for Marlin a few at a time, in the memory that they were loaded into.

vLLM repacks a whole layer at once, and so holds it two or three times over: several GiB on the tightest stage.
"""

from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.fused_moe.oracle.int_wna16 import _process_weights_marlin
from vllm.model_executor.layers.quantization.utils.marlin_utils_fp4 import prepare_nvfp4_moe_layer_for_marlin

_EXPERTS_AT_ONCE = 4

Tensors = Sequence[Tensor | None]


def _destination(source: Tensor, part: Tensor) -> Tensor:
    """Return a tensor that holds every expert in the format of `part`, in the memory of `source` if the sizes match.

    New memory is needed only for a few scalars, or where Marlin pads.
    """
    shape = (len(source), *part.shape[1:])
    if source.ndim > 1 and source.is_contiguous() and source[0].nbytes == part[0].nbytes:
        return source.data.view(len(source), -1).view(torch.uint8).view(part.dtype).view(shape)
    return part.new_empty(shape)


def in_slices(convert: Callable[..., Tensors], sources: Tensors) -> Tensors:
    """Apply `convert` to a few experts at a time, and return the results, which may overwrite `sources`.

    `convert` must return one result for each source, in their order, and treat each expert independently.
    """
    results: Tensors = ()
    for start in range(0, len(sources[0]), _EXPERTS_AT_ONCE):  # type: ignore[arg-type]
        some = slice(start, start + _EXPERTS_AT_ONCE)
        parts = convert(*(None if source is None else source[some] for source in sources))
        pairs = zip(sources, parts, strict=True)
        results = results or [None if part is None else _destination(source, part) for source, part in pairs]
        for result, part in zip(results, parts, strict=True):
            if result is not None:
                result[some] = part
    return results


def repack_nvfp4(
    layer: Any,
    w13: Tensor,
    w13_scale: Tensor,
    w13_scale_2: Tensor,
    w2: Tensor,
    w2_scale: Tensor,
    w2_scale_2: Tensor,
    is_act_and_mul: bool,
) -> Tensors:
    """Replace vLLM's `prepare_nvfp4_moe_layer_for_marlin`, by calling it on a few experts at a time."""
    sizes = {name: getattr(layer, name) for name in ("hidden_size", "intermediate_size_per_partition", "params_dtype")}

    def convert(*some: Tensor) -> Any:
        few = SimpleNamespace(num_experts=len(some[0]), **sizes)
        return prepare_nvfp4_moe_layer_for_marlin(few, *some, is_act_and_mul)

    return in_slices(convert, (w13, w13_scale, w13_scale_2, w2, w2_scale, w2_scale_2))


def repack_integers(layer: Any, num_bits: int, pack_factor: int, group_size: int, *tensors: Tensor | None) -> Tensors:
    """Replace vLLM's `_process_weights_marlin`, by calling it on a few experts at a time."""
    return in_slices(lambda *some: _process_weights_marlin(layer, num_bits, pack_factor, group_size, *some), tensors)
