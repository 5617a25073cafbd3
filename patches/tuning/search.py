"""Time each variant of a kernel on this card, at a workload's shapes, and keep those that win clearly."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
from vllm.model_executor.layers.quantization.utils.marlin_utils import apply_gptq_marlin_linear, marlin_make_empty
from vllm.scalar_type import scalar_types

from rigserve.common.errors import UserError
from rigserve.patches.kernels import projection, tuning
from rigserve.patches.kernels.agreement import disagreement
from rigserve.patches.kernels.attention.sparse import Tiling, choose_tiling, tilings_for
from rigserve.patches.kernels.card import current_limits
from rigserve.patches.kernels.compiling import compiling_in_parallel
from rigserve.patches.kernels.experts import nvfp4
from rigserve.patches.kernels.experts.pairs import sort_pairs
from rigserve.patches.tuning import inputs
from rigserve.patches.tuning.timing import KernelTiming, median_us
from rigserve.placement.tuning import tuning_file
from rigserve.placement.tuning.workload import AttentionShape, ExpertShape, KernelShapes

MARGIN = 1.03
"""A variant must be faster by this factor to win, since a smaller gain could be noise."""
_TIMED_AT = {4: 3, 8: 6, 16: 12, 32: 24}
"""Each tuned size is timed at a token count that whole streams would give, with two draft tokens each."""
_SETS, _EXPERT_SETS, _SETS_BYTES = 12, 8, 512 << 20


class _Result(NamedTuple):
    key: str
    winner: object | None
    """This is None where the default stays."""
    row: KernelTiming


def require_agreement(work: str, got: torch.Tensor, want: torch.Tensor) -> None:
    """Raise UserError if a winner's output is wrong. A variant that skips its work on this card would be fastest."""
    if fault := disagreement(got, want):
        raise UserError(f"the fastest variant for {work} {fault}. Nothing was stored; run `rigserve doctor`")


class _ProjectionSearch:
    section = "projections"

    def __init__(self, name: str, width: int, outputs: int) -> None:
        self._name, self._shape = name, (width, outputs)
        sets = max(1, min(_SETS, _SETS_BYTES // (width * outputs)))
        words = torch.randint(2**31 - 1, (sets, width // 16, 4 * outputs), dtype=torch.int32)
        self._weights = list(zip(words, torch.rand(sets, width // projection.GROUP, outputs).bfloat16(), strict=True))
        self._tokens = {size: torch.randn(_TIMED_AT[size], width).bfloat16() for size in tuning.TUNED_TOKENS}
        self._marlin = partial(
            apply_gptq_marlin_linear,
            weight_zp=marlin_make_empty(words.device),
            workspace=None,
            wtype=scalar_types.uint8b128,
            input_size_per_partition=width,
            output_size_per_partition=outputs,
        )

    def launch_variants(self) -> None:
        for size, tokens in self._tokens.items():
            for variant in projection.variants_for(size):
                projection.project(tokens, *self._weights[0], variant)

    def results(self) -> Iterator[_Result]:
        first = self._weights[0]
        for size, tokens in self._tokens.items():
            peer = median_us([partial(self._marlin, tokens, *weight) for weight in self._weights])
            ours, variant = min(
                (median_us([partial(projection.project, tokens, *weight, each) for weight in self._weights]), each)
                for each in projection.variants_for(size)
            )
            row = KernelTiming(f"INT8 {self._name}, {len(tokens)} tokens", ours, "Marlin", peer, first[0].nbytes)
            if wins := ours * MARGIN < peer:
                require_agreement(row.work, projection.project(tokens, *first, variant), self._marlin(tokens, *first))
            yield _Result(tuning.product_key(size, *self._shape), variant if wins else None, row)


class _ExpertSearch:
    section = "experts"

    def __init__(self, shape: ExpertShape) -> None:
        self._shape, self._layer = shape, inputs.nvfp4_layer(shape)
        self._batches = {count: inputs.routed(shape, count, _EXPERT_SETS) for count in _TIMED_AT.values()}

    def launch_variants(self) -> None:
        firsts, seconds = map(nvfp4.variants_for, (self._shape.hidden, self._shape.width))
        for (batch, *_), _ in self._batches.values():
            for pair in (*((each, seconds[0]) for each in firsts), *((firsts[0], each) for each in seconds)):
                nvfp4.run_experts(*batch, self._layer, pair, torch.empty_like(batch[0]))

    def results(self) -> Iterator[_Result]:
        shape, layer = self._shape, self._layer
        for count, (batches, touched) in self._batches.items():
            tokens, routings = batches[0][0], [topk_ids for *_, topk_ids in batches]
            middle = torch.randn(count * shape.per_token, shape.width).bfloat16()
            variants = (
                self._fastest(tokens, layer[0], routings, torch.empty_like(middle)),
                self._fastest(middle, layer[1], routings, torch.empty(len(middle), shape.hidden)),
            )
            run = partial(nvfp4.run_experts, weights=layer, variants=variants, out=torch.empty_like(tokens))
            ours = median_us([partial(run, *batch) for batch in batches])
            peer = median_us([partial(inputs.run_marlin, *batch, layer) for batch in batches])
            nbytes = touched * sum(part[0].nbytes for each in layer for part in each)
            row = KernelTiming(f"NVFP4 experts, {count} tokens", ours, "Marlin", peer, nbytes)
            if wins := ours * MARGIN < peer:
                require_agreement(row.work, run(*batches[0]), inputs.run_marlin(*batches[0], layer))
            yield _Result(tuning.product_key(count, shape.hidden, shape.width), variants if wins else None, row)

    def _fastest(
        self, rows: torch.Tensor, weights: nvfp4.PackedExperts, routings: list[torch.Tensor], out: torch.Tensor
    ) -> nvfp4.ExpertVariant:
        sorts = [sort_pairs(topk_ids, self._shape.experts, nvfp4.ROWS.value) for topk_ids in routings]

        def time_of(variant: nvfp4.ExpertVariant) -> float:
            return median_us([partial(nvfp4.multiply, rows, weights, blocks, variant, out) for blocks in sorts])

        return min(nvfp4.variants_for(rows.shape[1]), key=time_of)


class _AttentionSearch:
    section = "attention"

    def __init__(self, shape: AttentionShape) -> None:
        self._shape, self._cache = shape, inputs.latent_cache(shape.kv_cache)
        queries = partial(inputs.Queries, keys=inputs.POOL_TOKENS, heads=shape.heads, top_k=shape.top_k, dcp=shape.dcp)
        self._calls = {
            count: [queries(count).attention(self._cache, shape.kv_cache) for _ in range(_SETS)]
            for count in shape.token_counts
        }

    def _tilings(self, count: int) -> list[Tiling]:
        """Return the default tiling, then those that launch between a quarter of a program and four for each SM."""
        shape, limits = self._shape, current_limits()
        others = (
            tiling
            for tiling in tilings_for(shape.top_k, shape.kv_cache, limits)
            if limits.sms / 4 <= count * tiling.parts * -(-shape.heads // tiling.heads) <= 4 * limits.sms
        )
        return list(dict.fromkeys([choose_tiling(count, shape.heads, shape.top_k, shape.kv_cache, limits), *others]))

    def launch_variants(self) -> None:
        for count, calls in self._calls.items():
            for tiling in self._tilings(count):
                calls[0](tiling=tiling)

    def results(self) -> Iterator[_Result]:
        shape = self._shape
        for count, calls in self._calls.items():
            times = {each: median_us([partial(call, tiling=each) for call in calls]) for each in self._tilings(count)}
            default, best = next(iter(times)), min(times, key=times.__getitem__)
            nbytes = count * shape.top_k // shape.dcp * self._cache[0, 0].nbytes
            row = KernelTiming(f"Sparse attention, {count} tokens", times[best], "Untuned", times[default], nbytes)
            if wins := times[best] * MARGIN < times[default]:
                require_agreement(row.work, calls[0](tiling=best)[0], calls[0](tiling=default)[0])
            yield _Result(
                tuning.attention_key(shape.kv_cache, count, shape.heads, shape.top_k), best if wins else None, row
            )


def tune(shapes: KernelShapes, release: str) -> tuple[list[KernelTiming], Path]:
    """Tune the current card, and merge the winners into its tuning file. Return the timings and that file's path."""
    card = torch.cuda.get_device_name()
    tuning_file.load(card)  # A damaged file should be reported before the work, not after it.
    changes: dict[str, dict[str, object]] = {"workloads": {shapes.key: release}}
    rows = []
    torch.manual_seed(0)
    with torch.device("cuda"):
        searches: list[_ProjectionSearch | _ExpertSearch | _AttentionSearch] = [
            *([_AttentionSearch(shapes.attention)] if shapes.attention else []),  # Its kernels compile longest.
            *([_ExpertSearch(shapes.experts)] if shapes.experts else []),
            *(_ProjectionSearch(name, *shape) for name, shape in shapes.projections.items()),
        ]
        with compiling_in_parallel():
            for search in searches:
                search.launch_variants()
        for search in searches:
            for key, winner, row in search.results():
                changes.setdefault(search.section, {})[key] = winner
                rows.append(row)
    return rows, tuning_file.update(card, changes)
