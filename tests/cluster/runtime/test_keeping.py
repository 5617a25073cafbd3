"""Test kept cards on a real Ray cluster of two hosts, with logical GPUs. A flag in Ray's store stands in for Serve."""

import os

import pytest
import ray
from ray.experimental import internal_kv
from ray.util import placement_group, placement_group_table, remove_placement_group

from rigserve.cluster.runtime.claim import claim
from rigserve.cluster.runtime.keeper import NAMESPACE
from rigserve.cluster.runtime.keeping import Keeping, take_over
from rigserve.cluster.runtime.local import local_cluster, on_loopback
from rigserve.cluster.runtime.survey import joined_nodes
from rigserve.cluster.state.kept import read_kept
from rigserve.common import descriptors
from rigserve.placement.hardware.logical import logical_host
from rigserve.placement.launch.settings import store_name
from rigserve.placement.plan import Layout, Stage
from tests.servers import wait_for

pytestmark = pytest.mark.engine

LAYOUT = Layout(tp=1, stages=[Stage(gpu="cpu", layers=1, host=host) for host in "ab"], context=64)
KEEPING = Keeping("app/Engine", "weights", lambda: internal_kv._internal_kv_exists("expected"))


@pytest.fixture(scope="module", autouse=True)
def cluster():
    with local_cluster([on_loopback(logical_host(name, 1), on_cpu=True) for name in "ab"]):
        yield


@pytest.fixture(autouse=True)
def nothing_stays_held():
    internal_kv._internal_kv_put("expected", "")
    yield
    internal_kv._internal_kv_del("expected")
    wait_for(lambda: ray.available_resources().get("GPU") == 2, 30, "every card")
    wait_for(lambda: {group["state"] for group in placement_group_table().values()} == {"REMOVED"}, 10, "every group")
    assert read_kept() == []


def leave_weights(claimed):
    for host in (0, 1):
        os.write(weights := os.memfd_create("weights"), b"host %d" % host)
        wait_for(lambda host=host: listens(store_name(claimed.lease.keeper, host)), 30, "the store")
        descriptors.put(store_name(claimed.lease.keeper, host), host, [weights])
        os.close(weights)


def listens(store):
    try:
        return descriptors.take(store, 99) == []
    except OSError:
        return False


def test_the_next_replica_gets_the_cards_and_the_weights_and_no_other_job_does():
    leave_weights(first := claim(LAYOUT, keeping=KEEPING))
    nodes, waiting = {node.host.name: node for node in joined_nodes()}, placement_group([{"GPU": 1}])
    assert take_over(KEEPING, nodes) is None
    first.release(keep=True)
    assert not waiting.wait(3)
    assert take_over(KEEPING._replace(deployment="app/Engine2"), nodes) is None

    second = claim(LAYOUT.model_copy(update={"context": 128}), keeping=KEEPING)
    assert (second.plan.assignment, second.plan.layout.context) == (first.plan.assignment, 128)
    taken = [descriptors.take(store_name(second.lease.keeper, host), host) for host in (0, 1)]
    assert [os.pread(weights, 9, 0) for (weights,) in taken] == [b"host 0", b"host 1"]
    assert not second.lease.keeper_ended.done()

    second.release(keep=True)
    internal_kv._internal_kv_del("expected")
    assert waiting.wait(30)
    remove_placement_group(waiting)
    wait_for(lambda: not any(listens(store_name(second.lease.keeper, host)) for host in (0, 1)), 30, "the stores' end")


@pytest.mark.long
@pytest.mark.parametrize("change", ["other weights", "keeping is off", "a barred card", "a host has left"])
def test_kept_cards_are_freed_if_the_next_replica_cannot_use_them(change):
    claim(LAYOUT, keeping=KEEPING).release(keep=True)
    a, b = joined_nodes()
    nodes = {
        "a barred card": {"a": a, "b": b.model_copy(update={"barred": frozenset({0})})},
        "a host has left": {"a": a},
    }.get(change, {"a": a, "b": b})
    weights = {"other weights": "other", "keeping is off": None}.get(change, KEEPING.weights)
    wait_for(lambda: take_over(KEEPING._replace(weights=weights), nodes) or not read_kept(), 10, "the lease's end")
    wait_for(lambda: ray.available_resources().get("GPU") == 2, 30, "every card")


@pytest.mark.long
def test_a_replica_learns_that_its_keeper_has_died():
    claimed = claim(LAYOUT, keeping=KEEPING)
    ray.kill(ray.get_actor(claimed.lease.keeper, NAMESPACE))
    wait_for(claimed.lease.keeper_ended.done, 30, "the news")
    claimed.release(keep=True)
