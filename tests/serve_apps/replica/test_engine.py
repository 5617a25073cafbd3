"""Tests a serving replica's hooks and link. Ray's head, the survey of hosts and vLLM's engine are fakes."""

import asyncio
import json
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from prometheus_client import CollectorRegistry, generate_latest

from rigserve.cluster.host.node import RECORD_VARIABLE, Node
from rigserve.cluster.runtime import claim
from rigserve.cluster.runtime.free_cards import free_cards
from rigserve.cluster.state.replicas import read_records
from rigserve.placement.hardware.assign import assign
from rigserve.placement.hardware.logical import logical_host
from rigserve.placement.plan import Layout, Plan, Stage
from rigserve.serve_apps.protocol import link
from rigserve.serve_apps.protocol.service import Model
from rigserve.serve_apps.replica import engine, launching, pipeline_metrics
from rigserve.serve_apps.replica.autoscaling import ReplicaLoad
from rigserve.serve_apps.replica.launching import Survey
from rigserve.serve_apps.replica.meter import METER
from tests.fake_head import FakeHead

LAYOUT = Layout(tp=1, stages=[Stage(gpu="cpu", layers=1)] * 2, context=64)
NODE = Node(host=logical_host("desk", 8), on_cpu=True).model_copy(update={"id": "desk"})
BUSY = b'rigserve_stage_busy_seconds_total{stage="0"} '


class FakeVllm:
    pool_tokens, errored, traits = 64, False, link.ModelTraits()

    def __init__(self):
        self.llm, self.registry, self.words = self, CollectorRegistry(), asyncio.Queue()
        launch = SimpleNamespace(plan=SimpleNamespace(layout=LAYOUT), activity_key=lambda stage: f"busy/{stage}")
        self.registry.register(pipeline_metrics.PipelineCollector(launch))

    def load(self):
        return ReplicaLoad(1, 0, 0.5)

    def metrics(self):
        return generate_latest(self.registry).decode()

    async def check_health_generate(self, timeout_s):
        if self.errored:
            raise LookupError("Serve must not be sent an error of vLLM's")

    async def close(self):
        self.errored = True

    async def app(self, scope, receive, send):
        METER.get().started = True
        while word := await self.words.get():
            await send({"type": "http.response.body", "body": word, "more_body": True})
        await send({"type": "http.response.body"})


class Replica(engine.Engine):
    """This replica holds the first two cards of the host, and loads nothing."""

    async def _start(self):
        plan = Plan(layout=LAYOUT, assignment=assign(LAYOUT, [NODE.host], {"desk": [0, 1]}))
        self.claim = claim.Claim(plan, {}, SimpleNamespace(id=SimpleNamespace(hex=lambda: "own")), ())
        self.supervision.record_claim(self.claim, False, [])
        self.server = FakeVllm()
        await self._open_link(self.server.app)
        return [dict.fromkeys(("attention", "experts", "projections", "tuning"), "")] * 2

    stop = engine.Engine.__del__

    def __del__(self):
        """Leave the stop to the test, since Python cannot await it."""


@pytest.fixture
def head(monkeypatch):
    def survey(settings):
        fake.placement_group_table()  # The real survey also waits for the head.
        return Survey([NODE], [], [])

    fake = FakeHead(monkeypatch)
    fake.groups["own"], fake.free_gpus["desk"] = {"state": "CREATED", "name": "own"}, 6
    context = SimpleNamespace(replica_id=SimpleNamespace(unique_id="own"))
    monkeypatch.setenv(RECORD_VARIABLE, NODE.model_dump_json())
    monkeypatch.setattr(engine.serve, "get_replica_context", lambda: context)
    monkeypatch.setattr(engine, "bind_to_node_address", lambda: None)
    monkeypatch.setattr(claim, "remove_placement_group", lambda group: fake.groups.pop("own"))
    for module in (engine, launching):
        monkeypatch.setattr(module, "survey", survey)
    monkeypatch.setattr(engine, "_DRAIN_POLL_S", 0.01)
    yield fake
    fake.awake.set()


def run(scenario):
    async def main():
        replica = object.__new__(Replica)
        await replica.__init__(Model(served_name="m", model="/model", layout=LAYOUT))
        try:
            async with asyncio.timeout(20):
                return await scenario(replica)
        finally:
            replica._link.close()

    return asyncio.run(main())


async def until(condition):
    while not condition():
        await asyncio.sleep(0.005)


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(pipeline_metrics, "STORE_S", 0.02, raising=False)
    monkeypatch.setattr(engine, "_SURVEY_S", 0.02, raising=False)


def test_scrapes_of_a_paused_head_give_the_last_counters_and_share_one_read(head, impatient):
    async def scenario(replica):
        async def await_busy(value):
            while BUSY + value not in await link.fetch(await replica.address(), link.METRICS):
                await asyncio.sleep(0.005)

        head.store[b"busy/0"] = b'{"busy_s": 7}'
        await await_busy(b"7.0")
        head.awake.clear()
        await asyncio.gather(*(await_busy(b"7.0") for _ in range(40)))
        assert len(head.waited) == 1
        head.store[b"busy/0"] = b'{"busy_s": 9}'
        head.awake.set()
        await await_busy(b"9.0")

    run(scenario)


def test_health_checks_do_not_wait_for_a_paused_head_and_are_recorded_in_order(head):
    async def scenario(replica):
        head.awake.clear()
        await replica.check_health()
        replica.server.errored = True
        with pytest.raises(RuntimeError, match="a rank or the engine died"):
            await replica.check_health()
        head.awake.set()
        await until(lambda: read_records()[0][0].failure)
        assert read_records()[0][0].cause == "own, while serving: a rank or the engine died"

    run(scenario)


def test_demand_is_reported_while_the_survey_hangs_and_surveys_do_not_pile_up(head, impatient):
    async def scenario(replica):
        head.awake.clear()
        for _ in range(3):
            assert (await replica.record_autoscaling_stats())["demand"] > 0
        await until(lambda: head.waited)
        assert len(head.waited) == 1

    run(scenario)


def test_a_replica_that_stops_while_the_head_is_paused_finishes_its_stream_and_has_not_crashed(head):
    async def scenario(replica):
        frames = link.call(await replica.address(), "/v1/completions")
        replica.server.words.put_nowait(b"one")
        assert (await anext(frames)).data == b"one"
        head.awake.clear()
        stopping = asyncio.create_task(replica.stop())
        await until(lambda: head.waited)
        assert link.ReplicaReport(*json.loads(await link.fetch(await replica.address(), link.REPORT, b"0"))).draining
        for word in (b"two", b""):
            replica.server.words.put_nowait(word)
        assert b"".join([frame.data async for frame in frames]) == b"two"
        await until(lambda: replica.server.errored)
        assert "own" in head.groups
        head.awake.set()
        await stopping
        assert (head.groups, read_records()) == ({}, ([], []))

    run(scenario)


@pytest.mark.parametrize(
    ("model", "held", "free", "fit"),
    [
        pytest.param("m", [], 6, 4, id="idle"),
        pytest.param("m", [2, 3], 4, 4, id="a sibling"),
        pytest.param("other", [2, 3, 4], 3, 2, id="another model"),
        pytest.param("other", [2, 3, 4, 5, 6, 7], 0, 1, id="another model has the rest"),
        pytest.param("m", [], 3, 2, id="another job"),
    ],
)
def test_the_autoscaler_counts_only_cards_that_this_model_could_get(head, model, held, free, fit):
    if held:
        head.hold("second", model, [("desk", held)])
    head.free_gpus["desk"] = free
    assert run(Replica.record_autoscaling_stats)["replicas_that_fit"] == fit


def test_a_claim_that_holds_every_free_card_for_a_moment_does_not_change_the_count(head):
    async def scenario(replica):
        before = await replica.record_autoscaling_stats()
        head.groups["lock"], head.free_gpus["desk"] = {"state": "CREATED", "name": "rigserve-lock"}, 0
        assert await replica.record_autoscaling_stats() == before

    run(scenario)


@given(st.sets(st.integers(0, 7)), st.sets(st.integers(0, 7)), st.integers(0, 8))
def test_no_free_card_is_held_or_barred_and_there_are_no_more_than_ray_has(held, barred, available):
    with pytest.MonkeyPatch.context() as monkeypatch:
        head = FakeHead(monkeypatch)
        head.hold("a", "other", [("desk", sorted(held)), ("elsewhere", [0, 1])])
        head.free_gpus["desk"] = available
        free = free_cards([NODE.model_copy(update={"barred": barred})], read_records()[0])["desk"]
    assert not set(free) & (held | barred)
    assert min(available, 8 - len(held)) - len(barred) <= len(free) <= available
