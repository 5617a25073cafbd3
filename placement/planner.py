"""The planner's entry point: `plan` runs the search, and adds predictions, reasons and runners-up to its result."""

from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import replace

from rigserve.common.errors import UserError
from rigserve.placement.cost.pipeline import Pipeline
from rigserve.placement.cost.proposal import ModelFacts, Prediction, Proposal, RunnerUp, SessionSpeeds
from rigserve.placement.cost.speed import Terms
from rigserve.placement.cost.workloads import workload_speeds
from rigserve.placement.explain.limits import bottlenecks, cannot_run, caveats, is_checked, warnings
from rigserve.placement.explain.reasons import reasons
from rigserve.placement.explain.shortfall import does_not_fit, quick_fit
from rigserve.placement.hardware.assign import assign, replicas_that_fit
from rigserve.placement.hardware.cards import CPU
from rigserve.placement.hardware.groups import group_of
from rigserve.placement.hardware.rig import Rig
from rigserve.placement.models.drafter import as_served
from rigserve.placement.models.shape import ModelShape
from rigserve.placement.options import Goal, PlanOptions
from rigserve.placement.plan import Layout, Plan
from rigserve.placement.search.choose import Chooser
from rigserve.placement.search.cpu import plan_for_cpu
from rigserve.placement.search.option_checks import check_options
from rigserve.placement.search.pipelines import Candidate, Criteria

RUNNER_UP_EFFORT = 60_000
GOALS: tuple[Goal, ...] = ("latency", "throughput", "prefill", "context")


def _session_speeds(pipeline: Pipeline) -> SessionSpeeds | None:
    if not (sessions := pipeline.engine.sessions):
        return None
    each = pipeline.decode_tok_s(sessions.conversations, sessions.tokens) / sessions.conversations
    return SessionSpeeds(sessions, each, sessions.tokens / pipeline.prefill_tok_s(sessions.tokens))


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
        sessions=_session_speeds(pipeline),
    )


def _facts(shape: ModelShape, options: PlanOptions) -> ModelFacts:
    """Describe the model. Unless the options name a KV cache format, take its own on sm_80, whatever the rig."""
    cache = options.kv_cache or ("bf16" if shape.sparse else shape.family.cache_formats(80)[0])
    return ModelFacts(shape.family.NAME, shape.parameters, cache, shape.kv_bytes_per_token(cache))


def _alternatives(
    chooser: Chooser, criteria: Criteria, ranking: list[Candidate], options: PlanOptions
) -> Iterator[tuple[str, Candidate | None]]:
    """Yield the runners-up with their labels: other TP sizes, one draft token more or fewer, and other goals."""
    winner = ranking[0].pipeline
    for candidate in ranking[1:]:
        yield f"TP{candidate.pipeline.tp}", candidate
    if options.mtp is None:
        counts = winner.shape.draft_counts
        for index, drafts in enumerate(counts):
            if abs(index - counts.index(winner.engine.mtp)) == 1:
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


def _suits_context_drafts(layout: Layout) -> bool:
    """Return whether they are on by default: with PipeSpec, on cards that have a CUDA graph for each width of chunk."""
    has_graphs = all(stage.gpu != CPU and stage.kernels == "portable" for stage in layout.stages)
    return layout.pipespec and has_graphs and layout.dcp == 1  # They have not been tested with DCP.


def _finished(layout: Layout, options: PlanOptions) -> Layout:
    """Add the options that the search does not carry."""
    hosts = options.hosts or (None,) * len(layout.stages)
    stages = tuple(stage.model_copy(update={"host": host}) for stage, host in zip(layout.stages, hosts, strict=True))
    context_drafts = _suits_context_drafts(layout) if options.context_drafts is None else options.context_drafts
    caches = {"host_cache_tokens": options.host_cache or 0, "disk_cache_bytes": int(options.disk_cache or 0)}
    return layout.model_copy(update={"stages": stages, "context_drafts": context_drafts, **caches})


def fits(rig: Rig, shape: ModelShape, options: PlanOptions) -> bool:
    """Return whether some plan keeps every option that is set. This is far quicker than `plan`."""
    try:
        shape = as_served(shape, options.kernels, options.drafter)
        return (plan_for_cpu if _on_cpu(rig) else quick_fit)(rig, shape, _checked(rig, shape, options)) is not None
    except UserError:
        return False


def most_replicas(rig: Rig, shape: ModelShape, options: PlanOptions, limit: int) -> int:
    """Return the largest number of replicas, up to `limit`, for which some plan keeps the other options."""
    counts = range(1, min(limit, sum(host.gpu_count for host in rig.hosts)) + 1)
    return bisect_left(counts, True, key=lambda n: not fits(rig, shape, options.model_copy(update={"replicas": n})))


def plan(rig: Rig, shape: ModelShape, options: PlanOptions, runners_up: bool = True) -> Proposal:
    """Return the best plan that keeps every option that is set. Raise UserError if there is none."""
    shape = as_served(shape, options.kernels, options.drafter)
    options = _checked(rig, shape, options)
    try:
        proposal = (
            plan_for_cpu(rig, shape, options) if _on_cpu(rig) else _plan_for_cards(rig, shape, options, runners_up)
        )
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
    return replace(proposal, plan=Plan(layout=layout, assignment=assignment), model=_facts(shape, options))


def plan_or_estimate(rig: Rig, shape: ModelShape, options: PlanOptions, runners_up: bool = True) -> Proposal:
    """Return the best plan, or else the one that would be best if vLLM ran the model on any card and as a pipeline."""
    try:
        return plan(rig, shape, options, runners_up)
    except UserError:
        problems = (shape.family.card_problem(card.sm) for host in rig.hosts for card in host.cards)
        if _on_cpu(rig) or not (shape.family.pipeline_problem() or any(problems)):
            raise
    return plan(rig, shape, options.model_copy(update={"estimate": True}), runners_up)


def _plan_for_cards(rig: Rig, shape: ModelShape, options: PlanOptions, with_runners_up: bool) -> Proposal:
    chooser = Chooser(rig, shape, options)
    for min_pool in chooser.min_pools():
        criteria = chooser.criteria(options.goal, min_pool)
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
    for label, candidate in _alternatives(chooser, criteria, ranking, options) if with_runners_up else ():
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
        checked=is_checked(pipeline),
        cannot_run=tuple(cannot_run(pipeline)),
    )
