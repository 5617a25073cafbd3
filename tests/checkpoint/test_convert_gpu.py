"""Score a converted sample on a real GPU, in stock vLLM and in our engine. Run with `-s` to see the figures.

Run as a program, this file is stock vLLM: it scores the prompts with one checkpoint, and writes the scores to a file.
"""

import json
import os
import random
import re
import statistics
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import psutil
import pytest
import torch
import yaml

from rigserve.patches.kernels import tuning
from rigserve.placement.launch.settings import DEFAULT_ENV
from rigserve.placement.tuning import tuning_file
from tests.checkpoint.by_hand import checkpoint, unpacked
from tests.servers import START_S, Server, rigserve, running, users_env

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.engine,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA card"),
]

PROMPTS = [random.Random(seed).choices(range(64, 90), k=512) for seed in range(2)]
TOLERANCE = 0.1
"""This bounds the mean error in log-probability. BF16 arithmetic and INT8 weights each account for part of it."""
POOL_BYTES, MEMORY_SHARE, CONTEXT = 1 << 29, 0.08, 4096
OURS = {
    "ours": "--kernels portable --kv-cache bf16",
    "ours in two stages": "--kernels portable --kv-cache bf16 --share-gpu --layers 2,2",
}
LOOPBACK = {"VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}


class Stock:
    def __init__(self, model, folder):
        folder.mkdir()
        self._scores, self._log = folder / "scores.json", folder / "log"
        env = users_env(VLLM_PLUGINS="", VLLM_ENABLE_V1_MULTIPROCESSING="0", VLLM_NO_USAGE_STATS="1", **DEFAULT_ENV)
        command = [sys.executable, "-m", "tests.checkpoint.test_convert_gpu", model, self._scores]
        with self._log.open("w") as log:
            self._process = psutil.Popen(command, stdout=log, stderr=subprocess.STDOUT, env=env | LOOPBACK)

    def scores(self):
        self._process.wait(START_S)
        assert self._scores.exists(), self._log.read_text()[-6000:]
        return json.loads(self._scores.read_text())

    def __enter__(self):
        return self

    def __exit__(self, *error):
        if running([self._process]):
            self._process.kill()
        print(*dict.fromkeys(re.findall(r".*(?:Marlin|MARLIN|Machete).*", self._log.read_text())), sep="\n")


def all_ours(folder):
    """Write a tuning file in which our kernels beat Marlin on the sample, and return the environment that uses it."""
    state, counts = {"RIGSERVE_STATE_DIR": str(folder)}, tuning.TUNED_TOKENS
    shapes = ((2048, 16384), (16384, 1024))
    found = {
        "projections": {tuning.product_key(count, *shape): (16, 8) for count in counts for shape in shapes},
        "experts": {tuning.product_key(count, 1024, 256): ((4, 4), (1, 8)) for count in counts},
    }
    with mock.patch.dict(os.environ, state):
        tuning_file.update(torch.cuda.get_device_name(), found)
    return state


@pytest.fixture(scope="module")
def engines(request, tmp_path_factory):
    """Start the engines that the selected tests use."""
    wanted = {name for test in request.session.items for mark in test.iter_markers("uses") for name in mark.args}
    folder = tmp_path_factory.mktemp("gpu")
    source, hybrid, rig_file = folder / "source", folder / "hybrid", folder / "rig.yaml"
    for args in (
        ("sample", source, "--format", "nvfp4", "--real-attention", "--layers", 4),
        ("convert", source, hybrid, "--threads", 4),
    ):
        done = checkpoint(*args)
        assert done.status == 0, done.err
    rig = yaml.safe_load(rigserve("probe").stdout)
    rig["hosts"][0] |= {"memory_utilization": MEMORY_SHARE, "read_mb_s": 400}
    rig_file.write_text(yaml.safe_dump(rig))
    common = [hybrid, "--rig", rig_file, "--tp", 1, "--context", CONTEXT, "--mtp", 2, "--no-tune", "--verbose"]
    with ExitStack() as stack:
        # They load together, so none may size its pool by watching the card's free memory.
        pool = f"--kv-cache-memory-bytes={POOL_BYTES}"
        ours = {
            name: stack.enter_context(Server(*common, *flags.split(), "--", pool))
            for name, flags in OURS.items()
            if name in wanted
        }
        if "tuned" in wanted:
            state = all_ours(folder / "state")
            ours["tuned"] = stack.enter_context(Server(*common, *OURS["ours"].split(), "--", pool, **state))
        stock = {
            name: stack.enter_context(Stock(model, folder / name))
            for name, model in (("stock", hybrid), ("stock on the source", source))
            if name in wanted and torch.cuda.get_device_capability()[0] == 9
        }
        yield SimpleNamespace(source=source, hybrid=hybrid, ours=ours, stock=stock)


def each(*names):
    return pytest.mark.parametrize("name", [pytest.param(name, marks=pytest.mark.uses(name)) for name in names])


def scores_of(engines, name):
    if name in OURS:
        return [score for prompt in PROMPTS for score in engines.ours[name].api.teacher_forced(prompt)[0]]
    return engines.stock[name].scores() if engines.stock else pytest.skip("vLLM's own kernels need Hopper")


def drift(label, found, expected):
    errors = [abs(a - b) for a, b in zip(found, expected, strict=True)]
    mean = statistics.fmean(errors)
    print(f"\n{label}: mean error {mean:.4f}, median {statistics.median(errors):.4f}, largest {max(errors):.3f}")
    return mean


@pytest.fixture(scope="module")
def exact(engines, tmp_path_factory):
    """Return the source's log-probabilities, computed by transformers in fp32 on the CPU while the engines load."""
    from tests.oracle import Oracle

    torch.set_num_threads(4)  # The conversion left it at one.
    oracle = Oracle(unpacked(engines.source, tmp_path_factory.mktemp("plain") / "model"))
    return [score for prompt in PROMPTS for score in oracle.teacher_forced(prompt).tolist()]


@each("stock on the source", "stock", *OURS)
def test_logits_agree_with_the_sources_in_fp32(engines, exact, name):
    assert drift(f"{name}, from the source in fp32", scores_of(engines, name), exact) < TOLERANCE


@each("stock", *OURS)
@pytest.mark.uses("stock on the source")
def test_logits_agree_with_the_sources_in_stock_vllm(engines, name):
    source = scores_of(engines, "stock on the source")
    assert 0 < drift(f"{name}, from the source in stock vLLM", scores_of(engines, name), source) < TOLERANCE


@each(*OURS)
def test_the_drafter_gets_its_layer_and_the_embedding(engines, name):
    server = engines.ours[name]
    server.api.greedy(PROMPTS[0][:40], 128)
    accepted, drafted = (
        server.api.metric(f"vllm:spec_decode_num_{kind}_tokens_total") for kind in ("accepted", "draft")
    )
    reads = re.findall(r"(?:stage \d|the drafter) read .* shards", server.output)
    print(f"\n{name}: {accepted:.0f} of {drafted:.0f} drafts accepted;", "; ".join(reads))
    assert accepted / drafted > 0.1
    assert any("drafter" in line for line in reads)


@pytest.mark.uses("tuned")
def test_a_tuned_card_decodes_what_marlin_would(engines):
    """The reference is the same engine's prefill, which is too long for our kernels, and has vLLM's router."""
    server, prompts = engines.ours["tuned"], [PROMPTS[0][: 40 + 50 * each] for each in range(6)]
    with ThreadPoolExecutor(5) as pool:  # Five streams are padded to a graph's size.
        answers = list(pool.map(lambda given: server.api.greedy(given, 64)[0], prompts))
    gaps = [gap for pair in zip(prompts, answers, strict=True) for gap in server.api.shortfalls(*pair)]
    print(f"\ntuned: {gaps.count(0)} of {len(gaps)} first choices, mean gap {statistics.fmean(gaps):.4f}")
    assert statistics.fmean(gaps) < 0.02
    assert re.search(r"\d+ INT8 projections use our kernel", server.output)
    assert "3 layers of 4-bit experts use our kernel" in server.output
    assert "Decode steps use our router" in server.output


def score_in_stock_vllm(model, scores):
    from vllm import LLM, SamplingParams

    engine = LLM(
        model,
        enforce_eager=True,
        block_size=64,
        max_model_len=CONTEXT,
        max_num_seqs=8,
        max_num_batched_tokens=2048,
        kv_cache_memory_bytes=POOL_BYTES,
        gpu_memory_utilization=MEMORY_SHARE,
        enable_extensible_kv_cache=False,
        enable_flashinfer_autotune=False,
        moe_backend="marlin",
        speculative_config={"method": "mtp", "num_speculative_tokens": 2, "moe_backend": "triton"},
    )
    found = []
    for prompt in PROMPTS:
        options = SamplingParams(max_tokens=4, temperature=0, prompt_logprobs=1)
        places = engine.generate({"prompt_token_ids": prompt}, options, use_tqdm=False)[0].prompt_logprobs
        found += [place[token].logprob for token, place in zip(prompt[1:], places[1:], strict=True)]
    Path(scores).write_text(json.dumps(found))


if __name__ == "__main__":
    score_in_stock_vllm(*sys.argv[1:])
