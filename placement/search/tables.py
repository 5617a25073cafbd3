"""Tables of what each station takes and holds, built once and shared by every route of a search.

Stations go by their index here, which hashes far faster than their fields.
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
from rigserve.placement.options import DEFAULT_MAX_SEQS, PlanOptions
from rigserve.placement.search.split import Capacity


class Course(NamedTuple):
    """A route, as far as cost can tell: its stations, and what each hop crosses."""

    stage_configs: tuple[int, ...]
    crossings: tuple[str, ...]
    eight_bit: bool


class _Least(NamedTuple):
    """On any of some stations, layer n takes at least `base[n] + extra[station]`, and typical layers take just that."""

    base: list[int]
    extra: dict[int, int]
    rest: list[int]
    """The least time of the layers from each one on."""


class Costs:
    """Times are in nanoseconds. With no `work`, they are all zero."""

    def __init__(
        self, shape: ModelShape, network: Network, options: PlanOptions, stage_configs: Sequence[StageConfig]
    ) -> None:
        self._shape, self._network, self._options, self.stage_configs = shape, network, options, stage_configs
        self._layers = [layer for layer, _ in Counter(shape.blocks).most_common()]
        self._layer_of = [self._layers.index(layer) for layer in shape.blocks]
        self.speed = cache(self._speed)
        self.capacity = cache(self._capacity)
        self.times = cache(self._times)
        self._each = cache(self._make_each)
        self._hop = cache(self._make_hop)
        self._least = cache(self._make_least)

    def _speed(self, drafts: int) -> SpeedModel:
        options, tp = self._options, self.stage_configs[0].tp if self.stage_configs else 1
        form = options.draft_weights or self._shape.usual_draft_weights(tp)
        engine = EngineSettings(
            drafts,
            options.max_seqs or DEFAULT_MAX_SEQS,
            pipespec=options.pipespec,
            dcp=options.dcp or 1,
            draft_weights=form if drafts else "bf16",
        )
        return SpeedModel(self._shape, engine, self._network, self._options.constants)

    def _capacity(self, stage_config: int, drafts: int, need: float) -> Capacity:
        memory = MemoryModel(
            self._shape, self.stage_configs[stage_config], self.speed(drafts).engine, self._options.constants
        )
        return Capacity(memory, self._shape.layers, self._options.context, need)

    def _make_each(self, stage_config: int, drafts: int, work: Work | None) -> list[int]:
        if work is None:
            return [0] * self._shape.layers
        speed, where = self.speed(drafts), self.stage_configs[stage_config]
        distinct = [round(1e9 * sum(speed.layer(where, layer, work))) for layer in self._layers]
        each = [distinct[index] for index in self._layer_of]
        each[-1] += round(1e9 * sum(speed.tail(where, work)))
        return each

    def _times(self, stage_config: int, drafts: int, work: Work | None) -> list[int]:
        """Running totals by layer. The last includes the head and drafting."""
        return [0, *accumulate(self._each(stage_config, drafts, work))]

    def _make_hop(self, a: int, b: int, crossing: str, work: Work | None, relay: bool) -> int:
        return (
            round(1e9 * self.speed(0).hop(self.stage_configs[a], self.stage_configs[b], crossing, work, relay))
            if work
            else 0
        )

    def hops(self, course: Course, work: Work | None, relay: bool) -> list[int]:
        """The hop into each stage."""
        pairs = zip(pairwise(course.stage_configs), course.crossings, strict=True)
        return [0, *(self._hop(a, b, crossing, work, relay) for (a, b), crossing in pairs)]

    def _make_least(self, used: frozenset[int], drafts: int, work: Work | None) -> _Least:
        each = {one: self._each(one, drafts, work) for one in used}
        typical = self._layer_of.index(0)
        extra = {one: times[typical] for one, times in each.items()}
        columns = list(zip(*each.values(), strict=True))
        lowest = {column: (min(column), min(map(sub, column, extra.values()))) for column in set(columns)}
        rest = accumulate((lowest[column][0] for column in reversed(columns)), initial=0)
        return _Least([lowest[column][1] for column in columns], extra, list(rest)[::-1])

    def least_rest(self, course: Course, drafts: int, work: Work | None) -> list[int]:
        return self._least(frozenset(course.stage_configs), drafts, work).rest

    def least_total(self, course: Course, drafts: int, work: Work | None, ends: Sequence[range]) -> int:
        """No split whose stages end within `ends` takes less time in all."""
        base, extra, _ = self._least(frozenset(course.stage_configs), drafts, work)
        last = course.stage_configs[-1]
        total = sum(base[:-1]) + self._each(last, drafts, work)[-1] - extra[last] + sum(self.hops(course, work, False))
        # Every stage takes a layer, and the others go to the cheapest stations that could hold them.
        spare, starts = self._shape.layers - len(ends), [0, *(window.start for window in ends)]
        widest = (window.stop - 1 - start for window, start in zip(ends, starts, strict=False))
        for cost, most in sorted(zip((extra[one] for one in course.stage_configs), widest, strict=True)):
            taken = min(spare, most - 1)
            total, spare = total + cost * (1 + taken), spare - taken
        return total
