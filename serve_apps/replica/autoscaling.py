"""Decides how many replicas to run. Serve averages what the replicas report, and applies the delays and the bounds."""

import math
from typing import Any, NamedTuple

_FULL_KV_USE = 0.85
_SHRINK_BELOW = 0.7
"""A replica is removed only if the rest would then be at most this full, because adding it back means a model load."""


class ReplicaLoad(NamedTuple):
    """Describes how busy a replica is. `requests` includes those that are `waiting`."""

    requests: float
    waiting: float
    kv_use: float

    def with_queue(self, queued: float) -> "ReplicaLoad":
        """Add the replica's share of the router's queue."""
        return ReplicaLoad(self.requests + queued, self.waiting + queued, self.kv_use)

    def demand(self, max_seqs: int) -> float:
        """Return how many replicas this load needs. A replica with waiting requests counts as at least full."""
        running = max((self.requests - self.waiting) / max_seqs, self.kv_use / _FULL_KV_USE)
        return max(running, 1) + self.waiting / max_seqs if self.waiting else running


def replicas_wanted(demand: float, target: int, max_fit: int) -> int:
    """Return the new replica count, given the current `target`. It never grows beyond `max_fit`."""
    if demand > target:
        return max(min(math.ceil(demand), max_fit), target)
    return max(min(math.ceil(demand / _SHRINK_BELOW), target), 1)


def policy(context: Any) -> tuple[int, dict[str, Any]]:
    """Apply `replicas_wanted` to the replicas' statistics. `application` gives Serve this function by name."""
    demands = (context.aggregated_metrics or {}).get("demand")
    fits = (context.raw_metrics or {}).get("replicas_that_fit", {})
    if not demands:
        return context.target_num_replicas, {}
    max_fit = max((series[-1].value for series in fits.values() if series), default=0)
    return replicas_wanted(sum(demands.values()), context.target_num_replicas, int(max_fit)), {}
