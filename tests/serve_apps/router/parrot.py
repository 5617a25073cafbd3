"""Writes a GLM whose next token follows from its last, so a real engine reasons, answers and calls a tool on cue."""

import asyncio
import json
import re
from contextlib import aclosing
from contextvars import ContextVar
from itertools import pairwise

from safetensors.torch import load_file, save_file
from transformers import AutoTokenizer

from rigserve.checkpoint.sample.model import write_sample
from rigserve.serve_apps.replica.meter import METER

_SCRIPT = "<think>abc</think>OK<tool_call>now<arg_key>tz</arg_key><arg_value>UTC</arg_value></tool_call><|endoftext|>"
ENDLESS = "x"
"""As a prompt or the last message, this gets an endless answer. `a` and `ab` start the reasoning further on."""
SLOW_S = 425

_CUE = (
    "{% if add_generation_prompt and messages[-1].content in ('x', 'a', 'ab') %}{{ messages[-1].content }}{% endif %}"
)
_EFFORT = (
    "{% if reasoning_effort %}"
    "Effort: {{ reasoning_effort if reasoning_effort in ('low', 'high') else 'max' }}.{% endif %}"
)
"""Like GLM-5.3's, this template always thinks, knows two efforts, and takes any other for the highest."""


def write_parrot(folder):
    write_sample(folder, layers=1, real_attention=False, seed=0)
    tokenizer, weights = AutoTokenizer.from_pretrained(folder), load_file(folder / "model.safetensors")
    for name in weights:
        if name.endswith(("o_proj.weight", "down_proj.weight", "lm_head.weight")):
            weights[name].zero_()
    for last, following in (pair for text in (_SCRIPT, "xyx") for pair in pairwise(tokenizer.encode(text))):
        weights["lm_head.weight"][following] = weights["model.embed_tokens.weight"][last]
    # Where `min_tokens` forbids the end, the second choice is another call.
    (call,), (end_of_call,) = map(tokenizer.encode, ("<tool_call>", "</tool_call>"))
    weights["lm_head.weight"][call] += 0.7 * weights["model.embed_tokens.weight"][end_of_call]
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    tokenizer.chat_template = _EFFORT + tokenizer.chat_template.replace("if enable_thinking", "if true") + _CUE
    tokenizer.save_pretrained(folder)
    settings = folder / "generation_config.json"
    settings.write_text(json.dumps(json.loads(settings.read_text()) | {"temperature": 0}))
    return folder


class Faults:
    """This vLLM middleware acts on words in a request.

    "seven minutes" delays it for as long as the rig's longest prefill. After "drop once at 5" or "drop always at 5",
    the engine drops it when it has made five tokens or more. "two calls" sets `min_tokens`, which two APIs lack.
    """

    def __init__(self, app):
        from vllm.v1.engine.async_llm import AsyncLLM

        self.app, self.body, real = app, ContextVar("body", default=b""), AsyncLLM.generate

        async def generate(llm, prompt, params, *args, **kwargs):
            body, journal, made = self.body.get(), METER.get().journal, 0
            if b"two calls" in body:
                params.min_tokens = 24
            drop = re.search(rb"drop (once|always) at (\d+)", body)
            if drop and drop[1] == b"once" and journal and journal.origin:
                drop = None
            async with aclosing(real(llm, prompt, params, *args, **kwargs)) as outputs:
                async for output in outputs:
                    if drop and made >= int(drop[2]):
                        output.outputs[0].finish_reason = "abort"
                    made += len(output.outputs[0].token_ids)
                    yield output

        AsyncLLM.generate = generate

    async def __call__(self, scope, receive, send):
        unread = [await receive()]
        self.body.set(unread[0].get("body", b""))
        if b"seven minutes" in self.body.get():
            await asyncio.sleep(SLOW_S)

        async def again():
            return unread.pop() if unread else await receive()

        await self.app(scope, again, send)
