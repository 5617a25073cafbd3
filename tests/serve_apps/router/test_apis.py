"""Tests every API through its official client, and with bad input."""

import json
import socket

import anthropic
import openai
import pytest

from rigserve.serve_apps.router.requests.bodies import MAX_BODY_BYTES
from tests.serve_apps.router.deployed import AGENT, CONTEXT, PATHS, SOLO, TWINS, body_for

pytestmark = pytest.mark.engine

HELLO = [{"role": "user", "content": "Hello"}]
SCHEMA = {"type": "object", "properties": {"tz": {"type": "string"}}}
TOOL = {"name": "now", "parameters": SCHEMA}


@pytest.mark.parametrize(("cue", "reasoning"), [("Hello", "abc"), ("a", "bc"), ("ab", "c")])
def test_chat_gives_the_same_reasoning_and_call_wherever_the_chunks_are_cut(site, cue, reasoning):
    """Each step yields three tokens, so the three cues cut the call at every boundary."""
    request = {
        "model": SOLO,
        "messages": [{"role": "user", "content": cue}],
        "tools": [{"type": "function", "function": TOOL}],
    }
    whole = site.client.chat.completions.create(**request).choices[0].message
    assert (whole.reasoning, whole.content, whole.tool_calls[0].function.name) == (reasoning, "OK", "now")
    assert json.loads(whole.tool_calls[0].function.arguments) == {"tz": "UTC"}

    chunks = site.client.chat.completions.create(**request, stream=True, extra_body={"return_token_ids": True})
    choices = [chunk.choices[0] for chunk in chunks]
    assert max(len(getattr(choice, "token_ids", None) or ()) for choice in choices) == 3
    assert "".join(getattr(choice.delta, "reasoning", None) or "" for choice in choices) == reasoning
    calls = [call.function for choice in choices for call in choice.delta.tool_calls or ()]
    assert json.loads("".join(call.arguments or "" for call in calls)) == {"tz": "UTC"}
    assert choices[-1].finish_reason == "tool_calls"


@pytest.mark.parametrize("stream", [False, True])
def test_responses_take_a_replayed_history_with_calls_and_no_ids(site, stream):
    history = list(HELLO)
    for _ in range(3):
        reply = site.client.responses.create(
            model=SOLO, input=history, tools=[{"type": "function", **TOOL}], stream=stream
        )
        reply = list(reply)[-1].response if stream else reply
        reasoning, _, call = reply.output
        assert (reasoning.content[0].text, reply.output_text) == ("abc", "OK")
        assert json.loads(call.arguments) == {"tz": "UTC"}
        history += [
            {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": "abc"}]},
            {"type": "message", "role": "assistant", "content": []},
            {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "OK"}]},
            {"type": "function_call", "call_id": call.call_id, "name": call.name, "arguments": call.arguments},
            {"type": "function_call_output", "call_id": call.call_id, "output": "noon"},
        ]


def test_anthropic_messages_think_and_call_tools(site):
    request = {"model": SOLO, "messages": HELLO, "tools": [{"name": "now", "input_schema": SCHEMA}]}
    with site.anthropic.messages.stream(**request, max_tokens=50) as stream:
        streamed = stream.get_final_message()
    for message in (streamed, site.anthropic.messages.create(**request, max_tokens=50)):
        reasoning, text, call = message.content
        assert (reasoning.thinking, text.text, call.input, message.stop_reason) == (
            "abc",
            "OK",
            {"tz": "UTC"},
            "tool_use",
        )
    assert site.anthropic.messages.count_tokens(**request).input_tokens > 50


def test_changing_attribution_and_a_late_system_message_keep_the_cached_prefix(site):
    def cached(attribution, *later):
        system = [
            {"type": "text", "text": text} for text in (f"x-anthropic-billing-header: {attribution}", "Rule. " * 100)
        ]
        before = site.total("vllm:prefix_cache_hits_total")
        site.anthropic.messages.create(model=SOLO, system=system, messages=[*HELLO, *later], max_tokens=1)
        return site.total("vllm:prefix_cache_hits_total") - before

    assert cached("one") == 0
    assert cached("two") >= 512
    late = [{"role": "assistant", "content": "Hi"}, {"role": "system", "content": "Be brief"}, *HELLO]
    assert cached("three", *late) >= 512


def test_completions_tokens_and_models(site):
    request = {"model": TWINS, "prompt": "x", "max_tokens": 5}
    assert site.client.completions.create(**request).choices[0].text == "yxyxy"
    assert "".join(chunk.choices[0].text for chunk in site.client.completions.create(**request, stream=True)) == "yxyxy"
    tokens = site.post("/tokenize", {"model": SOLO, "prompt": "Hello"}).json()["tokens"]
    assert site.post("/detokenize", {"model": SOLO, "tokens": tokens}).json()["prompt"] == "Hello"
    for client in (site.client, site.anthropic):
        assert [model.id for model in client.models.list()] == [SOLO, TWINS]
    assert site.client.models.retrieve(SOLO).max_model_len == CONTEXT


def test_errors_have_the_shape_of_their_api(site):
    with pytest.raises(openai.NotFoundError) as raised:
        site.client.chat.completions.create(model="other", messages=HELLO)
    assert raised.value.code == "model_not_found"
    with pytest.raises(anthropic.NotFoundError) as raised:
        site.anthropic.messages.create(model="other", messages=HELLO, max_tokens=1)
    assert raised.value.body["error"]["type"] == "not_found_error"


@pytest.mark.parametrize(
    "path", ["/sleep", "/collective_rpc", "/v1/load_lora_adapter", "/invocations", "/v1/%2e%2e/pause"]
)
def test_only_listed_routes_are_forwarded(site, path):
    assert "No such route" in site.post(path, {"model": SOLO}).json()["error"]["message"]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("path", PATHS)
def test_bad_bodies_get_400_and_the_service_carries_on(site, path, stream):
    good = body_for(path, "Hello", tokens=1, stream=stream)
    bodies = [
        json.dumps(good)[:-9],
        "[" * 100_000,
        json.dumps(good | {"temperature": "hot"}),
        json.dumps(good | dict.fromkeys(("messages", "prompt", "input"), 7.5)),
        json.dumps(body_for(path, "long " * CONTEXT, tokens=1, stream=stream)),
    ]
    for body in bodies:
        reply = site.http.post(path, content=body, headers={"content-type": "application/json"})
        assert reply.status_code == 400, (body[:80], reply.text[:300])
        assert reply.json()["error"]["type"] == "invalid_request_error"
        assert reply.json().get("type") == ("error" if path == "/v1/messages" else None)
    assert "context" in reply.text
    assert site.post(path, good).status_code == 200


def test_a_large_body_is_refused_before_it_is_sent_or_once_it_passes_the_limit(site):
    with socket.create_connection(("127.0.0.1", site.port), 30) as client:
        head = f"POST /v1/messages HTTP/1.1\r\nHost: x\r\nX-Api-Key: {AGENT}\r\nContent-Length: {MAX_BODY_BYTES + 1}"
        client.sendall(f"{head}\r\n\r\n".encode())
        assert client.recv(12) == b"HTTP/1.1 413"
    pieces = (b" " * (1 << 20) for _ in range((MAX_BODY_BYTES >> 20) + 1))
    assert site.http.post("/v1/completions", content=pieces).status_code == 413
