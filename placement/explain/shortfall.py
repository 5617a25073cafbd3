"""Explains why a model does not fit, and finds the nearest options that would."""

import math
from collections.abc import Iterator

from rigserve.common.errors import UserError
from rigserve.placement.cost.memory import GIB
from rigserve.placement.hardware.rig import Rig
from rigserve.placement.models.shape import ModelShape
from rigserve.placement.options import PlanOptions
from rigserve.placement.search.choose import Chooser
from rigserve.placement.search.pipelines import Found

HIGHEST_UTILIZATION = 0.97
"""The highest that a published rig runs at."""
EFFORT = 30_000


def _fit(rig: Rig, shape: ModelShape, options: PlanOptions) -> Found | None:
    try:
        chooser = Chooser(rig, shape, options)
    except UserError:
        return None
    return next(iter(chooser.ranking(chooser.brief("latency", chooser.needs()[-1]), EFFORT)), None)


def _remedies(rig: Rig, shape: ModelShape, options: PlanOptions, dcp: int) -> Iterator[str]:
    """Single changes, each checked by planning with it. `dcp` is that of the plan that came closest."""

    def without(*names: str) -> Found | None:
        return _fit(rig, shape, options.model_copy(update=dict.fromkeys(names)))

    if options.layers and (found := without("layers")):
        pipeline = found.pipeline
        tp = "" if options.tp else f"--tp {pipeline.stage_configs[0].tp} "
        yield f"{tp}--layers {','.join(map(str, pipeline.split))}"
    if options.kv_cache == "bf16" and shape.sparse and (found := without("kv_cache")):
        yield f"--kv-cache {'fp8' if options.kernels == 'stock' else 'int8'}"
    if options.dcp and (found := without("dcp")):
        yield f"--dcp {found.pipeline.engine.dcp}"
    if options.draft_weights == "bf16" and without("draft_weights"):
        yield "--draft-weights int8"
    if options.kernels == "stock" and without("kernels"):
        yield "--kernels auto"
    open_ended = options.model_copy(update={"context": None, "prompt_tokens": None, "dcp": dcp})
    if options.context and (found := _fit(rig, shape, open_ended)):
        chooser = Chooser(rig, shape, open_ended)
        longest = chooser.context((chooser.ranking(chooser.brief("context", 1), EFFORT) or [found])[0])
        if longest < options.context:
            yield f"--context {longest}"
    if options.mtp and without("mtp"):
        yield "--mtp 0"
    if shape.sparse and _fit(rig, shape, options.model_copy(update={"kv_cache": "nvfp4"})):
        yield "--kv-cache nvfp4"
    if options.tp and (found := without("tp")):
        yield f"--tp {found.pipeline.stage_configs[0].tp}"
    if options.hosts and without("hosts"):
        yield "leaving out --hosts"
    hosts = tuple(
        host.model_copy(update={"memory_utilization": max(host.memory_utilization, HIGHEST_UTILIZATION)})
        for host in rig.hosts
    )
    if hosts != rig.hosts and _fit(rig.model_copy(update={"hosts": hosts}), shape, options):
        yield f"memory_utilization: {HIGHEST_UTILIZATION} in the rig file"


def does_not_fit(rig: Rig, shape: ModelShape, options: PlanOptions, chooser: Chooser) -> UserError:
    context = chooser.needs()[-1]
    closest = chooser.ranking(chooser.brief("context", -math.inf), EFFORT)[0].pipeline
    memory = closest.memory(context)
    index = max(range(len(memory)), key=lambda stage: memory[stage].need(context) - memory[stage].budget)
    stage, group = memory[index], closest.groups[index]
    shared = f", DCP{closest.engine.dcp}" if closest.engine.dcp > 1 else ""
    message = (
        f"the model does not fit at a context of {context:,}. "
        f"{'With' if options.layers else 'At best, with'} TP{len(group.gpus)}{shared} and layers "
        f"{','.join(map(str, closest.split))}, stage {index} on {group.host.name} needs "
        f"{stage.need(context) / GIB:.2f} GiB a card ({stage.weights / GIB:.2f} weights, "
        f"{stage.buffers / GIB:.2f} buffers, {context * stage.token_bytes / GIB:.2f} cache) and has "
        f"{stage.budget / GIB:.2f} GiB ({group.host.memory_utilization:g} of a {group.card.name}). "
    )
    if remedies := list(_remedies(rig, shape, options, closest.engine.dcp)):
        return UserError(f"{message}It would fit with {', or with '.join(remedies)}")
    if options != PlanOptions() and _fit(rig, shape, PlanOptions()):
        return UserError(f"{message}No single change is enough, but it fits with every option left out")
    lacking = len(group.gpus) * sum(stage.need(context) - stage.budget for stage in memory)
    # A further card brings its own buffers with it.
    cards = max(1, math.ceil(lacking / max(1, stage.budget - stage.buffers)))
    return UserError(f"{message}Add at least {cards} more {group.card.name}, or use a smaller checkpoint")
