"""Exports the counters that the stages write to Ray's key-value store as Prometheus metrics."""

import json
from collections.abc import Iterator
from typing import Any

from prometheus_client.core import CounterMetricFamily
from prometheus_client.registry import Collector
from ray.experimental import internal_kv

from rigserve.cluster.state.background import Latest
from rigserve.placement.launch.settings import Launch

STORE_S = 0.5
"""A scrape waits this long for the store, and then gives the counters that it last read."""


class PipelineCollector(Collector):
    def __init__(self, launch: Launch) -> None:
        self.keys = [launch.activity_key(stage) for stage in range(len(launch.plan.layout.stages))]
        self._totals = Latest[list[dict[str, Any]]](self._read_totals, [{} for _ in self.keys], STORE_S)

    def _read_totals(self) -> list[dict[str, Any]]:
        return [json.loads(internal_kv._internal_kv_get(key) or "{}") for key in self.keys]

    def collect(self) -> Iterator[CounterMetricFamily]:
        stages = self._totals.get()
        busy = CounterMetricFamily(
            "rigserve_stage_busy_seconds",
            "Time that a stage has computed. Its rate is the fraction of time that the stage is busy.",
            labels=["stage"],
        )
        for index, totals in enumerate(stages):
            busy.add_metric([str(index)], totals.get("busy_s", 0))
        yield busy
        chunks = CounterMetricFamily("rigserve_pipespec_chunks", "Speculative chunks.", labels=["outcome"])
        for outcome in ("stood", "dropped"):
            chunks.add_metric([outcome], stages[-1].get(outcome, 0))
        yield chunks
        copied = CounterMetricFamily(
            "rigserve_context_draft_tokens", "Draft tokens that were copied from the context.", labels=["outcome"]
        )
        for outcome in ("drafted", "accepted"):
            copied.add_metric([outcome], stages[-1].get(f"context_{outcome}", 0))
        yield copied

    def prefills(self) -> dict[str, list[int]]:
        """Return the cached and the computed tokens of each prompt in its prefill, by the engine's id for it."""
        return dict(self._totals.get()[-1].get("prefills", {}))

    def forget(self) -> None:
        """Delete this replica's counters from the store."""
        for key in self.keys:
            internal_kv._internal_kv_del(key)
