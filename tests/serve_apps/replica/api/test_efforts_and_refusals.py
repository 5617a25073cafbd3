"""Tests the map of reasoning efforts, and the wording of refusals."""

import asyncio
from typing import Literal

import pytest
from pydantic import BaseModel, ValidationError

from rigserve.serve_apps.protocol.errors import APIError
from rigserve.serve_apps.replica.api.efforts import EFFORTS, effort_map
from rigserve.serve_apps.replica.api.refusals import invalid_field, plain_refusal
from rigserve.serve_apps.router.requests.apis import error_body

TEMPLATES = {
    "low low low high high max max": lambda effort: f"Effort: {effort if effort in ('low', 'high') else 'Max'}",
    "none high high high high max max": lambda effort: {"none": "</think>", "high": "High"}.get(effort, "Max"),
    "none max max max max max max": lambda effort: "</think>" * (effort == "none"),
    "low low low medium high high high": lambda effort: effort if effort in ("low", "high") else "Effort: medium",
    "none low low medium xhigh xhigh xhigh": {each: each for each in ("none", "low", "medium", "xhigh")}.get,
    " ".join(EFFORTS): lambda effort: None,
}


@pytest.mark.parametrize("wanted", TEMPLATES)
def test_each_effort_goes_to_the_nearest_that_the_template_knows(wanted):
    found = asyncio.run(effort_map(lambda effort: asyncio.sleep(0, TEMPLATES[wanted](effort))))
    assert [found.get(effort, effort) for effort in EFFORTS] == wanted.split()


class Text(BaseModel):
    type: Literal["text"]
    text: str


class Image(BaseModel):
    type: Literal["image"]
    url: str


class Request(BaseModel):
    content: str | list[Image | Text]


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ({}, "`content` is required."),
        ({"content": 1}, "`content` should be a valid string."),
        ({"content": [{"type": "text", "text": ["SECRET"]}]}, "`content[0].text` should be a valid string."),
        ({"content": [{"type": "text", "txt": "SECRET"}]}, "`content[0].text` is required."),
        ({"content": [{"type": "SECRET"}]}, "`content[0].type` is of an unknown kind."),
    ],
)
def test_an_invalid_body_gets_one_sentence_about_the_member_that_was_meant(body, message):
    with pytest.raises(ValidationError) as invalid:
        Request.model_validate(body)
    assert invalid_field(invalid.value.errors(), body).message == message
    dumped = plain_refusal(APIError(400, str(invalid.value))).message
    assert (dumped.startswith("`content"), "SECRET" in dumped, "\n" in dumped) == (True, False, False)


def test_the_value_that_vllm_appends_is_dropped_and_its_field_is_named():
    error = plain_refusal(APIError(400, f"It is too hot. (parameter=temperature, value={'SECRET' * 2000})"))
    assert (error.message, error.param) == ("`temperature` is refused: It is too hot.", "temperature")


@pytest.mark.parametrize(
    ("message", "tokens"),
    [
        ("This model's maximum context length is 64 tokens. However, your prompt contains 70 input tokens", 70),
        ("This model's maximum context length is 64 tokens. However, your prompt contains 9000 characters", 65),
        ("The engine prompt length 64 exceeds the max_model_len 64.", 65),
        ("The decoder prompt (length 66) is longer than the maximum model length of 64.", 66),
    ],
)
def test_a_long_prompt_is_refused_in_each_apis_words(message, tokens):
    anthropic, openai = (error_body(dialect, APIError(400, message))["error"] for dialect in ("anthropic", "openai"))
    assert anthropic["message"].startswith(f"prompt is too long: {tokens} tokens > 64 maximum")
    assert openai["message"].startswith("This model's maximum context length is 64 tokens")
    assert openai["code"] == "context_length_exceeded"
