"""Builds `/status.json`, which the status page draws."""

import asyncio
import json
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from prometheus_client.parser import text_string_to_metric_families

from rigserve.cluster.host.readings import GpuReading
from rigserve.serve_apps.protocol import link
from rigserve.serve_apps.router.monitoring.activity import recent_speed, running_requests, waiting_requests
from rigserve.serve_apps.router.queueing.pool import Pool, Replica

_BUSY = "rigserve_stage_busy_seconds_total"
_CHUNKS = "rigserve_pipespec_chunks_total"
_COUNTERS = {
    "generated": "vllm:generation_tokens_total",
    "prompt": "vllm:prefix_cache_queries_total",
    "cached": "vllm:prefix_cache_hits_total",
    "drafted": "vllm:spec_decode_num_draft_tokens_total",
    "accepted": "vllm:spec_decode_num_accepted_tokens_total",
}


async def status(pools: Mapping[str, Pool], pages: Mapping[str, str], cards: Sequence[GpuReading]) -> dict[str, Any]:
    """Describe each model's queue and replicas. Counters are totals, so a rate needs two readings and `clock_s`."""
    readings = {(card.host, card.gpu): card.readings for card in cards}
    models = []
    for (model, pool), activity in zip(
        pools.items(), await asyncio.gather(*map(_activity, pools.values())), strict=True
    ):
        waiting = Counter(request.key.name for request in pool.admission.waiting)
        running = Counter(request.key.name for each in pool.replicas.values() for request in each.capacity.running)
        keys = [{"name": name, "running": running[name], "queued": waiting[name]} for name in sorted(waiting | running)]
        models.append(
            {
                "name": model,
                "queued": waiting.total(),
                "max_queued": pool.admission.max_queued,
                "queue_timeout_s": pool.admission.timeout_s,
                "keys": keys,
                "waiting": waiting_requests(pool),
                "replicas": [
                    _replica(each, pages.get(name, ""), readings) | _doing(each, json.loads(activity.get(name, "{}")))
                    for name, each in pool.replicas.items()
                ],
            }
        )
    return {"clock_s": time.monotonic(), "models": models}


async def _activity(pool: Pool) -> dict[str, str]:
    return await pool.scrape(link.ACTIVITY, lambda replica: json.dumps(recent_speed(replica)).encode())


def _doing(replica: Replica, activity: dict[str, Any]) -> dict[str, Any]:
    return {
        "requests": running_requests(replica, activity.get("prefills", {})),
        "speed": {"recent": recent_speed(replica), "predicted": activity.get("predicted")},
    }


def _totals(page: str) -> dict[tuple[str, str], float]:
    """Return the counters that the page needs from a replica's Prometheus text, by name and by stage or outcome."""
    names = (_BUSY, _CHUNKS, *_COUNTERS.values())
    wanted = "\n".join(line for line in page.split("\n") if line.startswith(names))
    return {
        (sample.name, sample.labels.get("stage") or sample.labels.get("outcome", "")): sample.value
        for family in text_string_to_metric_families(wanted)
        for sample in family.samples
    }


def _replica(replica: Replica, page: str, readings: Mapping[tuple[str, int], dict[str, float]]) -> dict[str, Any]:
    report, totals = replica.report, _totals(page)
    stages = [
        stage
        | {
            "busy_s": totals.get((_BUSY, str(index))),
            "cards": [{"index": gpu, **readings.get((stage["host"], gpu), {})} for gpu in stage["gpus"]],
        }
        for index, stage in enumerate(report.stages)
    ]
    return {
        "name": replica.address.replica,
        "state": "ready" if replica.ready else "draining" if report.draining else "down",
        "sequences": replica.capacity.sequences,
        "max_seqs": report.max_seqs,
        "in_engine": report.requests,
        "kv_use": report.kv_use,
        "pool_tokens": report.pool_tokens,
        "context": report.context,
        "tokens": {kind: totals.get((name, "")) for kind, name in _COUNTERS.items()},
        "pipespec_chunks": {outcome: totals.get((_CHUNKS, outcome)) for outcome in ("stood", "dropped")},
        "stages": stages,
    }
