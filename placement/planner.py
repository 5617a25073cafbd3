"""The planner's entry point: `plan` runs the search, and adds predictions, reasons and runners-up to its result."""

from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import replace

from rigserve.common.errors import UserError
from rigserve.placement.cost.pipeline import Pipeline
from rigserve.placement.cost.proposal import Prediction, Proposal, RunnerUp
from rigserve.placement.cost.speed import Terms
from rigserve.placement.cost.workloads import workload_speeds
from rigserve.placement.explain.reasons import bottlenecks, caveats, reasons, warnings
from rigserve.placement.explain.shortfall import does_not_fit, quick_fit
from rigserve.placement.hardware.assign import assign, replicas_that_fit
from rigserve.placement.hardware.cards import CPU
from rigserve.placement.hardware.groups import group_of
from rigserve.placement.hardware.rig import Rig
from rigserve.placement.models.shape import ModelShape
from rigserve.placement.options import Goal, PlanOptions
from rigserve.placement.plan import Layout, Plan
from rigserve.placement.search.choose import Chooser
from rigserve.placement.search.cpu import plan_for_cpu
from rigserve.placement.search.option_checks import check_options
from rigserve.placement.search.pipelines import DRAFT_COUNTS, Candidate, Criteria

RUNNER_UP_EFFORT = 60_000
GOALS: tuple[Goal, ...] = ("latency", "throughput", "prefill", "context")


def predict(pipeline: Pipeline, prompt_tokens: int) -> Prediction | None:
    """Return the pipeline's predicted speeds, or None if one of its cards has no speed figures."""
    if not all(config.card.has_speed for config in pipeline.stage_configs):
        return None
    speed, max_seqs = pipeline.speed, pipeline.engine.max_seqs
    step = pipeline.stage_terms(speed.decode(1, len(pipeline.groups)))
    streams = sorted({max_seqs, *(2**power for power in range(max_seqs.bit_length()))})
    return Prediction(
        step_ms=pipeline.step_ms(),
        decode_tok_s={count: pipeline.decode_tok_s(count) for count in streams},
        plain_tok_s=1e3 * speed.in_batches(1, 1).tokens / pipeline.step_ms(),
        workloads=workload_speeds(pipeline),
        spread_tok_s={count: pipeline.spread_tok_s(count) for count in streams if count > 1},
        prompt_tokens=prompt_tokens,
        prefill_tok_s=pipeline.prefill_tok_s(prompt_tokens),
        step_terms_ms={name: 1e3 * seconds for name, seconds in Terms.total(step)._asdict().items()},
        stage_step_ms=tuple(1e3 * sum(terms) for terms in step),
        stage_chunk_ms=tuple(1e3 * sum(terms) for terms in pipeline.stage_terms(speed.prefill(prompt_tokens))),
    )


def _alternatives(
    chooser: Chooser, criteria: Criteria, ranking: list[Candidate], options: PlanOptions
) -> Iterator[tuple[str, Candidate | None]]:
    """Yield the runners-up with their labels: other TP sizes, one draft token more or fewer, and other goals."""
    winner = ranking[0].pipeline
    for candidate in ranking[1:]:
        yield f"TP{candidate.pipeline.tp}", candidate
    if options.mtp is None and winner.shape.mtp:
        for drafts in DRAFT_COUNTS:
            if abs(drafts - winner.engine.mtp) == 1:
                search = chooser.search(winner.tp, winner.engine.dcp)
                yield f"{drafts} draft(s)", search.best(criteria, [drafts], RUNNER_UP_EFFORT)
    for goal in GOALS:
        if goal != criteria.goal:
            yield f"for {goal}", chooser.best_at(winner.tp, chooser.criteria(goal, criteria.min_pool), RUNNER_UP_EFFORT)


def _checked(rig: Rig, shape: ModelShape, options: PlanOptions) -> PlanOptions:
    if shape.exl3 and not options.tp:
        options = options.model_copy(update={"tp": shape.exl3.tp})
    check_options(rig, shape, options)
    return options.model_copy(update={"pipespec": True}) if options.context_drafts else options


def _on_cpu(rig: Rig) -> bool:
    return rig.hosts[0].gpu_types[0] == CPU


def _finished(layout: Layout, options: PlanOptions) -> Layout:
    """Add the options that the search does not carry."""
    hosts = options.hosts or (None,) * len(layout.stages)
    stages = tuple(stage.model_copy(update={"host": host}) for stage, host in zip(layout.stages, hosts, strict=True))
    extras = {"host_cache_tokens": options.host_cache or 0, "context_drafts": options.context_drafts}
    return layout.model_copy(update={"stages": stages, **extras})


def fits(rig: Rig, shape: ModelShape, options: PlanOptions) -> bool:
    """Return whether some plan keeps every option that is set. This is far quicker than `plan`."""
    try:
        return (plan_for_cpu if _on_cpu(rig) else quick_fit)(rig, shape, _checked(rig, shape, options)) is not None
    except UserError:
        return False


def most_replicas(rig: Rig, shape: ModelShape, options: PlanOptions, limit: int) -> int:
    """Return the largest number of replicas, up to `limit`, for which some plan keeps the other options."""
    counts = range(1, min(limit, sum(host.gpu_count for host in rig.hosts)) + 1)
    return bisect_left(counts, True, key=lambda n: not fits(rig, shape, options.model_copy(update={"replicas": n})))


def plan(rig: Rig, shape: ModelShape, options: PlanOptions) -> Proposal:
    """Return the best plan that keeps every option that is set. Raise UserError if there is none."""
    options = _checked(rig, shape, options)
    try:
        proposal = (plan_for_cpu if _on_cpu(rig) else _plan_for_cards)(rig, shape, options)
    except UserError as error:
        if options.replicas == 1:
            raise
        if not (most := most_replicas(rig, shape, options, options.replicas - 1)):
            plan(rig, shape, options.model_copy(update={"replicas": 1}))  # This says why not even one fits.
        raise UserError(f"the rig holds {most} replica(s), not {options.replicas}, since {error}") from None
    layout, assignment = _finished(proposal.plan.layout, options), proposal.plan.assignment
    if options.replicas > 1:
        # Each claim groups the cards that are left afresh, which in an NVLink mesh can give fewer groups.
        if (most := replicas_that_fit(layout, rig.hosts)) < options.replicas:
            raise UserError(
                f"the rig holds {most} replica(s) of {layout.ranks} cards, not {options.replicas}; "
                "choose a smaller layout with --tp and --layers"
            )
        assignment = assign(layout, rig.hosts)
    return replace(proposal, plan=Plan(layout=layout, assignment=assignment))


def _plan_for_cards(rig: Rig, shape: ModelShape, options: PlanOptions) -> Proposal:
    chooser = Chooser(rig, shape, options)
    for min_pool in chooser.min_pools():
        criteria = chooser.criteria(options.optimize or "latency", min_pool)
        if ranking := chooser.ranking(criteria):
            break
    else:
        raise does_not_fit(rig, shape, options, chooser)
    if (larger := chooser.with_larger_pool(criteria, ranking[0])) != criteria:
        criteria, ranking = larger, chooser.ranking(larger)

    pipeline, context = ranking[0].pipeline, chooser.context(ranking[0])
    best = pipeline.plan(context)
    if options.replicas > 1:  # The groups of a share are stand-ins, so take those that the first replica will claim.
        placements = assign(_finished(best.layout, options), rig.hosts).placements
        pipeline = replace(pipeline, groups=tuple(group_of(rig.host(each.host), each.gpus) for each in placements))
    chosen, prompt_tokens = pipeline.plan(context), min(criteria.prompt_tokens, context)
    runners_up: list[RunnerUp] = []
    for label, candidate in _alternatives(chooser, criteria, ranking, options):
        if candidate is None:
            continue
        other = candidate.pipeline.plan(chooser.context(candidate))
        if other != best and all(other != earlier.plan for earlier in runners_up):
            pool = candidate.pipeline.pool_tokens(other.layout.context)
            dcp = f", DCP{other.layout.dcp}" * (other.layout.dcp != chosen.layout.dcp)
            runners_up.append(RunnerUp(label + dcp, other, pool, predict(candidate.pipeline, prompt_tokens)))
    predicted = predict(pipeline, prompt_tokens)
    return Proposal(
        plan=chosen,
        memory=pipeline.memory(context),
        predicted=predicted,
        reasons=tuple(reasons(rig, pipeline, options, context, ranking)),
        bottlenecks=tuple(bottlenecks(pipeline, context, predicted)),
        caveats=tuple(caveats(pipeline, all(candidate.complete for candidate in ranking))),
        warnings=tuple(warnings(pipeline, context)),
        runners_up=tuple(runners_up),
    )
