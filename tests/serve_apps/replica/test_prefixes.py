"""Tests what a replica tells the router of a prompt, over a real link. vLLM's objects are fakes."""

import asyncio
from contextlib import aclosing
from types import SimpleNamespace

import pytest

from rigserve.serve_apps.protocol import link
from rigserve.serve_apps.protocol.spans import Spans
from rigserve.serve_apps.replica.link_server import LinkServer
from rigserve.serve_apps.replica.meter import METER
from rigserve.serve_apps.replica.prefixes import report_progress, spans_of

TOKENS = list(range(300))


def spans(caching=True, n=1, skips=False, adapter=None, hybrid=False, window=None, **prompt):
    config = SimpleNamespace(
        cache_config=SimpleNamespace(enable_prefix_caching=caching, block_size=64, num_gpu_blocks=100),
        parallel_config=SimpleNamespace(decode_context_parallel_size=2),
        model_config=SimpleNamespace(is_hybrid=hybrid, get_sliding_window=lambda: window),
        num_hash_lookahead_tokens=1,
    )
    params = SimpleNamespace(n=n, skip_reading_prefix_cache=skips)
    return spans_of(config, {"type": "token", "prompt_token_ids": TOKENS} | prompt, params, adapter)


def test_spans_are_whole_pages_and_depend_on_the_salt_and_on_the_token_that_the_drafter_reads():
    plain = spans()
    assert (plain.tokens, len(plain.digests)) == (128, 2)
    assert not set(plain.digests) & set(spans(cache_salt="other").digests)
    for changed, kept in ((256, 1), (257, 2)):
        other = spans(prompt_token_ids=[*TOKENS[:changed], 0, *TOKENS[changed + 1 :]])
        assert len(set(plain.digests) & set(other.digests)) == kept


@pytest.mark.parametrize(
    "case",
    [
        {"caching": False},
        {"n": 2},
        {"hybrid": True},
        {"window": 128},
        {"skips": True},
        {"adapter": "lora"},
        {"type": "multimodal"},
        {"prompt_token_ids": [2**70] * 300},
    ],
)
def test_a_prompt_that_vllm_may_not_share_has_no_spans(case):
    assert spans(**case) == Spans()


def test_the_router_hears_of_an_unstreamed_answers_spans_and_then_of_its_first_tokens():
    state = SimpleNamespace(is_prefilling=True, num_cached_tokens=128)
    state.detokenizer = SimpleNamespace(num_output_tokens=lambda: 3)
    outputs = SimpleNamespace(external_req_ids={"id": ["id-1"]}, request_states={"id-1": state})

    async def app(scope, receive, send):
        meter = METER.get()
        meter.prompt, meter.spans = len(TOKENS), spans()
        meter.on_prompt()
        await report_progress(outputs, "id", meter)
        await receive(), await receive()

    async def run():
        server = LinkServer(app, {}, lambda: False)
        address = link.Address("a", "m", "127.0.0.1", await server.listen("127.0.0.1"), server.secret)
        async with asyncio.timeout(10), aclosing(link.call(address, "/v1/completions")) as frames:
            counted, state.is_prefilling = await anext(frames), False
            prefilled = await anext(frames)
        server.close()
        return [(frame.data, frame.usage) for frame in (counted, prefilled)]

    assert asyncio.run(run()) == [(b"", (300, 0, 0, spans())), (b"", (300, 128, 3, spans()))]
