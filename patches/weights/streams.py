"""Run two independent parts of a layer at the same time."""

from collections.abc import Callable
from typing import Any

import torch
from vllm.utils.multi_stream_utils import maybe_execute_in_parallel
from vllm.utils.torch_utils import aux_stream

_FEW_TOKENS = 64


def in_parallel(first: Callable[[], Any], second: Callable[[], Any], tokens: torch.Tensor) -> Any:
    """Call both functions, on two CUDA streams if there are too few tokens for either to fill the card."""
    if not tokens.is_cuda or len(tokens) > _FEW_TOKENS:
        return first(), second()
    return maybe_execute_in_parallel(first, second, torch.cuda.Event(), torch.cuda.Event(), aux_stream())
