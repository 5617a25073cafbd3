"""Has real engines drop streams at each token, and compares what the client gets with an undisturbed stream."""

import json
import random
import re
from concurrent.futures import ThreadPoolExecutor

import anthropic
import openai
import pytest

from rigserve.placement.launch.settings import EARLIER_TOKENS_ARGUMENT
from tests.serve_apps.router.deployed import PATHS, TWINS, body_for
from tests.serve_apps.router.parrot import ENDLESS

pytestmark = pytest.mark.engine

CHAT, COMPLETIONS, RESPONSES, MESSAGES = PATHS
SCHEMA = {"type": "object", "properties": {"tz": {"type": "string"}}}
CUES = {"Hello": 35, "a": 34, "ab": 33}
"""These give each answer's length. After the first token a step yields three, so together they end one everywhere."""
NEVER = 99


def two_calls(path, cue, cut):
    about = {"name": "now", "description": f"two calls, drop once at {cut:02}"}
    tool = {
        CHAT: {"type": "function", "function": about | {"parameters": SCHEMA}},
        RESPONSES: {"type": "function", "parameters": SCHEMA} | about,
        MESSAGES: about | {"input_schema": SCHEMA},
    }[path]
    usage = {"stream_options": {"include_usage": True}} if path == CHAT else {}
    return body_for(path, cue, TWINS, tokens=60, tools=[tool], **usage)


def numbered(value, names):
    """Replace each id by the order of its first use, and leave out what depends on the time or the prefix cache."""
    if isinstance(value, list):
        return [numbered(each, names) for each in value]
    if not isinstance(value, dict):
        return value
    if "cache_read_input_tokens" in value:
        return sum(count or 0 for key, count in value.items() if key.endswith("input_tokens")), value["output_tokens"]
    ids = ("id", "item_id", "call_id", "signature", "created", "created_at", "system_fingerprint")
    return {
        key: names.setdefault(each, len(names)) if key in ids and each else numbered(each, names)
        for key, each in value.items()
        if key not in ("prompt_tokens_details", "input_tokens_details", "completed_at", "description")
    }


def answer_of(site, path, body):
    """Return what the official client makes of the stream, and how many ids the stream used."""
    if path == MESSAGES:
        with site.anthropic.messages.stream(**body) as stream:
            events, whole = list(stream), stream.get_final_message()
    elif path == RESPONSES:
        with site.client.responses.stream(**body) as stream:
            events, whole = list(stream), stream.get_final_response()
        assert [event.sequence_number for event in events] == list(range(len(events)))
    else:
        with site.client.chat.completions.stream(**body) as stream:
            events, whole = [event.chunk for event in stream if event.type == "chunk"], stream.get_final_completion()
    names = {}
    numbered([event.model_dump(warnings=False) for event in events], names)
    return numbered(whole.model_dump(warnings=False), names), len(names)


def check_cuts(site, cuts):
    kinds, retries = sorted({cut[:2] for cut in cuts}), site.total("rigserve_retries_total")

    def ask(case):
        return answer_of(site, case[0], two_calls(*case))

    with ThreadPoolExecutor(4) as pool:
        expected = dict(zip(kinds, pool.map(ask, [(*kind, NEVER) for kind in kinds]), strict=True))
        for answer, _ in expected.values():
            assert (json.dumps(answer).count("UTC"), 'c"' in json.dumps(answer)) == (2, True)
        for cut, answer in zip(cuts, pool.map(ask, cuts), strict=True):
            assert answer == expected[cut[:2]], cut
    # Under load vLLM joins outputs, and a late cut may then fall within the last one.
    assert site.total("rigserve_retries_total") - retries >= 0.8 * len(cuts)


CUTS = [(cue, cut) for cue, length in CUES.items() for cut in range(1, length, 3)]


def test_an_answer_with_reasoning_and_two_calls_is_the_same_wherever_it_is_cut(site):
    rng = random.Random(0)
    check_cuts(site, [(rng.choice([CHAT, RESPONSES, MESSAGES]), *cut) for cut in CUTS])


@pytest.mark.long
@pytest.mark.parametrize("path", [CHAT, RESPONSES, MESSAGES])
def test_every_cut_on_every_api(site, path):
    check_cuts(site, [(path, *cut) for cut in CUTS])


@pytest.mark.parametrize(
    "options",
    [{"stop": "xyxyxyxy"}, {"max_tokens": 9}, {"max_tokens": 150, "stream_interval": 4}, {"echo": True}],
    ids=["a stop string across the cut", "a limit", "an interval", "an echo"],
)
def test_a_completion_ends_where_it_would_have_and_its_key_pays_once(site, options):
    def complete(cut):
        before = site.total("rigserve_tokens_total")
        usage = {"include_usage": True, "continuous_usage_stats": True}
        body = body_for(COMPLETIONS, ENDLESS, tokens=20, stream=True, stream_options=usage, user=cut) | options
        chunks = [json.loads(each) for each in re.findall(r"data: (\{.*)", site.post(COMPLETIONS, body).text)]
        text = "".join(choice["text"] for chunk in chunks for choice in chunk["choices"])
        return (
            text,
            chunks[-2]["choices"][0]["finish_reason"],
            chunks[-1]["usage"],
            site.total("rigserve_tokens_total") - before,
        )

    retries = site.total("rigserve_retries_total")
    assert complete("drop once at 4") == complete("")
    assert site.total("rigserve_retries_total") == retries + 1


def test_a_cache_hit_beyond_the_prompt_leaves_the_first_counts(site):
    """The same replica continues the answer, and finds whole blocks of it in its prefix cache."""
    body = body_for(CHAT, ENDLESS, tokens=220, stream=True, user="drop once at 200")
    body |= {"stream_options": {"include_usage": True}, "extra_body": {"cache_salt": "new"}}
    hits = site.total("vllm:prefix_cache_hits_total")
    *_, last = site.client.chat.completions.create(**body)
    assert (last.usage.completion_tokens, last.usage.prompt_tokens_details.cached_tokens) == (220, 0)
    assert site.total("vllm:prefix_cache_hits_total") - hits > last.usage.prompt_tokens


def test_a_grammar_and_a_thinking_budget_go_on_from_the_cut(site):
    schema = {"type": "object", "properties": {"a": {"const": "one two three"}}, "required": ["a"]}
    shape = {"type": "json_schema", "json_schema": {"name": "a", "schema": schema | {"additionalProperties": False}}}
    options = {"response_format": shape, "extra_body": {"thinking_token_budget": 12}}

    def answer(user):
        with site.client.chat.completions.stream(**body_for(CHAT, ENDLESS, tokens=40, user=user), **options) as stream:
            stream.until_done()
            message = stream.current_completion_snapshot.choices[0].message
        return message.reasoning, message.content

    expected = answer("")
    assert (len(expected[0]) <= 12, expected[1].lstrip()[0]) == (True, "{")
    assert [answer(f"drop once at {cut}") for cut in (5, 20)] == [expected] * 2


@pytest.mark.parametrize(
    "options",
    [{"user": "drop always at 4"}, {"logprobs": True}, {"n": 2, "temperature": 0.1}],
    ids=["a second crash", "logprobs", "two answers"],
)
def test_a_stream_that_cannot_go_on_ends_with_an_error(site, options):
    with pytest.raises(openai.APIError, match="replica stopped"):
        list(
            site.client.chat.completions.create(**body_for(CHAT, ENDLESS, stream=True, user="drop once at 4") | options)
        )


def test_that_error_reaches_anthropics_client_too(site):
    with pytest.raises(anthropic.APIStatusError, match="replica stopped"):
        list(site.anthropic.messages.create(**body_for(MESSAGES, ENDLESS, stream=True, system="drop always at 4")))


def test_a_client_cannot_give_the_engine_earlier_tokens(site):
    reply = site.post(CHAT, body_for(CHAT, "Hello", vllm_xargs={EARLIER_TOKENS_ARGUMENT: [10**9]}))
    assert (reply.status_code, "is not offered" in reply.text) == (400, True)
