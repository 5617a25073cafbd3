"""Tests the adaptation of requests and answers. `test_agent_requests.py` sends such requests to vLLM itself."""

import asyncio
import base64
import copy
import json
from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rigserve.serve_apps.protocol.errors import APIError
from rigserve.serve_apps.protocol.link import ModelTraits
from rigserve.serve_apps.router.adapting.answers import ChatCustomCalls, ResponseEdits
from rigserve.serve_apps.router.adapting.chat import adapt_chat
from rigserve.serve_apps.router.adapting.common import Adaptation, for_model
from rigserve.serve_apps.router.adapting.messages import adapt_messages
from rigserve.serve_apps.router.adapting.responses import adapt_responses

ADAPTERS = adapt_chat, adapt_messages, adapt_responses
USER = {"role": "user", "content": "Hi"}


def adapted(adapt, body, effort=None, **traits):
    adaptation = Adaptation("m", 4096, ModelTraits(**traits), effort)
    return adapt(for_model(body, adaptation), adaptation)


def test_an_image_stays_for_a_model_that_reads_images():
    parts = {
        adapt_chat: ("messages", {"type": "image_url", "image_url": {"url": "data:image/png;base64,AA=="}}),
        adapt_messages: ("messages", {"type": "image", "source": {"type": "base64", "data": "AA=="}}),
        adapt_responses: ("input", {"type": "input_image", "image_url": "data:image/png;base64,AA=="}),
    }
    for adapt, (name, part) in parts.items():
        body = {name: [{"role": "user", "content": [part]}]}
        assert adapted(adapt, body, media=["image"]) == body
        assert "cannot read it" in adapted(adapt, body, media=["audio"])[name][0]["content"][0]["text"]


@pytest.mark.parametrize(
    ("data", "text"),
    [
        (base64.b64encode("\ufeffé".encode()).decode(), "a.txt\né"),
        ("data:text/csv,a%2Cb", "a.txt\na,b"),
        (base64.b64encode(b"%PDF-1.4 plain").decode(), None),
        (base64.b64encode(b"\xff\xd8").decode(), None),
        ("not base64 é", None),
        pytest.param("data:," + "%41" * 30_000, None, id="many escapes"),
        (None, None),
    ],
)
def test_a_file_is_passed_as_text_if_it_is_text(data, text):
    note = "[A document named a.txt was attached here, but this model cannot read it.]"
    assert Adaptation("m", 1).document(data, "a.txt") == (text or note)


def test_the_default_effort_fills_only_a_gap():
    assert adapted(adapt_chat, {}, "low") == {"reasoning_effort": "low"}
    assert adapted(adapt_responses, {"reasoning": {"summary": "auto"}}, "low")["reasoning"]["effort"] == "low"
    assert adapted(adapt_messages, {}, "minimal") == {"output_config": {"effort": "low"}}
    assert adapted(adapt_messages, {}, "none") == {"thinking": {"type": "disabled"}}
    own = [{"reasoning_effort": "max"}, {"output_config": {"effort": "max"}}, {"reasoning": {"effort": "max"}}]
    for adapt, body in zip(ADAPTERS, own, strict=True):
        for each in (body, {"chat_template_kwargs": {"enable_thinking": False}}):
            assert adapted(adapt, each, "low") == each


def test_a_thinking_budget_stays_only_where_it_can_apply():
    def thinking(budget, **traits):
        body = {"max_tokens": 32_000, "thinking": {"type": "enabled", "budget_tokens": budget}}
        return adapted(adapt_messages, body, **traits).get("thinking")

    assert thinking(2000, reasons=True) == {"type": "enabled", "budget_tokens": 2000}
    assert thinking(31_999, reasons=True) == {"type": "adaptive"}
    assert thinking(2000) is None


@pytest.mark.parametrize(
    ("roles", "takes_late_system", "wanted"),
    [
        ("system user system", True, "system user system"),
        ("system user system", False, "system user user"),
        ("system developer user developer system", True, "system developer user user user"),
    ],
)
def test_a_late_system_message_stays_in_its_place(roles, takes_late_system, wanted):
    body = {"messages": [USER | {"role": role} for role in roles.split()]}
    messages = adapted(adapt_chat, body, takes_late_system=takes_late_system)["messages"]
    assert [message["role"] for message in messages] == wanted.split()


KEYS = "type role content messages input tools tool_choice source custom format output text name mode file thinking"
WORDS = "user assistant developer image document custom grammar namespace allowed_tools reasoning file tool_result"
VALUES = st.recursive(
    st.none() | st.integers(-1, 1) | st.sampled_from(WORDS.split()),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(KEYS.split()), inner, max_size=3),
    max_leaves=8,
)


@settings(max_examples=40)
@given(st.dictionaries(st.sampled_from(["messages", "input", "tools", "tool_choice"]), VALUES, min_size=1))
def test_any_json_is_adapted_or_refused_and_is_not_changed_in_place(body):
    before = copy.deepcopy(body)
    for adapt in ADAPTERS:
        with suppress(APIError):
            json.dumps(adapted(adapt, body, "low"))
        assert body == before


def rewritten(rewriter, *events):
    async def run():
        return [await rewriter.events(f"data: {json.dumps(each, separators=',:')}\n\n".encode()) for each in events]

    return [json.loads(each.removeprefix(b"data: ")) for each in asyncio.run(run())]


def test_a_streamed_free_form_call_has_the_same_input_wherever_it_is_cut():
    text = '*** Begin "Patch"\n\\😀'
    arguments = json.dumps({"input": text})

    def chunk(*calls, finish=None):
        return {"choices": [{"index": 0, "delta": {"tool_calls": list(calls)}, "finish_reason": finish}]}

    plain = {"index": 1, "id": "b", "type": "function", "function": {"name": "now", "arguments": "{}"}}
    for cut in range(len(arguments)):
        first = {"index": 0, "id": "a", "type": "function", "function": {"name": "patch", "arguments": arguments[:cut]}}
        rest = {"index": 0, "function": {"arguments": arguments[cut:]}}
        chunks = rewritten(ChatCustomCalls({"patch": None}), chunk(first), chunk(rest, plain), chunk(finish="stop"))
        assert [call for each in chunks for call in each["choices"][0]["delta"].get("tool_calls", ())] == [
            {"index": 0, "id": "a", "type": "custom", "custom": {"name": "patch", "input": ""}},
            plain,
            {"index": 0, "custom": {"input": text}},
        ]


MEMBERS = [{"type": "custom", "name": "run"}, {"type": "function", "name": "now"}]
NAMESPACES = [{"type": "namespace", "name": name, "tools": MEMBERS} for name in "ab"]


def test_a_free_form_tool_leaves_its_namespace_and_its_calls_get_it_back():
    adaptation, call = Adaptation("m", 1), {"type": "custom_tool_call", "name": "run", "namespace": "a"}
    data = adapt_responses({"tools": NAMESPACES, "input": [call]}, adaptation)
    assert [tool["name"] for tool in data["tools"]] == ["a__run", "a", "b__run", "b"]
    assert data["input"] == [{"type": "custom_tool_call", "name": "a__run"}]
    assert rewritten(ResponseEdits(adaptation.custom_tools, None, None), {"item": data["input"][0]}) == [{"item": call}]


@pytest.mark.parametrize(("allowed", "names"), [("f", ["f"]), ("now", ["a", "b"]), ("b", ["b__run", "b"])])
def test_allowed_tools_leave_no_others_also_in_a_namespace(allowed, names):
    choice = {"type": "allowed_tools", "mode": "required", "tools": [{"name": allowed}]}
    data = adapted(adapt_responses, {"tools": [*NAMESPACES, {"type": "function", "name": "f"}], "tool_choice": choice})
    assert ([tool["name"] for tool in data["tools"]], data["tool_choice"]) == (names, "required")


def test_what_the_sdks_allow_and_vllm_would_refuse_or_misread_is_dropped():
    body = {"truncation": None, "prompt_cache_options": {"ttl": "12h"}, "input": [{"id": "rs_1"}, USER]}
    assert adapted(adapt_responses, body) == {"input": [USER]}
    changes = [{"type": "tool_addition", "tool": {"type": kind, "name": "web"}} for kind in ("tool_reference", "mcp_x")]
    body = {"tools": [{"type": "web_search_1", "name": "web"}], "messages": [{"role": "system", "content": changes}]}
    assert adapted(adapt_messages, body | {"max_tokens": 0}) == {"tools": [], "messages": [], "max_tokens": 1}
