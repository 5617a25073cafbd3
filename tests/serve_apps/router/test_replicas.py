"""Tests routing over two replicas of one model. The last test kills both."""

import random
import re
from concurrent.futures import ThreadPoolExecutor

import anthropic
import openai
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


def test_a_death_is_retried_before_the_first_token_and_is_an_error_after_it(site):
    def kill_the_busy_one():
        (name,) = (each["name"] for each in site.status(TWINS)["replicas"] if each["in_engine"])
        site.process_of(name).kill()

    site.await_load(0, 0, 0, model=TWINS)  # An earlier request may still show in a replica's last report.
    with ThreadPoolExecutor() as pool:
        with site.stalled(TWINS):
            retried = pool.submit(site.post, CHAT, body_for(CHAT, "Hello", TWINS, stream=True))
            site.await_load(0, 1, 1, model=TWINS)
            kill_the_busy_one()
            wait_for(lambda: site.total("rigserve_retries_total", model=TWINS), 20, "the retry")
        text = retried.result().text
    reasoning = "".join(re.findall(r'"reasoning":"(\w+)"', text))
    assert (text.count('"role":"assistant"'), reasoning, text.endswith("data: [DONE]\n\n")) == (1, "abc", True)

    request = body_for(CHAT, ENDLESS, TWINS, stream=True)
    streams = {
        openai.APIError: site.client.chat.completions.create(**request),
        anthropic.APIStatusError: site.anthropic.messages.create(**request),
    }
    for stream in streams.values():
        next(stream)
    site.await_load(0, 2, 2, model=TWINS)
    kill_the_busy_one()
    for error, stream in streams.items():
        with pytest.raises(error, match="replica stopped"):
            list(stream)

    loading = site.post(CHAT, request)
    assert (loading.status_code, loading.headers["retry-after"]) == (503, "30")
    assert site.post(CHAT, body_for(CHAT, "Hello", tokens=1)).status_code == 200
