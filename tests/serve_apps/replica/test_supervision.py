"""Tests what counts as a crash and when crashes stop a start. The clock and Ray's store and groups are fakes."""

import asyncio
from types import SimpleNamespace

import pytest
from ray.experimental import internal_kv

from rigserve.cluster.runtime.claim import Claim
from rigserve.cluster.state import replicas
from rigserve.cluster.state.replicas import MAX_CRASHES, STABLE_S, read_records
from rigserve.common.errors import UserError
from rigserve.placement.hardware.assign import assign
from rigserve.placement.hardware.logical import logical_host
from rigserve.placement.plan import Layout, Plan, Stage
from rigserve.serve_apps.protocol.service import Model
from rigserve.serve_apps.replica import supervision
from rigserve.serve_apps.replica.autoscaling import ReplicaLoad
from rigserve.serve_apps.replica.supervision import Supervision

LAYOUT = Layout(tp=1, stages=[Stage(gpu="cpu", layers=3), Stage(gpu="cpu", layers=5)], context=64)
PLAN = Plan(layout=LAYOUT, assignment=assign(LAYOUT, [logical_host("desk", 2)]))
MODEL = Model(served_name="m", model="/model", layout=LAYOUT)
IDLE = ReplicaLoad(0, 0, 0)


class Cluster:
    """Stands in for the clock and for Ray's placement groups, and starts replicas."""

    def __init__(self):
        self.now_s, self.groups = 1000, {}

    async def sleep(self, seconds):
        self.now_s += seconds

    def claim(self, name, model=MODEL):
        replica = Supervision(name, model)
        self.groups[name] = {"state": "CREATED"}
        replica.record_claim(Claim(PLAN, {}, SimpleNamespace(id=SimpleNamespace(hex=lambda: name)), ()), False, [])
        return replica

    def free_cards(self, name):
        self.groups[name] = {"state": "REMOVED"}

    def crash(self, count, model=MODEL):
        for _ in range(count):
            replica = self.claim(name := f"r{len(self.groups)}", model)
            replica.record_failure("out of memory")
            replica.record_stop()
            self.free_cards(name)

    def allows(self, model=MODEL):
        try:
            asyncio.run(Supervision("next", model).wait_until_allowed(lambda reason: None))
        except UserError:
            return False
        return True


@pytest.fixture
def cluster(monkeypatch):
    fake, store = Cluster(), {}
    monkeypatch.setattr(internal_kv, "_internal_kv_put", store.__setitem__)
    monkeypatch.setattr(internal_kv, "_internal_kv_get", store.get)
    monkeypatch.setattr(internal_kv, "_internal_kv_del", store.pop)
    monkeypatch.setattr(internal_kv, "_internal_kv_list", lambda prefix: list(store))
    monkeypatch.setattr(replicas, "placement_group_table", lambda: fake.groups)
    monkeypatch.setattr(supervision, "time", SimpleNamespace(monotonic=lambda: fake.now_s))
    monkeypatch.setattr(supervision, "asyncio", SimpleNamespace(sleep=fake.sleep))
    return fake


def running():
    (record,) = read_records()[0]
    return record


def crashed():
    return read_records()[1]


def test_the_record_follows_a_replica_from_its_claim_to_serving(cluster):
    replica = cluster.claim("a")
    assert [(stage["host"], stage["layers"]) for stage in running().stages] == [("desk", 3), ("desk", 5)]
    replica.record_start([{"experts": "ours"}, {"experts": "Marlin"}], ["A note."], {"loading weights": 12.34})
    assert [stage["kernels"]["experts"] for stage in running().stages] == ["ours", "Marlin"]
    assert (running().notes, running().start_s, running().serving) == (["A note."], {"loading weights": 12.3}, False)
    replica.record_health(ReplicaLoad(3, 1, 0.5))
    assert (running().serving, running().requests, running().kv_use) == (True, 3, 0.5)


def test_a_start_is_not_delayed_below_the_limit_of_crashes(cluster):
    cluster.crash(MAX_CRASHES - 1)
    assert (cluster.allows(), cluster.now_s) == (True, 1000)


def test_at_the_limit_a_start_waits_ten_minutes_and_then_fails_with_each_cause(cluster):
    cluster.crash(MAX_CRASHES)
    announced = []
    with pytest.raises(UserError, match=r"not restarting after 3 crashes .*`rigserve resume`") as refusal:
        asyncio.run(Supervision("next", MODEL).wait_until_allowed(announced.append))
    assert str(refusal.value).count("while loading: out of memory") == MAX_CRASHES
    assert set(announced) == {str(refusal.value)}
    assert 600 <= cluster.now_s - 1000 < 610


def test_a_waiting_start_goes_ahead_once_the_crashes_are_cleared(cluster):
    def resume_after_a_minute(reason):
        if cluster.now_s >= 1060:
            for record in crashed():
                record.forget()

    cluster.crash(MAX_CRASHES)
    asyncio.run(Supervision("next", MODEL).wait_until_allowed(resume_after_a_minute))
    assert 1060 <= cluster.now_s < 1070


def test_changed_settings_get_a_fresh_start(cluster):
    cluster.crash(MAX_CRASHES)
    assert (cluster.allows(), cluster.allows(MODEL.model_copy(update={"rdma": True}))) == (False, True)


def test_a_failed_replica_counts_while_it_still_holds_its_cards(cluster):
    cluster.crash(MAX_CRASHES - 1)
    replica = cluster.claim("a")
    assert cluster.allows()
    replica.record_failure("a rank died")
    assert not cluster.allows()


def test_a_killed_replica_counts_once_its_cards_are_free_and_stops_the_next_claim(cluster):
    cluster.crash(MAX_CRASHES - 1)
    cluster.claim("killed").record_health(IDLE)
    assert cluster.allows()
    cluster.free_cards("killed")
    with pytest.raises(UserError, match="killed, while serving: its process or its host was lost"):
        cluster.claim("next")
    assert read_records()[0] == []


def test_a_failure_before_the_claim_is_not_a_crash(cluster):
    replica = Supervision("a", MODEL)
    replica.record_failure("no cards are free")
    replica.record_stop()
    assert read_records() == ([], [])


def test_a_clean_stop_leaves_no_record_whatever_happens_during_the_drain(cluster):
    replica = cluster.claim("a")
    replica.record_stop()
    replica.record_health(IDLE)
    replica.record_failure("killed while draining")
    assert read_records() == ([], [])


def test_only_the_first_cause_is_kept_and_it_is_cut_short(cluster):
    replica = cluster.claim("a")
    replica.record_failure("x" * 1000)
    replica.record_failure("a later error")
    assert running().failure == "x" * 400


def test_a_replica_that_recovers_has_not_crashed(cluster):
    replica = cluster.claim("a")
    replica.record_failure("no step within 30 s")
    replica.record_health(IDLE)
    replica.record_stop()
    assert read_records() == ([], [])


def test_serving_for_long_enough_clears_the_crashes_of_the_same_settings(cluster):
    cluster.crash(2)
    cluster.crash(1, MODEL.model_copy(update={"served_name": "other"}))
    replica = cluster.claim("a")
    cluster.now_s += 2 * STABLE_S  # A slow load does not count as serving.
    for seconds, models in ((0, ["m", "m", "other"]), (STABLE_S - 1, ["m", "m", "other"]), (2, ["other"])):
        cluster.now_s += seconds
        replica.record_health(IDLE)
        assert [record.model for record in crashed()] == models

    cluster.crash(1)  # They are cleared only once, so a sibling that keeps crashing is still stopped.
    replica.record_health(IDLE)
    assert len(crashed()) == 2
