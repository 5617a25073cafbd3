"""Invariants of the search on random small rigs, and its agreement with trying everything."""

from itertools import combinations, groupby, product

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rigserve.common.errors import UserError
from rigserve.placement.cost.memory import EngineSettings
from rigserve.placement.cost.pipeline import Pipeline
from rigserve.placement.cost.stage_config import stage_config_for
from rigserve.placement.hardware.assign import assign
from rigserve.placement.hardware.groups import group_of
from rigserve.placement.hardware.rig import Network, Rig
from rigserve.placement.options import PlanOptions
from rigserve.placement.planner import plan
from tests.placement.examples import short_glm, wired

SHAPES = {layers: short_glm(layers) for layers in (5, 12)}
GOALS = ("latency", "throughput", "prefill", "context")
PROMPT = 8192


def examples(count):
    return settings(max_examples=count, derandomize=True, deadline=None, database=None)


@st.composite
def host_specs(draw, most):
    """For each host, its cards as (place, type), and its other keys."""
    specs, left = [], draw(st.integers(2, most))
    while left:
        count = left if len(specs) == 2 else left - draw(st.integers(0, left - 1))
        types = draw(st.lists(st.sampled_from(["rtx-3090", "rtx-5090", "a100-40gb"]), min_size=1, max_size=2))
        card = st.tuples(st.sampled_from(["a0", "a1", "b0"]), st.sampled_from(types))
        keys = {"p2p": draw(st.booleans()), "power_cap_w": draw(st.sampled_from([None, 200]))}
        specs.append((draw(st.lists(card, min_size=count, max_size=count)), keys))
        left -= count
    return specs


def rig_of(specs):
    hosts = [
        wired(f"h{index}", [place for place, _ in cards], [name for _, name in cards], **keys)
        for index, (cards, keys) in enumerate(specs)
    ]
    return Rig(hosts=tuple(hosts), network=Network(gbit_s=25))


def plan_or_none(rig, shape, options):
    try:
        return plan(rig, shape, options)
    except UserError as error:
        assert "does not fit" in str(error)
        return None


@examples(30)
@given(host_specs(9), st.sampled_from(GOALS), st.sampled_from([None, 8192, 300_000]), st.randoms(use_true_random=True))
def test_plans_are_sound_and_ignore_the_numbering_of_cards(specs, goal, context, random):
    shape, options, rig = SHAPES[12], PlanOptions(optimize=goal, context=context), rig_of(specs)
    proposal = plan_or_none(rig, shape, options)
    renumbered = plan_or_none(rig_of([(random.sample(c, len(c)), keys) for c, keys in specs]), shape, options)
    if proposal is None:
        assert renumbered is None
        return
    layout, placements = proposal.plan.layout, proposal.plan.assignment.placements
    assert sum(layout.split) == shape.layers
    assert len({(placement.host, gpu) for placement in placements for gpu in placement.gpus}) == layout.ranks
    for stage, placement, memory in zip(layout.stages, placements, proposal.memory, strict=True):
        host = rig.host(placement.host)
        assert {host.gpu_types[gpu] for gpu in placement.gpus} == {stage.gpu}
        assert host.topology.worst(placement.gpus) == placement.link == stage.link
        assert memory.need <= host.cards[placement.gpus[0]].memory_mib * 2**20 * host.memory_utilization
    assert len(assign(layout, rig.hosts).placements) == len(placements)
    assert renumbered.plan.layout == layout
    assert (renumbered.predicted, renumbered.memory) == (proposal.predicted, proposal.memory)


def every_route(rig, tp, route=()):
    """Every sequence of disjoint groups, however they are wired, that enters no host twice."""
    taken = {(group.host.name, gpu) for group in route for gpu in group.gpus}
    for host in rig.hosts:
        for gpus in combinations([gpu for gpu in range(host.gpu_count) if (host.name, gpu) not in taken], tp):
            longer = (*route, group_of(host, gpus))
            visits = [name for name, _ in groupby(group.host.name for group in longer)]
            if len({host.gpu_types[gpu] for gpu in gpus}) == 1 and len(visits) == len(set(visits)):
                yield longer
                yield from every_route(rig, tp, longer)


def brute_force(rig, shape, options):
    best = dict.fromkeys(GOALS, 0)
    for tp, drafts, eight_bit in product((1, 2, 4), range(4), (False, True)):
        engine = EngineSettings(drafts, 8, dcp=options.dcp, draft_weights=options.draft_weights)
        for route in every_route(rig, tp) if tp >= options.dcp else ():
            stage_configs = tuple(stage_config_for(group, shape, options, eight_bit) for group in route)
            for cuts in combinations(range(1, shape.layers), len(route) - 1):
                pipeline = Pipeline(shape, rig.network, engine, route, stage_configs, (0, *cuts, shape.layers))
                if (pool := pipeline.pool_tokens(options.context)) >= options.context:
                    figures = (pipeline.decode_tok_s(), pipeline.decode_tok_s(8), pipeline.prefill_tok_s(PROMPT), pool)
                    best = {goal: max(best[goal], figure) for goal, figure in zip(GOALS, figures, strict=True)}
    return best


@examples(12)
@given(host_specs(4), st.sampled_from([PROMPT, 200_000, 1_000_000]), st.sampled_from([1, 1, 2]))
def test_the_search_equals_brute_force(specs, context, dcp):
    rig, shape, options = (
        rig_of(specs),
        SHAPES[5],
        PlanOptions(context=context, prompt_tokens=PROMPT, dcp=dcp, draft_weights="int8"),
    )
    for index, (goal, best) in enumerate(brute_force(rig, shape, options).items()):
        found = 0
        if proposal := plan_or_none(rig, shape, options.model_copy(update={"optimize": goal})):
            rates = proposal.predicted.decode_tok_s
            found = (rates[1], rates[8], proposal.predicted.prefill_tok_s, proposal.kv_pool_tokens)[index]
        assert found == pytest.approx(best, rel=1e-5), goal
