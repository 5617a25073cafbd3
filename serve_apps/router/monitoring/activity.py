"""Says what each request is doing and how fast recent ones ran, for the status page's question "why is it slow?"."""

import time
from statistics import median
from typing import Any

from rigserve.serve_apps.router.queueing.capacity import QueuedRequest
from rigserve.serve_apps.router.queueing.pool import Pool, Replica

MAX_LISTED = 64
"""The status lists this many of a model's waiting requests, oldest first."""
_MIN_DECODE_TOKENS, _MIN_PREFILL_TOKENS = 16, 1024
"""A shorter run says more about latency than about speed."""


def _request(request: QueuedRequest, now_s: float) -> dict[str, Any]:
    prompt_tokens = request.usage.prompt if request.counted else None
    return {"id": request.id, "key": request.key.name, "age_s": now_s - request.arrived_s, "prompt": prompt_tokens}


def waiting_requests(pool: Pool) -> list[dict[str, Any]]:
    now_s, oldest = time.monotonic(), sorted(pool.admission.waiting, key=lambda each: each.joined)[:MAX_LISTED]
    return [_request(each, now_s) | {"reason": pool.admission.why_waiting(each)} for each in oldest]


def running_requests(replica: Replica, prefills: dict[str, list[int]]) -> list[dict[str, Any]]:
    """Describe a replica's requests. `prefills` gives the cached and the computed tokens of those in their prefill."""
    now_s, described = time.monotonic(), []
    for request in replica.capacity.running:
        prompt, cached, generated, _ = request.usage
        if generated and not request.catching_up:
            phase, computed = "decode", prompt
        else:
            phase = "prefill" if request.id in prefills else "starting"
            cached, computed = prefills.get(request.id, (0, 0))
        progress = {"phase": phase, "cached": cached, "computed": computed, "generated": generated}
        described.append(_request(request, now_s) | progress | {"decode_tok_s": request.decode_tok_s})
    return described


def recent_speed(replica: Replica) -> dict[str, float | None]:
    """Return the medians of the replica's latest requests, with the sizes at which to predict the same."""
    decodes = [each for each in replica.recent if each.decode_tok_s and each.usage.generated >= _MIN_DECODE_TOKENS]
    prefills = [
        (tokens, tokens / (each.first_token_s - each.admitted_s))
        for each in replica.recent
        if each.first_token_s > each.admitted_s
        and (tokens := each.usage.prompt - each.usage.cached) >= _MIN_PREFILL_TOKENS
    ]
    return {
        "decode_tok_s": median(each.decode_tok_s or 0 for each in decodes) if decodes else None,
        "context": median(each.usage.prompt for each in decodes) if decodes else None,
        "prefill_tok_s": median(speed for _, speed in prefills) if prefills else None,
        "prefill_tokens": median(tokens for tokens, _ in prefills) if prefills else None,
    }
