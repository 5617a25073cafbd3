"""Puts a chosen pipeline into words: why it was chosen, what limits it, and how far to trust its figures."""

from collections.abc import Iterable, Iterator, Sequence

from rigserve.placement.cost.memory import GIB
from rigserve.placement.cost.pipeline import Pipeline
from rigserve.placement.cost.proposal import Prediction
from rigserve.placement.cost.speed import Terms, tokens_per_step
from rigserve.placement.cost.stage_config import stock_has_custom
from rigserve.placement.hardware.groups import crossings
from rigserve.placement.hardware.rig import Rig
from rigserve.placement.hardware.topology import is_nvlink
from rigserve.placement.options import DEFAULT_PROMPT_TOKENS, PlanOptions
from rigserve.placement.search.choose import CONTEXT_SHARE
from rigserve.placement.search.pipelines import Found

MEASURED_CARDS = ("cmp-170hx", "rtx-pro-6000")
MEASURED_MODEL = ("glm_moe_dsa", 78, 6144)
MEASURED_BYTES = (400e9, 460e9)

AIMS = {
    "latency": "the fastest single stream",
    "throughput": "the most tokens a second over all streams",
    "prefill": "the fastest prefill",
    "context": "the largest pool",
}
TERMS = {
    "weights": "reading weights",
    "experts": "reading experts",
    "launches": "kernel launches",
    "collectives": "all-reduces",
    "exchanges": "context exchanges",
    "hops": "pipeline hops",
}


def _listed(items: Iterable[object]) -> str:
    return ", ".join(dict.fromkeys(map(str, items)))


def _tp(pipeline: Pipeline, options: PlanOptions, ranking: Sequence[Found]) -> str:
    if options.tp:
        return "as the EXL3 experts are cut" if pipeline.shape.exl3 else "as given"
    if len(ranking) == 1:
        return "no other size holds this context"
    margin = abs(ranking[1].rank[0] / ranking[0].rank[0] - 1)
    ahead = f", by {margin:.1%}" if all(stage_config.card.has_speed for stage_config in pipeline.stage_configs) else ""
    return f"ahead of TP{ranking[1].pipeline.stage_configs[0].tp} for {AIMS[options.optimize or 'latency']}{ahead}"


def _dcp(pipeline: Pipeline, options: PlanOptions, context: int) -> str:
    speed, prompt = pipeline.speed, min(options.prompt_tokens or DEFAULT_PROMPT_TOKENS, context)
    step, chunk = (Terms.total(pipeline.stage_terms(load)) for load in (speed.in_batches(1, 1), speed.prefill(prompt)))
    why = "as given" if options.dcp else "less would not hold the context, or would cost drafts"
    return (
        f"{why}; the pool is {pipeline.engine.dcp} times as large, and the exchanges take "
        f"{1e3 * step.exchanges:.1f} ms of a step and {chunk.exchanges / sum(chunk):.0%} of prefill"
    )


def _split(pipeline: Pipeline, options: PlanOptions) -> str:
    why = "as given" if options.layers else f"{AIMS[options.optimize or 'latency']} among the splits that fit"
    if not pipeline.shape.sparse or len(pipeline.groups) == 1:
        return why
    if not pipeline.relays:
        return f"{why}; every stage starts on an indexer layer"
    starts = _listed(cut for cut in pipeline.cuts[1:-1] if not pipeline.shape.starts_cleanly(cut))
    return f"{why}; there is no indexer on layer {starts}, so every hop also relays the top-k selection"


def _cache(pipeline: Pipeline, options: PlanOptions) -> str:
    if options.kv_cache:
        return "as given"
    if not pipeline.shape.sparse:
        return "the only cache for a dense model"
    if pipeline.stage_configs[0].kv_cache == "bf16":
        return "unquantised, since 8 bits would gain nothing here"
    rows = [pipeline.shape.row_bytes(cache, 1) for cache in ("int8", "bf16")]
    return f"{rows[0]:,} bytes a token a layer against {rows[1]:,} in bf16, which would cost context or speed"


def _all_reduce(pipeline: Pipeline, options: PlanOptions) -> str:
    if options.all_reduce in ("nccl", "custom"):
        return "as given"
    causes = []
    for stage_config in pipeline.stage_configs:
        if stage_config.all_reduce == "custom":
            causes.append("custom where a group has peer access inside one switch or over NVLink")
        elif not stage_config.peer_access:
            causes.append("NCCL where there is no P2P")
        elif not stock_has_custom(stage_config.tp, stage_config.link):
            causes.append(f"NCCL, since vLLM's custom all-reduce does not serve TP{stage_config.tp} on these links")
        else:
            causes.append("NCCL where a group spans more than one switch")
    return "; ".join(dict.fromkeys(causes))


def reasons(
    rig: Rig, pipeline: Pipeline, options: PlanOptions, context: int, ranking: Sequence[Found]
) -> Iterator[tuple[str, str]]:
    shape, stage_configs, drafts = pipeline.shape, pipeline.stage_configs, pipeline.engine.mtp
    aim = AIMS[options.optimize or "latency"]
    yield f"TP{stage_configs[0].tp}", _tp(pipeline, options, ranking)
    if pipeline.engine.dcp > 1:
        yield f"DCP{pipeline.engine.dcp}", _dcp(pipeline, options, context)
    if stage_configs[0].tp > 1:
        yield (
            f"Links {_listed(stage_config.link for stage_config in stage_configs)}",
            "each host's cards are grouped closest first",
        )
        yield (
            f"All-reduce {_listed(stage_config.all_reduce for stage_config in stage_configs)}",
            _all_reduce(pipeline, options),
        )
    if len(stage_configs) > 1:
        hosts, sockets = crossings(pipeline.groups)
        why = f"{'as given; ' if options.hosts else ''}{hosts} hop(s) between hosts and {sockets} between sockets"
        yield f"Route {_listed(group.host.name for group in pipeline.groups)}", why
    yield f"Layers {','.join(map(str, pipeline.split))}", _split(pipeline, options)
    yield f"Cache {_listed(stage_config.kv_cache for stage_config in stage_configs)}", _cache(pipeline, options)
    if shape.sparse:
        given = options.kernels in ("portable", "stock")
        why = "as given" if given else "they start on every card, and need no CUDA toolkit"
        why = "context parallelism needs them" if pipeline.engine.dcp > 1 else why
        yield f"Kernels {_listed(stage_config.kernels for stage_config in stage_configs)}", why
    if shape.mtp:
        why = "as given" if options.mtp is not None else f"best for {aim}"
        tokens = tokens_per_step(drafts, pipeline.constants.acceptance)
        yield f"Drafts {drafts}", f"{why}; assumes {tokens:.2f} tokens a step" if drafts else why
    if drafts and shape.sparse:
        gains = "drafts cannot change an answer, and this saves memory and time"
        why = "the checkpoint has quantised its experts" if pipeline.engine.draft_weights == "bf16" else gains
        why = shape.draft_problem(stage_configs[0].tp) or why
        yield f"Draft weights {pipeline.engine.draft_weights}", "as given" if options.draft_weights else why
    if drafts and len(stage_configs) > 1:
        gains = "a lone request's next drafts fill the idle stages"
        why = gains if pipeline.pipespec else "it is known to gain only from three stages and two drafts up"
        yield f"PipeSpec {'on' if pipeline.pipespec else 'off'}", why if options.pipespec is None else "as given"
    if options.host_cache:
        gib = dict.fromkeys((group.host.name for group in pipeline.groups), 0.0)
        for group, stage in zip(pipeline.groups, pipeline.memory(context), strict=True):
            gib[group.host.name] += options.host_cache * stage.token_bytes * stage_configs[0].tp / GIB
        needs = _listed(f"{size:.1f} GiB on {host}" for host, size in gib.items())
        yield f"Host cache {options.host_cache:,}", f"as given; pins {needs}, in /dev/shm"
    why = (
        "the model's limit" if context == shape.max_context else "the longest that fits, with room for the pool's error"
    )
    yield f"Context {context:,}", "as given" if options.context else why
    used = {(group.host.name, gpu) for group in pipeline.groups for gpu in group.gpus}
    if idle := sum(host.gpu_count for host in rig.hosts) - len(used):
        why = "the stages given need no more" if options.stages else f"no pipeline with more is better for {aim}"
        yield f"{idle} card(s) idle", why


def bottlenecks(pipeline: Pipeline, context: int, predicted: Prediction | None) -> Iterator[tuple[str, str]]:
    memory = pipeline.memory(context)
    index = min(range(len(memory)), key=lambda stage: memory[stage].tokens)
    yield (
        "pool",
        f"stage {index}, with {memory[index].room / GIB:.2f} GiB at {memory[index].token_bytes:,} bytes a token",
    )
    if predicted:
        largest = sorted(predicted.step_terms_ms.items(), key=lambda term: -term[1])[:3]
        yield "decode", ", ".join(f"{TERMS.get(name, name)} {ms / predicted.step_ms:.0%}" for name, ms in largest)
        slowest = max(predicted.stage_chunk_ms)
        yield "prefill", f"stage {predicted.stage_chunk_ms.index(slowest)}, at {slowest:,.0f} ms a chunk"


def caveats(pipeline: Pipeline, settled: bool) -> Iterator[str]:
    shape, stage_configs = pipeline.shape, pipeline.stage_configs
    if blank := [stage_config.card.name for stage_config in stage_configs if not stage_config.card.has_speed]:
        yield f"No speed is predicted: {_listed(blank)} has no bandwidth_gb_s and tflops in its spec."
    beyond = [stage_config.card.name for stage_config in stage_configs if stage_config.card.name not in MEASURED_CARDS]
    if (shape.model_type, shape.layers, shape.hidden) != MEASURED_MODEL:
        beyond.append("this model")
    elif not MEASURED_BYTES[0] < shape.checkpoint_bytes < MEASURED_BYTES[1]:
        beyond.append("this checkpoint format")
    hosts = {group.host.name for group in pipeline.groups}
    tp = stage_configs[0].tp
    unmeasured = {
        "NVLink": any(is_nvlink(stage_config.link) for stage_config in stage_configs),
        "TCP between hosts": len(hosts) > 1 and not pipeline.network.rdma,
        "more than two hosts": len(hosts) > 2,
        "more than ten stages": len(stage_configs) > 10,
        f"NCCL over PCIe P2P at TP{tp}": tp > 2 and any(one.p2p and one.all_reduce == "nccl" for one in stage_configs),
        "RTX PRO 6000 without CMP 170HX": {stage_config.card.name for stage_config in stage_configs}
        == {"rtx-pro-6000"},
        "the buffers of vLLM's own sparse kernels": shape.sparse
        and any(one.kernels == "stock" for one in stage_configs),
        "context parallelism": pipeline.engine.dcp > 1,
        "a quantised drafter": pipeline.engine.draft_weights != "bf16",
        "more than three drafts": pipeline.engine.mtp > 3,
    }
    beyond += [what for what, applies in unmeasured.items() if applies]
    if beyond:
        yield f"Beyond what has been measured, so the error may be larger: {_listed(beyond)}."
    if len(stage_configs) > 1 and not blank:
        which = "PipeSpec's gain and the spread figures are" if pipeline.pipespec else "The spread figures are"
        yield f"{which} unmeasured: our scheduler has not run on a rig."
    if not settled:
        yield "The search stopped at its limit of effort, so a slightly better plan may exist."


def warnings(pipeline: Pipeline, context: int) -> Iterator[str]:
    for stage_config in pipeline.stage_configs:
        if stage_config.all_reduce == "custom" and not stock_has_custom(stage_config.tp, stage_config.link):
            yield (
                "vLLM will use NCCL: its custom all-reduce does not serve "
                f"TP{stage_config.tp} over {stage_config.link}. "
                "The predictions are for an engine that is patched to force it."
            )
            break
    if pipeline.shape.sparse and any(stage_config.kernels == "stock" for stage_config in pipeline.stage_configs):
        yield "vLLM's own sparse attention needs nvcc 12.9 or later on its hosts. A host without it is refused."
    if context > CONTEXT_SHARE * pipeline.pool_tokens(context):
        yield "The context is within 3% of the predicted pool. If vLLM finds less room and stops, lower --context."
