"""Time our kernels for NVFP4 experts beside Marlin, in decode steps and in prefill."""

from collections.abc import Callable, Iterator
from functools import partial

import torch

from rigserve.patches.kernels import tuning
from rigserve.patches.kernels.experts import grouped, nvfp4
from rigserve.patches.kernels.experts.pairs import sort_pairs
from rigserve.patches.tuning import inputs
from rigserve.patches.tuning.results import TIMED_AT, Result, require_agreement, wins
from rigserve.patches.tuning.timing import KernelTiming, median_us
from rigserve.placement.tuning.workload import ExpertShape

_EXPERT_SETS = 8


def _beside_marlin(
    run: Callable[..., torch.Tensor], batches: list[inputs.Batch], touched: float, layer: inputs.ExpertLayer
) -> KernelTiming:
    """Time `run` and Marlin on `batches`, each of which uses about `touched` experts."""
    ours = median_us([partial(run, *batch) for batch in batches])
    peer = median_us([partial(inputs.run_marlin, *batch, layer) for batch in batches])
    nbytes = touched * sum(part[0].nbytes for each in layer for part in each)
    return KernelTiming(f"NVFP4 experts, {len(batches[0][0]):,} tokens", ours, "Marlin", peer, nbytes)


class ExpertSearch:
    def __init__(self, shape: ExpertShape, layer: inputs.ExpertLayer) -> None:
        self._shape, self._layer = shape, layer
        self._batches = {count: inputs.routed(shape, count, _EXPERT_SETS) for count in TIMED_AT.values()}

    def launch_variants(self) -> None:
        firsts, seconds = map(nvfp4.variants_for, (self._shape.hidden, self._shape.width))
        for (batch, *_), _ in self._batches.values():
            for pair in (*((each, seconds[0]) for each in firsts), *((firsts[0], each) for each in seconds)):
                nvfp4.run_experts(*batch, self._layer, pair, torch.empty_like(batch[0]))

    def results(self) -> Iterator[Result]:
        shape, layer = self._shape, self._layer
        for count, (batches, touched) in self._batches.items():
            tokens, routings = batches[0][0], [topk_ids for *_, topk_ids in batches]
            middle = torch.randn(count * shape.per_token, shape.width).bfloat16()
            variants = (
                self._fastest(tokens, layer[0], routings, torch.empty_like(middle)),
                self._fastest(middle, layer[1], routings, torch.empty(len(middle), shape.hidden)),
            )
            run = partial(nvfp4.run_experts, weights=layer, variants=variants, out=torch.empty_like(tokens))
            row = _beside_marlin(run, batches, touched, layer)
            if won := wins(row):
                require_agreement(row.work, run(*batches[0]), inputs.run_marlin(*batches[0], layer))
            yield Result(
                "experts", tuning.product_key(count, shape.hidden, shape.width), variants if won else None, row
            )

    def _fastest(
        self, rows: torch.Tensor, weights: nvfp4.PackedExperts, routings: list[torch.Tensor], out: torch.Tensor
    ) -> nvfp4.ExpertVariant:
        sorts = [sort_pairs(topk_ids, self._shape.experts, nvfp4.ROWS.value) for topk_ids in routings]

        def time_of(variant: nvfp4.ExpertVariant) -> float:
            return median_us([partial(nvfp4.multiply, rows, weights, blocks, variant, out) for blocks in sorts])

        return min(nvfp4.variants_for(rows.shape[1]), key=time_of)


class PrefillExpertSearch:
    def __init__(self, shape: ExpertShape, layer: inputs.ExpertLayer) -> None:
        self._shape, self._layer = shape, layer
        sizes = tuning.PREFILL_TOKENS if grouped.suits(shape.hidden, shape.width) else ()
        self._batches = {count: inputs.routed(shape, count, 2) for count in sizes}

    def launch_variants(self) -> None:
        for (batch, *_), _ in self._batches.values():
            inputs.run_grouped(*batch, self._layer)

    def results(self) -> Iterator[Result]:
        shape, layer = self._shape, self._layer
        for count, (batches, touched) in self._batches.items():
            row = _beside_marlin(partial(inputs.run_grouped, weights=layer), batches, touched, layer)
            if won := wins(row):
                require_agreement(
                    row.work, inputs.run_grouped(*batches[0], layer), inputs.run_marlin(*batches[0], layer)
                )
            yield Result(
                "choices", tuning.prefill_key(count, shape.hidden, shape.width), grouped.NAME if won else None, row
            )
