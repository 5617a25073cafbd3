"""Read the server's Prometheus metrics, under vLLM's names and rigserve's."""

import asyncio
import math
from contextlib import suppress
from typing import NamedTuple, Self

from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.samples import Sample

from rigserve.validate.client.endpoint import Endpoint

_SETTLE_S, _SETTLE_POLLS = 0.1, 20
_NAMES = {
    "prompt_tokens": "vllm:prompt_tokens_total",
    "prefill_s": "vllm:request_prefill_time_seconds_sum",
    "finished": "vllm:request_prefill_time_seconds_count",
    "steps": "vllm:spec_decode_num_drafts_total",
    "drafted": "vllm:spec_decode_num_draft_tokens_total",
    "accepted": "vllm:spec_decode_num_accepted_tokens_total",
    "preemptions": "vllm:num_preemptions_total",
}


async def samples(endpoint: Endpoint, prefixes: tuple[str, ...]) -> list[Sample]:
    """Return the finite samples whose names start with one of `prefixes`, or none if `/metrics` cannot be read."""
    lines = (await endpoint.get_page("/metrics")).decode(errors="replace").split("\n")
    with suppress(ValueError, IndexError):
        families = text_string_to_metric_families("\n".join(line for line in lines if line.startswith(prefixes)))
        return [sample for family in families for sample in family.samples if math.isfinite(sample.value)]
    return []


class Counters(NamedTuple):
    """This holds vLLM's counters for the model under test. A counter is None if the server lacks it."""

    prompt_tokens: float | None
    prefill_s: float | None
    finished: float | None
    steps: float | None
    drafted: float | None
    accepted: float | None
    preemptions: float | None

    @classmethod
    async def read(cls, endpoint: Endpoint) -> Self:
        totals: dict[str, float] = {}
        for sample in await samples(endpoint, tuple(_NAMES.values())):
            if sample.labels.get("model_name", endpoint.model) == endpoint.model:
                totals[sample.name] = totals.get(sample.name, 0) + sample.value
        return cls(**{field: totals.get(name) for field, name in _NAMES.items()})

    async def delta(self, endpoint: Endpoint, requests: int = 0) -> "Counters":
        """Return how much each counter has grown since this reading. A counter that was reset gives None.

        A server may count a request a moment after it has answered, so this waits briefly for `requests` to be counted.
        """
        for _ in range(_SETTLE_POLLS):
            pairs = zip(self, await self.read(endpoint), strict=True)
            delta = Counters(*(None if a is None or b is None or b < a else b - a for a, b in pairs))
            if delta.finished is None or delta.finished >= requests:
                break
            await asyncio.sleep(_SETTLE_S)
        return delta

    @property
    def acceptance(self) -> float | None:
        return self.accepted / self.drafted if self.drafted and self.accepted is not None else None

    @property
    def tokens_per_step(self) -> float | None:
        return 1 + self.accepted / self.steps if self.steps and self.accepted is not None else None
