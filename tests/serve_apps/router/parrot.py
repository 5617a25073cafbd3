"""Writes a GLM whose next token follows from its last, so a real engine reasons, answers and calls a tool on cue."""

import asyncio
import json
from itertools import pairwise

from safetensors.torch import load_file, save_file
from transformers import AutoTokenizer

from rigserve.checkpoint.sample.model import write_sample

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
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    tokenizer.chat_template = _EFFORT + tokenizer.chat_template.replace("if enable_thinking", "if true") + _CUE
    tokenizer.save_pretrained(folder)
    settings = folder / "generation_config.json"
    settings.write_text(json.dumps(json.loads(settings.read_text()) | {"temperature": 0}))
    return folder


class SlowStart:
    """This vLLM middleware delays a request that says "seven minutes" for as long as the rig's longest prefill."""

    def __init__(self, app):
        self.app = app

    async def __call__(self, scope, receive, send):
        unread = [await receive()]
        if b"seven minutes" in unread[0].get("body", b""):
            await asyncio.sleep(SLOW_S)

        async def again():
            return unread.pop() if unread else await receive()

        await self.app(scope, again, send)
