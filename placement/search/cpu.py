"""Plans for the CPU engine, where memory and speed are not modelled."""

from itertools import accumulate

from rigserve.placement.cost.memory import EngineSettings
from rigserve.placement.cost.pipeline import Pipeline
from rigserve.placement.cost.proposal import Proposal
from rigserve.placement.cost.stage_config import stage_config_for
from rigserve.placement.hardware.assign import assign
from rigserve.placement.hardware.groups import Route, group_of, groups_of
from rigserve.placement.hardware.rig import Rig
from rigserve.placement.hardware.topology import distance
from rigserve.placement.models.shape import ModelShape
from rigserve.placement.options import PlanOptions
from rigserve.placement.plan import BLOCK_TOKENS, Layout, Stage
from rigserve.placement.search.option_checks import too_few_groups
from rigserve.placement.search.routes import route_through
from rigserve.placement.search.shares import shares

CPU_CONTEXT = 8192
CPU_DRAFTS = 2
CPU_BATCHED_TOKENS = 512
"""On a CPU, a step of the 2,048 tokens that a GPU takes could outlast the health check."""


def _route(rig: Rig, options: PlanOptions) -> Route:
    tp, stages = options.tp or options.dcp or 1, options.stages or 1
    every = sorted((group for host in rig.hosts for group in groups_of(host, tp)), key=lambda g: distance(g.link))
    for groups in shares(every, options):
        if options.hosts:
            for route in route_through(groups, options.hosts):
                return route
        elif len(groups) >= stages and options.replicas > 1:
            return tuple(groups[:stages])
        elif len(groups) >= stages:
            stage = Stage(gpu=groups[0].card.name, layers=1, link=groups[stages - 1].link)
            placements = assign(Layout(tp=tp, stages=(stage,) * stages, context=1), rig.hosts).placements
            return tuple(group_of(rig.host(placement.host), placement.gpus) for placement in placements)
    raise too_few_groups(options)


def plan_for_cpu(rig: Rig, shape: ModelShape, options: PlanOptions) -> Proposal:
    """Plan the stages that the options ask for, and split the layers evenly unless they give a split."""
    route = _route(rig, options)
    each, spare = divmod(shape.layers, len(route))
    split = options.layers or [each + (stage < spare) for stage in range(len(route))]
    drafts = (CPU_DRAFTS if shape.mtp else 0) if options.mtp is None else options.mtp
    engine = EngineSettings(
        drafts,
        options.sequences,
        options.max_batched_tokens or CPU_BATCHED_TOKENS,
        pipespec=bool(options.pipespec),  # Stages share the cores, so none is idle for PipeSpec to fill.
        dcp=options.dcp or 1,
        draft_weights=(options.draft_weights if drafts else None) or "bf16",
    )
    stages = tuple(stage_config_for(group, shape, options, eight_bit=False) for group in route)
    pipeline = Pipeline(shape, rig.network, engine, route, stages, (0, *accumulate(split)))
    pool = (options.kv_pages - 1) * BLOCK_TOKENS * engine.dcp if options.kv_pages else 0
    return Proposal(
        pipeline.plan(options.context or min(shape.max_context, CPU_CONTEXT, pool or CPU_CONTEXT)),
        caveats=("Memory and speed are not modelled on the CPU engine.",),
    )
