"""Time our kernels for 4-bit experts beside Marlin, in decode steps and in prefill."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

import torch

from rigserve.patches.kernels import reference, tuning
from rigserve.patches.kernels.experts import four_bit, grouped
from rigserve.patches.kernels.experts.shared import SharedWeights
from rigserve.patches.tuning import inputs
from rigserve.patches.tuning.results import TIMED_AT, Result, require_agreement, wins
from rigserve.patches.tuning.timing import KernelTiming, median_us
from rigserve.patches.weights.streams import in_parallel
from rigserve.placement.tuning.workload import ExpertShape

_EXPERT_SETS = 8

Call = Callable[[], torch.Tensor]


def _beside_marlin(work: str, ours: Sequence[Call], marlin: Sequence[Call], nbytes: float) -> tuple[KernelTiming, bool]:
    """Time both sides on the same batches, and say whether ours wins. A winner's result is checked."""
    row = KernelTiming(work, median_us(ours), "Marlin", median_us(marlin), nbytes)
    if won := wins(row):
        require_agreement(work, ours[0](), marlin[0]())
    return row, won


def _expert_bytes(layer: inputs.ExpertLayer) -> int:
    return sum(each.expert_bytes for each in layer)


class ExpertSearch:
    """This searches the variants for decode steps. It times an INT8 shared expert too, which our launches include."""

    def __init__(self, shape: ExpertShape, layer: inputs.ExpertLayer, with_shared: bool) -> None:
        self._shape, self._layer = shape, layer
        self._batches = {count: inputs.routed(shape, count, _EXPERT_SETS) for count in TIMED_AT.values()}
        self._shared = [inputs.shared_expert(shape) if with_shared else None for _ in range(_EXPERT_SETS)]
        self._firsts, self._seconds = map(four_bit.variants_for, (shape.hidden, shape.width))

    def _ours(self, batches: list[inputs.Batch], *variants: four_bit.ExpertVariant) -> list[Call]:
        (first, second), out = variants, torch.empty_like(batches[0][0])
        tables = (reference.pairs_by_expert(topk_ids, self._shape.experts) for *_, topk_ids in batches)
        return [
            partial(four_bit.run_experts, *batch, self._layer, (first, second), out, pairs, shared)
            for batch, pairs, shared in zip(batches, tables, self._shared, strict=False)
        ]

    def _marlin(self, batch: inputs.Batch, shared: SharedWeights | None) -> torch.Tensor:
        run = partial(inputs.run_marlin, *batch, self._layer)
        if shared is None:
            return run()
        return torch.add(*in_parallel(run, partial(inputs.run_shared_on_marlin, batch[0], shared), batch[0]))

    def launch_variants(self) -> None:
        firsts, seconds = self._firsts, self._seconds
        for batches, _ in self._batches.values():
            for pair in (*((each, seconds[0]) for each in firsts), *((firsts[0], each) for each in seconds)):
                self._ours(batches[:1], *pair)[0]()

    def results(self) -> Iterator[Result]:
        shape = self._shape
        shared_bytes = sum(part.nbytes for each in self._shared[0] or () for part in each)
        for count, (batches, touched) in self._batches.items():
            calls = partial(self._ours, batches)
            _, first = min((median_us(calls(each, self._seconds[0])), each) for each in self._firsts)
            _, second = min((median_us(calls(first, each)), each) for each in self._seconds)
            marlin = [partial(self._marlin, *each) for each in zip(batches, self._shared, strict=True)]
            work = f"{shape.format.upper()} experts{' and the shared one' * bool(shared_bytes)}, {count} tokens"
            nbytes = touched * _expert_bytes(self._layer) + shared_bytes
            row, won = _beside_marlin(work, calls(first, second), marlin, nbytes)
            key = tuning.experts_key(count, shape.hidden, shape.width, shape.format)
            yield Result("experts", key, (first, second) if won else None, row)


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
            ours = [partial(inputs.run_grouped, *batch, layer) for batch in batches]
            marlin = [partial(inputs.run_marlin, *batch, layer) for batch in batches]
            work = f"{shape.format.upper()} experts, {count:,} tokens"
            row, won = _beside_marlin(work, ours, marlin, touched * _expert_bytes(layer))
            key = tuning.prefill_key(count, shape.hidden, shape.width, shape.format)
            yield Result("choices", key, grouped.NAME if won else None, row)
