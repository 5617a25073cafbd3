"""`rigserve serve` runs a GLM-5.3-Flash sample with INT4 experts: on the CPU engine, and on a card as an sm_80 one.

Run the card's tests with `-s` to see the figures.
"""

import json
import random
import re
import statistics
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import yaml

from tests.checkpoint.by_hand import checkpoint, unpacked
from tests.oracle import Oracle
from tests.servers import Server, as_ampere_env, rigserve

pytestmark = pytest.mark.engine

HOPPER = torch.cuda.is_available() and torch.cuda.get_device_capability() == (9, 0)
needs_hopper = pytest.mark.skipif(not HOPPER, reason="only a Hopper card can pass for an sm_80 one")
PLAN = ("--tp", 1, "--mtp", 3)
TWO_STAGES = ("--layers", "2,2", "--context-drafts", "--verbose")
TOLERANCE = 0.1
"""This bounds the mean error in log-probability, as it does for GLM-5's sample."""


def write_sample(folder, *options):
    done = checkpoint("sample", folder, "--family", "glm-5.3-flash", "--format", "int4", "--layers", 4, *options)
    assert done.status == 0, done.err
    return folder


def prompt(length):
    return random.Random(length).choices(range(64, 90), k=length)


def pool_tokens(api):
    ((replica,),) = (model["replicas"] for model in api.http.get("/status.json").raise_for_status().json()["models"])
    return replica["pool_tokens"]


@pytest.mark.long
def test_on_the_cpu_engine(tmp_path):
    sample = write_sample(tmp_path / "flash")
    with Server(sample, *PLAN, *TWO_STAGES, "--context", 1024, CUDA_VISIBLE_DEVICES="") as server:
        api, oracle = server.api, Oracle(unpacked(sample, tmp_path / "plain"))
        assert api.greedy(prompt(150), 24)[0] == oracle.greedy(prompt(150), 24)
        assert (torch.tensor(api.teacher_forced(prompt(90))[0]) - oracle.teacher_forced(prompt(90))).abs().max() < 1e-3
        messages = [{"role": "user", "content": "Hi"}]
        reply = api.client.chat.completions.create(model=api.model, messages=messages, max_tokens=4)
        assert (reply.usage.completion_tokens, pool_tokens(api) >= 1024) == (4, True)

        before = api.teacher_forced(prompt(90))
        server.kill_rank()
        assert (api.teacher_forced(prompt(90)), server.ranks_that_took_weights()) == (before, [0, 1])


@pytest.fixture(scope="module")
def real_widths(tmp_path_factory):
    return write_sample(tmp_path_factory.mktemp("flash") / "sample", "--real-attention")


def write_rig(folder, memory_utilization):
    (host,) = yaml.safe_load(rigserve("probe").stdout)["hosts"]
    (folder / "rig.yaml").write_text(yaml.safe_dump({"hosts": [host | {"memory_utilization": memory_utilization}]}))
    return folder / "rig.yaml"


@pytest.mark.gpu
@needs_hopper
def test_two_stages_on_a_card_agree_with_transformers_and_compile_nothing_after_ready(real_widths, tmp_path):
    flags = ("--rig", write_rig(tmp_path, 0.3), "--share-gpu", "--context", 16384, "--", "--jit-monitor-verbose")
    env = as_ampere_env(tmp_path) | {"RIGSERVE_STATE_DIR": str(tmp_path / "state")}
    with Server(real_widths, *PLAN, *TWO_STAGES, *flags, **env) as server:
        oracle = Oracle(unpacked(real_widths, tmp_path / "plain"))
        expected, api = oracle.teacher_forced(prompt(512)), server.api
        drift = float((torch.tensor(api.teacher_forced(prompt(512))[0]) - expected).abs().mean())
        # Lone requests take double steps and chunks. The longest passes the top-k, and then the end of a block.
        prompts = [prompt(length) for length in (1, 40, 2100, 4590, 300, 77, 5000, 9)]
        answers = [api.greedy(each, 96)[0] for each in prompts[:4]]
        with ThreadPoolExecutor(4) as pool:
            answers += pool.map(lambda given: api.greedy(given, 96)[0], prompts[4:])
        gaps = [gap for pair in zip(prompts, answers, strict=True) for gap in api.shortfalls(*pair)]
        print(f"\nmean error {drift:.4f}; {gaps.count(0)} of {len(gaps)} decoded tokens are prefill's first choice")
        assert drift < TOLERANCE
        assert statistics.fmean(gaps) < 0.02
        assert api.metric("rigserve_pipespec_chunks_total") > 0
        assert "Capturing" in server.output
        assert re.findall(r"during inference: (.*)", server.output) == []

        before = api.teacher_forced(prompt(512))
        server.kill_rank()
        assert (api.teacher_forced(prompt(512)), server.ranks_that_took_weights()) == (before, [0, 1])


@pytest.mark.gpu
@needs_hopper
def test_the_pool_on_a_card_is_within_one_percent_of_the_planners(real_widths, tmp_path):
    """The engine measures the card's free memory, so nothing else may use the card."""
    rig, options = write_rig(tmp_path, 0.4), (*PLAN, "--context", 32768)
    planned = json.loads(rigserve("plan", rig, "--model", real_widths, *options, "--json").stdout)["kv_pool_tokens"]
    with Server(real_widths, "--rig", rig, *options, "--no-tune", **as_ampere_env(tmp_path)) as server:
        print(f"\nthe pool holds {pool_tokens(server.api):,} tokens, and the planner says {planned:,}")
        assert pool_tokens(server.api) == pytest.approx(planned, rel=0.01)
