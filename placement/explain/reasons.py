"""Says why each choice in a pipeline was made."""

from collections.abc import Iterable, Iterator, Sequence

from rigserve.placement.cost.memory import GIB
from rigserve.placement.cost.pipeline import Pipeline
from rigserve.placement.cost.speed import Terms, tokens_per_step
from rigserve.placement.cost.stage_config import stock_has_custom
from rigserve.placement.hardware.groups import crossings
from rigserve.placement.hardware.rig import Rig
from rigserve.placement.options import DEFAULT_PROMPT_TOKENS, PlanOptions
from rigserve.placement.search.pipelines import Candidate

GOAL_NAMES = {
    "latency": "the fastest single stream",
    "throughput": "the most tokens per second over all streams",
    "prefill": "the fastest prefill",
    "context": "the largest KV pool",
}


def listed(items: Iterable[object]) -> str:
    return ", ".join(dict.fromkeys(map(str, items)))


def _tp(pipeline: Pipeline, options: PlanOptions, ranking: Sequence[Candidate]) -> str:
    if options.tp:
        return "the checkpoint's EXL3 experts are cut for this size" if pipeline.shape.exl3 else "as given"
    if len(ranking) == 1:
        return f"no other TP size holds {'these sessions' if options.sessions else 'this context'}"
    margin = abs(ranking[1].value / ranking[0].value - 1)
    by = f" by {margin:.1%}" if all(config.card.has_speed for config in pipeline.stage_configs) else ""
    return f"gives {GOAL_NAMES[options.goal]}, and beats TP{ranking[1].pipeline.tp}{by}"


def _dcp(pipeline: Pipeline, options: PlanOptions, context: int) -> str:
    speed, prompt = pipeline.speed, min(options.prompt_tokens or DEFAULT_PROMPT_TOKENS, context)
    step, chunk = (Terms.total(pipeline.stage_terms(load)) for load in (speed.in_batches(1, 1), speed.prefill(prompt)))
    why = "as given" if options.dcp else "a smaller size would not hold the context, or only with fewer draft tokens"
    return (
        f"{why}; the KV pool is {pipeline.engine.dcp} times as large, and the DCP exchanges take "
        f"{1e3 * step.exchanges:.1f} ms of a step and {chunk.exchanges / sum(chunk):.0%} of prefill"
    )


def _split(pipeline: Pipeline, options: PlanOptions) -> str:
    why = "as given" if options.layers else f"gives {GOAL_NAMES[options.goal]} of the splits that fit"
    if not options.layers and len(pipeline.groups) > 1 and pipeline.shape.most_stages < pipeline.shape.layers:
        why += " and that vLLM allows"
    if not pipeline.shape.sparse or len(pipeline.groups) == 1:
        return why
    if not pipeline.relays:
        return f"{why}; every stage starts on an indexer layer, so no hop carries a top-k selection"
    starts = listed(cut for cut in pipeline.cuts[1:-1] if pipeline.shape.needs_relay(cut))
    return f"{why}; there is no indexer on layer {starts}, so every hop also carries the top-k selection"


def _cache(pipeline: Pipeline, options: PlanOptions) -> str:
    if options.kv_cache:
        return "as given"
    if not pipeline.shape.sparse:
        whose = "our" if pipeline.shape.family.KERNELS == "portable" else "vLLM's own"
        return f"the plan runs {whose} kernels, with this format for this model and card"
    if pipeline.stage_configs[0].kv_cache == "bf16":
        return "an 8-bit KV cache would gain no context or speed here"
    sizes = [pipeline.shape.kv_bytes_per_token(cache) for cache in (pipeline.stage_configs[0].kv_cache, "bf16")]
    return f"takes {sizes[0]:,.0f} bytes per token; bf16 takes {sizes[1]:,.0f}, which would cost context or speed"


def _all_reduce(pipeline: Pipeline, options: PlanOptions) -> str:
    if options.all_reduce in ("nccl", "custom"):
        return "as given"
    causes = []
    for config in pipeline.stage_configs:
        if config.all_reduce == "custom":
            causes.append("vLLM's custom all-reduce where a stage's cards have P2P inside one switch, or NVLink")
        elif not config.peer_access:
            causes.append("NCCL where there is no P2P")
        elif not stock_has_custom(config.tp, config.link):
            causes.append(f"NCCL, since vLLM's custom all-reduce does not serve TP{config.tp} on these links")
        else:
            causes.append("NCCL where a stage's cards span more than one switch")
    return "; ".join(dict.fromkeys(causes))


def reasons(
    rig: Rig, pipeline: Pipeline, options: PlanOptions, context: int, ranking: Sequence[Candidate]
) -> Iterator[tuple[str, str]]:
    """Yield each choice that the plan makes, with the reason for it."""
    shape, configs, drafts = pipeline.shape, pipeline.stage_configs, pipeline.engine.mtp
    goal = GOAL_NAMES[options.goal]
    if options.replicas > 1:
        why = "as given; these cards are the first replica's, and the layout suits the weakest that any may claim"
        yield f"Replicas {options.replicas}", why
    if sessions := options.sessions:
        why = f"as given; every stage holds {sessions.conversations} conversation(s) of that length at once"
        yield f"Sessions {sessions.conversations} x {sessions.tokens:,}", why
    yield f"TP{pipeline.tp}", _tp(pipeline, options, ranking)
    if pipeline.engine.dcp > 1:
        yield f"DCP{pipeline.engine.dcp}", _dcp(pipeline, options, context)
    if pipeline.tp > 1:
        why = "each stage takes the most closely linked cards that its host has left"
        yield f"Links {listed(config.link for config in configs)}", why
        yield f"All-reduce {listed(config.all_reduce for config in configs)}", _all_reduce(pipeline, options)
    if len(configs) > 1:
        hosts, sockets = crossings(pipeline.groups)
        why = f"{'as given; ' if options.hosts else ''}{hosts} hop(s) cross hosts, and {sockets} cross CPU sockets"
        yield f"Route {listed(group.host.name for group in pipeline.groups)}", why
    yield f"Layers {','.join(map(str, pipeline.split))}", _split(pipeline, options)
    yield f"Cache {listed(config.kv_cache for config in configs)}", _cache(pipeline, options)
    if shape.sparse:
        given = options.kernels in ("portable", "stock")
        why = "as given" if given else "our own kernels start on every card, and need no CUDA toolkit"
        why = "DCP runs only on our own kernels" if pipeline.engine.dcp > 1 else why
        yield f"Kernels {listed(config.kernels for config in configs)}", why
    if shape.mtp:
        why = "as given" if options.mtp is not None else f"this many draft tokens give {goal}"
        tokens = tokens_per_step(drafts, pipeline.constants.acceptance)
        yield f"Drafts {drafts}", f"{why}; a step is assumed to yield {tokens:.2f} tokens" if drafts else why
    if drafts and shape.on_our_kernels and not options.drafter:
        gains = "a quantised MTP layer saves memory and time, and cannot change an answer"
        why = "the MTP layer's experts are already quantised" if pipeline.engine.draft_weights == "bf16" else gains
        why = shape.draft_problem(pipeline.tp) or why
        yield f"Draft weights {pipeline.engine.draft_weights}", "as given" if options.draft_weights else why
    if drafts and len(configs) > 1:
        gains = "a lone request's next draft tokens fill the idle stages"
        why = gains if pipeline.pipespec else "it is known to help only from 3 stages and 2 draft tokens up"
        why = why if shape.family.restores_caches else "it cannot roll back this model's states or sliding windows"
        why = "it needs the model's own MTP layer" if options.drafter else why
        yield f"PipeSpec {'on' if pipeline.pipespec else 'off'}", why if options.pipespec is None else "as given"
    if options.host_cache:
        gib = dict.fromkeys((group.host.name for group in pipeline.groups), 0.0)
        for group, stage in zip(pipeline.groups, pipeline.memory(context), strict=True):
            gib[group.host.name] += options.host_cache * stage.host_cache_token_bytes * pipeline.tp / GIB
        needs = listed(f"{size:.1f} GiB on {host}" for host, size in gib.items())
        yield f"Host cache {options.host_cache:,}", f"as given; pins {needs}, in /dev/shm"
    if options.disk_cache:
        # A host's ranks have equal shares, and a page needs its part on every rank.
        names = [group.host.name for group in pipeline.groups]
        sizes = zip(names, pipeline.memory(context), strict=True)
        token_bytes = max(names.count(host) * pipeline.tp * stage.host_cache_token_bytes for host, stage in sizes)
        holds = f"as given, on each host; holds about {int(options.disk_cache / token_bytes):,} tokens"
        yield f"Disk cache {options.disk_cache.human_readable(decimal=True)}", holds
    longest = "the longest that fits, with a margin for error in the predicted KV pool"
    why = "the model's limit" if context == shape.max_context else longest
    yield f"Context {context:,}", "as given" if options.context else why
    used = {(group.host.name, gpu) for group in pipeline.groups for gpu in group.gpus}
    if idle := sum(host.gpu_count for host in rig.hosts) - len(used):
        why = "the given stages need no more" if options.stages else f"no pipeline with more cards is better for {goal}"
        yield f"{idle} card(s) idle", why
