from itertools import permutations

import pytest

from rigserve.common.errors import PlacementError
from rigserve.placement.hardware.assign import assign, replicas_that_fit
from rigserve.placement.hardware.groups import groups_of
from rigserve.placement.plan import Layout, Stage
from tests.placement.examples import meshed, wired

ODD = [
    wired("a", ["a0", "a1", "a0", "a1", "b0", "b0"]),
    wired("b", ["a0", "b0", "b0", "b1", "b1", "a0"]),
    wired("c", ["a0", "a1", "a2", "a0", "a1", "a2"]),
    wired("d", ["a0", "a0", "a0", "b0", "b0"]),
]


def layout(stages, tp=2, **keys):
    return Layout(tp=tp, stages=(Stage(**{"gpu": "cmp-170hx", "layers": 1, "link": "PIX"} | keys),) * stages, context=1)


@pytest.mark.parametrize("taken", [None, "a", "b", "c", "d"])
def test_two_replicas_in_turn_get_twenty_cards_inside_switches(taken):
    free = {host.name: set(range(host.name == taken, host.gpu_count)) for host in ODD}
    hosts = {host.name: host for host in ODD}
    for _ in range(2):
        for placement in assign(layout(5), ODD, free).placements:
            assert hosts[placement.host].topology.link(*placement.gpus) == "PIX"
            assert set(placement.gpus) <= free[placement.host]
            free[placement.host] -= set(placement.gpus)
    assert sum(map(len, free.values())) == 3 - bool(taken)


def test_the_order_of_hosts_changes_nothing():
    assignments = {assign(layout(5), hosts) for hosts in permutations(ODD)}
    assert len(assignments) == 1
    assert len(assignments.pop().hosts) == 2


def test_a_pipeline_takes_one_socket_of_the_smallest_host_that_holds_it():
    big = wired("big", ["a0"] * 8)
    small = wired("small", ["a0", "a0", "b0", "b0", "b1", "b1"], uuids=list("uvwxyz"))
    placements = assign(layout(2), [big, small]).placements
    assert [(placement.host, placement.gpus, placement.uuids) for placement in placements] == [
        ("small", (2, 3), ("w", "x")),
        ("small", (4, 5), ("y", "z")),
    ]


def test_a_lax_stage_leaves_the_close_pair_to_a_strict_one():
    stages = (*layout(1, link="SYS").stages, *layout(1).stages)
    placements = assign(Layout(tp=2, stages=stages, context=1), [wired("a", ["a0", "b0", "a0", "c0"])]).placements
    assert [placement.gpus for placement in placements] == [(1, 3), (0, 2)]


def test_pairs_in_a_mesh_are_matched_and_not_picked_greedily():
    chain = meshed("a", 4, {(2, 0): 2, (0, 1): 4, (1, 3): 2})
    assert sorted(group.gpus for group in groups_of(chain, 2)) == [(0, 2), (1, 3)]
    assert assign(layout(1, gpu="a100", link="NV4", all_reduce="custom"), [chain]).placements[0].gpus == (0, 1)


def test_a_group_never_mixes_card_types():
    host = wired("a", ["a0", "a0", "b0", "b0"], ["a100", "h100", "h100", "a100"])
    assert assign(layout(1, gpu="h100", link="SYS"), [host]).placements[0].gpus == (1, 2)


@pytest.mark.parametrize(
    ("wanted", "free", "message"),
    [
        (layout(12), None, "stage 11 needs 2 free cmp-170hx cards .* PIX or closer.* 11 group"),
        (layout(1, gpu="h100"), None, "h100 .* Free cards: 23 cmp-170hx"),
        (layout(1, all_reduce="custom"), None, "P2P or NVLink"),
        (layout(1), {"a": [0, 1]}, "Free cards: 2 cmp-170hx"),
    ],
)
def test_what_is_missing_is_named(wanted, free, message):
    with pytest.raises(PlacementError, match=message):
        assign(wanted, ODD, free)


def test_replicas_that_fit():
    assert [replicas_that_fit(layout(stages), ODD) for stages in (1, 5, 12)] == [11, 2, 0]
