"""Tests the router's limits with real sockets, uvicorn, gateway and links. Only vLLM's app and Serve are fakes."""

import asyncio
from contextlib import suppress

import pytest

from rigserve.serve_apps.replica.meter import METER
from rigserve.serve_apps.router.queueing import pool as pool_module
from rigserve.serve_apps.router.requests.bodies import Bodies
from rigserve.serve_apps.router.server import tcp
from tests.serve_apps.router.fake_site import generate, post, read, with_site
from tests.serve_apps.router.queueing.test_pool import TICK_S, until

SHORT_S = 0.15
HEALTH = b"GET /health HTTP/1.1\r\nHost: x\r\n\r\n"
LAST_CHUNK = b"0\r\n\r\n"


async def drip(client):
    """Send a byte each tick until the router closes the connection, and return what it sent."""
    reading = asyncio.create_task(read(client))
    while not (await asyncio.wait([reading], timeout=TICK_S))[0]:
        with suppress(OSError):
            client.send(b"a")
    return reading.result()


@pytest.fixture
def remote(monkeypatch):
    """Hide the client's receive buffer, as if the client were on another host."""
    monkeypatch.setattr(tcp, "unread_by_peer", lambda sock: 0)


@pytest.mark.parametrize("host", ["127.0.0.1", "::1"])
@with_site(unread_s=SHORT_S)
async def test_a_local_client_that_never_reads_loses_its_sequence_long_before_any_buffer_is_full(site, host):
    site.connect(post(size=1))
    await until(lambda: site.running)
    assert (await read(site.connect(post(chunks=3)), LAST_CHUNK)).count(b"~") == 60
    await until(lambda: not site.replica.open_calls)
    assert (site.answered(499), site.running, site.gateway.bodies.held) == (1, 0, 0)


@with_site(unread_s=SHORT_S)
async def test_a_remote_client_that_never_reads_is_dropped_once_its_own_buffer_is_full(site, remote):
    site.connect(post(size=200), buffer_bytes=2048)
    await until(lambda: site.answered(499))
    assert (site.running, site.server.open) == (0, {})


@with_site(unread_s=SHORT_S)
async def test_a_local_client_that_reads_a_byte_at_a_time_is_kept(site):
    reading = asyncio.create_task(read(site.connect(post()), size=1, pause_s=TICK_S))
    await asyncio.sleep(3 * SHORT_S)
    assert (site.running, reading.done()) == (1, False)
    reading.cancel()


@with_site(unread_s=2 * SHORT_S)
async def test_a_remote_client_that_reads_slowly_gets_its_whole_answer(site, remote):
    client = site.connect(post(chunks=80, size=2000), buffer_bytes=2048)
    assert (await read(client, LAST_CHUNK, size=1000, pause_s=TICK_S / 2)).count(b"~") == 160_000


@with_site()
async def test_a_slow_reader_frees_its_sequence_as_soon_as_the_answer_is_generated(site):
    client = site.connect(post(chunks=8, size=1 << 20))
    await until(lambda: site.answered(200))
    assert site.running == 0
    assert (await read(client, LAST_CHUNK)).count(b"~") == 8 << 20


@with_site(unread_s=SHORT_S)
async def test_a_finished_answer_that_nobody_reads_is_not_kept(site):
    client = site.connect(post(chunks=1, size=8 << 20, stream=False))
    await until(lambda: site.answered(200) and not site.server.open)
    assert len(await read(client)) < 8 << 20


@with_site(unsent_bytes=1 << 20)
async def test_the_reader_that_is_furthest_behind_is_dropped_when_too_much_is_unsent(site):
    site.connect(post(size=1 << 20))
    idle = site.connect()
    await until(lambda: site.answered(499))
    idle.send(HEALTH)
    assert b"200 OK" in await read(idle, b"}")


@with_site()
async def test_a_disconnect_is_seen_behind_a_second_request(site):
    client = site.connect(post(stream=False))
    await until(lambda: site.replica.open_calls)
    client.send(HEALTH)
    client.close()
    await until(lambda: site.answered(499))
    assert site.running == 0


@with_site(headers_s=SHORT_S, keep_alive_s=SHORT_S)
async def test_headers_and_bodies_have_deadlines_also_after_a_reply(site):
    site.gateway.bodies = Bodies(read_s=SHORT_S)
    endless_body = b"POST %s HTTP/1.1\r\nHost: x\r\nContent-Length: 999999\r\n\r\n"
    replies = await asyncio.gather(
        read(site.connect()),
        drip(site.connect(b"GET /")),
        read(site.connect(HEALTH)),
        drip(site.connect(HEALTH + b"GET /")),
        drip(site.connect(endless_body % b"/v1/completions")),
        drip(site.connect(endless_body % b"/unknown")),
        read(site.connect(b"GET /" + b"a" * 20_000)),
    )
    assert [reply[9:12] for reply in replies] == [b"", b"", b"200", b"200", b"408", b"404", b"400"]


@with_site(headers_s=SHORT_S / 2, unread_s=SHORT_S / 2)
async def test_no_deadline_cuts_a_long_answer_or_a_connection_that_is_kept_alive(site):
    client = site.connect(post(chunks=30, size=1, stream=False))
    await read(client, b"~" * 30)
    await asyncio.sleep(SHORT_S)
    client.send(HEALTH)
    assert b"200 OK" in await read(client, b"}")


@with_site(connections=3)
async def test_silent_connections_make_room_for_new_ones_and_requests_keep_theirs(site):
    site.connect(post())
    await until(lambda: site.running)
    silent = [site.connect() for _ in range(6)]
    assert [await read(client) for client in silent[:4]] == [b""] * 4
    assert b"200 OK" in await read(site.connect(HEALTH), b"}")
    for waiting in (1, 2):
        site.connect(post())
        await until(lambda waiting=waiting: len(site.pool.admission.waiting) == waiting)
    assert await read(site.connect(HEALTH)) == b""
    assert (len(site.server.open), site.running, site.answered(499)) == (3, 1, 0)


@with_site()
async def test_stopping_lets_an_open_request_finish(site):
    client = site.connect(post(chunks=40, size=1))
    await until(lambda: site.running)
    await site.server.stop()
    assert (await read(client)).count(b"~") == 40
    await site.serving


@with_site()
async def test_a_stream_outlasts_any_number_of_failed_polls_while_its_tokens_arrive(site, monkeypatch):
    client = site.connect(post(chunks=80, size=1))
    await read(client, b"~\r\n")
    monkeypatch.setattr(pool_module, "SILENT_S", 20 * TICK_S)
    site.replica.bad_reports += [ConnectionResetError()] * 10_000
    assert b"error" not in await read(client, LAST_CHUNK)
    assert len(site.replica.bad_reports) < 10_000 - 20


@with_site()
async def test_a_call_that_breaks_is_tried_again_on_the_only_replica(site):
    async def break_once(scope, receive, send):
        site.replica.app, METER.get().aborted = generate, True
        raise ConnectionResetError

    site.replica.app = break_once
    assert (await read(site.connect(post(chunks=3, size=1)), LAST_CHUNK)).count(b"~") == 3


@pytest.mark.parametrize("stream", [False, True])
@with_site()
async def test_an_unexpected_exception_gives_an_error_body_and_leaves_nothing_counted(site, monkeypatch, stream):
    def fail(*args):
        raise KeyError("secret")

    steps = [(site.gateway, "_pool"), (site.gateway.metrics, "admitted"), (site.gateway.metrics, "served")]
    for owner, name in steps:
        with monkeypatch.context() as patch:
            patch.setattr(owner, name, fail)
            begun = stream and name == "served"
            reply = await read(site.connect(post(chunks=1, stream=stream)), LAST_CHUNK if begun else b"}}")
        assert reply[9:12] == (b"200" if begun else b"500")
        assert b'{"error": {"message": "The router failed on this request (KeyError)."' in reply
        assert (site.running, site.pool.admission.waiting, site.gateway.bodies.held) == (0, [], 0)
    assert site.answered(500) == len(steps)
