"""Tests what counts as a crash and when crashes delay or stop a start. The clock and Ray's head are fakes."""

import asyncio
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rigserve.cluster.runtime.claim import Claim
from rigserve.cluster.state.progress import Reporter, read_progress
from rigserve.cluster.state.replicas import ReplicaRecord, read_records
from rigserve.common.errors import UserError
from rigserve.placement.hardware.assign import assign
from rigserve.placement.hardware.logical import logical_host
from rigserve.placement.plan import Layout, Plan, Stage
from rigserve.serve_apps.protocol.service import Model
from rigserve.serve_apps.replica import supervision
from rigserve.serve_apps.replica.autoscaling import ReplicaLoad
from rigserve.serve_apps.replica.supervision import KEPT_CRASHES, MAX_FAILED_STARTS, STABLE_S, Supervision
from tests.fake_head import FakeHead

LAYOUT = Layout(tp=1, stages=[Stage(gpu="cpu", layers=3), Stage(gpu="cpu", layers=5)], context=64)
PLAN = Plan(layout=LAYOUT, assignment=assign(LAYOUT, [logical_host("desk", 2)]))
MODEL = Model(served_name="m", model="/model", layout=LAYOUT)
IDLE = ReplicaLoad(0, 0, 0)


class Cluster:
    """Stands in for the clock and for Ray's head, and starts replicas."""

    def __init__(self, monkeypatch):
        self.now_s, self.head = 1000, FakeHead(monkeypatch)
        self.groups = self.head.groups
        monkeypatch.setattr(supervision, "time", SimpleNamespace(monotonic=lambda: self.now_s))
        monkeypatch.setattr(supervision, "asyncio", SimpleNamespace(sleep=self.sleep))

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

    def lose(self, together=1, serving=True):
        """Start some replicas, and then kill them all."""
        names = [f"r{len(self.groups) + number}" for number in range(together)]
        for replica in [self.claim(name) for name in names]:
            if serving:
                replica.record_health(IDLE)
        for name in names:
            self.free_cards(name)

    def pause_s(self, announce=lambda phase: None):
        """Return how long a new replica would pause."""
        began_s = self.now_s
        asyncio.run(Supervision("next", MODEL).pause(announce))
        return self.now_s - began_s

    def allows(self, model=MODEL):
        try:
            asyncio.run(Supervision("next", model).wait_until_allowed(lambda reason: None))
        except UserError:
            return False
        return True


@pytest.fixture
def cluster(monkeypatch):
    return Cluster(monkeypatch)


def running():
    (record,) = read_records()[0]
    return record


def crashed():
    return read_records()[1]


def test_the_record_follows_a_replica_from_its_claim_to_serving(cluster):
    replica = cluster.claim("a")
    assert [(stage["host"], stage["layers"]) for stage in running().stages] == [("desk", 3), ("desk", 5)]
    replica.record_start([{"experts": "ours"}, {"experts": "Marlin"}], ["A note."], {"loading weights": 12.34}, [])
    assert [stage["kernels"]["experts"] for stage in running().stages] == ["ours", "Marlin"]
    assert (running().notes, running().start_s, running().serving) == (["A note."], {"loading weights": 12.3}, False)
    replica.record_health(ReplicaLoad(3, 1, 0.5))
    assert (running().serving, running().requests, running().kv_use) == (True, 3, 0.5)


def test_a_start_is_not_delayed_below_the_limit_of_crashes(cluster):
    cluster.crash(MAX_FAILED_STARTS - 1)
    assert (cluster.allows(), cluster.now_s) == (True, 1000)


def test_at_the_limit_a_start_waits_ten_minutes_and_then_fails_with_each_cause(cluster):
    cluster.crash(MAX_FAILED_STARTS)
    announced = []
    with pytest.raises(UserError, match=r"not restarting after 3 failed starts .*`rigserve resume`") as refusal:
        asyncio.run(Supervision("next", MODEL).wait_until_allowed(announced.append))
    assert str(refusal.value).count("while loading: out of memory") == MAX_FAILED_STARTS
    assert set(announced) == {str(refusal.value)}
    assert 600 <= cluster.now_s - 1000 < 610


def test_a_waiting_start_goes_ahead_once_the_crashes_are_cleared(cluster):
    def resume_after_a_minute(reason):
        if cluster.now_s >= 1060:
            for record in crashed():
                record.forget()

    cluster.crash(MAX_FAILED_STARTS)
    asyncio.run(Supervision("next", MODEL).wait_until_allowed(resume_after_a_minute))
    assert 1060 <= cluster.now_s < 1070


def test_changed_settings_get_a_fresh_start(cluster):
    cluster.crash(MAX_FAILED_STARTS)
    assert (cluster.allows(), cluster.allows(MODEL.model_copy(update={"rdma": True}))) == (False, True)


def test_a_failed_replica_counts_while_it_still_holds_its_cards(cluster):
    cluster.crash(MAX_FAILED_STARTS - 1)
    replica = cluster.claim("a")
    assert cluster.allows()
    replica.record_failure("a rank died")
    assert not cluster.allows()


def test_a_killed_replica_counts_once_its_cards_are_free_and_stops_the_next_claim(cluster):
    cluster.crash(MAX_FAILED_STARTS - 1)
    cluster.claim("killed")
    assert cluster.allows()
    cluster.free_cards("killed")
    with pytest.raises(UserError, match="killed, while loading: its process or its host was lost"):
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
    cluster.lose(2)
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


@pytest.mark.parametrize("serving", [True, False])
def test_replicas_that_are_lost_together_count_once(cluster, serving):
    cluster.lose(3, serving)
    assert (cluster.allows(), cluster.pause_s()) == (True, 0)


def test_an_engine_that_served_always_comes_back_after_a_growing_pause(cluster):
    pauses_s = []
    for _ in range(9):
        cluster.lose(2)
        assert cluster.allows()
        pauses_s.append(cluster.pause_s())
    assert pauses_s == [0, 10, 20, 40, 80, 160, 320, 600, 600]


def test_a_pause_says_why_and_ends_when_the_crashes_are_cleared(cluster):
    def resume(phase):
        assert phase == "pausing: 20 s after 3 crashes in a row, or until `rigserve resume`"
        for record in crashed():
            record.forget()

    for _ in range(3):
        cluster.lose()
    assert cluster.pause_s(resume) == 2


def test_a_start_that_succeeds_ends_the_run_of_failed_ones(cluster):
    cluster.crash(MAX_FAILED_STARTS - 1)
    cluster.claim("a").record_health(IDLE)
    cluster.crash(MAX_FAILED_STARTS - 1)
    assert cluster.allows()


def test_a_siblings_failed_starts_do_not_keep_down_an_engine_that_served(cluster):
    cluster.claim("good").record_health(IDLE)
    cluster.crash(MAX_FAILED_STARTS)
    assert not cluster.allows()
    cluster.free_cards("good")
    cluster.crash(MAX_FAILED_STARTS)
    assert not cluster.allows()


def test_endless_crashes_do_not_fill_the_store(cluster):
    cluster.lose(KEPT_CRASHES + 5)
    cluster.claim("a").record_health(IDLE)
    assert len(crashed()) == KEPT_CRASHES


def test_a_forgotten_crash_leaves_no_start_that_never_ends(cluster):
    Reporter("r0").phase("loading weights")
    cluster.lose(serving=False)
    cluster.claim("a").record_health(IDLE)
    assert read_progress() == {}


def test_a_record_of_an_earlier_release_still_counts(cluster):
    cluster.crash(1)
    ((key, value),) = cluster.head.store.items()
    cluster.head.store[key] = ReplicaRecord.model_validate_json(value).model_dump_json(exclude={"after"}).encode()
    cluster.crash(MAX_FAILED_STARTS - 1)
    assert not cluster.allows()


@given(st.lists(st.tuples(st.integers(1, 3), st.booleans()), max_size=7))
def test_restarts_stop_exactly_when_the_last_three_rounds_of_starts_all_failed(rounds):
    with pytest.MonkeyPatch.context() as monkeypatch:
        cluster, failed = Cluster(monkeypatch), 0
        for together, serving in rounds:
            cluster.lose(together, serving)
            if (failed := 0 if serving else failed + 1) == MAX_FAILED_STARTS:
                with pytest.raises(UserError, match="3 failed starts in a row"):
                    cluster.claim("next")
                return
        assert cluster.allows()
