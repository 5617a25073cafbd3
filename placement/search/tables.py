"""Caches the time and memory that layers take under each StageConfig, for all the routes of one search.

A `config` here is an index into `CostTables.stage_configs`, because an index hashes far faster than a StageConfig.
"""

from collections import Counter
from collections.abc import Sequence
from functools import cache
from itertools import accumulate, pairwise
from operator import sub
from typing import NamedTuple

from rigserve.placement.cost.memory import EngineSettings, MemoryModel
from rigserve.placement.cost.speed import SpeedModel, Work
from rigserve.placement.cost.stage_config import StageConfig
from rigserve.placement.hardware.rig import Network
from rigserve.placement.models.shape import ModelShape
from rigserve.placement.options import DEFAULT_BATCHED_TOKENS, PlanOptions
from rigserve.placement.search.split import Capacity


class RouteKey(NamedTuple):
    """Everything about a route that affects its cost. Routes with equal keys need to be split only once."""

    configs: tuple[int, ...]
    crossings: tuple[str, ...]
    """What each hop crosses, as `hop_between` names it."""
    eight_bit: bool


class _LayerBounds(NamedTuple):
    """Lower bounds on the layers' times, over a set of configs.

    Layer n takes at least `base[n] + typical[config]`. For the most common kind of layer this is exact.
    """

    base: list[int]
    typical: dict[int, int]
    """The time of the most common kind of layer under each config."""
    rest: list[int]
    """The layers from `n` on take at least `rest[n]`."""


class CostTables:
    """Computes each table on first use. Times are in nanoseconds, and are all zero if `work` is None."""

    def __init__(
        self, shape: ModelShape, network: Network, options: PlanOptions, stage_configs: Sequence[StageConfig]
    ) -> None:
        self._shape, self._network, self._options, self.stage_configs = shape, network, options, stage_configs
        self._kinds = [layer for layer, _ in Counter(shape.blocks).most_common()]
        self._kind_of = [self._kinds.index(layer) for layer in shape.blocks]
        has_snapshots = shape.family.restores_caches and not shape.family.PAGED_ONLY
        layers = [*self._kinds, *filter(None, [shape.mtp])]
        self._stages_matter = has_snapshots or any(layer.attention.window for layer in layers)
        self.speed = cache(self._speed)
        self._capacity = cache(self._make_capacity)
        self.times = cache(self._times)
        self.shared_drafting = cache(self._shared_drafting)
        self._layer_times = cache(self._make_layer_times)
        self._hop = cache(self._make_hop)
        self._bounds = cache(self._make_bounds)

    def _speed(self, drafts: int) -> SpeedModel:
        options, tp = self._options, self.stage_configs[0].tp if self.stage_configs else 1
        draft_weights = options.draft_weights or self._shape.default_draft_weights(tp)
        engine = EngineSettings(
            drafts,
            options.sequences,
            options.max_batched_tokens or DEFAULT_BATCHED_TOKENS,
            kv_bytes=options.kv_bytes,
            kv_pages=options.kv_pages,
            sessions=options.sessions,
            pipespec=options.pipespec if self._shape.family.restores_caches else False,
            dcp=options.dcp or 1,
            draft_weights=draft_weights if drafts else "bf16",
        )
        return SpeedModel(self._shape, engine, self._network, self._options.constants)

    def _make_capacity(self, config: int, drafts: int, min_pool: float, stages: int) -> Capacity:
        speed = self.speed(drafts)
        memory = MemoryModel(self._shape, self.stage_configs[config], speed.engine, speed.constants, stages)
        return Capacity(memory, self._shape, self._options.context, min_pool)

    def capacities(self, key: RouteKey, drafts: int, min_pool: float) -> list[Capacity]:
        """Return what each stage can hold. The number of stages matters only to sliding windows and to snapshots."""
        stages = len(key.configs) if self._stages_matter else 1
        return [self._capacity(config, drafts, min_pool, stages) for config in key.configs]

    def _make_layer_times(self, config: int, drafts: int, work: Work | None) -> list[int]:
        """Return each layer's time. The last layer's includes the head, and any drafting that every batch does."""
        if work is None:
            return [0] * self._shape.layers
        speed, stage_config = self.speed(drafts), self.stage_configs[config]
        by_kind = [round(1e9 * sum(speed.layer(stage_config, layer, work))) for layer in self._kinds]
        times = [by_kind[kind] for kind in self._kind_of]
        times[-1] += round(1e9 * sum(speed.tail(stage_config, work))) - self.shared_drafting(config, drafts, work)
        return times

    def _shared_drafting(self, config: int, drafts: int, work: Work | None) -> int:
        """Return the time of the drafting that belongs to no one batch, and so to no stage's time."""
        if not (work and work.drafts_once):
            return 0
        return round(1e9 * self.speed(drafts).tail(self.stage_configs[config], work).drafting)

    def _times(self, config: int, drafts: int, work: Work | None) -> list[int]:
        """Return the running totals of the layers' times, starting at 0."""
        return [0, *accumulate(self._layer_times(config, drafts, work))]

    def _make_hop(self, a: int, b: int, crossing: str, work: Work | None, relay: bool) -> int:
        configs = self.stage_configs
        return round(1e9 * self.speed(0).hop(configs[a], configs[b], crossing, work, relay)) if work else 0

    def hops(self, key: RouteKey, work: Work | None, relay: bool) -> list[int]:
        """Return the time of the hop into each stage, which is 0 for the first."""
        pairs = zip(pairwise(key.configs), key.crossings, strict=True)
        return [0, *(self._hop(a, b, crossing, work, relay) for (a, b), crossing in pairs)]

    def _make_bounds(self, configs: frozenset[int], drafts: int, work: Work | None) -> _LayerBounds:
        layer_times = {config: self._layer_times(config, drafts, work) for config in configs}
        typical = {config: times[self._kind_of.index(0)] for config, times in layer_times.items()}
        # A column holds one layer's time under each config.
        columns = list(zip(*layer_times.values(), strict=True))
        lowest = {column: (min(column), min(map(sub, column, typical.values()))) for column in set(columns)}
        rest = accumulate((lowest[column][0] for column in reversed(columns)), initial=0)
        return _LayerBounds([lowest[column][1] for column in columns], typical, list(rest)[::-1])

    def least_rest(self, key: RouteKey, drafts: int, work: Work | None) -> list[int]:
        """Return, for each layer, a lower bound on the time of the layers from that one on."""
        return self._bounds(frozenset(key.configs), drafts, work).rest

    def least_total(self, key: RouteKey, drafts: int, work: Work | None, ends: Sequence[range]) -> int:
        """Return a lower bound on the total time of any split whose stages end within `ends`."""
        base, typical, _ = self._bounds(frozenset(key.configs), drafts, work)
        last_layer = self._layer_times(key.configs[-1], drafts, work)[-1] - typical[key.configs[-1]]
        total = sum(base[:-1]) + last_layer + sum(self.hops(key, work, False))
        # Every stage takes one layer, and the other layers go to the fastest stages that could hold them.
        spare, starts = self._shape.layers - len(ends), [0, *(each.start for each in ends)]
        most_layers = (each.stop - 1 - start for each, start in zip(ends, starts, strict=False))
        for time, most in sorted(zip((typical[config] for config in key.configs), most_layers, strict=True)):
            taken = min(spare, most - 1)
            total, spare = total + time * (1 + taken), spare - taken
        return total
