"""Puts a chosen pipeline into words: why it was chosen, what limits it, and how far to trust its figures."""

from collections.abc import Iterable, Iterator, Sequence

from rigserve.placement.cost.memory import GIB
from rigserve.placement.cost.pipeline import Pipeline
from rigserve.placement.cost.proposal import Prediction
from rigserve.placement.cost.speed import Terms, tokens_per_step
from rigserve.placement.cost.stage_config import stock_has_custom
from rigserve.placement.hardware.groups import crossings
from rigserve.placement.hardware.rig import Rig
from rigserve.placement.options import DEFAULT_PROMPT_TOKENS, PlanOptions
from rigserve.placement.search.choose import CONTEXT_SHARE
from rigserve.placement.search.pipelines import Candidate

MEASURED_CARDS = ("cmp-170hx", "rtx-pro-6000")
MEASURED_MODEL = ("glm_moe_dsa", 78, 6144)
MEASURED_BYTES = (400e9, 460e9)

GOAL_NAMES = {
    "latency": "the fastest single stream",
    "throughput": "the most tokens per second over all streams",
    "prefill": "the fastest prefill",
    "context": "the largest KV pool",
}
TERM_NAMES = {
    "weights": "reading weights",
    "experts": "reading experts",
    "launches": "kernel launches",
    "collectives": "all-reduces",
    "exchanges": "DCP exchanges",
    "hops": "pipeline hops",
}


def _listed(items: Iterable[object]) -> str:
    return ", ".join(dict.fromkeys(map(str, items)))


def _tp(pipeline: Pipeline, options: PlanOptions, ranking: Sequence[Candidate]) -> str:
    if options.tp:
        return "the checkpoint's EXL3 experts are cut for this size" if pipeline.shape.exl3 else "as given"
    if len(ranking) == 1:
        return "no other TP size holds this context"
    margin = abs(ranking[1].value / ranking[0].value - 1)
    by = f" by {margin:.1%}" if all(config.card.has_speed for config in pipeline.stage_configs) else ""
    return f"gives {GOAL_NAMES[options.optimize or 'latency']}, and beats TP{ranking[1].pipeline.tp}{by}"


def _dcp(pipeline: Pipeline, options: PlanOptions, context: int) -> str:
    speed, prompt = pipeline.speed, min(options.prompt_tokens or DEFAULT_PROMPT_TOKENS, context)
    step, chunk = (Terms.total(pipeline.stage_terms(load)) for load in (speed.in_batches(1, 1), speed.prefill(prompt)))
    why = "as given" if options.dcp else "a smaller size would not hold the context, or only with fewer draft tokens"
    return (
        f"{why}; the KV pool is {pipeline.engine.dcp} times as large, and the DCP exchanges take "
        f"{1e3 * step.exchanges:.1f} ms of a step and {chunk.exchanges / sum(chunk):.0%} of prefill"
    )


def _split(pipeline: Pipeline, options: PlanOptions) -> str:
    why = "as given" if options.layers else f"gives {GOAL_NAMES[options.optimize or 'latency']} of the splits that fit"
    if not pipeline.shape.sparse or len(pipeline.groups) == 1:
        return why
    if not pipeline.relays:
        return f"{why}; every stage starts on an indexer layer, so no hop carries a top-k selection"
    starts = _listed(cut for cut in pipeline.cuts[1:-1] if pipeline.shape.needs_relay(cut))
    return f"{why}; there is no indexer on layer {starts}, so every hop also carries the top-k selection"


def _cache(pipeline: Pipeline, options: PlanOptions) -> str:
    if options.kv_cache:
        return "as given"
    if not pipeline.shape.sparse:
        return "a dense model has no other KV cache format"
    if pipeline.stage_configs[0].kv_cache == "bf16":
        return "an 8-bit KV cache would gain no context or speed here"
    rows = [pipeline.shape.row_bytes(cache, 1) for cache in ("int8", "bf16")]
    return f"takes {rows[0]:,} bytes per token and layer; bf16 takes {rows[1]:,}, which would cost context or speed"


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
    goal = GOAL_NAMES[options.optimize or "latency"]
    if options.replicas > 1:
        why = "as given; these cards are the first replica's, and the layout suits the weakest that any may claim"
        yield f"Replicas {options.replicas}", why
    yield f"TP{pipeline.tp}", _tp(pipeline, options, ranking)
    if pipeline.engine.dcp > 1:
        yield f"DCP{pipeline.engine.dcp}", _dcp(pipeline, options, context)
    if pipeline.tp > 1:
        why = "each stage takes the most closely linked cards that its host has left"
        yield f"Links {_listed(config.link for config in configs)}", why
        yield f"All-reduce {_listed(config.all_reduce for config in configs)}", _all_reduce(pipeline, options)
    if len(configs) > 1:
        hosts, sockets = crossings(pipeline.groups)
        why = f"{'as given; ' if options.hosts else ''}{hosts} hop(s) cross hosts, and {sockets} cross CPU sockets"
        yield f"Route {_listed(group.host.name for group in pipeline.groups)}", why
    yield f"Layers {','.join(map(str, pipeline.split))}", _split(pipeline, options)
    yield f"Cache {_listed(config.kv_cache for config in configs)}", _cache(pipeline, options)
    if shape.sparse:
        given = options.kernels in ("portable", "stock")
        why = "as given" if given else "our own kernels start on every card, and need no CUDA toolkit"
        why = "DCP runs only on our own kernels" if pipeline.engine.dcp > 1 else why
        yield f"Kernels {_listed(config.kernels for config in configs)}", why
    if shape.mtp:
        why = "as given" if options.mtp is not None else f"this many draft tokens give {goal}"
        tokens = tokens_per_step(drafts, pipeline.constants.acceptance)
        yield f"Drafts {drafts}", f"{why}; a step is assumed to yield {tokens:.2f} tokens" if drafts else why
    if drafts and shape.sparse:
        gains = "a quantised MTP layer saves memory and time, and cannot change an answer"
        why = "the MTP layer's experts are already quantised" if pipeline.engine.draft_weights == "bf16" else gains
        why = shape.draft_problem(pipeline.tp) or why
        yield f"Draft weights {pipeline.engine.draft_weights}", "as given" if options.draft_weights else why
    if drafts and len(configs) > 1:
        gains = "a lone request's next draft tokens fill the idle stages"
        why = gains if pipeline.pipespec else "it is known to help only from 3 stages and 2 draft tokens up"
        yield f"PipeSpec {'on' if pipeline.pipespec else 'off'}", why if options.pipespec is None else "as given"
    if options.host_cache:
        gib = dict.fromkeys((group.host.name for group in pipeline.groups), 0.0)
        for group, stage in zip(pipeline.groups, pipeline.memory(context), strict=True):
            gib[group.host.name] += options.host_cache * stage.token_bytes * pipeline.tp / GIB
        needs = _listed(f"{size:.1f} GiB on {host}" for host, size in gib.items())
        yield f"Host cache {options.host_cache:,}", f"as given; pins {needs}, in /dev/shm"
    longest = "the longest that fits, with a margin for error in the predicted KV pool"
    why = "the model's limit" if context == shape.max_context else longest
    yield f"Context {context:,}", "as given" if options.context else why
    used = {(group.host.name, gpu) for group in pipeline.groups for gpu in group.gpus}
    if idle := sum(host.gpu_count for host in rig.hosts) - len(used):
        why = "the given stages need no more" if options.stages else f"no pipeline with more cards is better for {goal}"
        yield f"{idle} card(s) idle", why


def bottlenecks(pipeline: Pipeline, context: int, predicted: Prediction | None) -> Iterator[tuple[str, str]]:
    """Yield what limits the KV pool, decode and prefill, under the keys that the JSON output uses."""
    memory = pipeline.memory(context)
    index = min(range(len(memory)), key=lambda stage: memory[stage].tokens)
    room = f"{memory[index].room / GIB:.2f} GiB, at {memory[index].token_bytes:,} bytes per token"
    yield "pool", f"stage {index} holds the fewest tokens: it has {room}"
    if predicted:
        largest = sorted(predicted.step_terms_ms.items(), key=lambda term: -term[1])[:3]
        shares = (f"{TERM_NAMES.get(name, name)} ({ms / predicted.step_ms:.0%})" for name, ms in largest)
        yield "decode", f"the largest parts of a step are {', '.join(shares)}"
        slowest = max(predicted.stage_chunk_ms)
        yield "prefill", f"stage {predicted.stage_chunk_ms.index(slowest)} is slowest, at {slowest:,.0f} ms per chunk"


def caveats(pipeline: Pipeline, complete: bool) -> Iterator[str]:
    """Yield the ways in which the predictions may be off. `complete` says whether the search ran to its end."""
    shape, configs = pipeline.shape, pipeline.stage_configs
    if no_speed := [config.card.name for config in configs if not config.card.has_speed]:
        yield f"No speed is predicted: {_listed(no_speed)} has no bandwidth_gb_s and tflops in its spec."
    beyond = [config.card.name for config in configs if config.card.name not in MEASURED_CARDS]
    if (shape.model_type, shape.layers, shape.hidden) != MEASURED_MODEL:
        beyond.append("this model")
    elif not MEASURED_BYTES[0] < shape.checkpoint_bytes < MEASURED_BYTES[1]:
        beyond.append("this checkpoint format")
    hosts = {group.host.name for group in pipeline.groups}
    tp, cards = pipeline.tp, {config.card.name for config in configs}
    unmeasured = {
        "NVLink": any(config.uses_nvlink for config in configs),
        "TCP between hosts": len(hosts) > 1 and not pipeline.network.rdma,
        "more than two hosts": len(hosts) > 2,
        "more than ten stages": len(configs) > 10,
        f"NCCL over PCIe P2P at TP{tp}": tp > 2 and any(each.p2p and each.all_reduce == "nccl" for each in configs),
        "RTX PRO 6000 without CMP 170HX": cards == {"rtx-pro-6000"},
        "the buffers of vLLM's own sparse kernels": shape.sparse and any(each.kernels == "stock" for each in configs),
        "context parallelism": pipeline.engine.dcp > 1,
        "a quantised drafter": pipeline.engine.draft_weights != "bf16",
        "more than three draft tokens": pipeline.engine.mtp > 3,
    }
    beyond += [what for what, applies in unmeasured.items() if applies]
    if beyond:
        yield f"The error may be larger, since the plan goes beyond what has been measured: {_listed(beyond)}."
    if len(configs) > 1 and not no_speed:
        which = "PipeSpec and with decodes" if pipeline.pipespec else "decodes"
        yield f"The speeds with {which} spread are unmeasured: our scheduler has not run on a rig."
    if not complete:
        yield "The search stopped before it had tried every route, so a slightly better plan may exist."


def warnings(pipeline: Pipeline, context: int) -> Iterator[str]:
    """Yield the ways in which serving may fail, or will differ from what the options ask for."""
    for config in pipeline.stage_configs:
        if config.all_reduce == "custom" and not stock_has_custom(config.tp, config.link):
            yield (
                "vLLM will use NCCL: its custom all-reduce does not serve "
                f"TP{config.tp} over {config.link}. "
                "The predictions are for an engine that is patched to force it."
            )
            break
    if pipeline.shape.sparse and any(config.kernels == "stock" for config in pipeline.stage_configs):
        yield "vLLM's own sparse attention needs nvcc 12.9 or later on its hosts. A host without it is refused."
    if context > CONTEXT_SHARE * pipeline.pool_tokens(context):
        yield "The context is within 3% of the predicted KV pool. If vLLM finds less room and stops, lower --context."
