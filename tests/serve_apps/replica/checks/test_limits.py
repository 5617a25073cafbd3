"""These tests give the checks vLLM's own request objects, at and past each limit."""

import ast
from importlib.util import find_spec
from pathlib import Path

import pytest
from vllm.exceptions import VLLMValidationError
from vllm.sampling_params import SamplingParams
from vllm.v1.engine import EngineCoreRequest

from rigserve.serve_apps.replica.checks import limits

END = 5000
SAMPLER = Path(find_spec("vllm").origin).parent / "v1/worker/gpu/sample"


def check(name="r", prompt=1, banned=None, template=None, **given):
    params = SamplingParams(**given, _bad_words_token_ids=banned)
    limits.check_given(params)
    params.update_from_generation_config({}, END)
    request = EngineCoreRequest(name, [1] * prompt, None, params, None, 0, None, None, None)
    request.reasoning_parser_kwargs = template
    limits.check_completed(request)
    limits.check_transport(request)


@pytest.mark.parametrize(
    ("fields", "most", "message"),
    [
        (lambda n: {"logit_bias": dict.fromkeys(range(n), 1.0)}, 1024, "`logit_bias` has 1,025 tokens.* 1,024"),
        (lambda n: {"allowed_token_ids": [1] * n}, 1024, "`allowed_token_ids`.* 1,024"),
        (lambda n: {"stop_token_ids": list(range(n)), "min_tokens": 1}, 127, "`stop_token_ids` has 129.* 128"),
        (lambda n: {"stop": ["a" * n]}, 16_384, "`stop`"),
        (lambda n: {"bad_words": ["a" * n]}, 16_384, "`bad_words`"),
        (lambda n: {"name": "a" * n}, 1024, "`request_id`"),
        (lambda n: {"prompt": n, "prompt_logprobs": 15}, 16_384, "`prompt_logprobs`"),
        (lambda n: {"repetition_penalty": n}, 1000, "`repetition_penalty`"),
        (lambda n: {"top_k": n}, 2**64 - 1, "64 bits"),
        (lambda n: {"template": {"a": n}}, 2**64 - 1, "64 bits"),
        (lambda n: {"extra_args": {"a": "a" * (n << 20)}}, 3, "bytes of settings"),
    ],
)
def test_a_value_at_its_limit_passes_and_the_next_is_refused(fields, most, message):
    check(**fields(most))
    with pytest.raises(VLLMValidationError, match=message):
        check(**fields(most + 1))


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"allowed_token_ids": [END], "min_tokens": 1}, "rule out"),
        ({"allowed_token_ids": [1, 2], "banned": [[1], [1, 2]]}, "rule out"),
        ({"repetition_penalty": 1e-300}, "`repetition_penalty`"),
        ({"extra_args": {"kv_transfer_params": "a"}}, "not offered"),
        ({"stop": ["\ud800"]}, "cannot take"),
    ],
)
def test_settings_that_the_engine_cannot_run_are_refused(fields, message):
    with pytest.raises(VLLMValidationError, match=message):
        check(**fields)


def test_the_sizes_are_those_of_vllms_sampler():
    assigned = (node for node in ast.parse((SAMPLER / "logit_bias.py").read_text()).body if type(node) is ast.Assign)
    assert {node.targets[0].id: ast.literal_eval(node.value) for node in assigned} == {
        "MAX_NUM_ALLOWED_TOKEN_IDS": limits.MAX_ALLOWED_TOKENS,
        "MAX_NUM_LOGIT_BIAS_TOKENS": limits.MAX_BIASED_TOKENS,
        "MAX_NUM_STOP_TOKEN_IDS": limits.MAX_STOP_TOKENS,
    }


def test_vllms_sampler_refuses_a_request_in_no_place_that_we_have_not_read():
    """vLLM itself checks bad words and `logprob_token_ids` before the engine."""
    found = {
        path.stem: count
        for path in SAMPLER.glob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.FunctionDef) and node.name == "add_request"
        if (count := sum(isinstance(each, ast.Raise | ast.Assert) for each in ast.walk(node)))
    }
    assert found == {"logit_bias": 3, "bad_words": 2, "logprob": 1}
