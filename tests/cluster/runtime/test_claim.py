"""Test claims on a real Ray cluster of four oddly wired hosts, with logical GPUs."""

import random
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import ray
from ray.util import placement_group, placement_group_table, remove_placement_group
from ray.util.placement_group import PlacementGroup
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from rigserve.cluster.runtime import claim as claiming
from rigserve.cluster.runtime.claim import claim
from rigserve.cluster.runtime.local import local_cluster, on_loopback
from rigserve.cluster.runtime.survey import joined_nodes
from rigserve.common.errors import PlacementError
from rigserve.placement.hardware.rig import Host
from rigserve.placement.hardware.topology import Topology
from rigserve.placement.plan import Layout, Stage
from tests.servers import wait_for

pytestmark = pytest.mark.engine

# For each host: its card, and the switch that each GPU hangs from.
WIRING = {
    "woven": ("cmp-170hx", [0, 1, 0, 1, 2, 3, 2, 3]),
    "lopsided": ("cmp-170hx", [0, 1, 2, 2, 1, 0, 3, 0, 3]),
    "split": ("rtx-pro-6000", [0, 1, 0]),
    "crowded": ("rtx-pro-6000", [0, 0, 0]),
}
PIPELINE = Layout(
    tp=2,
    stages=[Stage(gpu="rtx-pro-6000", layers=30, link="PIX"), *[Stage(gpu="cmp-170hx", layers=12, link="PIX")] * 4],
    context=4096,
)


def host(name):
    card, switches = WIRING[name]
    links = [
        ["X" if a == b else "PIX" if x == y else "SYS" for b, y in enumerate(switches)] for a, x in enumerate(switches)
    ]
    return Host(name=name, gpu=card, topology=Topology(links=links))


@pytest.fixture(scope="module", autouse=True)
def cluster():
    with local_cluster([on_loopback(host(name), on_cpu=True) for name in random.Random(1).sample(list(WIRING), 4)]):
        yield


@pytest.fixture(autouse=True)
def idle():
    yield
    for id in live_groups():
        remove_placement_group(PlacementGroup(ray.PlacementGroupID.from_hex(id)))
    wait_for(lambda: ray.available_resources().get("GPU") == 23, 30, "every card")


def live_groups():
    return {id for id, group in placement_group_table().items() if group["state"] != "REMOVED"}


def other_job(name, count=1):
    """Take a host's lowest free cards, as any Ray job does."""
    group = placement_group([{"GPU": count}], bundle_label_selector=[{"rigserve/host": name}])
    assert group.wait(30)
    return group


@ray.remote(num_cpus=0, num_gpus=1, max_calls=0)
def whereabouts():
    return ray.get_runtime_context().get_node_labels()["rigserve/host"], int(ray.get_gpu_ids()[0])


def cards_by_rank(claimed):
    """Ask Ray again for each rank's card, and check the answers against the plan and the wiring."""
    bundles = (PlacementGroupSchedulingStrategy(claimed.group, bundle) for bundle in claimed.bundles)
    cards = [ray.get(whereabouts.options(scheduling_strategy=bundle).remote(), timeout=60) for bundle in bundles]
    assert cards == [
        (placement.host, gpu) for placement in claimed.plan.assignment.placements for gpu in placement.gpus
    ]
    for stage, (name, a), (same, b) in zip(PIPELINE.stages, cards[::2], cards[1::2], strict=True):
        card, switches = WIRING[name]
        assert (name, card, switches[a]) == (same, stage.gpu, switches[b])
    return cards


def test_hosts_join_with_labels_for_their_cards_and_wiring():
    labels = {node["Labels"]["rigserve/host"]: node["Labels"] for node in ray.nodes()}
    assert labels["woven"]["rigserve/gpu"] == "cmp-170hx"
    assert labels["woven"]["rigserve/topology"] == "PIX2-SYS8"
    assert [node.host.topology for node in joined_nodes()] == [host(name).topology for name in sorted(WIRING)]


def test_two_replicas_starting_together_get_twenty_distinct_cards():
    with ThreadPoolExecutor() as pool:
        claims = list(pool.map(claim, [PIPELINE] * 2))
    assert len({card for each in claims for card in cards_by_rank(each)}) == 20
    assert len(live_groups()) == 2


def test_first_cards_that_other_jobs_hold_are_planned_around():
    for name in WIRING:
        other_job(name)
    assert not [card for card in cards_by_rank(claim(PIPELINE)) if card[1] == 0]


def test_a_job_that_takes_a_card_during_the_claim_is_noticed(monkeypatch):
    request, thieves = claiming.request, []

    def after_a_theft(resources, places, name=""):
        if name and not thieves:
            thieves.append(other_job(next(node.host.name for node in joined_nodes() if node.id == places[0])))
        return request(resources, places, name)

    monkeypatch.setattr(claiming, "request", after_a_theft)
    monkeypatch.setattr(claiming, "_GRANT_S", 2)
    cards_by_rank(claim(PIPELINE))
    assert len(thieves) == 1
    assert len(live_groups()) == 2


def test_a_plan_that_can_never_be_met_fails_in_time_and_holds_nothing():
    layout = Layout(tp=2, stages=[PIPELINE.stages[0], Stage(gpu="h100", layers=48)], context=4096)
    start = time.monotonic()
    with pytest.raises(PlacementError, match="stage 1 needs 2 free h100 cards"):
        claim(layout, drain_s=900)
    assert time.monotonic() - start < 30
    assert not live_groups()


def test_a_replicas_cards_are_waited_for_but_another_jobs_are_not(monkeypatch):
    monkeypatch.setattr(claiming, "GIVE_UP_S", 0)
    other_job("crowded", 3)
    old, reasons = claim(PIPELINE), []

    def drain_after_two_tries(reason):
        reasons.append(reason)
        if len(reasons) == 2:
            old.release()

    new = claim(PIPELINE, drain_s=120, on_wait=drain_after_two_tries)
    assert "stage 0 needs 2 free rtx-pro-6000 cards" in reasons[0]
    cards_by_rank(new)

    new.release()
    other_job("split")
    with pytest.raises(PlacementError, match="stage 0 needs"):
        claim(PIPELINE, drain_s=900)
    assert len(live_groups()) == 2
