"""Finds the best pipeline of one TP size: routes are taken in order of a lower bound, and each is split exactly."""

import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import NamedTuple

from rigserve.common.errors import UserError
from rigserve.placement.cost.pipeline import Pipeline
from rigserve.placement.cost.speed import PipelineLoad
from rigserve.placement.cost.stage_config import StageConfig, stage_config_for
from rigserve.placement.hardware.groups import Group, groups_of, hop_between
from rigserve.placement.hardware.rig import Rig
from rigserve.placement.hardware.topology import distance
from rigserve.placement.models.shape import ModelShape
from rigserve.placement.options import Goal, PlanOptions
from rigserve.placement.search.routes import Route, routes
from rigserve.placement.search.split import Aim, Floor, Leg, best_split, least_peak, windows
from rigserve.placement.search.tables import Costs, Course

DRAFT_COUNTS = (0, 1, 2, 3)
EFFORT = 250_000
"""Partial splits to try before settling for the best so far. Counted and not timed, so that results repeat."""


@dataclass(frozen=True)
class Brief:
    goal: Goal
    need: float
    """The least pool to accept."""
    enough: float
    """Among equally fast pipelines a larger pool is preferred, up to this."""
    prompt_tokens: int


class Found(NamedTuple):
    rank: tuple[float, ...]
    """Lower is better. It starts with the goal's value, and can be compared across TP sizes."""
    pipeline: Pipeline
    tokens: int
    """The pool, counted up to the brief's `enough`."""
    settled: bool = True
    """False if effort ran out before every route was tried or ruled out."""


def cache_choices(shape: ModelShape, options: PlanOptions) -> tuple[bool, ...]:
    """Whether to try a 16-bit cache, an 8-bit one, or both."""
    if options.kv_cache or not shape.sparse:
        return (options.kv_cache not in (None, "bf16"),)
    return False, True


class Search:
    def __init__(self, rig: Rig, shape: ModelShape, options: PlanOptions, tp: int) -> None:
        self._rig, self._shape, self._options = rig, shape, options
        groups = [group for host in rig.hosts for group in groups_of(host, tp)]
        self.refusals: list[UserError] = []
        """Why some groups cannot run what the options ask for."""
        indices: dict[StageConfig, int] = {}
        self._stage_config_of: dict[bool, dict[Group, int]] = {}
        for eight_bit in cache_choices(shape, options):
            usable = self._stage_config_of[eight_bit] = {}
            for group in groups:
                try:
                    usable[group] = indices.setdefault(stage_config_for(group, shape, options, eight_bit), len(indices))
                except UserError as refusal:
                    self.refusals.append(refusal)
        self._costs = Costs(shape, rig.network, options, list(indices))
        self._host_order = {host.name: index for index, host in enumerate(rig.hosts)}
        self._card_order = {name: index for index, name in enumerate(sorted({g.card.name for g in groups}))}
        self.courses = dict(self._courses())

    def _courses(self) -> Iterator[tuple[Course, Route]]:
        """One route for each course: the first, which keeps to the order of the rig file."""
        speed, stages = self._costs.speed(0), self._options.stages
        lengths = range(stages or 1, (stages or self._shape.layers) + 1)
        seen = set()
        for eight_bit, usable in self._stage_config_of.items():
            scores = [
                {group: self._costs.times(one, 0, load.work)[-1] for group, one in usable.items()}
                for load in (speed.decode(1, 1), speed.prefill(speed.engine.batched_tokens))
            ]
            scores.append({group: -group.card.memory_mib for group in usable})
            scores.append(dict.fromkeys(usable, 0))
            for route in routes(list(usable), [score.__getitem__ for score in scores], lengths, self._options.hosts):
                course = Course(tuple(usable[g] for g in route), tuple(map(hop_between, route, route[1:])), eight_bit)
                if course not in seen:
                    seen.add(course)
                    yield course, route

    def _load(self, brief: Brief, drafts: int, stages: int) -> PipelineLoad | None:
        speed = self._costs.speed(drafts)
        if brief.goal == "context":
            return None
        if brief.goal == "prefill":
            return speed.prefill(brief.prompt_tokens)
        return speed.decode(speed.engine.max_seqs if brief.goal == "throughput" else 1, stages)

    def _bound(self, course: Course, drafts: int, brief: Brief, ends: Sequence[range]) -> float:
        """No split of this course has a lower value."""
        load = self._load(brief, drafts, len(ends))
        if load is None:
            models = [self._costs.capacity(one, drafts, brief.need).memory for one in course.stage_configs]
            weights, token_bytes = map(min, zip(*(model.whole_model() for model in models), strict=True))
            return -max(0, sum(model.budget for model in models) - weights) / token_bytes
        total = self._costs.least_total(course, drafts, load.work, ends)
        return load.seconds(total, total / len(ends)) / load.tokens

    def _cut_choices(self, ends: Sequence[range]) -> Iterator[tuple[Sequence[Collection[int]], bool]]:
        """Cuts at indexer layers only, then anywhere, at the price of relaying top-k selections with every hop."""
        shape, given = self._shape, self._options.layers
        anywhere = [[cut] for cut in accumulate(given)] if given else [list(window) for window in ends]
        clean = [[cut for cut in cuts if cut == shape.layers or shape.starts_cleanly(cut)] for cuts in anywhere]
        if all(clean):
            yield clean, False
        if clean != anywhere:
            yield anywhere, True

    def _ends(self, course: Course, drafts: int, brief: Brief) -> list[range] | None:
        return windows(
            [self._costs.capacity(one, drafts, brief.need) for one in course.stage_configs], self._shape.layers
        )

    def _split(self, course: Course, drafts: int, brief: Brief, beat: float) -> tuple[list[Found], int]:
        ends = self._ends(course, drafts, brief)
        if ends is None:
            return [], 0
        speed, load = self._costs.speed(drafts), self._load(brief, drafts, len(ends))
        work, prefill = load.work if load else None, speed.prefill(brief.prompt_tokens).work
        aim = Aim(load.batches - 1 if load else 1, load is None, brief.enough)
        tokens = load.tokens if load else 1
        rest = self._costs.least_rest(course, drafts, work)
        least_total = self._costs.least_total(course, drafts, work, ends)
        route, stage_configs = (
            self.courses[course],
            tuple(self._costs.stage_configs[one] for one in course.stage_configs),
        )
        results, effort = [], 0
        for cuts, relay in self._cut_choices(ends):
            legs = [
                Leg(
                    self._costs.capacity(one, drafts, brief.need),
                    self._costs.times(one, drafts, work),
                    self._costs.times(one, drafts, prefill),
                    hop,
                )
                for one, hop in zip(course.stage_configs, self._costs.hops(course, work, relay), strict=True)
            ]
            floor = Floor(least_total, -math.inf if aim.by_pool else least_peak(legs) if aim.weight else 0, rest)
            # The extra half nanosecond keeps ties, which rounding would otherwise lose.
            split, spent = best_split(legs, cuts, aim, floor, beat * tokens + 0.5)
            effort += spent + 20 * len(legs)
            if split:
                beat = (split.total + aim.weight * split.peak) / tokens
                rank = (
                    *(beat, split.shortfall, course.eight_bit, relay),
                    *(course.crossings.count("network"), course.crossings.count("socket"), len(route)),
                    *(sum(distance(group.link) for group in route), split.spread),
                    # What remains settles ties without reference to the cards' numbers.
                    *(self._host_order[group.host.name] for group in route),
                    *(distance(group.link) for group in route),
                    *(self._card_order[group.card.name] for group in route),
                    *split.cuts,
                    *(crossing == "socket" for crossing in course.crossings),
                    *(group.crowd for group in route),
                )
                pipeline = Pipeline(
                    speed.shape, speed.network, speed.engine, route, stage_configs, split.cuts, speed.constants
                )
                results.append(Found(rank, pipeline, int(-split.shortfall)))
        return results, effort

    def best(self, brief: Brief, drafts: Sequence[int] | None = None, effort: int = EFFORT) -> Found | None:
        if drafts is None:
            drafts = DRAFT_COUNTS if self._shape.mtp else (0,)
            drafts = drafts if self._options.mtp is None else (self._options.mtp,)
        drafts = [count for count in drafts if count or not self._options.pipespec]
        queue = [
            (self._bound(course, count, brief, ends), index, count, course)
            for index, course in enumerate(self.courses)
            for count in drafts
            if (ends := self._ends(course, count, brief))
        ]
        best: tuple[Found, Course] | None = None
        settled = True
        for bound, _, count, course in sorted(queue):
            beat = best[0].rank[0] if best else math.inf
            if bound > beat or (best and effort < 0):
                settled = bound > beat
                break
            results, spent = self._split(course, count, brief, beat)
            effort -= spent
            for found in results:
                if best is None or found.rank < best[0].rank:
                    best = found, course
        if best is None:
            return None
        # With the pool fixed, ties are settled by balance alone, also between stages that do not limit the pool.
        found, course = best
        fixed = replace(brief, need=found.tokens, enough=found.tokens)
        balanced, _ = self._split(course, found.pipeline.engine.mtp, fixed, found.rank[0])
        return min(balanced, key=lambda other: other.rank, default=found)._replace(settled=settled)
