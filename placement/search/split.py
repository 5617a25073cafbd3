"""The best layer split along one route, by dynamic programming over the cuts.

Times are whole nanoseconds, so that splits which only move equal layers between equal cards tie exactly.
"""

import math
from bisect import bisect_right
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from rigserve.placement.cost.memory import MemoryModel


class Capacity:
    """The runs of layers that a station can hold with a pool of at least `need` tokens."""

    def __init__(self, memory: MemoryModel, layers: int, context: int | None, need: float) -> None:
        self.memory, self._context = memory, context
        self.furthest = []
        """By first layer, the end of the longest such run. It equals the first layer where there is none."""
        end = 0
        for start in range(layers):
            end = max(end, start)
            while end < layers and memory.tokens(start, end + 1, context) >= need:
                end += 1
            self.furthest.append(end)
        self.earliest = [
            next((start for start in range(end) if self.furthest[start] >= end), end) for end in range(layers + 1)
        ]
        self._pools: dict[int, list[int]] = {}

    def pools(self, start: int) -> list[int]:
        """For runs of 1, 2, ... layers."""
        if start not in self._pools:
            ends = range(start + 1, self.furthest[start] + 1)
            self._pools[start] = [self.memory.tokens(start, end, self._context) for end in ends]
        return self._pools[start]


class Leg(NamedTuple):
    """A stage of a route. Its times are running totals by layer, and the last includes the head and drafting."""

    capacity: Capacity
    time: Sequence[int]
    prefill: Sequence[int]
    hop: int


class Split(NamedTuple):
    total: int
    peak: float
    shortfall: float
    """The pool, negated, and counted only up to what is enough."""
    spread: int
    """The sum of squared prefill times, which is least when they are even."""
    cuts: tuple[int, ...]


_Partial = tuple[int, float, float, int, tuple[int, ...]]
"""The fields of a Split, for the stages so far. A plain tuple is several times faster to make."""


class Floor(NamedTuple):
    """What no split of a route can go below."""

    total: int
    peak: float
    rest: Sequence[int]
    """The time of the layers from each one on."""


@dataclass(frozen=True)
class Aim:
    """A split's value is its total time plus `weight` times its peak. Lower is better."""

    weight: float
    by_pool: bool
    """Whether the peak is the smallest pool, negated, and not the slowest stage's time."""
    enough: float


def windows(capacities: Sequence[Capacity], layers: int) -> list[range] | None:
    """Where each stage can end, given what the stages before and after it hold. None if the layers cannot fit."""
    count, latest, end = len(capacities), [], 0
    for index, capacity in enumerate(capacities):
        end = min(capacity.furthest[end], layers - (count - 1 - index))
        latest.append(end)
    if end < layers:
        return None
    found = []
    for index in reversed(range(count)):
        found.append(range(max(end, index + 1), latest[index] + 1))
        end = capacities[index].earliest[found[-1].start]
    return found[::-1] if end == 0 and all(found) else None


def least_peak(legs: Sequence[Leg]) -> int:
    """A time that the slowest stage of every split reaches, found by filling the stages in order up to a limit."""
    layers = len(legs[0].time) - 1

    def holds_all(limit: int) -> bool:
        end = 0
        for capacity, time, _, hop in legs:
            end = max(end, min(capacity.furthest[end], bisect_right(time, time[end] + limit - hop) - 1))
            if end == layers:
                return True
        return False

    low, high = 0, max(leg.time[-1] + leg.hop for leg in legs)
    while high - low > 1 + high // 500:
        middle = (low + high) // 2
        low, high = (low, middle) if holds_all(middle) else (middle, high)
    return low


def _best_under(
    legs: Sequence[Leg], ends: Sequence[Collection[int]], aim: Aim, floor: Floor, limit: float
) -> tuple[Split | None, int]:
    weight, by_pool = aim.weight, aim.by_pool
    highest = (limit - floor.total) / weight if weight else math.inf
    fronts: dict[int, list[_Partial]] = {0: [(0, floor.peak, -aim.enough, 0, (0,))]}
    hops_left, work = sum(leg.hop for leg in legs), 0
    for (capacity, time, prefill, hop), allowed in zip(legs, ends, strict=True):
        hops_left -= hop
        reached: dict[int, list[_Partial]] = {end: [] for end in allowed}
        for start, front in fronts.items():
            for end, pool in enumerate(capacity.pools(start), start + 1):
                own = time[end] - time[start] + hop
                own_peak = -pool if by_pool else own if weight else 0
                if own_peak > highest:
                    break
                if end not in reached:
                    continue
                left, own_spread = limit - floor.rest[end] - hops_left, (prefill[end] - prefill[start]) ** 2
                work += len(front)
                for total, peak, shortfall, spread, cuts in front:
                    total, peak = total + own, peak if peak > own_peak else own_peak
                    if total + weight * peak <= left:
                        reached[end].append((total, peak, max(shortfall, -pool), spread + own_spread, (*cuts, end)))
        fronts = {}
        for end, found in reached.items():
            # Later stages can only erase the lead of a lower peak, so a greater total must be paid for already.
            best = math.inf
            for partial in sorted(found):
                if (value := partial[0] + weight * partial[1]) < best:
                    best = value
                    fronts.setdefault(end, []).append(partial)
    return next((Split(*front[-1]) for front in fronts.values()), None), work


def best_split(
    legs: Sequence[Leg], ends: Sequence[Collection[int]], aim: Aim, floor: Floor, beat: float
) -> tuple[Split | None, int]:
    """The best split whose value is at most `beat`, and how many partial splits it took to find.

    Stage i ends on one of `ends[i]`.
    """
    least, work = floor.total + aim.weight * floor.peak, 0
    if least > beat:
        return None, 0
    # A tight limit prunes nearly everything, so a few widening tries cost less than one without a limit.
    for limit in (*(least * slack for slack in (1.02, 1.1, 1.5) if 0 < least * slack < beat), beat):
        split, spent = _best_under(legs, ends, aim, floor, limit)
        work += spent
        if split:
            break
    return split, work
