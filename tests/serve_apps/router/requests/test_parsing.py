"""Tests the parsing of a request, and the matching of its prompt with earlier ones."""

import asyncio
import json
import sys
from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rigserve.serve_apps.protocol.errors import APIError
from rigserve.serve_apps.router.requests.affinity import Match, PrefixIndex
from rigserve.serve_apps.router.requests.apis import ROUTES
from rigserve.serve_apps.router.requests.bodies import Bodies
from rigserve.serve_apps.router.requests.parsing import (
    MAX_CONTAINERS,
    MAX_DEPTH,
    MAX_VALUES,
    describe_request,
    parse_body,
)


def parse_request(route, body, owner=None):
    return describe_request(route, parse_body(body), body, owner)


def parse(path="/v1/chat/completions", owner=None, **body):
    return parse_request(ROUTES[path], json.dumps(body).encode(), owner)


def turns(*texts):
    return [{"role": "assistant" if index % 2 else "user", "content": text} for index, text in enumerate(texts)]


def after(earlier, later):
    prefixes = PrefixIndex(1000)
    prefixes.record(earlier.hashes)
    return prefixes.match(later.hashes)


def test_attribution_cache_marks_and_the_form_of_a_text_do_not_change_the_routing_key():
    def claude(stamp, content):
        system = [{"type": "text", "text": text} for text in (f"x-anthropic-billing-header: cch={stamp}", "Be brief.")]
        return parse("/v1/messages", system=system, messages=turns(content)).hashes

    block = {"type": "text", "text": "Hello", "cache_control": {"type": "ephemeral"}}
    assert claude("1a", "Hello") == claude("2b2b", [block]) != claude("1a", "Bye")


def test_a_later_turn_continues_a_conversation_and_a_shared_system_prompt_does_not():
    system = [{"role": "system", "content": "Rules. " * 100}]
    first = parse(messages=system + turns("Hi"))
    later = parse(messages=system + turns("Hi", "Hello", "More") + [{"role": "system", "content": "A reminder"}])
    assert after(first, later) == Match(first.hashes[-1].size, continues=True)
    assert after(first, parse(messages=system + turns("Other"))) == Match(706, continues=False)
    assert not after(first, first).continues


@pytest.mark.parametrize("prompt", ["word " * 2000, list(range(3000))], ids=["text", "tokens"])
def test_a_plain_prompt_matches_most_of_what_it_extends(prompt):
    first, later = (parse("/v1/completions", prompt=each) for each in (prompt, prompt * 2))
    assert 0.93 < after(first, later).size / first.hashes[-1].size <= 1


def test_a_prefix_is_forgotten_once_a_pool_of_tokens_has_followed_it():
    prefixes, old, new = PrefixIndex(1000), parse(messages=turns("old")).hashes, parse(messages=turns("new")).hashes
    prefixes.record(old, 900)
    prefixes.record(new, 900)
    assert prefixes.match(old).size
    prefixes.record(new, 200)
    assert prefixes.match(new).size > prefixes.match(old).size == 0


def test_no_salt_of_its_own_lets_a_key_into_another_keys_cache():
    def salt(owner, **more):
        return json.loads(parse(owner=owner, messages=turns("Hi"), **more).body)["cache_salt"]

    assert salt("a") == salt("a")
    assert len({salt("a"), salt("b"), salt("b", cache_salt=salt("a")), salt("b", cache_salt="a")}) == 4
    assert after(parse(owner="a", messages=turns("Hi")), parse(owner="b", messages=turns("Hi"))) == Match()


def test_every_answer_of_a_batch_is_a_sequence():
    counts = [
        parse("/v1/completions", prompt=prompt, n=3).sequences for prompt in ("a", [1, 2], ["a", "b"], [[1], [2]])
    ]
    assert counts == [3, 3, 6, 6]


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (b'{"a":' + b"[" * MAX_DEPTH + b"]" * MAX_DEPTH + b"}", "nested"),
        (b"[" * 100_000, "nested"),
        (b'{"a": [' + b"1," * MAX_VALUES + b"1]}", "commas"),
        (b'{"messages": "\\ud83d"}', "surrogate"),
        (b'{"stop": ["\\ud800"]}', "surrogate"),
        (b'{"metadata": {"\xed\xa0\x80": 1}}', "surrogate"),
        (b'{"a": [' + b"9" * 4000 + b"]}", "400 characters"),
        (b'{"a": 0.' + b"9" * 399 + b"}", "400 characters"),
        (b'{"a": [' + b"{}," * MAX_CONTAINERS + b"1]}", "objects and arrays"),
        (b'{"kv_transfer_params": {"do_remote_prefill": true}}', "one replica"),
        (b'{"n": 129}', "128 answers"),
        (b'{"stream": "yes"}', "`stream` must be true or false"),
        (b'{"max_tokens": true}', "whole number"),
        (b"\xff", "not valid JSON"),
        (b"[]", "object"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_body_is_refused_by_name(body, message):
    with pytest.raises(APIError, match=message) as error:
        parse_request(ROUTES["/v1/chat/completions"], body)
    assert error.value.status == 400


def test_whole_characters_and_the_largest_float_as_a_whole_number_pass():
    assert parse(messages=turns("😀"), tools=[{"maximum": int(sys.float_info.max)}]).hashes


NAMES = st.sampled_from(["model", "messages", "prompt", "input", "system", "tools", "n", "max_tokens", "content"])
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(NAMES, inner, max_size=3),
    max_leaves=6,
)


@settings(max_examples=60)
@given(st.dictionaries(NAMES, VALUES, max_size=3))
def test_any_json_is_refused_or_forwarded_as_it_came(body):
    for path in ROUTES:
        with suppress(APIError):
            assert parse(path, **body).body == json.dumps(body).encode()


@pytest.mark.parametrize(("pause_s", "status"), [(0, 429), (1, 408)])
def test_bodies_are_limited_in_their_sum_and_their_time(pause_s, status):
    bodies = Bodies(limit=15, read_s=0.05)

    async def receive():
        await asyncio.sleep(pause_s * bool(bodies.held))
        return {"type": "http.request", "body": b"ten bytes."}

    async def two_at_once():
        async with bodies.read(10, receive), bodies.read(10, receive):
            pass

    with pytest.raises(APIError) as error:
        asyncio.run(two_at_once())
    assert (error.value.status, bodies.held) == (status, 0)
