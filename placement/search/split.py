"""Finds the best split of the layers along one route, by dynamic programming over the cuts.

A stage holds the layers `[start, end)`. Times are whole nanoseconds, so that splits which only move equal layers
between equal cards tie exactly.
"""

import math
from bisect import bisect_right
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from rigserve.placement.cost.memory import MemoryModel
from rigserve.placement.models.shape import ModelShape

AllowedEnds = Sequence[Collection[int]]
"""For each stage, the layers at which it may end."""


class Capacity:
    """Says which runs of layers a stage can hold while it keeps a pool of at least `min_pool` tokens."""

    def __init__(self, memory: MemoryModel, shape: ModelShape, context: int | None, min_pool: float) -> None:
        self.memory, self._context, layers = memory, context, shape.layers
        self.forbidden_ends = shape.forbidden_ends
        self.max_end = []
        """`max_end[start]` is the end of the longest run from `start` that fits, or `start` if none does."""
        end = 0
        for start in range(layers):
            end = max(end, start)
            while end < layers and memory.tokens(start, end + 1, context) >= min_pool:
                end += 1
            self.max_end.append(end)
        self.min_start = [
            next((start for start in range(end) if self.max_end[start] >= end), end) for end in range(layers + 1)
        ]
        """`min_start[end]` is the start of the longest run up to `end` that fits, or `end` if none does."""
        self._pools: dict[int, list[int]] = {}

    def pools(self, start: int) -> list[int]:
        """Return the stage's pool with 1, 2, ... layers from `start`, for as many layers as fit."""
        if start not in self._pools:
            ends = range(start + 1, self.max_end[start] + 1)
            self._pools[start] = [self.memory.tokens(start, end, self._context) for end in ends]
        return self._pools[start]


class StageCosts(NamedTuple):
    """What any run of layers would cost on one stage of a route."""

    capacity: Capacity
    time: Sequence[int]
    """The layers `[start, end)` take `time[end] - time[start]`. The last layer includes the head and drafting."""
    prefill: Sequence[int]
    """The same running totals for a prefill chunk. They only break ties."""
    hop: int
    """The time of the hop into this stage."""


class Split(NamedTuple):
    """One split of the layers, with the figures by which splits are compared. Lower is better in each."""

    total: int
    """The sum of the stages' times, hops included."""
    peak: float
    """The slowest stage's time, or the negated pool if the objective is `by_pool`."""
    negated_pool: float
    """The pool, capped at the objective's `pool_cap`, and negated."""
    imbalance: int
    """The sum of the stages' squared prefill times, which is least when they are even."""
    cuts: tuple[int, ...]


_Partial = tuple[int, float, float, int, tuple[int, ...]]
"""A partial split has the fields of a Split, for the stages so far. A plain tuple is several times faster to make."""


class LowerBounds(NamedTuple):
    """No split of a route has a lower total or peak than these."""

    total: int
    peak: float
    rest: Sequence[int]
    """The layers from `n` on take at least `rest[n]`."""


@dataclass(frozen=True)
class Objective:
    """The split with the least `total + weight * peak` wins."""

    weight: float
    by_pool: bool
    """If true, the peak is the negated pool instead of the slowest stage's time, so the largest pool wins."""
    pool_cap: float


def end_ranges(capacities: Sequence[Capacity], layers: int) -> list[range] | None:
    """Return the range in which each stage must end for all the layers to fit, or None if they cannot fit.

    Filling the stages from the front gives each one's latest end, and filling them from the back gives its earliest.
    """
    count, latest, end = len(capacities), [], 0
    for index, capacity in enumerate(capacities):
        end = min(capacity.max_end[end], layers - (count - 1 - index))
        latest.append(end)
    if end < layers:
        return None
    ranges = []
    for index in reversed(range(count)):
        ranges.append(range(max(end, index + 1), latest[index] + 1))
        end = capacities[index].min_start[ranges[-1].start]
    return ranges[::-1] if end == 0 and all(ranges) else None


def least_peak(stages: Sequence[StageCosts]) -> int:
    """Return a lower bound on the slowest stage's time.

    It bisects on a time limit, and tests each limit by filling the stages in order up to it.
    """
    layers = len(stages[0].time) - 1

    def holds_all(limit: int) -> bool:
        end = 0
        for capacity, time, _, hop in stages:
            end = max(end, min(capacity.max_end[end], bisect_right(time, time[end] + limit - hop) - 1))
            if end == layers:
                return True
        return False

    low, high = 0, max(stage.time[-1] + stage.hop for stage in stages)
    while high - low > 1 + high // 500:
        middle = (low + high) // 2
        low, high = (low, middle) if holds_all(middle) else (middle, high)
    return low


def _best_under(
    stages: Sequence[StageCosts], ends: AllowedEnds, objective: Objective, bounds: LowerBounds, limit: float
) -> tuple[Split | None, int]:
    """Run the dynamic programme once, dropping each partial split whose value is sure to exceed `limit`."""
    weight, by_pool = objective.weight, objective.by_pool
    max_peak = (limit - bounds.total) / weight if weight else math.inf
    # For each cut, the Pareto front of the partial splits that end there.
    fronts: dict[int, list[_Partial]] = {0: [(0, bounds.peak, -objective.pool_cap, 0, (0,))]}
    hops_left, effort = sum(stage.hop for stage in stages), 0
    for (capacity, time, prefill, hop), allowed in zip(stages, ends, strict=True):
        hops_left -= hop
        reached: dict[int, list[_Partial]] = {end: [] for end in allowed}
        for start, front in fronts.items():
            forbidden = capacity.forbidden_ends[start]
            for end, pool in enumerate(capacity.pools(start), start + 1):
                own_time = time[end] - time[start] + hop
                own_peak = -pool if by_pool else own_time if weight else 0
                if own_peak > max_peak:
                    break
                if end not in reached or end in forbidden:
                    continue
                budget, squared = limit - bounds.rest[end] - hops_left, (prefill[end] - prefill[start]) ** 2
                effort += len(front)
                for total, peak, negated_pool, imbalance, cuts in front:
                    total, peak = total + own_time, peak if peak > own_peak else own_peak
                    if total + weight * peak <= budget:
                        reached[end].append((total, peak, max(negated_pool, -pool), imbalance + squared, (*cuts, end)))
        fronts = {}
        for end, partials in reached.items():
            # A slow stage later on can erase the advantage of a lower peak, but never that of a lower total. So a
            # partial split is kept only if its value is better than that of every one with a lower total.
            best = math.inf
            for partial in sorted(partials):
                if (value := partial[0] + weight * partial[1]) < best:
                    best = value
                    fronts.setdefault(end, []).append(partial)
    return next((Split(*front[-1]) for front in fronts.values()), None), effort


def best_split(
    stages: Sequence[StageCosts], ends: AllowedEnds, objective: Objective, bounds: LowerBounds, limit: float
) -> tuple[Split | None, int]:
    """Return the best split whose value is at most `limit`, if any, and the number of partial splits tried."""
    least, effort = bounds.total + objective.weight * bounds.peak, 0
    if least > limit:
        return None, 0
    # A tight limit prunes nearly everything, so a few widening tries cost less than one without a limit.
    for trial in (*(least * slack for slack in (1.02, 1.1, 1.5) if 0 < least * slack < limit), limit):
        split, spent = _best_under(stages, ends, objective, bounds, trial)
        effort += spent
        if split:
            break
    return split, effort
