"""Test what `rigserve status --watch` prints for a sequence of states, and when it ends."""

import itertools

import pytest

from rigserve.common.errors import StartError, UserError
from rigserve.operate import watch as module
from rigserve.operate.watch import IDLE_S, watch

EMPTY = {
    **{name: {} for name in ("applications", "urls", "starting", "failures", "downloads", "left_out")},
    **{name: [] for name in ("messages", "replicas")},
    "cards": [{"host": "a"}],
}
DEPLOYING = EMPTY | {"applications": {"rigserve": "DEPLOYING"}}
SERVING = EMPTY | {"applications": {"x": "RUNNING"}, "replicas": [{"state": "serving"}], "urls": {"x": "http://a:1"}}


@pytest.fixture(autouse=True)
def _no_pause(monkeypatch):
    monkeypatch.setattr(module, "POLL_S", 0)


def no_cluster():
    raise UserError("no cluster is running")


def test_each_change_is_printed_once_and_an_earlier_deploys_failure_is_passed_over(capsys):
    stale = DEPLOYING | {"failures": {"old": "It failed yesterday."}}
    fetching = stale | {"starting": {"r": "fetching weights"}, "downloads": {"a": "1 of 2 GiB"}}
    replica = {"state": "loading", "phase": "", "stages": [{"host": "a", "gpus": [0, 1]}], "ranks": {"1": "loading"}}
    states = iter([stale, fetching, fetching, stale | {"replicas": [replica]}, SERVING])
    assert watch(lambda: next(states)) == ["http://a:1"]
    lines = [line.partition("] ")[2] for line in capsys.readouterr().out.splitlines()]
    assert [line for line in lines if line.startswith("a:")] == [
        "a: joined",
        "a: 1 of 2 GiB",
        "a: starting (1 of 2 cards), loading (1 of 2 cards)",
    ]


def test_it_ends_with_the_cause_of_a_failed_start_a_failed_install_or_an_idle_rig():
    states = iter([DEPLOYING, DEPLOYING | {"failures": {"r": "Host a has no room."}}])
    with pytest.raises(StartError, match="Host a has no room"):
        watch(lambda: next(states))
    installs = iter(["the install failed: yesterday", "installing: uv", "the install failed: no space"])
    with pytest.raises(StartError, match="Host b: the install failed: no space"):
        watch(no_cluster, lambda: {"a": "installed", "b": next(installs)})
    with pytest.raises(StartError, match="Host b: the install failed: for good"):
        watch(no_cluster, lambda: {"b": "the install failed: for good"}, itertools.count(0, 10).__next__)
    with pytest.raises(StartError, match=r"gave up after .*no cluster is running"):
        watch(no_cluster, clock=itertools.count(0, IDLE_S / 4).__next__)
