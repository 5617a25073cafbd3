"""Defines the Prometheus metrics for the router and for the cards."""

import math
import time
from collections.abc import Iterator, Mapping, Sequence

from prometheus_client import CollectorRegistry, Counter, Histogram, Metric, ProcessCollector
from prometheus_client.core import GaugeMetricFamily

from rigserve.cluster.host.readings import READINGS, GpuReading
from rigserve.serve_apps.router.queueing.capacity import QueuedRequest
from rigserve.serve_apps.router.queueing.pool import Pool
from rigserve.serve_apps.router.queueing.power import PowerLimiter
from rigserve.serve_apps.router.records.usage import UsageRecorder
from rigserve.serve_apps.router.requests.keys import Keyring

_WAITS_S = (0.01, 0.1, 0.5, 1, 2, 5, 10, 30, 60, 120, 300, 600, 1800)


class RouterMetrics:
    power_limiter: PowerLimiter | None = None

    def __init__(self, usage: UsageRecorder) -> None:
        self._usage, self._registry = usage, CollectorRegistry()
        ProcessCollector("rigserve_router", registry=self._registry)

        def counter(name: str, text: str, *labels: str) -> Counter:
            return Counter(name, text, ("model", *labels), "rigserve", registry=self._registry)

        def waits(name: str, text: str) -> Histogram:
            return Histogram(name, text, ("model",), "rigserve", registry=self._registry, buckets=_WAITS_S)

        self._requests = counter(
            "requests", "Requests by how they ended. 499: the client left.", "key", "api", "status"
        )
        self._tokens = counter("tokens", "Tokens: prompt (computed), cached and generated.", "key", "kind")
        self._retries = counter("retries", "Requests sent again or continued because their replica was lost.")
        self._turns = counter("conversation_turns", "Later turns, by whether they kept their replica.", "outcome")
        self._queue_wait = waits("queue_wait_seconds", "Time from arrival to admission.")
        self._first_token = waits("first_token_seconds", "Time from arrival to a stream's first token.")

    def follow(self, pools: Mapping[str, Pool], keyring: Keyring) -> None:
        """Describe these from now on. Call this before `collect`."""
        self._pools, self._keyring = pools, keyring
        for model in pools:  # Prometheus sees no increase in a series that starts above zero.
            self._retries.labels(model)
            self._queue_wait.labels(model)
            self._first_token.labels(model)
            for outcome in ("stayed", "moved"):
                self._turns.labels(model, outcome)

    def answered(self, model: str, key: str, api: str, status: int) -> None:
        """Count a finished request by its HTTP status."""
        self._requests.labels(model, key, api, status).inc()

    def admitted(self, model: str, request: QueuedRequest, attempt: int) -> None:
        """Record the wait and the choice of replica on a first attempt, and count a later attempt as a retry."""
        if attempt:
            self._retries.labels(model).inc()
            return
        self._queue_wait.labels(model).observe(time.monotonic() - request.arrived_s)
        if request.home:
            self._turns.labels(model, "stayed" if request.replica is request.home else "moved").inc()

    def first_token(self, model: str, seconds: float) -> None:
        self._first_token.labels(model).observe(seconds)

    def served(self, model: str, request: QueuedRequest) -> None:
        """Count the tokens of a request that has left its replica."""
        prompt, cached, generated, _ = request.usage
        for kind, tokens in {"prompt": max(prompt - cached, 0), "cached": cached, "generated": generated}.items():
            self._tokens.labels(model, request.key.name, kind).inc(tokens)

    def collect(self, cards: Sequence[GpuReading]) -> list[Metric]:
        return [*self._registry.collect(), *self._state(), *_card_gauges(cards)]

    def _state(self) -> Iterator[Metric]:
        valid = self._keyring.file_is_valid
        yield GaugeMetricFamily("rigserve_key_file_valid", "0 while the key file cannot be read.", valid)
        recording = self._usage.is_writable
        yield GaugeMetricFamily("rigserve_usage_recorded", "0 while the record of use cannot be written.", recording)
        if power_limiter := self.power_limiter:
            yield GaugeMetricFamily("rigserve_power_limit_watts", "The configured power limit.", power_limiter.limit_w)
            draw_w = math.nan if power_limiter.draw_w is None else power_limiter.draw_w
            yield GaugeMetricFamily("rigserve_power_watts", "The draw that is compared with the limit.", draw_w)
        ready = GaugeMetricFamily("rigserve_ready_replicas", "Replicas that take requests.", labels=["model"])
        queued = GaugeMetricFamily("rigserve_queued_requests", "Requests in the router's queue.", labels=["model"])
        labels = ["model", "replica"]
        running = GaugeMetricFamily("rigserve_running_sequences", "Sequences given to a replica.", labels=labels)
        reserved = GaugeMetricFamily("rigserve_kv_reserved_ratio", "Fraction of KV cache reserved.", labels=labels)
        for model, pool in self._pools.items():
            ready.add_metric([model], len(pool.ready))
            queued.add_metric([model], len(pool.admission.waiting))
            for name, replica in pool.replicas.items():
                running.add_metric([model, name], replica.capacity.sequences)
                reserved.add_metric([model, name], min(replica.capacity.tokens / replica.capacity.pool_tokens, 1))
        yield from (ready, queued, running, reserved)


def _card_gauges(cards: Sequence[GpuReading]) -> Iterator[Metric]:
    for name in ("readable", *READINGS):
        gauge = GaugeMetricFamily(f"rigserve_gpu_{name}", "From NVML.", labels=["host", "gpu"])
        for card in cards:
            if (value := (card.readings | {"readable": bool(card.readings)}).get(name)) is not None:
                gauge.add_metric([card.host, str(card.gpu)], value)
        yield gauge
