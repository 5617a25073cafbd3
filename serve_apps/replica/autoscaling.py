"""How many replicas to run. Serve averages what replicas report, and applies the delays and the bounds."""

import math
from typing import Any, NamedTuple

_FULL_KV_USE = 0.85
_SHRINK_BELOW = 0.7
"""A replica is given up only if the rest would then be at most this full, since getting it back takes a load."""


class ReplicaLoad(NamedTuple):
    requests: float
    waiting: float
    kv_use: float

    def with_queue(self, queued: float) -> "ReplicaLoad":
        """Adds the replica's share of the router's queue."""
        return ReplicaLoad(self.requests + queued, self.waiting + queued, self.kv_use)

    def demand(self, max_seqs: int) -> float:
        """In replicas. One that makes requests wait is full, whether it lacks sequences or KV room."""
        running = max((self.requests - self.waiting) / max_seqs, self.kv_use / _FULL_KV_USE)
        return max(running, 1) + self.waiting / max_seqs if self.waiting else running


def replicas_wanted(demand: float, target: int, that_fit: int) -> int:
    if demand > target:
        return max(min(math.ceil(demand), that_fit), target)
    return max(min(math.ceil(demand / _SHRINK_BELOW), target), 1)


def policy(context: Any) -> tuple[int, dict[str, Any]]:
    demands = (context.aggregated_metrics or {}).get("demand")
    fits = (context.raw_metrics or {}).get("replicas_that_fit", {})
    if not demands:
        return context.target_num_replicas, {}
    that_fit = max((series[-1].value for series in fits.values() if series), default=0)
    return replicas_wanted(sum(demands.values()), context.target_num_replicas, int(that_fit)), {}
