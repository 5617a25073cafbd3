"""Tests the settings and cards that a replica gives to its ranks and to its own process."""

import pytest

from rigserve.cluster.host.node import RECORD_VARIABLE, Node
from rigserve.cluster.runtime.claim import Claim, ClaimedGpu
from rigserve.common.errors import UserError
from rigserve.placement.hardware.assign import assign
from rigserve.placement.hardware.logical import logical_host
from rigserve.placement.plan import Layout, Plan, Stage
from rigserve.serve_apps.protocol.service import Service
from rigserve.serve_apps.replica.launching import Survey, cards_for_api, launch_for

LAYOUT = Layout(tp=1, stages=[Stage(gpu="cpu", layers=4, host=host) for host in "ba"], context=64)
SERVICE = Service(served_name="m", model="/default", model_paths={"b": "/own"}, layout=LAYOUT)


def launch(monkeypatch, address, interface):
    networks = {"a": {"address": "192.0.2.1", "interface": "eth0"}, "b": {"address": address, "interface": interface}}
    nodes = {
        name: Node(host=logical_host(name, 1).model_copy(update=each), on_cpu=True) for name, each in networks.items()
    }
    monkeypatch.setenv(RECORD_VARIABLE, nodes["a"].model_dump_json())
    plan = Plan(layout=LAYOUT, assignment=assign(LAYOUT, [node.host for node in nodes.values()]))
    return launch_for(SERVICE, Claim(plan, nodes, None, (ClaimedGpu("a", 0), ClaimedGpu("b", 0))), "")


def test_each_rank_gets_its_hosts_model_and_the_bundle_with_its_card(monkeypatch):
    made = launch(monkeypatch, "192.0.2.2", "eth1")
    assert [made.host_settings_of(rank).model_path for rank in (0, 1)] == ["/own", "/default"]
    assert made.bundles == (1, 0)


def test_the_replicas_own_process_never_sees_a_lost_card():
    hosts = [logical_host(name, 3).model_copy(update={"uuids": [f"{name}{n}" for n in range(3)]}) for name in "abc"]
    nodes = [Node(host=host, on_cpu=False, barred={0}) for host in hosts]
    plan = Plan(layout=LAYOUT, assignment=assign(LAYOUT, hosts, {"a": [2], "b": [1]}))
    claim, found = Claim(plan, {}, None, ()), Survey(nodes, [], [])
    assert [cards_for_api(node, claim, found) for node in nodes] == [["a2"], ["b1"], ["c1", "c2"]]


@pytest.mark.parametrize(("address", "interface"), [("127.0.1.1", "eth1"), ("192.0.2.2", "lo")])
def test_loopback_in_a_plan_across_hosts_is_refused(monkeypatch, address, interface):
    with pytest.raises(UserError, match="host b is on loopback"):
        launch(monkeypatch, address, interface)


def test_a_host_that_would_have_to_fetch_is_used_only_when_the_others_are_too_few():
    nodes = [Node(host=logical_host(name, 1), on_cpu=True) for name in "ab"]
    found, layout = Survey(nodes, [], [], frozenset("a")), Layout(tp=1, stages=[Stage(gpu="cpu", layers=4)], context=64)
    assert (found.nodes_for(layout), found.nodes_for(layout, replicas=2)) == (nodes[1:], nodes)
    assert found.without({"b": "Its card is dead."}).nodes_for(layout) == nodes[:1]
