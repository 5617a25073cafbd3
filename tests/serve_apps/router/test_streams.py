"""Tests heartbeats, disconnects and long waits on a running router."""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from itertools import pairwise

import pytest

from rigserve.serve_apps.router.queueing.pool import POLL_S
from tests.serve_apps.router.deployed import HEARTBEAT_S, MAX_SEQS, PATHS, SOLO, body_for
from tests.serve_apps.router.parrot import ENDLESS, SLOW_S

pytestmark = pytest.mark.engine

CHAT = PATHS[0]


def timed_lines(site, path, text):
    with site.http.stream("POST", path, json=body_for(path, text, tokens=3, stream=True)) as reply:
        return [(time.monotonic(), line) for line in reply.raise_for_status().iter_lines() if line]


def test_every_api_beats_while_queued_or_prefilling_and_the_clients_pass_over_it(site):
    hello = [{"role": "user", "content": "Hello"}]

    def by_anthropic():
        with site.anthropic.messages.stream(model=SOLO, messages=hello, max_tokens=3) as stream:
            return stream.get_final_message().content[0].thinking

    def by_openai():
        with site.client.responses.stream(model=SOLO, input=hello, max_output_tokens=50) as stream:
            return stream.get_final_response().output[0].content[0].text

    with ThreadPoolExecutor(6) as pool:
        with site.stalled():
            streams = [pool.submit(timed_lines, site, path, "Hello") for path in PATHS]
            clients = [pool.submit(by_anthropic), pool.submit(by_openai)]
            site.await_load(6 - MAX_SEQS, MAX_SEQS, MAX_SEQS)
            time.sleep(2.5 * HEARTBEAT_S)
        assert [client.result() for client in clients] == ["abc", "abc"]
        for stream in streams:
            lines = [line for _, line in stream.result()]
            assert sum(line in (": keep-alive", "event: ping") for line in lines) >= 2
            assert any(end in lines[-1] for end in ("[DONE]", "message_stop", "response.incomplete", "completed"))


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("path", PATHS)
def test_a_client_that_leaves_aborts_its_work_in_any_phase(site, path, stream):
    body = body_for(path, ENDLESS, stream=stream)
    # The router learns what an engine holds from its next report.
    in_time = {"seconds": 1 + POLL_S}
    with ExitStack() as stack:
        with site.stalled():
            prefilling, decoding = (stack.enter_context(site.begin(path, body)) for _ in range(MAX_SEQS))
            site.await_load(0, 2, 2)
            with site.begin(path, body):
                site.await_load(1, 2, 2)
            site.await_load(0, 2, 2, **in_time)
            prefilling.close()
            site.await_load(0, 1, 1, **in_time)
        time.sleep(0.5)
        decoding.close()
        site.await_load(0, 0, 0, **in_time)
    site.post(CHAT, body_for(CHAT, "Hello", tokens=1)).raise_for_status()
    assert site.total("vllm:num_requests_running", model_name=SOLO) == 0


@pytest.mark.long
@pytest.mark.waits
def test_nothing_cuts_a_seven_minute_wait_for_the_first_token(site):
    with ThreadPoolExecutor() as pool:
        whole = pool.submit(site.post, CHAT, body_for(CHAT, "seven minutes", tokens=3), timeout=2 * SLOW_S)
        times, lines = zip(*timed_lines(site, CHAT, "seven minutes"), strict=True)
    assert whole.result().json()["choices"][0]["message"]["reasoning"] == "abc"
    assert (lines[-1], times[-1] - times[0] > 420) == ("data: [DONE]", True)
    assert max(after - before for before, after in pairwise(times)) < 15
