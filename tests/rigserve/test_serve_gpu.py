"""`rigserve serve` on a real card, beside stock vLLM. Run with `-s` to see the figures."""

import json
import os
import random
import re
import statistics
import string
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from unittest import mock

import pytest
import torch
import yaml

from rigserve.bench.cpu_engine import STOCK_SCHEDULER
from rigserve.patches.kernels import tuning
from rigserve.placement.plan import Layout, Stage
from rigserve.placement.tuning import tuning_file
from tests.oracle import easier_to_draft
from tests.servers import SERVE_LAYOUT, TIGHT_JSON, Server, as_ampere_env, rigserve, wait_for

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.engine,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA card"),
]
needs_stock = pytest.mark.skipif(
    torch.cuda.is_available() and torch.cuda.get_device_capability()[0] != 9, reason="vLLM's own kernels need Hopper"
)
uses = pytest.mark.uses

TOP_K = 2048
TIE = 0.25
"""Log-probabilities this close are a numerical tie: four BF16 steps of a logit between 8 and 16."""
ENGINES = {
    "int8": "--kernels portable --kv-cache int8",
    "e4m3 index keys": "--kernels portable --kv-cache int8 --no-tune",
    "int8 index keys": "--kernels portable --kv-cache int8 --no-tune",
    "two stages": "--kernels portable --kv-cache int8 --share-gpu --layers 4,4",
    "bf16": "--kernels portable --kv-cache bf16",
    "stock bf16": "--kernels stock --kv-cache bf16",
    "stock fp8": "--kernels stock --kv-cache fp8",
}
PIPELINES = {
    "plain": "--kernels portable --kv-cache int8 --share-gpu --layers 3,5",
    "pipespec": "--kernels portable --kv-cache int8 --share-gpu --layers 3,5 --pipespec --no-context-drafts "
    "--host-cache 64K",
}
"""These run a model that is easier to draft."""
AS_AMPERE = {"plain as Ampere": PIPELINES["plain"], "context drafts": f"{PIPELINES['plain']} --context-drafts"}
"""So do these, with the code that an sm_80 card would run."""
# By default, vLLM prefills up to the top-k from fresh latents, so its logits there say nothing of its cache.
FURTHER = {
    "stock fp8": ["--attention-config.sparse_mla_force_mqa=true"],
    "plain": [STOCK_SCHEDULER],
    "plain as Ampere": [STOCK_SCHEDULER],
    "context drafts": ["--jit-monitor-verbose"],
    "pipespec": [TIGHT_JSON, "--num-gpu-blocks-override=200"],  # So that a few prompts overflow the pool.
}


# Configs from earlier releases have a Blackwell stage on vLLM's kernels before CMP stages on ours.
_KINDS = (("fp8", "stock"), ("int8", "portable"))
_STAGES = [Stage(gpu="any", layers=4, kv_cache=cache, kernels=kernels) for cache, kernels in _KINDS]
MIXED = Layout(tp=1, stages=_STAGES, context=8192, mtp=2, pipespec=True).model_dump_json()


def prompt(length, seed=0):
    return random.Random(f"{length} {seed}").choices(range(64, 90), k=length)


def state_with_index_keys(folder, index_format):
    """Return the environment of a host whose tuning has chosen this format of index keys, and nothing else."""
    env = {"RIGSERVE_STATE_DIR": str(folder)}
    with mock.patch.dict(os.environ, env):
        tuning_file.update(torch.cuda.get_device_name(), {"choices": {tuning.index_key(32): index_format}})
    return env


@pytest.fixture(scope="module")
def servers(request, tmp_path_factory):
    """Those that the selected tests use."""
    wanted = {name for test in request.session.items for mark in test.iter_markers("uses") for name in mark.args}
    folder = tmp_path_factory.mktemp("gpu")
    assert rigserve("checkpoint", "sample", folder / "glm", "--real-attention").returncode == 0
    rig = yaml.safe_load(rigserve("probe").stdout)
    rig["hosts"][0]["memory_utilization"] = 0.12
    (folder / "rig.yaml").write_text(yaml.safe_dump(rig))
    models = dict.fromkeys(ENGINES, folder / "glm") | dict.fromkeys(
        PIPELINES | AS_AMPERE, easier_to_draft(folder / "glm", folder / "easy")
    )
    common = ["--rig", folder / "rig.yaml", "--tp", 1, "--context", 8192, "--mtp", 2, "--verbose"]
    hopper = torch.cuda.get_device_capability()[0] == 9
    with ExitStack() as stack:
        # They load together, so none may size its pool by watching the card's free memory.
        pool = f"--kv-cache-memory-bytes={1 << 30}"
        mixed = (
            {"mixed": stack.enter_context(Server(folder / "glm", MIXED, program=(sys.executable, "-c", SERVE_LAYOUT)))}
            if hopper and "mixed" in wanted
            else {}
        )

        def start(name, flags):
            env = as_ampere_env(folder) if name in AS_AMPERE else {}
            if name.endswith("index keys"):
                env = state_with_index_keys(folder / name, name.split()[0])
            return Server(models[name], *common, *flags.split(), "--", pool, *FURTHER.get(name, ()), **env)

        yield mixed | {
            name: stack.enter_context(start(name, flags))
            for name, flags in (ENGINES | PIPELINES | AS_AMPERE).items()
            if name in wanted and (hopper or "stock" not in name)
        }


@pytest.mark.parametrize("length", [40, 2030, 3000])
@uses("int8", "bf16")
def test_decoding_under_graphs_agrees_with_prefill_on_a_bf16_cache(servers, length):
    api = servers["int8"].api
    answer, _ = api.greedy(prompt(length), 64)
    gaps = servers["bf16"].api.shortfalls(prompt(length), answer)
    print(f"\n{length}-token prompt: {gaps.count(0)} of 64 first choices, worst gap {max(gaps):.3f}")
    # The caches differ, and now and then that changes a token's experts, so single gaps may exceed a tie.
    assert gaps.count(0) >= 58
    assert statistics.fmean(gaps) < 0.02
    assert api.metric("vllm:spec_decode_num_accepted_tokens_total") > 0


@needs_stock
@uses("mixed", "stock fp8", "bf16")
def test_a_stock_stage_before_a_portable_one_strays_no_further_than_stock_does(servers):
    prompts = [prompt(length, seed) for length in (40, 2030, 3000) for seed in range(4)]

    def mean_gap(name):
        answers = [(given, servers[name].api.greedy(given, 64)[0]) for given in prompts]
        return statistics.fmean(gap for pair in answers for gap in servers["bf16"].api.shortfalls(*pair))

    mixed, stock = mean_gap("mixed"), mean_gap("stock fp8")
    print(f"\nmean gap: mixed {mixed:.4f}, stock fp8 {stock:.4f}")
    assert mixed <= 1.5 * stock  # Each mean rests on a few dozen gaps.


@uses("int8")
def test_chat_streams(servers):
    api = servers["int8"].api
    messages = [{"role": "user", "content": "Hello"}]
    chunks = api.client.chat.completions.create(model=api.model, messages=messages, max_tokens=32, stream=True, seed=1)
    assert len([chunk for chunk in chunks if chunk.choices[0].delta.content]) > 1


@needs_stock
@uses("e4m3 index keys", "int8 index keys", "stock bf16", "stock fp8")
@pytest.mark.parametrize("engine", ["e4m3 index keys", "int8 index keys"])
def test_int8_is_as_close_to_a_bf16_cache_as_stock_fp8_is(servers, engine):
    prompts = [prompt(4096, seed) for seed in range(4)]
    names = (engine, "stock fp8", "stock bf16")
    ours, stock, exact = (torch.tensor([servers[n].api.teacher_forced(each)[0] for each in prompts]) for n in names)
    drifts = {
        part: [(run - exact)[:, places].abs().mean().item() for run in (ours, stock)]
        for part, places in (("below the top-k", slice(TOP_K)), ("above it", slice(TOP_K, None)))
    }
    print(f"\nmean drift of int8 with {engine} and of stock fp8:", drifts)
    assert all(0 < int8 <= fp8 for int8, fp8 in drifts.values())


@uses("int8", "two stages")
def test_two_stages_on_one_card_give_the_tokens_of_one(servers):
    api, prompts = servers["two stages"].api, [prompt(length) for length in (5, 40, 700, 2030, 2500, 3000)]
    together = api.client.completions.create(
        model=api.model,
        prompt=prompts,
        max_tokens=64,
        temperature=0,
        extra_body={"ignore_eos": True, "return_token_ids": True},
    )
    answers = [choice.token_ids for choice in together.choices] + [api.greedy(prompts[1], 64)[0]]
    for given, answer in zip([*prompts, prompts[1]], answers, strict=True):
        gaps = servers["int8"].api.shortfalls(given, answer)
        same = answer == servers["int8"].api.greedy(given, 64)[0]
        print(f"\n{len(given)}-token prompt: identical {same}, worst gap {max(gaps):.3f}")
        assert max(gaps) <= TIE
    assert api.metric("vllm:spec_decode_num_accepted_tokens_total") > 0


@uses(*PIPELINES)
def test_pipespec_under_graphs_gives_the_tokens_of_plain_drafting(servers):
    api, plain = servers["pipespec"].api, servers["plain"].api
    for length in (5, 40, 2030, 3000):
        answer, _ = api.greedy(prompt(length), 96)
        gaps = plain.shortfalls(prompt(length), answer)
        same = answer == plain.greedy(prompt(length), 96)[0]
        print(f"\n{length}-token prompt: identical {same}, {gaps.count(0)} of 96 first choices, worst {max(gaps):.3f}")
        assert max(gaps) <= TIE
    ask = {"model": api.model, "prompt": prompt(40), "max_tokens": 96, "temperature": 1, "top_p": 0.95, "seed": 1}
    assert api.client.completions.create(**ask).usage.completion_tokens == 96

    def outcomes():
        page = api.http.get("/metrics").text
        return re.findall(r"^rigserve_(?:pipespec_chunks|stage_busy_seconds)_total.* (?!0\.0$)\S+$", page, re.MULTILINE)

    wait_for(lambda: len(outcomes()) == 4, 20, "both outcomes and both stages to be counted")
    print(*outcomes(), sep="\n")


@uses(*PIPELINES)
def test_an_evicted_prefix_comes_back_from_host_memory(servers):
    api, given = servers["pipespec"].api, prompt(4000)
    api.greedy(given, 1)
    from_the_card, _ = api.greedy(given, 64)
    for seed in range(1, 5):
        api.greedy(prompt(4000, seed), 1)
    before = api.metric("vllm:external_prefix_cache_hits_total")
    answer, _ = api.greedy(given, 64)
    restored = api.metric("vllm:external_prefix_cache_hits_total") - before
    print(f"\n{restored:.0f} tokens came back; identical {answer == from_the_card}")
    assert restored > 3800
    assert max(servers["plain"].api.shortfalls(given, answer)) <= TIE


@uses("pipespec")
def test_schema_requests_validate_at_eight_streams_with_drafts_and_thinking(servers):
    api = servers["pipespec"].api
    schema = {"type": "object", "properties": {"ok": {"type": "boolean"}}, "required": ["ok"]}
    form = {"type": "json_schema", "json_schema": {"name": "ok", "schema": schema | {"additionalProperties": False}}}
    # The sample model never writes its end token, so capitals stand in for it. Its bytes start at "!".
    capitals = [ord(letter) - ord("!") for letter in string.ascii_uppercase]
    extras = {"chat_template_kwargs": {"enable_thinking": True}, "stop_token_ids": capitals}
    ask = {"model": api.model, "max_tokens": 400, "response_format": form, "extra_body": extras}

    def answer(seed):
        reply = api.client.chat.completions.create(**ask, messages=[{"role": "user", "content": str(seed)}], seed=seed)
        return json.JSONDecoder().raw_decode(reply.choices[0].message.content.lstrip())[0]

    with ThreadPoolExecutor(8) as pool:
        assert all(each in ({"ok": True}, {"ok": False}) for each in pool.map(answer, range(64)))


@pytest.mark.skipif(needs_stock.args[0], reason="only a Hopper card can pass for an sm_80 one")
@uses(*AS_AMPERE)
def test_context_drafts_under_graphs_give_the_tokens_of_plain_drafting_and_compile_nothing(servers):
    deep, plain = servers["context drafts"], servers["plain as Ampere"].api
    for lengths in ((40,), (2030,), (3000,), (50, 2100)):
        with ThreadPoolExecutor() as pool:
            answers = list(pool.map(lambda length: deep.api.greedy(prompt(length), 300)[0], lengths))
        for length, answer in zip(lengths, answers, strict=True):
            gaps = plain.shortfalls(prompt(length), answer)
            print(f"\n{length}-token prompt: {gaps.count(0)} of 300 first choices, worst gap {max(gaps):.3f}")
            assert max(gaps) <= TIE
    sampled = {"model": deep.api.model, "prompt": prompt(40) * 3, "max_tokens": 200, "temperature": 0.3, "top_p": 0.95}
    assert deep.api.client.completions.create(**sampled).usage.completion_tokens > 0

    def accepted():
        page = deep.api.http.get("/metrics").text
        return sum(map(float, re.findall(r'^rigserve_context_draft_tokens_total\{.*"accepted".*\} (\S+)$', page, re.M)))

    wait_for(lambda: accepted() > 100, 20, "context drafts to be accepted")
    assert deep.output.count("Kernel JIT monitor activated") >= 1
    # This sample's experts are BF16, whose kernel is vLLM's and compiles late. The first start's test has NVFP4 ones.
    assert re.findall(r"during inference: (?!fused_moe_kernel)(.*)", deep.output) == []
