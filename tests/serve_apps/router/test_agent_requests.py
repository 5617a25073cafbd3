"""Sends what agents and the official SDKs send to a real engine, and reads the prompts that it gets."""

import base64
import json
import os
import re
import time
import typing
import zlib
from pathlib import Path

import anthropic
import openai
import pytest
from backports import zstd

from tests.serve_apps.router.deployed import AGENT, CONTEXT, HEAVY, PATHS, SOLO, body_for
from tests.serve_apps.router.parrot import ENDLESS
from tests.servers import rigserve, wait_for

pytestmark = pytest.mark.engine

CHAT, _, RESPONSES, MESSAGES = PATHS
BINARY, NOTES = (base64.b64encode(data).decode() for data in (b"%PDF\0\xff", b"Code 4417."))
SCHEMA = {"type": "object", "properties": {"tz": {"type": "string"}}}
GRAMMAR = {"syntax": "lark", "definition": 'start: "GRAMMAR"'}


def user(*parts):
    return {"role": "user", "content": list(parts)}


def tokens_in(site, path, **fields):
    """Return how many tokens, which are bytes for this model, the request's prompt has, and what was left out."""
    reply = site.post(path, body_for(path, "Hi", tokens=2) | fields)
    assert reply.status_code == 200, reply.text
    usage = reply.json()["usage"]
    cached = sum(usage.get(f"cache_{kind}_input_tokens") or 0 for kind in ("read", "creation"))
    return usage.get("prompt_tokens") or usage["input_tokens"] + cached, reply.headers.get("x-rigserve-omitted")


def prompt_of(site, **fields):
    tokens = site.post("/tokenize", body_for(CHAT, "Hi") | fields).raise_for_status().json()["tokens"]
    return site.post("/detokenize", {"model": SOLO, "tokens": tokens}).json()["prompt"]


def source(kind, data, **more):
    return {"source": {"type": kind, "data": data, **more}}


IMAGE = "[An image was attached here, but this model cannot read it.]"
DOCUMENT, AUDIO = (IMAGE.replace("An image", noun) for noun in ("A document", "A recording"))
ATTACHMENTS = [
    (CHAT, {"type": "image_url", "image_url": {"url": "http://192.0.2.1/a.png"}}, IMAGE, "image=1"),
    (CHAT, {"type": "input_audio", "input_audio": {"data": BINARY, "format": "wav"}}, AUDIO, "audio=1"),
    (CHAT, {"type": "file", "file": {"file_data": f"data:application/pdf;base64,{BINARY}"}}, DOCUMENT, "document=1"),
    (CHAT, {"type": "file", "file": {"file_data": NOTES, "filename": "a.md"}}, "a.md\nCode 4417.", None),
    (RESPONSES, {"type": "input_image", "file_id": "file_1"}, IMAGE, "image=1"),
    (RESPONSES, {"type": "input_file", "file_url": "http://192.0.2.1/a.pdf"}, DOCUMENT, "document=1"),
    (RESPONSES, {"type": "input_file", "file_data": f"data:text/plain;base64,{NOTES}"}, "Code 4417.", None),
    (MESSAGES, {"type": "image", **source("base64", BINARY, media_type="image/png")}, IMAGE, "image=1"),
    (MESSAGES, {"type": "document", **source("base64", BINARY)}, DOCUMENT, "document=1"),
    (MESSAGES, {"type": "document", "title": "notes", **source("text", "Code 4417.")}, "notes\nCode 4417.", None),
    (MESSAGES, {"type": "search_result", "title": "T", "source": "S", "content": [{"text": "x!"}]}, "T\nS\nx!", None),
]


def test_an_attachment_becomes_its_text_or_a_note_in_a_message_and_in_a_tools_result(site):
    def as_result(path, content):
        call = {"name": "read", "arguments": "{}"}
        return {
            CHAT: [
                {"role": "assistant", "tool_calls": [{"id": "c", "type": "function", "function": call}]},
                {"role": "tool", "tool_call_id": "c", "content": content},
            ],
            RESPONSES: [
                {"type": "function_call", "call_id": "c", **call},
                {"type": "function_call_output", "call_id": "c", "output": content},
            ],
            MESSAGES: [
                {"role": "assistant", "content": [{"type": "tool_use", "id": "c", "name": "read", "input": {}}]},
                user({"type": "tool_result", "tool_use_id": "c", "content": content}),
            ],
        }[path]

    for path, part, text, omitted in ATTACHMENTS:
        name = "input" if path == RESPONSES else "messages"
        both = [[{"role": "user", "content": each}, *as_result(path, each)] for each in ([part], text)]
        attached, plain = (tokens_in(site, path, **{name: messages}) for messages in both)
        assert attached == (plain[0], omitted and omitted.replace("1", "2")), part


def kinds_in(union):
    """Return the `type` of every member of one of an SDK's unions."""
    hints = (typing.get_type_hints(each).get("type") for each in typing.get_args(union) if isinstance(each, type))
    return {kind for hint in hints for kind in re.findall(r"'([a-z_\d]+)'", str(hint)) if "Literal" in str(hint)}


def test_every_hosted_tool_and_item_of_the_sdks_is_left_out(site):
    from anthropic.types import beta
    from openai.types import responses

    def all_of(union, *but):
        return [{"type": kind, "name": kind} for kind in sorted(kinds_in(union) - set(but))]

    hi = {"role": "user", "content": "Hi"}
    calls = [f"{tool}_call{end}" for tool in ("function", "custom_tool") for end in ("", "_output")]
    searches = ("tool_search_call", "tool_search_output", "additional_tools")
    items = all_of(responses.ResponseInputItemParam, "message", "reasoning", "item_reference", *calls, *searches)
    tools = all_of(responses.ToolParam, "function", "custom", "namespace")
    other = {"type": "reasoning", "id": "rs_1", "summary": [], "encrypted_content": "b3BhcXVl"}
    extras = {"include": ["web_search_call.results"], "service_tier": "fast", "tool_choice": "required"}
    assert tokens_in(site, RESPONSES, input=[*items, other, hi], tools=tools, **extras) == (
        tokens_in(site, RESPONSES)[0],
        f"item={len(items)}, reasoning=1, tool={len(tools)}",
    )

    own = "text image document search_result thinking redacted_thinking tool_use tool_result tool_addition tool_removal"
    blocks, tools = all_of(beta.BetaContentBlockParam, *own.split()), all_of(beta.BetaToolUnionParam, "custom")
    history, forced = [{"role": "assistant", "content": blocks}, hi], {"type": "tool", "name": tools[0]["name"]}
    assert tokens_in(site, MESSAGES, messages=history, tools=tools, tool_choice=forced) == (
        tokens_in(site, MESSAGES)[0],
        f"item={len(blocks)}, tool={len(tools)}",
    )
    assert min(len(items), len(blocks), len(tools)) > 10


@pytest.mark.long
@pytest.mark.parametrize("stream", [False, True])
def test_a_free_form_tool_is_called_and_its_result_is_taken(site, stream):
    ask = {"model": SOLO, "tools": [{"type": "custom", "name": "now", "format": {"type": "grammar", **GRAMMAR}}]}
    reply = site.client.responses.create(**ask, input="Hi", stream=stream)
    call = (list(reply)[-1].response if stream else reply).output[-1]
    assert (call.type, call.name) == ("custom_tool_call", "now")
    result = {"type": "custom_tool_call_output", "call_id": call.call_id, "output": "noon"}
    assert site.client.responses.create(**ask, input=[call, result]).output_text == "OK"

    tools = [{"type": "custom", "custom": {"name": "now", "format": {"type": "grammar", "grammar": GRAMMAR}}}]
    reply = site.client.chat.completions.create(**body_for(CHAT, "Hi"), tools=tools, stream=stream)
    messages = [chunk.choices[0].delta for chunk in reply] if stream else [reply.choices[0].message]
    calls = [call.model_dump(exclude_none=True) for message in messages for call in message.tool_calls or ()]
    assert (calls[0]["type"], calls[0]["custom"]["name"], "UTC" in calls[-1]["custom"]["input"]) == (
        "custom",
        "now",
        True,
    )
    history = [
        {"role": "assistant", "tool_calls": [{"id": "c", "type": "custom", "custom": {"name": "now", "input": "I"}}]}
    ]
    assert re.search("GRAMMAR.*<arg_value>I</arg_value>", prompt_of(site, messages=history, tools=tools))


@pytest.mark.long
def test_a_forced_tool_is_called_on_every_api(site):
    closed = {"type": "object", "properties": {}, "additionalProperties": False}
    names, thoughtless = ("now", "other"), {"max_tokens": 60}
    functions = [{"name": name, "parameters": closed} for name in names]
    chosen = {"type": "function", "function": {"name": "other"}}
    for choice in (chosen, {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [chosen]}}):
        tools = [{"type": "function", "function": each} for each in functions]
        reply = site.client.chat.completions.create(
            **body_for(CHAT, "Hi") | thoughtless, tools=tools, tool_choice=choice
        )
        assert reply.choices[0].message.tool_calls[0].function.name == "other"
    chosen = {"type": "function", "name": "other"}
    for choice in (chosen, {"type": "allowed_tools", "mode": "required", "tools": [chosen]}):
        tools = [{"type": "web_search"}, *({"type": "function", **each} for each in functions)]
        reply = site.client.responses.create(**body_for(RESPONSES, "Hi", tokens=60), tools=tools, tool_choice=choice)
        assert next(item.name for item in reply.output if item.type == "function_call") == "other"
    tools, choice = [{"name": name, "input_schema": closed} for name in names], {"type": "tool", "name": "other"}
    reply = site.anthropic.messages.create(**body_for(MESSAGES, "Hi") | thoughtless, tools=tools, tool_choice=choice)
    assert (reply.content[-1].name, reply.stop_reason) == ("other", "tool_use")


def test_many_stop_sequences_and_a_limit_above_the_context(site):
    stops = [*(f"stop {number}" for number in range(255)), "K"]
    reply = site.post(MESSAGES, body_for(MESSAGES, "Hi", "claude-opus-5", 10**6, stop_sequences=stops)).json()
    assert (reply["model"], reply["content"][-1]["text"], reply["stop_sequence"]) == (SOLO, "O", "K")
    for path in PATHS[:3]:
        assert site.post(path, body_for(path, "<think>", "opus", 10**6, stop=stops)).status_code == 200
    refused = site.post(CHAT, body_for(CHAT, "Hi", stop=[*stops, "more"])).json()["error"]
    assert re.fullmatch(r"`stop` should have at most 256 items.*", refused["message"])


def test_a_long_prompt_is_refused_in_the_words_on_which_each_client_compacts(site):
    with pytest.raises(anthropic.BadRequestError, match=rf"prompt is too long: \d+ tokens > {CONTEXT} maximum"):
        site.anthropic.messages.create(**body_for(MESSAGES, "y" * CONTEXT, tokens=9))
    for path in PATHS[:3]:
        for size in (CONTEXT, 1000 * CONTEXT):
            assert site.post(path, body_for(path, "y" * size)).json()["error"]["code"] == "context_length_exceeded"
    body = body_for(RESPONSES, "y" * CONTEXT, stream=True)
    last = json.loads(
        site.http.post(RESPONSES, json=body, headers={"originator": "codex_exec"}).text.split("data: ")[-1]
    )
    assert (last["type"], last["response"]["error"]["code"]) == ("response.failed", "context_length_exceeded")


def test_each_effort_reaches_the_template_as_the_nearest_that_it_knows(site):
    efforts = {"none": "low", "minimal": "low", "low": "low", "medium": "high", "high": "high", "xhigh": "max"}
    for asked, known in efforts.items():
        assert prompt_of(site, reasoning_effort=asked).startswith(f"Effort: {known}.")
    plain = tokens_in(site, MESSAGES)[0]
    assert tokens_in(site, MESSAGES, output_config={"effort": "medium"})[0] == plain + len("Effort: high.")
    assert tokens_in(site, RESPONSES, reasoning={"effort": "medium"})[0] == plain + len("Effort: high.")
    thinking, text, *_ = site.anthropic.messages.create(
        **body_for(MESSAGES, "Hi"), thinking={"type": "disabled"}
    ).content
    assert (thinking.thinking, text.text) == ("abc", "OK")


def test_a_thinking_budget_ends_the_reasoning_wherever_it_falls_in_a_chunk(site):
    for budget in (9, 10, 11):
        message = site.post(CHAT, body_for(CHAT, ENDLESS, thinking_token_budget=budget)).json()["choices"][0]["message"]
        assert (len(ENDLESS + message["reasoning"]), message["content"][:2]) == (budget, "OK")


def test_a_refusal_names_the_field_and_neither_it_nor_any_file_holds_the_prompt(site):
    secret = "marker-" + os.urandom(4).hex()
    cases = [
        (CHAT, {"temperature": secret}, "temperature"),
        (CHAT, {"temperature": -1}, "temperature"),
        (CHAT, {"messages": [{"content": secret}]}, r"messages\[0\]\.role"),
        (CHAT, {"messages": [user({"type": "text", "text": [secret]})]}, r"`content`.*\[0\]\.text"),
        (CHAT, {"tools": [{"type": "function", "function": {"description": secret}}]}, r"tools\[0\]\.function\.name"),
        (RESPONSES, {"input": [{"type": "function_call", "name": secret}]}, r"input\[0\]\.(arguments|call_id)"),
        (RESPONSES, {"input": [user({"type": "input_text", "text": [secret]})]}, r"`content`.*\[0\]\.text"),
        (RESPONSES, {"input": [{"type": "made_up", "text": secret}]}, r"input\[0\]"),
        (MESSAGES, {"messages": [user({"type": "made_up", "text": secret})]}, r"messages\[0\]\.content\[0\]\.type"),
        (MESSAGES, {"messages": [user({"type": "text", "text": [secret]})]}, r"messages\[0\]\.content\[0\]\.text"),
        (MESSAGES, {"max_tokens": None}, "max_tokens"),
        (MESSAGES, {"top_p": 7}, "top_p"),
    ]
    for path, fields, named in cases:
        reply = site.post(path, body_for(path, secret, store=False) | fields)
        print(message := reply.json()["error"]["message"])
        assert (reply.status_code, secret in message, "\n" in message) == (400, False, False)
        assert re.search(named, message) and len(message) < 160
    for path in PATHS:
        request_id = site.post(path, body_for(path, secret, tokens=2, store=False)).headers["x-request-id"]

    def written():
        files = [*site.logs.rglob("*"), *Path(os.environ["RIGSERVE_STATE_DIR"]).rglob("*")]
        return b"".join(file.read_bytes() for file in files if file.is_file())

    wait_for(lambda: written().count(request_id.encode()) >= 2, 10, "the request's id in the log and the record")
    assert secret.encode() not in written()
    (row,) = json.loads(rigserve("usage", "--request", request_id, "--json").stdout)["requests"]
    assert (row["key"], row["api"], row["output_tokens"]) == ("agent", "messages", 2)


@pytest.mark.parametrize("stream", [pytest.param(False, marks=pytest.mark.long), True])
def test_a_stored_response_is_continued_read_and_deleted_by_its_own_key_alone(site, stream):
    def create(**fields):
        reply = site.client.responses.create(model=SOLO, tools=tools, stream=stream, **fields)
        return list(reply)[-1].response if stream else reply

    tools = [{"type": "function", "name": "now", "parameters": SCHEMA}]
    first = create(input="Hi", instructions="Only for this turn.")
    result = {"type": "function_call_output", "call_id": first.output[-1].call_id, "output": "noon"}
    second = create(input=[result], previous_response_id=first.id)
    replayed = create(input=[{"role": "user", "content": "Hi"}, *first.output, result], store=False)
    assert (second.previous_response_id, second.usage.input_tokens) == (first.id, replayed.usage.input_tokens)
    assert site.client.responses.retrieve(second.id).model_dump() == second.model_dump()

    other = site.client.with_options(api_key=HEAVY).responses
    site.client.responses.delete(first.id)
    for responses, name in [
        (other, second.id),
        (site.client.responses, first.id),
        (site.client.responses, replayed.id),
    ]:
        for attempt in (responses.retrieve, responses.delete):
            with pytest.raises(openai.NotFoundError):
                attempt(name)
        with pytest.raises(openai.NotFoundError):
            responses.create(model=SOLO, input="More", previous_response_id=name)
    assert create(input="More", previous_response_id=second.id).usage.input_tokens > second.usage.input_tokens


def test_a_body_that_expands_to_10_gb_is_refused_and_the_router_keeps_none_of_it(site):
    router = next(each for each in site.server.processes if "rigserve:Router" in " ".join(each.cmdline()))
    packer, zeros = zlib.compressobj(wbits=31), bytes(10**7)
    head, piece = (packer.compress(zeros) + packer.flush(zlib.Z_FULL_FLUSH) for _ in range(2))
    bombs = {"gzip": head + piece * 999, "zstd": zstd.compress(zeros * 10) * 100}
    before = router.memory_info().rss
    for encoding in [*bombs] * 3:
        headers, began_s = {"content-type": "application/json", "content-encoding": encoding}, time.monotonic()
        assert site.http.post(MESSAGES, content=bombs[encoding], headers=headers).status_code == 413
        print(f"{encoding}: {time.monotonic() - began_s:.2f} s, {(router.memory_info().rss - before) / 1e6:+.0f} MB")
    assert router.memory_info().rss - before < 32e6
    body = zstd.compress(json.dumps(body_for(RESPONSES, "Hi", tokens=2)).encode())
    assert site.http.post(RESPONSES, content=body, headers=headers).status_code == 200


def test_connect_reads_the_running_rig(site):
    done = rigserve("connect", "claude-code", "--url", site.url, RIGSERVE_API_KEY=AGENT)
    assert f"CLAUDE_CODE_MAX_CONTEXT_TOKENS={CONTEXT}\n" in done.stdout, done.stderr
    assert (f"ANTHROPIC_BASE_URL={site.url}\n" in done.stdout, AGENT in done.stdout) == (True, False)
