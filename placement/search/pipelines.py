"""Finds the best pipeline of one TP and DCP size, by branch and bound over the routes."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, product
from typing import NamedTuple

from rigserve.common.errors import UserError
from rigserve.placement.cost.pipeline import Pipeline
from rigserve.placement.cost.speed import SHORT_CONTEXT, PipelineLoad
from rigserve.placement.cost.stage_config import StageConfig, stage_config_for
from rigserve.placement.hardware.groups import Group, Route, groups_of, hop_between
from rigserve.placement.hardware.rig import Rig
from rigserve.placement.hardware.topology import distance
from rigserve.placement.models.shape import ModelShape
from rigserve.placement.options import Goal, PlanOptions
from rigserve.placement.plan import VLLM_CACHE_TYPES
from rigserve.placement.search.routes import routes_to_try
from rigserve.placement.search.shares import shares
from rigserve.placement.search.split import LowerBounds, Objective, StageCosts, best_split, end_ranges, least_peak
from rigserve.placement.search.tables import CostTables, RouteKey

EFFORT = 250_000
"""The search stops after trying this many partial splits. It counts them instead of timing, so that results repeat."""


@dataclass(frozen=True)
class Criteria:
    """What a search optimises, and how large a pool it demands."""

    goal: Goal
    min_pool: float
    """A pipeline whose pool holds fewer tokens than this is rejected."""
    pool_cap: float
    """Among equally fast pipelines the larger pool wins, but tokens beyond this many do not count."""
    prompt_tokens: int


class Candidate(NamedTuple):
    """A pipeline that meets the criteria, with what is needed to compare it with others."""

    sort_key: tuple[float, ...]
    """The value, and then the tie-breakers. Lower is better, and keys can be compared across TP sizes."""
    pipeline: Pipeline
    pool: int
    """The pool in tokens, capped at the criteria's `pool_cap`."""
    complete: bool = True
    """False if the search used up its effort before it had tried or ruled out every route."""

    @property
    def value(self) -> float:
        return self.sort_key[0]


def _eight_bit_choices(shape: ModelShape, options: PlanOptions) -> tuple[bool, ...]:
    """Return which KV caches to try: False stands for bf16, and True for a quantised one."""
    if options.kv_cache or not shape.sparse:
        return (options.kv_cache not in (None, "bf16"),)
    return False, True


class Search:
    """Holds the routes and cost tables of one TP and DCP size, so that `best` can be called with many criteria."""

    def __init__(self, rig: Rig, shape: ModelShape, options: PlanOptions, tp: int) -> None:
        self._shape, self._options = shape, options
        self._shares = shares([group for host in rig.hosts for group in groups_of(host, tp)], options)
        groups = [group for share in self._shares for group in share]
        self.refusals: list[UserError] = []
        """The errors that say why some groups cannot run what the options ask for."""
        indices: dict[StageConfig, int] = {}
        self._config_of: dict[str, dict[Group, int]] = {}
        """For each of vLLM's cache types, this maps each usable group to the index of its StageConfig."""
        for eight_bit, group in product(_eight_bit_choices(shape, options), groups):
            try:
                config = stage_config_for(group, shape, options, eight_bit)
            except UserError as refusal:
                self.refusals.append(refusal)
            else:
                usable = self._config_of.setdefault(VLLM_CACHE_TYPES[config.kv_cache], {})
                usable[group] = indices.setdefault(config, len(indices))
        self._tables = CostTables(shape, rig.network, options, list(indices))
        self._host_order = {host.name: index for index, host in enumerate(rig.hosts)}
        self._card_order = {name: index for index, name in enumerate(sorted({g.card.name for g in groups}))}
        self.routes = self._distinct_routes()

    def _distinct_routes(self) -> dict[RouteKey, Route]:
        """Return the routes to try. Of those that cost the same it keeps the first, which follows the rig file."""
        speed, stages = self._tables.speed(0), self._options.stages
        one_stage = self._shape.family.pipeline_problem() and not self._options.estimate
        lengths = range(stages or 1, (stages or (1 if one_stage else self._shape.most_stages)) + 1)
        routes: dict[RouteKey, Route] = {}
        for (cache_type, configs), share in product(self._config_of.items(), self._shares):
            eight_bit = cache_type != VLLM_CACHE_TYPES["bf16"]
            usable = {group: configs[group] for group in share if group in configs}
            # Groups are ranked by decode time, by prefill time, by memory, and by the size of their host alone.
            scores = [
                {group: self._tables.times(config, 0, load.work)[-1] for group, config in usable.items()}
                for load in (speed.decode(1, 1), speed.prefill(speed.engine.batched_tokens))
            ]
            scores.append({group: -group.card.memory_mib for group in usable})
            scores.append(dict.fromkeys(usable, 0))
            for route in routes_to_try(list(usable), scores, lengths, self._options.hosts):
                key = RouteKey(tuple(usable[g] for g in route), tuple(map(hop_between, route, route[1:])), eight_bit)
                routes.setdefault(key, route)
        return routes

    def _load(self, criteria: Criteria, drafts: int, stages: int) -> PipelineLoad | None:
        """Return the workload whose time the goal minimises, or None if the goal is the pool."""
        speed = self._tables.speed(drafts)
        if criteria.goal == "context":
            return None
        if criteria.goal == "prefill":
            return speed.prefill(criteria.prompt_tokens)
        sessions = self._options.sessions
        streams, context = (
            (sessions.conversations, sessions.tokens) if sessions else (speed.engine.max_seqs, SHORT_CONTEXT)
        )
        return speed.decode(streams if criteria.goal == "throughput" else 1, stages, context)

    def _bound(self, key: RouteKey, drafts: int, criteria: Criteria, ends: Sequence[range]) -> float:
        """Return a lower bound on the value of any split of this route, by assuming perfectly even stages."""
        load = self._load(criteria, drafts, len(ends))
        if load is None:
            models = [capacity.memory for capacity in self._tables.capacities(key, drafts, criteria.min_pool)]
            weights, token_bytes = map(min, zip(*(model.whole_model() for model in models), strict=True))
            return -max(0, sum(model.budget for model in models) - weights) / token_bytes
        total = self._tables.least_total(key, drafts, load.work, ends)
        drafting = self._tables.shared_drafting(key.configs[-1], drafts, load.work)
        return load.seconds(total + drafting, total / len(ends)) / load.tokens

    def _cut_choices(self, ends: Sequence[range]) -> Iterator[tuple[list[list[int]], bool]]:
        """Yield the layers at which each stage may end, and whether the hops must then relay the top-k selection.

        The first choice cuts only before layers that have an indexer, and needs no relay. The second cuts anywhere.
        """
        shape, given = self._shape, self._options.layers
        anywhere = [[cut] for cut in accumulate(given)] if given else [list(cuts) for cuts in ends]
        no_relay = [[cut for cut in cuts if cut == shape.layers or not shape.needs_relay(cut)] for cuts in anywhere]
        if all(no_relay):
            yield no_relay, False
        if no_relay != anywhere:
            yield anywhere, True

    def _ends(self, key: RouteKey, drafts: int, criteria: Criteria) -> list[range] | None:
        return end_ranges(self._tables.capacities(key, drafts, criteria.min_pool), self._shape.layers)

    def _split(self, key: RouteKey, drafts: int, criteria: Criteria, to_beat: float) -> tuple[list[Candidate], int]:
        """Return the route's best split for each choice of cuts, if it is no worse than `to_beat`, and the effort."""
        ends, tables, route = self._ends(key, drafts, criteria), self._tables, self.routes[key]
        if ends is None:
            return [], 0
        speed, load = tables.speed(drafts), self._load(criteria, drafts, len(ends))
        work, prefill = load.work if load else None, speed.prefill(criteria.prompt_tokens).work
        objective = Objective(load.batches - 1 if load else 1, load is None, criteria.pool_cap)
        tokens, drafting = load.tokens if load else 1, tables.shared_drafting(key.configs[-1], drafts, work)
        least_total, least_rest = tables.least_total(key, drafts, work, ends), tables.least_rest(key, drafts, work)
        configs = tuple(tables.stage_configs[config] for config in key.configs)
        capacities, candidates, effort = tables.capacities(key, drafts, criteria.min_pool), [], 0
        for cuts, relay in self._cut_choices(ends):
            stages = [
                StageCosts(capacity, tables.times(config, drafts, work), tables.times(config, drafts, prefill), hop)
                for config, capacity, hop in zip(key.configs, capacities, tables.hops(key, work, relay), strict=True)
            ]
            peak = -math.inf if objective.by_pool else least_peak(stages) if objective.weight else 0
            bounds = LowerBounds(least_total, peak, least_rest)
            # The extra half nanosecond keeps ties, which rounding would otherwise lose.
            split, spent = best_split(stages, cuts, objective, bounds, to_beat * tokens - drafting + 0.5)
            effort += spent + 20 * len(stages)
            if split:
                to_beat = (split.total + drafting + objective.weight * split.peak) / tokens
                sort_key = (
                    *(to_beat, split.negated_pool, key.eight_bit, relay),
                    *(key.crossings.count("network"), key.crossings.count("socket"), len(route)),
                    *(sum(distance(group.link) for group in route), split.imbalance),
                    # The rest breaks ties in a way that does not depend on how the cards are numbered.
                    *(self._host_order[group.host.name] for group in route),
                    *(distance(group.link) for group in route),
                    *(self._card_order[group.card.name] for group in route),
                    *split.cuts,
                    *(crossing == "socket" for crossing in key.crossings),
                    *(group.crowd for group in route),
                )
                pipeline = Pipeline(
                    speed.shape, speed.network, speed.engine, route, configs, split.cuts, speed.constants
                )
                candidates.append(Candidate(sort_key, pipeline, int(-split.negated_pool)))
        return candidates, effort

    def best(self, criteria: Criteria, drafts: Sequence[int] | None = None, effort: int = EFFORT) -> Candidate | None:
        """Return the best pipeline, or None if none fits. `drafts` lists the numbers of draft tokens to try."""
        if drafts is None:
            drafts = self._shape.draft_counts if self._options.mtp is None else (self._options.mtp,)
        drafts = [count for count in drafts if count or not self._options.pipespec]
        queue = [
            (self._bound(key, count, criteria, ends), index, count, key)
            for index, key in enumerate(self.routes)
            for count in drafts
            if (ends := self._ends(key, count, criteria))
        ]
        best: tuple[Candidate, RouteKey] | None = None
        complete = True
        for bound, _, count, key in sorted(queue):
            to_beat = best[0].value if best else math.inf
            if bound > to_beat or (best and effort < 0):
                complete = bound > to_beat
                break
            candidates, spent = self._split(key, count, criteria, to_beat)
            effort -= spent
            for candidate in candidates:
                if best is None or candidate.sort_key < best[0].sort_key:
                    best = candidate, key
        if best is None:
            return None
        # Split the winner again with its pool fixed. Ties then go to the most even prefill, also among the stages that
        # do not limit the pool.
        winner, key = best
        same_pool = replace(criteria, min_pool=winner.pool, pool_cap=winner.pool)
        balanced, _ = self._split(key, winner.pipeline.engine.mtp, same_pool, winner.value)
        return min(balanced, key=lambda each: each.sort_key, default=winner)._replace(complete=complete)
