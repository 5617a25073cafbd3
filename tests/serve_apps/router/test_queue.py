"""Tests the queue under load on a running router."""

import asyncio
import re
from collections import Counter
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import ExitStack

import aiohttp
import pytest

from tests.serve_apps.router.deployed import AGENT, HEAVY, LIGHT, MAX_QUEUED, MAX_SEQS, SOLO, WEB, body_for
from tests.serve_apps.router.parrot import ENDLESS, write_parrot
from tests.servers import ENGINE_CORE, Server, wait_for

pytestmark = pytest.mark.engine

COMPLETE = "/v1/completions"


def ask_all(site, bodies, at_once):
    """Counts the answers by status, and by whether they say when to retry."""

    async def ask(session, body):
        async with session.post(COMPLETE, json=body) as reply:
            await reply.read()
            return reply.status, "retry-after" in reply.headers

    async def run():
        options = {"connector": aiohttp.TCPConnector(limit=at_once), "timeout": aiohttp.ClientTimeout(800)}
        async with aiohttp.ClientSession(site.url, headers={"x-api-key": AGENT}, **options) as session:
            return Counter(await asyncio.gather(*(ask(session, body) for body in bodies)))

    return asyncio.run(run())


def test_an_agent_takes_the_next_slot_while_a_lower_key_floods_the_queue(site):
    with ExitStack() as stack:

        def begin(key):
            return stack.enter_context(site.begin(COMPLETE, body_for(COMPLETE, ENDLESS, tokens=8000), key))

        running = [begin(WEB) for _ in range(MAX_SEQS)]
        site.await_load(0, MAX_SEQS, MAX_SEQS)
        for _ in range(MAX_QUEUED):
            begin(WEB)
        site.await_load(MAX_QUEUED, MAX_SEQS, MAX_SEQS)
        assert begin(WEB).recv(12) == b"HTTP/1.1 429"

        agent = stack.enter_context(site.begin(COMPLETE, body_for(COMPLETE, ENDLESS, tokens=1)))
        site.post("/tokenize", {"model": SOLO, "prompt": "Hi"}).raise_for_status()
        assert {"name": "agent", "running": 0, "queued": 1} in site.status()["keys"]
        running[0].close()
        assert agent.recv(12) == b"HTTP/1.1 200"
        assert site.load()[0] >= MAX_QUEUED - 2


def test_keys_of_one_priority_take_turns_by_tokens(site):
    asked = {}
    with ThreadPoolExecutor(10) as pool:
        with site.stalled():
            for key, size, queued in ((HEAVY, 600, 5 - MAX_SEQS), (LIGHT, 5, 10 - MAX_SEQS)):
                for number in range(5):
                    body = body_for(COMPLETE, str(number) * size, tokens=1)
                    asked[pool.submit(site.post, COMPLETE, body, key)] = key
                site.await_load(queued, MAX_SEQS, MAX_SEQS)
        order = [asked[done] for done in as_completed(asked) if done.result().is_success]
    # By arrival the light key would be last, and by turns of one request it would be last or next to last.
    assert order[-2:] == [HEAVY] * 2
    assert len(order) == 10


def test_a_prompt_that_needs_most_of_the_pool_waits_for_room_and_then_goes_first(site):
    with site.stalled(), ExitStack() as stack:

        def begin(size, key):
            return stack.enter_context(site.begin(COMPLETE, body_for(COMPLETE, "k" * size, tokens=1), key))

        first = begin(3000, HEAVY)
        site.await_load(0, 1, 1)
        begin(7000, HEAVY)
        site.await_load(1, 1, 1)
        begin(3000, HEAVY)  # It would fit now, but would then keep the large one out.
        site.await_load(2, 1, 1)
        first.close()
        wait_for(lambda: site.total("rigserve_kv_reserved_ratio", model=SOLO) > 0.75, 10, "the large prompt's turn")
        assert site.load()[:2] == (1, 1)


@pytest.mark.parametrize("stream", [False, True])
def test_two_prompts_that_fit_only_by_sharing_their_prefix_run_together(site, stream):
    preempted = site.total("vllm:num_preemptions_total")
    with ExitStack() as stack:
        for task in "12":
            # Both cases begin alike, so that only one waits for the whole prefill.
            body = body_for(COMPLETE, f"{'j' * 4000}{stream}{'j' * 600}{task}{ENDLESS}", tokens=2000, stream=stream)
            stack.enter_context(site.begin(COMPLETE, body))
        site.await_load(0, 2, 2, seconds=240)
        assert site.total("rigserve_kv_reserved_ratio", model=SOLO) < 1
    assert site.total("vllm:num_preemptions_total") == preempted


def test_a_burst_restarts_nothing_and_every_request_gets_an_answer_or_429(site):
    replicas = [each["name"] for each in site.status()["replicas"]]
    started = site.total("rigserve_router_process_start_time_seconds")
    answers = ask_all(site, [body_for(COMPLETE, ENDLESS, tokens=4, stream=bool(n % 2)) for n in range(1280)], 1280)
    assert set(answers) == {(200, False), (429, True)}
    assert answers[200, False] >= MAX_SEQS + MAX_QUEUED
    assert [each["name"] for each in site.status()["replicas"] if each["state"] == "ready"] == replicas
    assert site.total("rigserve_router_process_start_time_seconds") == started > 0


@pytest.mark.long
def test_memory_is_flat_over_ten_thousand_requests(tmp_path):
    """This test starts its own server, whose wide batches make so many requests affordable."""
    options = ("--served-name", SOLO, "--max-seqs", 64, "--mtp", 0)
    with Server(
        write_parrot(tmp_path / "parrot"), *options, RIGSERVE_API_KEYS=AGENT, CUDA_VISIBLE_DEVICES=""
    ) as server:
        api, roles = server.api, ("rigserve:Router", "rigserve:Engine", ENGINE_CORE)
        watched = [
            next(each for each in server.processes if re.search(role, " ".join(each.cmdline()))) for role in roles
        ]

        def megabytes_after(numbers):
            bodies = [body_for(COMPLETE, f"{number} x", SOLO, 1, stream=bool(number % 2)) for number in numbers]
            assert ask_all(api, bodies, 128) == {(200, False): len(bodies)}
            return [round(process.memory_info().rss / 1e6, 1) for process in watched]

        before, after = megabytes_after(range(1000)), megabytes_after(range(1000, 11_000))
    print(f"\nMB of {roles}: {before} before, {after} after")
    assert all(late - early < 10 for early, late in zip(before, after, strict=True))
