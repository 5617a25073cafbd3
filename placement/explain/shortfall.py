"""Explains why a model does not fit, and finds the nearest options that would."""

import math
from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import replace

from rigserve.common.errors import UserError
from rigserve.placement.cost.memory import GIB
from rigserve.placement.hardware.rig import Rig
from rigserve.placement.models.shape import ModelShape
from rigserve.placement.options import DEFAULT_BATCHED_TOKENS, PlanOptions, Sessions
from rigserve.placement.search.choose import Chooser
from rigserve.placement.search.pipelines import Candidate

HIGHEST_UTILIZATION = 0.97
"""No published rig runs at a higher `memory_utilization` than this."""
REMEDY_EFFORT = 30_000
SESSION_STEP = 8 * 1024


def quick_fit(rig: Rig, shape: ModelShape, options: PlanOptions) -> Candidate | None:
    """Return some pipeline that keeps the options, or None if none fits."""
    try:
        chooser = Chooser(rig, shape, options)
    except UserError:
        return None
    return next(iter(chooser.ranking(chooser.criteria("latency", chooser.min_pools()[-1]), REMEDY_EFFORT)), None)


def _fewer_sessions(rig: Rig, shape: ModelShape, options: PlanOptions, sessions: Sessions) -> Iterator[str]:
    """Yield the most conversations of the same length that fit, and the longest of the same number."""

    def too_much(change: dict[str, int]) -> bool:
        return not quick_fit(rig, shape, options.model_copy(update={"sessions": sessions.model_copy(update=change)}))

    if count := bisect_left(range(1, sessions.conversations), True, key=lambda n: too_much({"conversations": n})):
        yield f"--sessions {count}x{sessions.tokens}"
    lengths = range(SESSION_STEP, sessions.tokens, SESSION_STEP)
    if steps := bisect_left(lengths, True, key=lambda tokens: too_much({"tokens": tokens})):
        yield f"--sessions {sessions.conversations}x{steps * SESSION_STEP // 1024}K"


def _remedies(rig: Rig, shape: ModelShape, options: PlanOptions, dcp: int) -> Iterator[str]:
    """Yield single changes that make the model fit, each checked by planning with it.

    `dcp` is the DCP size of the plan that came closest to fitting.
    """

    def without(*names: str) -> Candidate | None:
        return quick_fit(rig, shape, options.model_copy(update=dict.fromkeys(names)))

    if options.layers and (candidate := without("layers")):
        pipeline = candidate.pipeline
        tp = "" if options.tp else f"--tp {pipeline.tp} "
        yield f"{tp}--layers {','.join(map(str, pipeline.split))}"
    if options.kv_cache == "bf16" and shape.sparse and (candidate := without("kv_cache")):
        yield f"--kv-cache {'fp8' if options.kernels == 'stock' else 'int8'}"
    if options.dcp and (candidate := without("dcp")):
        yield f"--dcp {candidate.pipeline.engine.dcp}"
    if options.draft_weights == "bf16" and without("draft_weights"):
        yield "--draft-weights int8"
    if options.max_batched_tokens and without("max_batched_tokens"):
        yield f"--max-batched-tokens {DEFAULT_BATCHED_TOKENS}"
    if (options.kv_bytes or options.kv_pages) and without("kv_bytes", "kv_pages"):
        yield "no --kv-cache-memory-bytes or --num-gpu-blocks-override"
    if options.kernels == "stock" and without("kernels"):
        yield "--kernels auto"
    open_ended = options.model_copy(update={"context": None, "prompt_tokens": None, "dcp": dcp})
    if options.context and (candidate := quick_fit(rig, shape, open_ended)):
        chooser = Chooser(rig, shape, open_ended)
        longest = chooser.context((chooser.ranking(chooser.criteria("context", 1), REMEDY_EFFORT) or [candidate])[0])
        if longest < options.context:
            yield f"--context {longest}"
    if options.sessions:
        yield from _fewer_sessions(rig, shape, options, options.sessions)
    if options.mtp and without("mtp"):
        yield "--mtp 0"
    if shape.sparse and quick_fit(rig, shape, options.model_copy(update={"kv_cache": "nvfp4"})):
        yield "--kv-cache nvfp4"
    if options.tp and (candidate := without("tp")):
        yield f"--tp {candidate.pipeline.tp}"
    if options.hosts and without("hosts"):
        yield "leaving out --hosts"
    hosts = tuple(
        host.model_copy(update={"memory_utilization": max(host.memory_utilization, HIGHEST_UTILIZATION)})
        for host in rig.hosts
    )
    if hosts != rig.hosts and quick_fit(rig.model_copy(update={"hosts": hosts}), shape, options):
        yield f"memory_utilization: {HIGHEST_UTILIZATION} in the rig file"


def does_not_fit(rig: Rig, shape: ModelShape, options: PlanOptions, chooser: Chooser) -> UserError:
    """Return an error that names the stage which lacks the most memory, and says what would make the model fit."""
    context = chooser.min_pools()[-1]
    closest = chooser.ranking(chooser.criteria("context", -math.inf), REMEDY_EFFORT)[0].pipeline
    memory = closest.memory(context)
    index = max(range(len(memory)), key=lambda stage: memory[stage].need - memory[stage].budget)
    stage, group = memory[index], closest.groups[index]
    dcp = f", DCP{closest.engine.dcp}" if closest.engine.dcp > 1 else ""
    sessions = options.sessions
    load = f" with {sessions.conversations} session(s) of {sessions.tokens:,} tokens" if sessions else ""
    message = (
        f"the model does not fit at a context of {context:,}{load}. "
        f"{'With' if options.layers else 'At best, with'} TP{len(group.gpus)}{dcp} and layers "
        f"{','.join(map(str, closest.split))}, stage {index} on {group.host.name} needs "
        f"{stage.need / GIB:.2f} GiB a card ({stage.weights / GIB:.2f} weights, "
        f"{stage.buffers / GIB:.2f} buffers, {stage.cache_need / GIB:.2f} cache) and has "
        f"{stage.budget / GIB:.2f} GiB ({group.host.memory_utilization:g} of a {group.card.name}). "
    )
    if stage.fixed and stage.need <= stage.budget:
        pool = replace(closest, engine=replace(closest.engine, sessions=None)).pool_tokens(context)
        message = f"vLLM's arguments fix the KV cache at {pool:,} tokens, too few for a context of {context:,}{load}. "
        if not options.context:
            return UserError(f"{message}Raise that size, or give a shorter --context")
    if remedies := list(_remedies(rig, shape, options, closest.engine.dcp)):
        return UserError(f"{message}It would fit with {', or with '.join(remedies)}")
    if options != (bare := PlanOptions(replicas=options.replicas, estimate=options.estimate)) and quick_fit(
        rig, shape, bare
    ):
        return UserError(f"{message}No single change is enough, but it fits with every option left out")
    lacking = len(group.gpus) * sum(stage.need - stage.budget for stage in memory)
    # Each further card needs its own buffers, so it adds only the rest of its budget.
    cards = options.replicas * max(1, math.ceil(lacking / max(1, stage.budget - stage.buffers)))
    return UserError(f"{message}Add at least {cards} more {group.card.name}, or use a smaller checkpoint")
