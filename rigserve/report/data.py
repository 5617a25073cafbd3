"""Turns a Proposal into JSON. docs/planning.md lists the keys; later releases may add keys but not change them."""

from typing import Any

from rigserve.placement.constants import ERROR
from rigserve.placement.cost.memory import GIB
from rigserve.placement.cost.proposal import ModelFacts, Prediction, Proposal, SessionSpeeds
from rigserve.placement.plan import Plan


def _sessions(speeds: SessionSpeeds | None) -> dict[str, Any] | None:
    if speeds is None:
        return None
    return {
        "count": speeds.sessions.conversations,
        "context": speeds.sessions.tokens,
        "decode_tok_s": round(speeds.decode_tok_s, 1),
        "first_token_s": round(speeds.first_token_s, 2),
    }


def _model(facts: ModelFacts) -> dict[str, Any]:
    size = facts.kv_bytes_per_token
    return facts._asdict() | {"kv_bytes_per_token": int(size) if size == int(size) else size}


def _predicted(predicted: Prediction | None, context_drafts: bool) -> dict[str, Any] | None:
    if predicted is None:
        return None
    return {
        "step_ms": round(predicted.step_ms, 2),
        "decode_tok_s": round(predicted.decode_tok_s[1], 1),
        "streams_tok_s": {str(count): round(rate, 1) for count, rate in predicted.decode_tok_s.items()},
        "plain_tok_s": round(predicted.plain_tok_s, 1),
        "by_workload": {name: round(rate, 1) for name, rate in predicted.workloads.by_name(context_drafts).items()},
        "spread_tok_s": {str(count): round(rate, 1) for count, rate in predicted.spread_tok_s.items()},
        "prefill_tok_s": round(predicted.prefill_tok_s),
        "prompt_tokens": predicted.prompt_tokens,
        "sessions": _sessions(predicted.sessions),
    }


def _summary(plan: Plan, pool: int | None, predicted: Prediction | None) -> dict[str, Any]:
    layout = plan.layout
    return {
        "tp": layout.tp,
        "dcp": layout.dcp,
        "context": layout.context,
        "max_seqs": layout.max_seqs,
        "mtp": layout.mtp,
        "drafter": layout.drafter and layout.drafter.path,
        "draft_weights": layout.draft_weights,
        "pipespec": layout.pipespec,
        "context_drafts": layout.context_drafts,
        "host_cache_tokens": layout.host_cache_tokens,
        "disk_cache_bytes": layout.disk_cache_bytes,
        "kv_pool_tokens": pool,
        "stages": [
            {
                "host": placement.host,
                "gpus": list(placement.gpus),
                **stage.model_dump(exclude={"host"}),
                "link": placement.link,
            }
            for stage, placement in zip(layout.stages, plan.assignment.placements, strict=True)
        ],
        "predicted": _predicted(predicted, layout.context_drafts),
    }


def proposal_data(proposal: Proposal) -> dict[str, Any]:
    data = _summary(proposal.plan, proposal.kv_pool_tokens, proposal.predicted)
    for stage, memory in zip(data["stages"], proposal.memory, strict=False):
        sizes = {"budget": memory.budget, "weights": memory.weights, "buffers": memory.buffers, "kv": memory.room}
        stage["memory_gib"] = {name: round(size / GIB, 2) for name, size in sizes.items()}
        stage["kv_tokens"] = memory.tokens
    return data | {
        "model": proposal.model and _model(proposal.model),
        "runnable": not proposal.cannot_run,
        "error": ERROR if proposal.checked else dict.fromkeys(ERROR),
        "bottlenecks": dict(proposal.bottlenecks),
        "reasons": [f"{choice}: {why}" for choice, why in proposal.reasons],
        "notes": list(proposal.notes),
        "runners_up": [
            {"label": other.label, **_summary(other.plan, other.kv_pool_tokens, other.predicted)}
            for other in proposal.runners_up
        ],
    }
