"""The sample GLM through `rigserve serve` on the CPU engine, against transformers."""

import json
import random
import re
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from transformers import AutoTokenizer

from tests.oracle import Oracle
from tests.servers import TIGHT_JSON, Server, wait_for

pytestmark = [pytest.mark.engine, pytest.mark.long]

TOP_K = 128


def prompt(length):
    return random.Random(length).choices(range(256), k=length)


def serve(model, *flags):
    # Prompts take several chunks, and the second stage starts on a layer that has no indexer of its own.
    options = ["--layers", "4,4", "--context", 1024, "--", "--max-num-batched-tokens", 96, TIGHT_JSON]
    return Server(model, *flags, *options, CUDA_VISIBLE_DEVICES="")


def logprob_errors(api, oracle, length):
    return (torch.tensor(api.teacher_forced(prompt(length))[0]) - oracle.teacher_forced(prompt(length))).abs()


@pytest.fixture(scope="module")
def oracle(tiny_glm):
    return Oracle(tiny_glm)


class TestTwoStagesOfTwoCards:
    @pytest.fixture(scope="class")
    @classmethod
    def api(cls, tiny_glm):
        with serve(tiny_glm, "--tp", 2, "--pipespec", "--served-name", "sample_glm.v1") as server:
            yield server.api

    def test_greedy_tokens_are_transformers_and_drafts_are_accepted(self, api, oracle):
        prompts = [prompt(length) for length in (1, 20, TOP_K - 10, 2 * TOP_K)]
        with ThreadPoolExecutor() as pool:
            answers = list(pool.map(lambda each: api.greedy(each, 24)[0], prompts))
        assert answers == [oracle.greedy(each, 24) for each in prompts]
        accepted = api.metric("vllm:spec_decode_num_accepted_tokens_total")
        assert 0.15 < accepted / api.metric("vllm:spec_decode_num_draft_tokens_total") < 1

    def test_a_lone_request_uses_pipespec_and_the_metrics_show_it(self, api, oracle):
        assert api.greedy(prompt(30), 24)[0] == oracle.greedy(prompt(30), 24)
        series = [
            'rigserve_pipespec_chunks_total{outcome="dropped"',
            *(f'rigserve_stage_busy_seconds_total{{.*stage="{stage}"' for stage in (0, 1)),
            *(f'vllm:spec_decode_num_accepted_tokens_per_pos_total{{.*position="{place}"' for place in (0, 1)),
        ]

        def counted():
            page = api.http.get("/metrics").text
            return all(float(re.search(rf"^{name}.*}} (\S+)$", page, re.MULTILINE)[1]) > 0 for name in series)

        wait_for(counted, 20, "the stages' counts")

    def test_named_tools_and_schemas_work_with_drafts_side_by_side(self, api, tiny_glm):
        schema = {"type": "object", "properties": {"unit": {"enum": ["C", "F"]}}, "required": ["unit"]}
        schema["additionalProperties"] = False
        tool = {"type": "function", "function": {"name": "heat", "parameters": schema, "strict": True}}
        asks = [
            {"response_format": {"type": "json_schema", "json_schema": {"name": "heat", "schema": schema}}},
            {"tools": [tool], "tool_choice": {"type": "function", "function": {"name": "heat"}}},
        ]

        # GLM's form of a call allows any amount of space, and tags spelt in bytes. A random model would use both.
        spaces = dict.fromkeys(AutoTokenizer.from_pretrained(tiny_glm).encode(" \t\r\n<"), -100)

        def arguments(seed):
            ask = {"model": api.model, "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 30, "seed": seed}
            ask |= {"logit_bias": spaces, "temperature": seed // 2}
            message = api.client.chat.completions.create(**ask, **asks[seed % 2]).choices[0].message
            return json.loads(message.tool_calls[0].function.arguments if seed % 2 else message.content)

        with ThreadPoolExecutor() as pool:
            for answer in pool.map(arguments, range(4)):
                assert answer in ({"unit": "C"}, {"unit": "F"})

    def test_a_cached_prefix_gives_the_same_tokens(self, api, oracle):
        api.greedy(prompt(200), 1)
        hits = api.metric("vllm:prefix_cache_hits_total")
        assert api.greedy(prompt(200), 8)[0] == oracle.greedy(prompt(200), 8)
        assert api.metric("vllm:prefix_cache_hits_total") > hits

    def test_logits_are_transformers(self, api, oracle):
        errors = logprob_errors(api, oracle, 2 * TOP_K)
        assert errors[:TOP_K].max() < 1e-3
        # Two keys that tie to the last bit for the last place can swap.
        assert errors[TOP_K:].median() < 1e-3

    def test_a_seed_repeats_a_sampled_answer(self, api):
        def sample(seed):
            options = {"max_tokens": 12, "temperature": 1, "top_p": 0.9, "seed": seed, "extra_body": {"top_k": 20}}
            return api.client.completions.create(model="sample_glm.v1", prompt="Hello", **options).choices[0].text

        assert sample(1) == sample(1) != sample(2)

    def test_glm_gets_its_parsers(self, api):
        ask = {"model": api.model, "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 6, "temperature": 0}
        thinking = {"chat_template_kwargs": {"enable_thinking": True}}
        message = api.client.chat.completions.create(**ask, extra_body=thinking).choices[0].message
        assert message.reasoning
        assert not message.content
        # vLLM refuses automatic tool choice unless it has a tool parser.
        tool = {"type": "function", "function": {"name": "now", "parameters": {"type": "object", "properties": {}}}}
        assert api.client.chat.completions.create(**ask, tools=[tool], tool_choice="auto").choices[0].message.content


def test_the_int8_cache_keeps_logits_within_tolerance(tiny_glm, oracle):
    with serve(tiny_glm, "--tp", 2, "--kv-cache", "int8") as server:
        errors = logprob_errors(server.api, oracle, 3 * TOP_K)
        answer, _ = server.api.greedy(prompt(20), 24)
    below, above = errors[:TOP_K].mean().item(), errors[TOP_K:].mean().item()
    print(f"mean error in log-probability: {below:.4f} below the top-k, {above:.4f} above it")
    assert 1e-3 < below < 0.03
    assert above < 0.1
    assert answer == oracle.greedy(prompt(20), 24)


@pytest.mark.parametrize("flags", ["--layers 8 --mtp 0", "--layers 1,2,2,3 --mtp 3", "--tp 4 --layers 8 --mtp 1"])
def test_other_layouts_give_transformers_tokens(tiny_glm, oracle, flags):
    with Server(tiny_glm, *flags.split(), "--context", 1024, CUDA_VISIBLE_DEVICES="") as server:
        for length in (20, 2 * TOP_K):
            assert server.api.greedy(prompt(length), 24)[0] == oracle.greedy(prompt(length), 24)
