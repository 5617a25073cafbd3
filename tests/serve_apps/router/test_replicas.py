"""Tests routing over two replicas of one model. The last test kills them."""

import random
import re
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.serve_apps.router.deployed import PATHS, SOLO, TWINS, body_for
from tests.serve_apps.router.parrot import ENDLESS
from tests.servers import wait_for

pytestmark = pytest.mark.engine

CHAT = PATHS[0]


def hit_rate(site, model):
    def converse(number):
        rng, prompted, cached = random.Random(number), 0, 0
        messages = [{"role": "system", "content": "A rule that all share. " * 8}]
        for _ in range(5):
            messages.append({"role": "user", "content": rng.randbytes(80).hex()})
            reply = site.client.chat.completions.create(model=model, messages=messages, max_tokens=2)
            messages.append({"role": "assistant", "content": "OK"})
            prompted += reply.usage.prompt_tokens
            cached += reply.usage.prompt_tokens_details.cached_tokens
        return prompted, cached

    with ThreadPoolExecutor(3) as pool:
        prompted, cached = map(sum, zip(*pool.map(converse, range(9)), strict=True))
    return cached / prompted


@pytest.mark.long
def test_conversations_hit_the_cache_as_often_as_on_one_replica(site):
    one, two = hit_rate(site, SOLO), hit_rate(site, TWINS)
    print(f"\nprefix-cache hit rate: {one:.3f} on one replica, {two:.3f} on two")
    assert two >= 0.95 * one > 0.4
    assert all(each["tokens"]["prompt"] > 5000 for each in site.status(TWINS)["replicas"])


def kill(site, name):
    site.process_of(name).kill()
    wait_for(lambda: name not in [each["name"] for each in site.status(TWINS)["replicas"]], 20, "its loss")


def busy_replica(site):
    (name,) = (each["name"] for each in site.status(TWINS)["replicas"] if each["in_engine"])
    return name


@pytest.mark.parametrize("both", [False, pytest.param(True, marks=pytest.mark.long)], ids=["one dies", "both die"])
def test_a_death_costs_a_request_nothing(site, both):
    wait_for(lambda: len(site.status(TWINS)["replicas"]) == 2, 300, "both replicas")
    check_a_death_before_the_first_token(site)
    if both:
        check_the_last_replicas_death_in_mid_stream(site)


def check_a_death_before_the_first_token(site):
    site.await_load(0, 0, 0, model=TWINS)  # An earlier request may still show in a replica's last report.
    with ThreadPoolExecutor() as pool:
        with site.stalled(TWINS):
            retried = pool.submit(site.post, CHAT, body_for(CHAT, "Hello", TWINS, stream=True))
            site.await_load(0, 1, 1, model=TWINS)
            kill(site, busy_replica(site))
        text = retried.result().text
    reasoning = "".join(re.findall(r'"reasoning":"(\w+)"', text))
    assert (text.count('"role":"assistant"'), reasoning, text.endswith("data: [DONE]\n\n")) == (1, "abc", True)


def check_the_last_replicas_death_in_mid_stream(site):
    request = body_for(CHAT, ENDLESS, TWINS, tokens=300)
    chunks = site.client.chat.completions.create(**request, stream=True, stream_options={"include_usage": True})
    with site.anthropic.messages.stream(**request) as events, ThreadPoolExecutor() as pool:
        first, _ = next(chunks), next(events)
        reading = pool.submit(events.get_final_message), pool.submit(list, chunks)
        with site.stalled(TWINS):
            kill(site, wait_for(lambda: site.load(TWINS) == (0, 2, 2) and busy_replica(site), 20, "both streams"))
        new = pool.submit(site.post, CHAT, body_for(CHAT, "Hello", TWINS, tokens=1), timeout=300)
        wait_for(lambda: [each["reason"] for each in site.status(TWINS)["waiting"]] == ["restart"] * 3, 20, "the wait")
        assert site.post(CHAT, body_for(CHAT, "Hello", tokens=1)).status_code == 200
        message, (*rest, last) = (each.result() for each in reading)
    text = "".join(getattr(chunk.choices[0].delta, "reasoning", None) or "" for chunk in rest)
    assert (text, last.usage.completion_tokens, last.id) == ("yx" * 150, 300, first.id)
    assert ([block.thinking for block in message.content], message.usage.output_tokens) == (["yx" * 150], 300)
    assert new.result().status_code == 200
