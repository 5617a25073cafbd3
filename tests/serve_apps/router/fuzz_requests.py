"""Makes seeded requests that try every field of vLLM's request types, with values at and past each limit."""

import json
import random
from itertools import count

from vllm.entrypoints.serve.tokenize.protocol import TokenizeChatRequest, TokenizeCompletionRequest

from rigserve.serve_apps.replica.checks.trials import REQUEST_TYPES
from rigserve.serve_apps.router.requests.apis import ROUTES

VOCABULARY = 320
"""This is the sample's."""
MOST_TOKENS = 3
"""No request may ask for more, unless it asks for more than any context holds."""

NUMBERS = [0, 1, 2, -1, -2, 20, 21, 0.5, 2.0, 2.01, -2.0, 1e-300, 1e-40, 1e39, 1e300, float("nan"), float("inf")]
NUMBERS += [VOCABULARY - 1, VOCABULARY, 2**31 - 1, 2**31, -(2**31) - 1, 2**63 - 1, 2**63, -(2**63) - 1, 2**64, 2**70]
NUMBERS += [10**399, 10**400]
TEXTS = ["", " ", "a", "\0", "\ud800", "é😀\u202e", "<|endoftext|>", "</think>", "{{ 7 * 7 }}", "%s {0}", "a" * 1025]
TEXTS += ["a\r\n\r\ndata: b", "a" * 16_384, "a" * 16_385, '"\\ud800"']
SHAPES = [None, True, False, [], {}, [[]], [{}], [None], [""], [-1], [2**70], {"": None}, {"a": 2**70}, {"type": "x"}]
SHAPES += [[{}] * 5000, json.loads("[" * 58 + "]" * 58), json.loads("[" * 65 + "]" * 65)]
ANY = NUMBERS + TEXTS + SHAPES

SCHEMA = {"type": "object", "properties": {"a": {"type": "integer"}}, "required": ["a"]}
SCHEMAS = [SCHEMA, {}, {"$ref": "#"}, {"$ref": "#/nowhere"}, {"type": "nothing"}, {"enum": []}, {"not": {}}, False]
SCHEMAS += [
    {"type": "string", "pattern": "(" * 30_000 + "a" + ")" * 30_000},
    {"type": "string", "pattern": "(?<=a)\\1[z-a]"},
    {"type": "string", "pattern": "a", "minLength": 2},
    {"type": "integer", "minimum": 2**70, "maximum": -(2**70)},
    {"type": "number", "multipleOf": 0},
    {"type": "array", "minItems": 3, "maxItems": 2, "uniqueItems": True},
    {"type": "object", "patternProperties": {"a": {}, "b": {}}},
    {"allOf": [{"$ref": "#"}, {"$ref": "#"}]},
    {"const": "\0"},
]
GRAMMARS = ['root ::= "a"+', "root ::= root", 'root ::= root "a"', 'root ::= root root | "a"', "root ::= (", "start: A"]
GRAMMARS += ["root ::= " + "(" * 30_000 + '"a"' + ")" * 30_000, 'root ::= ""', "root ::= [^\\x00-\\U0010ffff]"]
PATTERNS = ["[ab]+", "", "(", "\0", "(a*)*b", "(" * 30_000 + "a" + ")" * 30_000, "(?=a)b", "a{5,2}", "\\p{L}"]
TAGS = [{"type": "structural_tag", "format": {"type": "json_schema", "json_schema": each}} for each in SCHEMAS]
TAGS += [{"type": "structural_tag", "format": {"type": "regex", "pattern": each}} for each in PATTERNS]
TAGS += [{"type": "structural_tag", "structures": [{"begin": "a", "schema": SCHEMA, "end": "b"}], "triggers": ["a"]}]
_GOES_WITH = {"tools": ["tool_choice"], "tool_choice": ["tools"], "stop_token_ids": ["min_tokens"]}


def _ids(*lengths):
    return [[index % VOCABULARY for index in range(length)] for length in lengths] + [[VOCABULARY], [-1]]


def _tools(dialect):
    def tool(schema, strict):
        function = {"name": "f", "description": "d", "parameters": schema, "strict": strict}
        if dialect == "anthropic":
            return {"name": "f", "description": "d", "input_schema": schema, "strict": strict}
        return {"type": "function"} | (function if dialect == "responses" else {"function": function})

    return [[tool(schema, strict)] for schema in SCHEMAS for strict in (True, False)]


def _histories(dialect):
    user, picture = {"role": "user", "content": "a"}, "data:image/png;base64,AAAA"
    if dialect == "anthropic":
        used = [{"type": "thinking", "thinking": "t"}, {"type": "tool_use", "id": "c", "name": "f", "input": {"a": 1}}]
        result = {"type": "tool_result", "tool_use_id": "c", "content": [{"type": "text", "text": "r"}]}
        image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}
        turns = [{"role": "assistant", "content": used}, {"role": "user", "content": [result]}]
    elif dialect == "responses":
        image = {"type": "input_image", "image_url": picture, "detail": "auto"}
        turns = [
            {"type": "reasoning", "id": "r", "summary": [], "content": [{"type": "reasoning_text", "text": "t"}]},
            {"type": "function_call", "call_id": "c", "name": "f", "arguments": '{"a": 1}'},
            {"type": "function_call_output", "call_id": "c", "output": "r"},
        ]
    else:
        image = {"type": "image_url", "image_url": {"url": picture}}
        call = {"id": "c", "type": "function", "function": {"name": "f", "arguments": '{"a": 1}'}}
        turns = [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "tool_call_id": "c", "content": "r"}]
    return [[user, *turns], turns[::-1], [{"role": "user", "content": [image]}], [user, user | {"role": "assistant"}]]


def likely_values(dialect):
    """Return, for each field that has a structure or a limit of its own, values at and around them."""
    formats = [{"type": "json_schema", "name": "n", "schema": each} for each in SCHEMAS]
    structured = [{"json": each} for each in SCHEMAS] + [{"json": json.dumps(each)} for each in SCHEMAS]
    structured += [{"grammar": each} for each in GRAMMARS] + [{"regex": each} for each in PATTERNS]
    structured += [{"structural_tag": json.dumps(each)} for each in TAGS]
    structured += [{"choice": ["a", "b"]}, {"choice": [""]}, {"json_object": True}, {"regex": "a", "_backend": "x"}]
    structured += [{"json": SCHEMA, "whitespace_pattern": "(", "disable_any_whitespace": True}]
    stops = [["a"] * 4, list("abcde"), ["\ud800"], ["a" * 16_384], ["a" * 16_385]]
    extras = [{name: value} for name in ("kv_transfer_params", "kv_cache_report_mode", "a") for value in ("a", 2**64)]
    choices = ["none", "auto", "required", {"type": "function", "function": {"name": "f"}}]
    choices += [{"type": "function", "name": "f"}, {"type": "any"}, {"type": "tool", "name": "f"}, {"type": "auto"}]
    template = [{"enable_thinking": True}, {"tokenize": True}, {"a": 2**70}, {"chat_template": "a"}, {"tools": 1}]
    template += [{"padding": "max_length", "max_length": 2**40}, {"return_dict": True}, {"conversation": []}]
    return {
        "prompt": ["a", [1, 2], [[1], [2]], ["a", "b"], ["a"] * 129, [[]], [VOCABULARY], [1] * 9000, [2**70]],
        "tokens": _ids(1, 9000),
        "messages": _histories(dialect),
        "input": _histories(dialect),
        "previous_input_messages": _histories("openai"),
        "system": ["a", [{"type": "text", "text": "a"}]],
        "documents": [[{"title": "a", "text": "b"}]],
        "tools": _tools(dialect),
        "tool_choice": choices,
        "n": [1, 2, 129],
        "logit_bias": [{str(id): 100 for id in range(size)} for size in (1, VOCABULARY, 1024, 1025, 2000)]
        + [{str(id): -100 for id in range(VOCABULARY)}, {"a": 1}, {"-1": 1}, {"1": float("nan")}],
        "allowed_token_ids": [*_ids(1, 1024, 1025, 2000), [256]],
        "stop_token_ids": _ids(1, 127, 128, 129),
        "logprob_token_ids": _ids(1, 128, 129),
        "stop": stops,
        "stop_sequences": stops,
        "bad_words": [["a"], [" "], [f"{n}" for n in range(128)], [f"{n}" for n in range(129)], ["a" * 1025], *stops],
        "min_tokens": [1, MOST_TOKENS],
        "repetition_penalty": [0.001, 0.0009, 1000, 1001],
        "repetition_detection": [{"max_pattern_size": 2**62, "min_pattern_size": 1, "min_count": 2}],
        "logprobs": [True, 0, 5],
        "include": [["message.output_text.logprobs"], ["reasoning.encrypted_content"]],
        "response_format": [{"type": "json_object"}, *TAGS]
        + [{"type": "json_schema", "json_schema": each} for each in formats],
        "text": [{"format": each} for each in [{"type": "json_object"}, *formats]],
        "output_config": [{"format": each, "effort": "low"} for each in formats],
        "structured_outputs": structured,
        "thinking": [{"type": "enabled", "budget_tokens": 1024}, {"type": "disabled"}, {"type": "adaptive"}],
        "reasoning": [{"effort": "high", "summary": "auto"}],
        "reasoning_effort": ["none", "max"],
        "stream_options": [{"include_usage": True, "continuous_usage_stats": True}],
        "truncation": ["auto"],
        "truncation_side": ["left", "right"],
        "mm_payload": ["tensors", "metadata"],
        "metadata": [{"user_id": "a"}],
        "chat_template_kwargs": template,
        "vllm_xargs": extras,
        "kv_transfer_params": [{"do_remote_prefill": True}],
        "prompt_cache_options": [{"mode": "explicit"}],
        "prompt_cache_retention": ["24h"],
    }


def fields_of(path):
    if path == "/tokenize":
        return sorted(TokenizeChatRequest.model_fields | TokenizeCompletionRequest.model_fields)
    return sorted(REQUEST_TYPES[path]._type.model_fields)


def _base(path):
    messages = [{"role": "user", "content": "b"}]
    return {
        "/v1/completions": {"prompt": "b", "max_tokens": MOST_TOKENS},
        "/v1/responses": {"input": messages, "max_output_tokens": MOST_TOKENS},
        "/detokenize": {"tokens": [1]},
    }.get(path, {"messages": messages, "max_tokens": MOST_TOKENS})


def _damaged(value, rng):
    """Replace one value somewhere inside `value`."""
    if not value or not isinstance(value, dict | list) or rng.random() < 0.15:
        return rng.choice(ANY)
    copy = value.copy()
    place = rng.choice(list(copy)) if isinstance(copy, dict) else rng.randrange(len(copy))
    copy[place] = _damaged(copy[place], rng)
    return copy


def _value(path, field, likely, rng):
    if field in likely and rng.random() < 0.85:
        value = rng.choice(likely[field])
        return _damaged(value, rng) if rng.random() < 0.25 else value
    kind = "" if path == "/tokenize" else str(REQUEST_TYPES[path]._type.model_fields[field].annotation)
    fitting = [True] if "bool" in kind else NUMBERS if "int" in kind or "float" in kind else TEXTS
    return rng.choice(fitting if rng.random() < 0.8 else ANY)


def _keep_short(body):
    """Cap the work of a request that would be valid but slow on the CPU."""
    for name in ("max_tokens", "max_completion_tokens", "max_output_tokens"):
        value = body.get(name, 1)
        if value is None or (name != "max_tokens" and value == 0) or (type(value) is int and value > MOST_TOKENS):
            body[name] = MOST_TOKENS if value is None or value < 2**31 - 1 or name == "max_output_tokens" else value
    if body.get("n") in (20, 21):
        body["n"] = 3


def requests(seed, model):
    """Yield paths and bodies without end. Each round gives every field of every route a turn, with up to two more."""
    rng = random.Random(seed)
    likely = {route.dialect: likely_values(route.dialect) for route in ROUTES.values()}
    turns = [(path, field) for path in ROUTES for field in fields_of(path)]
    # These fields have the most values to try.
    turns += 4 * [(path, field) for path, field in turns if len(likely["openai"].get(field, ())) > 8]
    for _ in count():
        for path, field in rng.sample(turns, len(turns)):
            own = likely[ROUTES[path].dialect]
            body = _base(path) | {"model": model, "stream": rng.random() < 0.5}
            chosen = [field, *rng.sample(fields_of(path), rng.choice((0, 0, 1, 2)))]
            chosen += _GOES_WITH.get(field, [])
            body |= {name: _value(path, name, own, rng) for name in chosen if name in fields_of(path)}
            _keep_short(body)
            yield path, body
