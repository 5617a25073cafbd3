"""Define what a search of one kernel's variants is, and what it must show before a variant is kept."""

from collections.abc import Iterator
from typing import NamedTuple, Protocol

import torch

from rigserve.common.errors import UserError
from rigserve.patches.kernels.agreement import disagreement
from rigserve.patches.tuning.timing import KernelTiming

MARGIN = 1.03
"""A variant must be faster by this factor to win, since a smaller gain could be noise."""
TIMED_AT = {4: 3, 8: 6, 16: 12, 32: 24}
"""Each tuned size is timed at a token count that whole streams would give, with two draft tokens each."""
SETS = 12
"""A timing cycles through up to this many sets of inputs, so that none is in L2."""


class Result(NamedTuple):
    """A result is one entry of the tuning file, and the timing that decided it."""

    section: str
    key: str
    winner: object | None
    """This is None where the default stays."""
    row: KernelTiming


class Search(Protocol):
    def launch_variants(self) -> None:
        """Launch each variant once, so that all can be compiled at the same time."""

    def results(self) -> Iterator[Result]: ...


def wins(row: KernelTiming) -> bool:
    return row.peer_us is not None and row.ours_us * MARGIN < row.peer_us


def require_agreement(work: str, got: torch.Tensor, want: torch.Tensor) -> None:
    """Raise UserError if a winner's output is wrong. A variant that skips its work on this card would be fastest."""
    if fault := disagreement(got, want):
        raise UserError(f"the fastest variant for {work} {fault}. Nothing was stored; run `rigserve doctor`")
