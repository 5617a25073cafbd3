"""Serves a small model whose answers a test writes. The engine really prefills each prompt, and caches it."""

import json
import os
from dataclasses import replace
from pathlib import Path

SCRIPT_VARIABLE = "TEST_SCRIPT"
CONTEXT = 65_536

_MARKUP = [f"<{slash}{tag}>" for tag in ("think", "tool_call", "arg_key", "arg_value") for slash in ("", "/")]
_ROLES = ["<|system|>", "<|user|>", "<|assistant|>", "<|observation|>"]
_TEMPLATE = """{% if tools %}<|system|>{% for tool in tools %}{{ tool | tojson }}{% endfor %}{% endif %}
{%- for message in messages %}<|{{ 'observation' if message.role == 'tool' else message.role }}|>
{%- if message.role == 'assistant' %}<think>{{ message.reasoning or '' }}</think>{% endif %}
{{- message.content or '' }}
{%- for call in message.tool_calls or [] %}<tool_call>{{ call.function.name }}
{%- for key, value in call.function.arguments.items() -%}
<arg_key>{{ key }}</arg_key><arg_value>{{ value if value is string else value | tojson }}</arg_value>
{%- endfor %}</tool_call>{% endfor %}
{%- endfor %}
{%- if add_generation_prompt %}<|assistant|><think>{% endif %}"""
FLAGS = (
    *("--reasoning-parser=glm45", "--tool-call-parser=glm47", "--enable-auto-tool-choice"),
    f"--middleware={__name__}.Scripted",
)


def write_model(folder, tokenizer_folder):
    """Write one tiny layer with a real tokenizer, since an agent's prompt would be 100,000 tokens of bytes."""
    from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM

    tokenizer = AutoTokenizer.from_pretrained(tokenizer_folder)
    tokenizer.add_special_tokens({"additional_special_tokens": _ROLES})
    tokenizer.add_tokens(_MARKUP)
    tokenizer.chat_template, tokenizer.model_max_length = _TEMPLATE, CONTEXT
    tokenizer.save_pretrained(folder)
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = LlamaConfig(vocab_size=len(tokenizer), max_position_embeddings=CONTEXT, **sizes)
    LlamaForCausalLM(config).save_pretrained(folder)
    return folder


def call(name, **arguments):
    """Return a tool call as GLM writes it."""
    values = {key: value if isinstance(value, str) else json.dumps(value) for key, value in arguments.items()}
    pairs = "".join(f"<arg_key>{key}</arg_key><arg_value>{value}</arg_value>" for key, value in values.items())
    return f"<tool_call>{name}{pairs}</tool_call>"


class Scripted:
    """As a vLLM middleware, this is made in the replica's process, where it replaces the engine's output.

    The script's file holds `cues`, all of which a prompt must contain to get the next of its `answers`. Any other
    prompt, such as one for a title, gets a word. Each scripted turn is appended to the file `turns` beside it.
    """

    def __init__(self, app):
        from vllm.v1.engine.async_llm import AsyncLLM

        self.app, real, script_file = app, AsyncLLM.generate, Path(os.environ[SCRIPT_VARIABLE])

        async def generate(llm, prompt, params, *args, **kwargs):
            short, tokenizer = params.clone(), llm.renderer.get_tokenizer()
            short.max_tokens, short.structured_outputs = 1, None
            (output,) = [each async for each in real(llm, prompt, short, *args, **kwargs)]
            script, text = json.loads(script_file.read_text()), tokenizer.decode(output.prompt_token_ids)
            answer = "Title"
            if script["answers"] and all(cue in text for cue in script["cues"]):
                answer = script["answers"].pop(0)
                script_file.write_text(json.dumps(script))
                turn = {"tokens": output.prompt_token_ids, "cached": output.num_cached_tokens, "text": text}
                with script_file.with_name("turns").open("a") as turns:
                    print(json.dumps(turn), file=turns)
            tokens = tokenizer.encode(f"I see.</think>{answer}", add_special_tokens=False)
            size, choice = 3 if params.output_kind.name == "DELTA" else len(tokens), output.outputs[0]
            for at in range(0, len(tokens), size):
                piece, output.finished = tokens[at : at + size], at + size >= len(tokens)
                end = "stop" if output.finished else None
                output.outputs = [replace(choice, token_ids=piece, text=tokenizer.decode(piece), finish_reason=end)]
                yield output

        AsyncLLM.generate = generate

    async def __call__(self, scope, receive, send):
        await self.app(scope, receive, send)
