"""Write the sample's tokenizer, which has one token per byte, GLM's special tokens and a GLM-style chat template."""

from pathlib import Path

from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

VOCABULARY = 320
END = "<|endoftext|>"
_SPECIAL = [END, "[gMASK]", "<sop>", "<|system|>", "<|user|>", "<|assistant|>", "<|observation|>"]
_MARKUP = [f"<{slash}{tag}>" for tag in ("think", "tool_call", "arg_key", "arg_value") for slash in ("", "/")]

# A random model never emits `</think>`, so the template turns reasoning on only if the request asks for it.
_TEMPLATE = """[gMASK]<sop>
{%- if tools %}<|system|>{% for tool in tools %}{{ tool | tojson }}{% endfor %}{% endif %}
{%- for message in messages %}<|{{ 'observation' if message.role == 'tool' else message.role }}|>
{{- message.content or '' }}
{%- for call in message.tool_calls or [] %}<tool_call>{{ call.function.name }}
{%- for key, value in call.function.arguments.items() -%}
<arg_key>{{ key }}</arg_key><arg_value>{{ value if value is string else value | tojson }}</arg_value>
{%- endfor %}</tool_call>{% endfor %}
{%- endfor %}
{%- if add_generation_prompt %}<|assistant|><think>{{ '' if enable_thinking else '</think>' }}{% endif %}"""


def write_tokenizer(folder: Path) -> PreTrainedTokenizerFast:
    bytewise = Tokenizer(
        models.BPE({char: id for id, char in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}, [])
    )
    bytewise.pre_tokenizer, bytewise.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    bytewise.add_special_tokens(_SPECIAL)
    bytewise.add_tokens(_MARKUP)
    bytewise.add_special_tokens([f"<|unused{id}|>" for id in range(bytewise.get_vocab_size(), VOCABULARY)])
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=bytewise, eos_token=END, pad_token=END, chat_template=_TEMPLATE
    )
    tokenizer.save_pretrained(folder)
    return tokenizer
