"""Plans for the CPU engine, where memory and speed are not modelled."""

from itertools import accumulate

from placement.assign import assign
from placement.checks import too_few_groups
from placement.groups import group_of, groups_of
from placement.memory import Engine
from placement.model import ModelShape
from placement.options import DEFAULT_MAX_SEQS, PlanOptions
from placement.pipeline import Pipeline
from placement.plan import Layout, Stage
from placement.proposal import Proposal
from placement.rig import Rig
from placement.routes import Route, following
from placement.station import station_for
from placement.topology import distance

CPU_CONTEXT = 8192
CPU_DRAFTS = 2
CPU_BATCHED_TOKENS = 512
"""A step of a card's 2,048 could outlast the health check."""


def _route(rig: Rig, options: PlanOptions) -> Route:
    tp, stages = options.tp or options.dcp or 1, options.stages or 1
    groups = sorted((group for host in rig.hosts for group in groups_of(host, tp)), key=lambda g: distance(g.link))
    if options.hosts:
        for route in following(groups, options.hosts):
            return route
    elif len(groups) >= stages:
        stage = Stage(gpu=groups[0].card.name, layers=1, link=groups[stages - 1].link)
        seats = assign(Layout(tp=tp, stages=(stage,) * stages, context=1), rig.hosts).seats
        return tuple(group_of(rig.host(seat.host), seat.gpus) for seat in seats)
    raise too_few_groups(options)


def plan_for_cpu(rig: Rig, shape: ModelShape, options: PlanOptions) -> Proposal:
    route = _route(rig, options)
    share, spare = divmod(shape.layers, len(route))
    split = options.layers or [share + (stage < spare) for stage in range(len(route))]
    drafts = (CPU_DRAFTS if shape.mtp else 0) if options.mtp is None else options.mtp
    engine = Engine(
        drafts,
        options.max_seqs or DEFAULT_MAX_SEQS,
        CPU_BATCHED_TOKENS,
        pipespec=bool(options.pipespec),  # Stages share the cores, so a second chunk has no idle one to fill.
        dcp=options.dcp or 1,
        draft_weights=(options.draft_weights if drafts else None) or "bf16",
    )
    pipeline = Pipeline(
        shape,
        rig.network,
        engine,
        route,
        tuple(station_for(group, shape, options, eight_bit=False) for group in route),
        (0, *accumulate(split)),
    )
    return Proposal(
        pipeline.plan(options.context or min(shape.max_context, CPU_CONTEXT)),
        caveats=("Memory and speed are not modelled on the CPU engine.",),
    )
