"""Time the tilings of sparse attention, and the indexer on each format of its keys."""

from collections.abc import Iterator
from functools import partial

from rigserve.patches.kernels import reference, tuning
from rigserve.patches.kernels.attention.sparse import Tiling, choose_tiling, tilings_for
from rigserve.patches.kernels.card import current_limits
from rigserve.patches.tuning import inputs
from rigserve.patches.tuning.results import SETS, Result, require_agreement, wins
from rigserve.patches.tuning.timing import KernelTiming, median_us
from rigserve.placement.tuning.workload import AttentionShape

_INDEX_WORK = ((3, 131072), (512, 32768))
"""The indexer is timed on these tokens and keys: a decode step's and a prefill's."""


class IndexSearch:
    def __init__(self, heads: int) -> None:
        self._heads = heads
        self._work = {
            work: [inputs.IndexQueries(*work, heads, each) for each in ("int8", "e4m3")] for work in _INDEX_WORK
        }

    def launch_variants(self) -> None:
        for int8, e4m3 in self._work.values():
            int8.logits()
            e4m3.logits()

    def results(self) -> Iterator[Result]:
        """One format serves both decode and prefill, so int8 must win at both."""
        rows = []
        for (count, keys), (int8, e4m3) in self._work.items():
            ours, peer = median_us([int8.logits]), median_us([e4m3.logits])
            rows.append(KernelTiming(f"int8 index keys, {count:,} x {keys:,}", ours, "e4m3", peer, int8.cache.nbytes))
        if won := all(map(wins, rows)):
            for row, ((count, keys), (int8, _)) in zip(rows, self._work.items(), strict=True):
                got, want = int8.logits(), reference.index_logits(*int8.arguments)
                require_agreement(row.work, got[:, : keys - count], want[:, : keys - count])
        yield from (Result("choices", tuning.index_key(self._heads), "int8" if won else None, row) for row in rows)


class AttentionSearch:
    def __init__(self, shape: AttentionShape) -> None:
        self._shape, self._cache = shape, inputs.latent_cache(shape.kv_cache, shape.rotary)
        queries = partial(inputs.Queries, keys=inputs.POOL_TOKENS, heads=shape.heads, top_k=shape.top_k, dcp=shape.dcp)
        self._calls = {
            count: [queries(count).attention(self._cache, shape.kv_cache) for _ in range(SETS)]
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

    def results(self) -> Iterator[Result]:
        shape = self._shape
        for count, calls in self._calls.items():
            times = {each: median_us([partial(call, tiling=each) for call in calls]) for each in self._tilings(count)}
            default, best = next(iter(times)), min(times, key=times.__getitem__)
            nbytes = count * shape.top_k // shape.dcp * self._cache[0, 0].nbytes
            row = KernelTiming(f"Sparse attention, {count} tokens", times[best], "Untuned", times[default], nbytes)
            if won := wins(row):
                require_agreement(row.work, calls[0](tiling=best)[0], calls[0](tiling=default)[0])
            yield Result(
                "attention",
                tuning.attention_key(shape.kv_cache, count, shape.heads, shape.top_k),
                best if won else None,
                row,
            )
