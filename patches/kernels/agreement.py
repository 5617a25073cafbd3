"""Whether a kernel computes what it should. On a new architecture, one can silently do nothing."""

import torch

_TOLERANCE = 0.02
"""Several times the rounding of BF16."""


def disagreement(got: torch.Tensor, want: torch.Tensor) -> str | None:
    if not want.is_floating_point():
        wrong = int((got != want).sum())
        return f"has {wrong} of {want.numel()} values wrong" if wrong else None
    error = (got.double() - want.double()).norm() / want.double().norm()
    return None if error < _TOLERANCE else f"is off by {error:.0%}"
