"""Tests what requests do while replicas go and come, over real sockets. vLLM's app and Serve are fakes."""

import asyncio
import json
import re

import pytest

from rigserve.serve_apps.replica.journal import Origin
from rigserve.serve_apps.replica.meter import METER
from tests.serve_apps.router.fake_site import with_site
from tests.serve_apps.router.queueing.test_pool import TICK_S, until

STOPPED = "The replica stopped"


def counting(name, word="token"):
    """Stand in for vLLM's app: repeat the journal's tokens, and go on counting at one each tick."""

    async def app(scope, receive, send):
        asked, meter = json.loads((await receive())["body"]), METER.get()
        meter.prompt, gone, journal = 2, asyncio.ensure_future(receive()), meter.journal
        meter.on_prompt()
        earlier = len(list(journal.earlier_outputs())) if journal else 0
        await send({"type": "http.response.start", "status": 200})
        while meter.dry_run or meter.generated < asked.get("chunks", 0):
            if meter.dry_run or meter.generated >= earlier:
                if (await asyncio.wait([gone], timeout=TICK_S))[0]:
                    return
                if meter.dry_run:
                    continue
                if journal and not journal.origin:
                    journal.begin(Origin(0, 0, 0))
                if journal:
                    journal.add([meter.generated])
            event = f'data: {{"id":"{name}","{word}":{meter.generated}}}\n\n'.encode()
            meter.started, meter.generated = True, meter.generated + 1
            await send({"type": "http.response.body", "body": event, "more_body": True})
        await send({"type": "http.response.body"})

    return app


def whole_answer(name, tokens):
    return "".join(f'data: {{"id":"{name}","token":{number}}}\n\n' for number in range(tokens))


async def ask(site, tokens=60, path="/v1/completions", **more):
    async with site.client() as client:
        return await client.post(path, json={"prompt": "Hi", "stream": True, "chunks": tokens, **more})


async def begin(site, wait_s=100, **request):
    site.replica.app, site.pool.admission.restart_wait_s = counting("a"), wait_s
    asking = asyncio.create_task(ask(site, **request))
    await progress(site.replica, 3)
    return asking


async def progress(replica, tokens):
    await until(lambda: any(meter.generated >= tokens for meter in replica.open_calls.values()))


async def crash(site, replica):
    replica.reports(can_generate=False)
    await until(lambda: not site.pool.ready)


async def replace(site, name, **options):
    """Start a replica. It has its app before the pool has heard of it."""
    starting = asyncio.create_task(site.deployment.start(name))
    await asyncio.sleep(0)
    (replica := site.deployment.servers[-1]).app = counting(name, **options)
    site.callback(replica.close)
    await starting
    return replica


@pytest.mark.parametrize("router", [{"heartbeat_s": 0.1}])
@with_site()
async def test_a_stream_waits_with_heartbeats_and_goes_on_before_new_requests(site, router):
    asking = await begin(site)
    await crash(site, site.replica)
    new, tokenizing = asyncio.create_task(ask(site, 2)), asyncio.create_task(ask(site, 0, "/tokenize"))
    await asyncio.sleep(0.3)
    queue = site.pool.admission
    assert ([queue.why_waiting(each) for each in queue.waiting], tokenizing.done()) == (["restart"] * 2, False)
    stream, _ = queue.waiting
    await replace(site, "b")
    assert site.pool.replicas["b"].capacity.running == [stream]
    text, heartbeats = re.subn(": keep-alive\n\n", "", (await asking).text)
    assert (text, heartbeats >= 2, stream.charged) == (whole_answer("a", 60), True, 62)
    assert ((await new).text.endswith(whole_answer("b", 2)), (await tokenizing).status_code) == (True, 200)


@with_site()
async def test_an_unstreamed_request_starts_again(site):
    asking = await begin(site, stream=False)
    await crash(site, site.replica)
    await replace(site, "b")
    assert (await asking).text == whole_answer("b", 60)


@pytest.mark.parametrize("on_purpose", [False, True])
@with_site()
async def test_a_second_crash_ends_a_stream_but_a_planned_replacement_does_not(site, on_purpose):
    asking = await begin(site, tokens=150)
    await crash(site, site.replica)
    await progress(second := await replace(site, "b"), 30)
    second.reports(draining=on_purpose, can_generate=on_purpose)
    await until(lambda: not site.pool.ready)
    site.pool.replicas["b"].down.set()
    await replace(site, "c")
    text = (await asking).text
    assert (text == whole_answer("a", 150), STOPPED in text) == (on_purpose, not on_purpose)


@with_site()
async def test_a_call_to_an_engine_that_was_already_dead_is_no_crash(site):
    asking = await begin(site)
    await crash(site, site.replica)
    site.replica.is_dead = lambda: True
    site.replica.reports(can_generate=True)
    await until(lambda: site.pool.admission.replicas)
    await crash(site, site.replica)
    await replace(site, "b")
    assert (await asking).text == whole_answer("a", 60)


@with_site()
async def test_a_replica_that_writes_other_events_ends_the_stream_before_the_client_sees_any(site):
    asking = await begin(site)
    await crash(site, site.replica)
    await replace(site, "b", word="other")
    text = (await asking).text
    assert (STOPPED in text, "other" in text) == (True, False)


@pytest.mark.parametrize("wait_s", [0, 0.2])
@with_site()
async def test_once_the_wait_is_over_streams_end_and_new_requests_get_503_at_once(site, wait_s):
    asking = await begin(site, wait_s)
    site.deployment.replies.clear()
    site.replica.close()
    site.pool.replicas["a"].down.set()
    assert STOPPED in (await asking).text
    refused = await ask(site)
    assert (refused.status_code, refused.headers["retry-after"], site.pool.admission.waiting) == (503, "30", [])


@with_site()
async def test_a_client_that_leaves_during_the_wait_holds_nothing_and_pays_for_what_it_got(site):
    asking = await begin(site)
    await crash(site, site.replica)
    await until(lambda: site.pool.admission.waiting)
    (request,) = site.pool.admission.waiting
    asking.cancel()
    await until(lambda: site.answered(499))
    assert (site.pool.admission.waiting, request.charged) == ([], 2 + request.usage.generated)
