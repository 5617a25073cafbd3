"""Says what limits a chosen pipeline, how far to trust its figures, and what may go wrong when it is served."""

from collections import Counter
from collections.abc import Iterator

from rigserve.placement.cost.memory import GIB
from rigserve.placement.cost.pipeline import Pipeline
from rigserve.placement.cost.proposal import Prediction
from rigserve.placement.cost.stage_config import cannot_run_on, stock_has_custom
from rigserve.placement.explain.reasons import listed
from rigserve.placement.models.shape import ModelShape
from rigserve.placement.search.choose import CONTEXT_SHARE

MEASURED_CARDS = ("cmp-170hx", "rtx-pro-6000")
MEASURED_MODEL = ("glm_moe_dsa", 78, 6144)
MEASURED_BYTES = (400e9, 460e9)

TERM_NAMES = {
    "weights": "reading weights",
    "experts": "reading experts",
    "launches": "kernel launches",
    "collectives": "all-reduces",
    "exchanges": "DCP exchanges",
    "hops": "pipeline hops",
}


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


def is_measured_model(shape: ModelShape) -> bool:
    return (shape.family.model_type, shape.layers, shape.hidden) == MEASURED_MODEL


def _unpublished(pipeline: Pipeline) -> list[str]:
    """Return the cards, the model or the format in this pipeline that the error figures do not cover."""
    cards = [config.card.name for config in pipeline.stage_configs]
    found = [card for card in cards if card not in MEASURED_CARDS]
    if not is_measured_model(pipeline.shape):
        return [*found, "this model"]
    if not MEASURED_BYTES[0] < pipeline.shape.checkpoint_bytes < MEASURED_BYTES[1]:
        return [*found, "this checkpoint format"]
    return ["RTX PRO 6000 without CMP 170HX"] if cards == ["rtx-pro-6000"] * len(cards) else found


def is_checked(pipeline: Pipeline) -> bool:
    return not _unpublished(pipeline)


def cannot_run(pipeline: Pipeline) -> Iterator[str]:
    """Yield each reason why vLLM would refuse this pipeline."""
    family = pipeline.shape.family
    problems = [cannot_run_on(config.card, family) for config in pipeline.stage_configs]
    problems.append(family.pipeline_problem() if len(pipeline.groups) > 1 else None)
    yield from dict.fromkeys(filter(None, problems))


def caveats(pipeline: Pipeline, complete: bool) -> Iterator[str]:
    """Yield the ways in which the predictions may be off. `complete` says whether the search ran to its end."""
    shape, configs = pipeline.shape, pipeline.stage_configs
    if no_speed := [config.card.name for config in configs if not config.card.has_speed]:
        yield f"No speed is predicted: {listed(no_speed)} has no bandwidth_gb_s and tflops in its spec."
    if pipeline.shape.family.KERNELS == "portable":
        yield f"Our kernels for {pipeline.shape.family.TITLE} have run on one H200, and only with random weights."
    hosts, tp = {group.host.name for group in pipeline.groups}, pipeline.tp
    unmeasured = {
        "NVLink": any(config.uses_nvlink for config in configs),
        "TCP between hosts": len(hosts) > 1 and not pipeline.network.rdma,
        "more than two hosts": len(hosts) > 2,
        "more than ten stages": len(configs) > 10,
        f"NCCL over PCIe P2P at TP{tp}": tp > 2 and any(each.p2p and each.all_reduce == "nccl" for each in configs),
        "the buffers of vLLM's own sparse kernels": shape.sparse and any(each.kernels == "stock" for each in configs),
        "context parallelism": pipeline.engine.dcp > 1,
        "a separate drafter": bool(shape.family.separate_drafter),
        "a quantised drafter": pipeline.engine.draft_weights != "bf16",
        "more than three draft tokens": pipeline.engine.mtp > 3,
    }
    beyond = [what for what, applies in unmeasured.items() if applies]
    if unpublished := _unpublished(pipeline):
        yield f"The figures are not checked, since too few published runs cover {listed(unpublished + beyond)}."
    elif beyond:
        yield f"The error may be larger, since the plan goes beyond what has been measured: {listed(beyond)}."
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
    shape, memory = pipeline.shape, pipeline.memory(context)
    runnable = (config for config in pipeline.stage_configs if not cannot_run_on(config.card, shape.family))
    if any(config.kernels == "stock" and shape.family.needs_nvcc(config.card.sm) for config in runnable):
        yield "vLLM's own sparse attention needs nvcc 12.9 or later on its hosts. A host without it is refused."
    tables: Counter[str] = Counter()
    for group, stage in zip(pipeline.groups, memory, strict=True):
        tables[group.host.name] += stage.host_tables
    if needs := [f"{size / GIB:,.0f} GiB on {host}" for host, size in tables.items() if size]:
        yield f"The model's n-gram tables stay in host memory, and take {listed(needs)}."
    if shape.multimodal and "language-model-only" in shape.family.vllm_flags(pipeline.plan(context).layout):
        yield "Only text is served: the checkpoint's vision tower is not loaded."
    elif shape.multimodal:
        yield "The vision tower is loaded but not counted, so the KV pool will be smaller than predicted."
    if context > CONTEXT_SHARE * min(stage.tokens for stage in memory):
        yield "The context is within 3% of the predicted KV pool. If vLLM finds less room and stops, lower --context."
