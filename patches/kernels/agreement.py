"""Check a kernel's output against a reference. On a new architecture, a kernel can silently do nothing."""

import torch

_TOLERANCE = 0.02
"""This relative error is several times BF16's rounding error."""


def disagreement(got: torch.Tensor, want: torch.Tensor) -> str | None:
    """Describe how `got` differs from `want`, or return None if they agree. Integers must match exactly."""
    if not want.is_floating_point():
        wrong = int((got != want).sum())
        return f"has {wrong} of {want.numel()} values wrong" if wrong else None
    error = (got.double() - want.double()).norm() / want.double().norm()
    return None if error < _TOLERANCE else f"is off by {error:.0%}"
