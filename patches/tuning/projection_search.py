"""Time the variants of the INT8 projection beside Marlin."""

from collections.abc import Iterator
from functools import partial

import torch

from rigserve.patches.kernels import projection, tuning
from rigserve.patches.tuning.inputs import int8_weight, project_on_marlin
from rigserve.patches.tuning.results import SETS, TIMED_AT, Result, require_agreement, wins
from rigserve.patches.tuning.timing import KernelTiming, median_us

_SETS_BYTES = 512 << 20


class ProjectionSearch:
    def __init__(self, name: str, width: int, outputs: int) -> None:
        self._name, self._shape = name, (width, outputs)
        sets = max(1, min(SETS, _SETS_BYTES // (width * outputs)))
        self._weights = [int8_weight(width, outputs) for _ in range(sets)]
        self._tokens = {size: torch.randn(TIMED_AT[size], width).bfloat16() for size in tuning.TUNED_TOKENS}

    def time(self, size: int, variant: projection.Variant | None) -> float:
        """Return the microseconds that a variant takes at one of the tuned sizes, or that Marlin does for None."""
        run = partial(projection.project, variant=variant) if variant else project_on_marlin
        return median_us([partial(run, self._tokens[size], *weight) for weight in self._weights])

    def launch_variants(self) -> None:
        for size, tokens in self._tokens.items():
            for variant in projection.tunable_variants(size, self._shape[0]):
                projection.project(tokens, *self._weights[0], variant)

    def results(self) -> Iterator[Result]:
        first = self._weights[0]
        for size, tokens in self._tokens.items():
            peer = self.time(size, None)
            ours, variant = min(
                (self.time(size, each), each) for each in projection.tunable_variants(size, self._shape[0])
            )
            row = KernelTiming(f"INT8 {self._name}, {len(tokens)} tokens", ours, "Marlin", peer, first[0].nbytes)
            if won := wins(row):
                require_agreement(
                    row.work, projection.project(tokens, *first, variant), project_on_marlin(tokens, *first)
                )
            yield Result("projections", tuning.product_key(size, *self._shape), variant if won else None, row)
