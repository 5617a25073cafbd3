"""Tests how the router tracks replicas, over real links on loopback. Serve's handle and vLLM's app are fakes."""

import asyncio
import functools
import inspect
import json
import time
from types import SimpleNamespace

import pytest
from ray.exceptions import RayError

from rigserve.serve_apps.protocol import link
from rigserve.serve_apps.protocol.errors import APIError
from rigserve.serve_apps.protocol.link import Address, LinkError, ReplicaReport, Usage
from rigserve.serve_apps.protocol.service import RoutedModel
from rigserve.serve_apps.replica.link_server import LinkServer
from rigserve.serve_apps.replica.meter import METER
from rigserve.serve_apps.router.queueing import pool as pool_module
from rigserve.serve_apps.router.queueing.admission import Admission
from rigserve.serve_apps.router.queueing.capacity import QueuedRequest
from rigserve.serve_apps.router.queueing.pool import Pool
from rigserve.serve_apps.router.requests.keys import ANYONE

TICK_S = 0.005
MAX_QUEUED = 4


class FakeReplica(LinkServer):
    """Serves a real link. Its app counts a token for each byte, and answers with the replica's name."""

    def __init__(self, name):
        handlers = {
            link.REPORT: self._report,
            link.METRICS: lambda body: f"metrics of {name}".encode(),
            link.ACTIVITY: lambda body: b"{}",
            link.PROVENANCE: lambda body: json.dumps({"from": name}).encode(),
        }
        super().__init__(self._app, handlers, lambda: False)
        self.name, self.queued, self.generated, self.frozen = name, None, 0, False
        self.report = ReplicaReport(True, False, 1, 1000, context=64, requests=0, kv_use=0, stages=[])
        self.bad_reports = []
        self.may_answer = asyncio.Event()
        self.may_answer.set()

    def reports(self, **changes):
        self.report = self.report._replace(**changes)

    def _report(self, body):
        self.queued = json.loads(body)
        if self.bad_reports:
            if isinstance(bad := self.bad_reports.pop(), Exception):
                raise bad
            return bad
        return json.dumps(self.report).encode()

    async def _serve(self, reader, writer):
        if self.frozen:  # It accepts the connection and says nothing.
            await reader.read()
            writer.close()
        else:
            await super()._serve(reader, writer)

    async def _app(self, scope, receive, send):
        body, meter = (await receive())["body"], METER.get()
        if body == b"bad":
            raise APIError(400, "The request is bad.")
        await self.may_answer.wait()
        meter.prompt = len(body)
        meter.on_prompt()
        if meter.dry_run:
            await receive()
            return
        self.generated += 1
        await send({"type": "http.response.start", "status": 200})
        await send({"type": "http.response.body", "body": self.name.encode()})


class FakeDeployment:
    """Stands in for Serve's handle, and holds the pool that watches it."""

    is_initialized = True

    def __init__(self):
        self.replies, self.servers, self.errors, self.broadcasts = [], [], [], 0
        self.pool = Pool(
            RoutedModel(served_name="m", aliases=["claude-*"]), self, Admission(MAX_QUEUED, timeout_s=1000)
        )

    def running_replicas_populated(self):
        return bool(self.replies)

    def broadcast(self, method):
        async def results_async(timeout_s, return_exceptions):
            if self.errors:
                raise self.errors.pop()
            return list(self.replies)

        assert method == "address"
        self.broadcasts += 1
        return SimpleNamespace(results_async=results_async)

    async def start(self, name, model="m"):
        self.servers.append(server := FakeReplica(name))
        self.replies.append(Address(name, model, "127.0.0.1", await server.listen("127.0.0.1"), server.secret))
        if model == "m":
            await until(lambda: name in self.admitting)
        return server

    @property
    def admitting(self):
        """Return the names of the replicas that the queue may use."""
        return [replica.name for replica in self.pool.admission.replicas if not replica.suspect]

    def submit(self):
        self.pool.admission.join(request := QueuedRequest(ANYONE, Usage(1)))
        return request


async def until(condition):
    while not condition():
        await asyncio.sleep(TICK_S)


def with_deployment(test):
    """Run an async test, within a time limit, while a pool watches a `FakeDeployment`."""

    async def run(**fixtures):
        deployment = FakeDeployment()
        watching = asyncio.create_task(deployment.pool.watch())
        try:
            await asyncio.wait_for(test(deployment, **fixtures), 10)
        finally:
            watching.cancel()
            for server in deployment.servers:
                server.close()

    @functools.wraps(test)
    def wrapper(**fixtures):
        asyncio.run(run(**fixtures))

    wrapper.__signature__ = inspect.Signature(list(inspect.signature(test).parameters.values())[1:])
    return wrapper


async def status_of(call):
    with pytest.raises(APIError) as raised:
        await call
    return raised.value.status


@pytest.fixture(autouse=True)
def fast_polls(monkeypatch):
    monkeypatch.setattr(pool_module, "POLL_S", TICK_S)
    monkeypatch.setattr(pool_module, "_DISCOVER_S", TICK_S)


@with_deployment
async def test_serve_is_not_asked_until_it_has_a_replica(deployment):
    await asyncio.sleep(5 * TICK_S)
    assert (deployment.broadcasts, deployment.submit().error.status) == (0, 503)
    await deployment.start("a")
    assert deployment.submit().replica.name == "a"


@with_deployment
async def test_discovery_outlasts_errors_and_follows_each_replica_of_its_own_model_once(deployment):
    deployment.errors += [TimeoutError(), RayError(), RuntimeError()]
    deployment.replies.append(RayError())
    other = await deployment.start("old", model="another")
    await deployment.start("a")
    await until(lambda: deployment.broadcasts > 10)
    assert (deployment.admitting, other.queued) == (["a"], None)
    assert sum(task.get_coro().__name__ == "_follow" for task in asyncio.all_tasks()) == 1


@with_deployment
async def test_reports_carry_kv_use_in_and_each_replicas_share_of_the_queue_out(deployment):
    a, b = await deployment.start("a"), await deployment.start("b")
    a.reports(kv_use=0.25)
    for _ in range(2 + 3):
        deployment.submit()
    await until(lambda: a.queued == b.queued == 1.5)
    await until(lambda: [replica.kv_use for replica in deployment.pool.admission.replicas] == [0.25, 0])


@with_deployment
async def test_a_draining_replica_takes_no_new_request_but_finishes_its_calls(deployment):
    server = await deployment.start("a")
    server.may_answer.clear()
    call = asyncio.create_task(deployment.pool.call_tokenizer("/tokenize", b"hi"))
    await until(lambda: server.open_calls)
    server.reports(draining=True)
    await until(lambda: not deployment.admitting)
    server.may_answer.set()
    assert await call == b"a"


@with_deployment
async def test_a_replica_that_cannot_generate_loses_its_calls_and_may_come_back(deployment):
    server = await deployment.start("a")
    replica, request = deployment.pool.replicas["a"], deployment.submit()
    server.reports(can_generate=False)
    with pytest.raises(LinkError, match="replica a cannot generate"):
        await replica.unless_down(asyncio.Event().wait())
    assert deployment.admitting == []
    server.reports(can_generate=True)
    await until(lambda: deployment.admitting)
    assert deployment.pool.admission.replicas[0].running == [request]


@pytest.mark.parametrize("fault", ["exits", "freezes"])
@with_deployment
async def test_a_silent_replica_is_dropped_with_its_calls_and_the_waiting_get_503(deployment, monkeypatch, fault):
    monkeypatch.setattr(pool_module, "SILENT_S", 0.15)
    server = await deployment.start("a")
    replica, _, waiting = deployment.pool.replicas["a"], deployment.submit(), deployment.submit()
    if fault == "exits":
        server.close()
    else:
        server.frozen = True
    deployment.replies.clear()
    with pytest.raises(LinkError):
        await replica.unless_down(asyncio.Event().wait())
    assert (deployment.pool.replicas, waiting.error.status) == ({}, 503)
    await deployment.start("a")  # A replica that answers again is followed again.


@pytest.mark.parametrize("fault", [ConnectionResetError(), b"not a report", "refused"], ids=repr)
@with_deployment
async def test_failed_polls_end_no_call_and_refuse_no_waiting_request(deployment, fault):
    server = await deployment.start("a")
    replica, running, waiting = deployment.pool.replicas["a"], deployment.submit(), deployment.submit()
    if fault == "refused":
        server.close()
        await until(lambda: not deployment.admitting)
        await asyncio.sleep(10 * TICK_S)
        server._server = await asyncio.start_server(server._serve, *replica.address[2:4])
    else:
        server.bad_reports += [fault] * 5
    await until(lambda: not server.bad_reports and deployment.admitting)
    assert (deployment.pool.replicas["a"], replica.down.is_set(), waiting.error) == (replica, False, None)
    deployment.pool.admission.leave(running)
    assert waiting.replica is replica.capacity


@with_deployment
async def test_a_replica_whose_port_is_closed_is_dropped_as_soon_as_its_requests_have_ended(deployment):
    server = await deployment.start("a")
    running, waiting = deployment.submit(), deployment.submit()
    server.close()
    deployment.replies[:] = [RayError()]
    await until(lambda: not deployment.admitting)
    deployment.pool.admission.leave(running)
    await until(lambda: all(task.get_coro().__name__ != "_follow" for task in asyncio.all_tasks()))
    assert (deployment.pool.replicas, waiting.error.status) == ({}, 503)


@with_deployment
async def test_a_dropped_replica_comes_back_while_serve_does_not_answer(deployment, monkeypatch):
    monkeypatch.setattr(pool_module, "SILENT_S", 0.15)
    server = await deployment.start("a")
    deployment.errors += [TimeoutError()] * 10_000
    server.frozen = True
    await until(lambda: not deployment.pool.replicas)
    server.frozen = False
    await until(lambda: deployment.admitting)
    assert deployment.submit().replica.name == "a"


@with_deployment
async def test_a_pause_of_the_router_itself_is_not_the_replicas_silence(deployment, monkeypatch):
    monkeypatch.setattr(pool_module, "SILENT_S", 0.3)
    server = await deployment.start("a")
    replica, server.frozen = deployment.pool.replicas["a"], True
    await asyncio.sleep(4 * TICK_S)
    server.frozen = False
    time.sleep(0.35)  # This stops the loop in the middle of a poll.
    server.reports(requests=1)
    await until(lambda: replica.report.requests or replica.down.is_set())
    assert not replica.down.is_set()


@with_deployment
async def test_a_suspect_replica_takes_no_request_until_its_next_report(deployment):
    await deployment.start("a"), await deployment.start("b")
    deployment.pool.mark_suspect(deployment.pool.replicas["a"])
    assert deployment.admitting == ["b"]
    await until(lambda: deployment.admitting == ["a", "b"])


@with_deployment
async def test_closing_refuses_the_waiting_and_leaves_the_running_alone(deployment):
    server = await deployment.start("a")
    running, waiting = deployment.submit(), deployment.submit()
    deployment.pool.close()
    assert (running.error, waiting.error.status) == (None, 503)
    server.reports(requests=1)
    await until(lambda: deployment.pool.replicas["a"].report.requests)
    assert (deployment.submit().error.status, deployment.pool.replicas["a"].down.is_set()) == (503, False)


@with_deployment
async def test_counting_tokens_runs_nothing_and_passes_on_a_rejection(deployment):
    server = await deployment.start("a")
    assert await deployment.pool.count_tokens("/v1/completions", b"seven b") == Usage(prompt=7)
    assert server.generated == 0
    assert await status_of(deployment.pool.count_tokens("/v1/completions", b"bad")) == 400


@pytest.mark.parametrize("fault", ["goes down", "is too slow"])
@with_deployment
async def test_a_count_tells_a_lost_replica_from_a_slow_one_and_a_failed_tokenizer_call_gives_503(
    deployment, monkeypatch, fault
):
    server, pool = await deployment.start("a"), deployment.pool
    server.may_answer.clear()
    if fault == "is too slow":
        monkeypatch.setattr(pool_module, "_TOKENIZE_S", 0.05)
    else:
        server.reports(can_generate=False)
    calls = pool.count_tokens("/v1/completions", b"hi"), status_of(pool.call_tokenizer("/tokenize", b"hi"))
    count, status = await asyncio.gather(*calls, return_exceptions=True)
    assert (type(count), status) == (LinkError if fault == "goes down" else type(None), 503)


@with_deployment
async def test_tokenizer_calls_run_two_at_a_time_and_a_flood_gets_429(deployment):
    server, pool = await deployment.start("a"), deployment.pool
    server.may_answer.clear()
    calls = [asyncio.create_task(pool.call_tokenizer("/tokenize", b"hi")) for _ in range(2 + MAX_QUEUED)]
    await until(lambda: len(server.open_calls) >= 2)
    assert await status_of(pool.call_tokenizer("/tokenize", b"hi")) == 429
    await asyncio.sleep(5 * TICK_S)
    assert len(server.open_calls) == 2
    server.may_answer.set()
    assert {*await asyncio.gather(*calls), await pool.call_tokenizer("/tokenize", b"hi")} == {b"a"}


@with_deployment
async def test_calls_outside_the_queue_go_to_the_least_loaded_replica(deployment):
    pool = deployment.pool
    assert await status_of(pool.call_tokenizer("/tokenize", b"hi")) == await status_of(pool.provenance()) == 503
    await deployment.start("a")
    deployment.submit()
    await deployment.start("b")
    assert await pool.call_tokenizer("/tokenize", b"hi") == b"b"
    assert await pool.provenance() == {"replicas": 2, "from": "b"}


@with_deployment
async def test_a_scrape_includes_a_draining_replica_and_leaves_out_a_frozen_one(deployment, monkeypatch):
    frozen, draining = await deployment.start("a"), await deployment.start("b")
    draining.reports(draining=True)
    await until(lambda: deployment.admitting == ["a"])
    frozen.frozen = True
    monkeypatch.setattr(pool_module, "_ANSWER_S", 1)
    scraped = await asyncio.gather(deployment.pool.scrape(), status_of(deployment.pool.provenance()))
    assert scraped == [{"b": "metrics of b"}, 503]
