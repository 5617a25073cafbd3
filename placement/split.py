"""The best layer split along one route, by dynamic programming over the cuts.

Times are whole nanoseconds, so that splits which only move equal layers between equal cards tie exactly.
"""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from placement.memory import MemoryModel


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
    """Compares in the order of preference among splits whose `peak` does not matter."""

    total: int
    peak: float
    shortfall: float
    """The pool, negated, and counted only up to what is enough."""
    spread: int
    """The sum of squared prefill times, which is least when they are even."""
    cuts: tuple[int, ...]


@dataclass(frozen=True)
class Aim:
    value: Callable[[float, float], float]
    """From a split's total and peak; lower is better, and it never falls when either rises."""
    peak: str
    """What `peak` is the largest of: each stage's `time`, its negated `pool`, or `nothing`."""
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


def best_split(
    legs: Sequence[Leg], ends: Sequence[Collection[int]], aim: Aim, floor: Sequence[int], beat: float
) -> tuple[Split | None, int]:
    """The best split whose value is at most `beat`, and how many partial splits it took to find.

    Stage i ends on one of `ends[i]`. `floor[n]` is the least time that the layers from n on can take.
    """
    value, enough, by_time, by_pool = aim.value, aim.enough, aim.peak == "time", aim.peak == "pool"
    fronts: dict[int, list[tuple[int, float, float, int, tuple[int, ...]]]] = {0: [(0, -1e30, -enough, 0, (0,))]}
    hops_left, work = sum(leg.hop for leg in legs), 0
    for (capacity, time, prefill, hop), allowed in zip(legs, ends, strict=True):
        hops_left -= hop
        reached: dict[int, list[tuple[int, float, float, int, tuple[int, ...]]]] = {end: [] for end in allowed}
        for start, front in fronts.items():
            for end, pool in enumerate(capacity.pools(start), start + 1):
                if end not in reached:
                    continue
                own = time[end] - time[start] + hop
                own_peak = own if by_time else -pool if by_pool else 0
                if value(front[0][0] + own, own_peak) > beat:
                    break
                rest, own_spread = floor[end] + hops_left, (prefill[end] - prefill[start]) ** 2
                work += len(front)
                for total, peak, shortfall, spread, cuts in front:
                    total, peak = total + own, max(peak, own_peak)
                    if value(total + rest, peak) <= beat:
                        reached[end].append((total, peak, max(shortfall, -pool), spread + own_spread, (*cuts, end)))
        fronts = {}
        for end, found in reached.items():
            for partial in sorted(found):
                # One with a greater total is worth keeping only for a lower peak.
                if end not in fronts or partial[1] < fronts[end][-1][1]:
                    fronts.setdefault(end, []).append(partial)
    whole = [Split(*found) for front in fronts.values() for found in front]
    return min(whole, key=lambda split: (value(split.total, split.peak), *split[2:]), default=None), work
