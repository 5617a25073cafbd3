"""Tests planning for several replicas."""

from hypothesis import given, settings
from hypothesis import strategies as st

from rigserve.placement import planner
from rigserve.placement.cost.deployed import pipeline_of
from rigserve.placement.hardware.assign import assign
from rigserve.placement.hardware.rig import Rig
from rigserve.placement.options import PlanOptions
from rigserve.placement.plan import Plan
from tests.placement.examples import short_glm, wired

SHAPE = short_glm(4)
HOSTS = st.fixed_dictionaries(
    {
        "places": st.lists(st.sampled_from(["a0", "a1", "b0"]), min_size=2, max_size=4),
        "gpu": st.sampled_from(["rtx-4090", "a100"]),
        "p2p": st.sampled_from([None, True, False]),
        "memory_utilization": st.sampled_from([0.7, 0.95]),
    }
)


@settings(max_examples=25)
@given(st.lists(HOSTS, min_size=2, max_size=3), st.sampled_from([1, 2]))
def test_each_replica_that_is_planned_for_gets_cards_that_hold_its_context(hosts, tp):
    rig = Rig(hosts=[wired(f"h{index}", **keys) for index, keys in enumerate(hosts)])
    options = PlanOptions(tp=tp, mtp=0)
    most = planner.most_replicas(rig, SHAPE, options, 256)
    assert not planner.fits(rig, SHAPE, options.model_copy(update={"replicas": most + 1}))
    for replicas in {2, most} if most > 1 else ():
        plan = planner.plan(rig, SHAPE, options.model_copy(update={"replicas": replicas})).plan
        layout, free = plan.layout, {host.name: set(range(host.gpu_count)) for host in rig.hosts}
        assert plan.assignment == assign(layout, rig.hosts)
        for _ in range(replicas):
            assignment = assign(layout, rig.hosts, free)
            pipeline = pipeline_of(Plan(layout=layout, assignment=assignment), rig, SHAPE)
            assert pipeline.pool_tokens(layout.context) >= layout.context
            for placement in assignment.placements:
                free[placement.host] -= set(placement.gpus)


def test_replicas_on_named_hosts_share_each_host():
    rig = Rig(hosts=[wired(name, ["a0"] * cards, "a100") for name, cards in (("a", 2), ("b", 6), ("c", 8))])
    assert planner.most_replicas(rig, SHAPE, PlanOptions(tp=1, hosts=("b", "a")), 8) == 2


def test_a_host_without_peer_access_takes_the_custom_all_reduce_from_a_layout_that_needs_it():
    rig = Rig(hosts=[wired(name, ["a0"] * 2, "a100", p2p=name != "c") for name in "abc"])
    layouts = [planner.plan(rig, SHAPE, PlanOptions(tp=2, replicas=count)).plan.layout for count in (2, 3)]
    assert [layout.stages[0].all_reduce for layout in layouts] == ["custom", "nccl"]
