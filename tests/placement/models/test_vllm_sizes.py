"""The planner's sizes are those that vLLM itself computes, when it is started with the plan's flags."""

import json
import subprocess
import sys
from functools import cache
from itertools import pairwise

import pytest

from rigserve.placement import planner
from rigserve.placement.cost.deployed import pipeline_of
from rigserve.placement.cost.memory import MemoryModel
from rigserve.placement.hardware.rig import Host, Rig
from rigserve.placement.launch.settings import HostSettings, Launch
from rigserve.placement.models.config import shape_from_config
from rigserve.placement.models.drafter import as_served, read_drafter
from rigserve.placement.models.families import all_families
from rigserve.placement.options import PlanOptions
from tests.fake_driver import fake_driver_env
from tests.fake_nvml import FakeGpu
from tests.placement.examples import dflash_config
from tests.placement.models.small_configs import SMALL
from tests.servers import users_env

CACHE_BYTES, CONTEXT = 7 * 2**30, 50_048
CARDS = {80: "cmp-170hx", 90: "h200", 120: "rtx-pro-6000"}
MODELS = [
    # The card, the model, the first stage's layers at PP2, and the draft tokens.
    (80, "mixtral", 3, 0),
    (80, "qwen3-next", 6, 2),
    (80, "qwen3.5", 9, 3),
    (80, "qwen3.5-moe", 4, 1),
    (80, "qwen3.8-flash-next", 5, 5),
    (80, "deepseek-v4.1", 4, 5),
    (80, "glm-5.3-flash", 5, 3),
    (80, "glm-5.3-flash and a drafter", 5, 3),
    (90, "glm-5.3-flash", 6, 3),
    (90, "deepseek-v4-dspark", 4, 5),
    (90, "deepseek-v4.1", 2, 3),
    (120, "glm-5", 6, 2),
    (120, "glm-5.3-flash", 9, 5),
    (120, "qwen3.8-flash-next", 7, 2),
    (120, "deepseek-v4", 5, 2),
    (120, "deepseek-v4.1", 6, 7),
]
CASES = list(
    dict.fromkeys(
        (sm, model, tp, first, drafts)
        for sm, model, cut, most in MODELS
        for tp, first, drafts in ((1, None, 0), (2, None, most), (2, cut, 0), (1, cut, most))
        if drafts or model in SMALL
    )
)


def config_of(model):
    return SMALL[model.removesuffix(" and a drafter")]


def write_drafter(folder, shape):
    config = dflash_config(shape.hidden, shape.family.vocab_size, [1, 6, 8], sliding_window=2048)
    (folder / "config.json").write_text(json.dumps(config))
    return read_drafter(folder)


def planned(folder, sm, model, tp, first, drafts):
    rig, shape = Rig(hosts=[Host(name="a", gpu=CARDS[sm], count=4)]), shape_from_config(config_of(model))
    layers = (first, shape.layers - first) if first else (shape.layers,)
    stock = {"kernels": "stock", "kv_cache": "fp8", "draft_weights": "bf16"} if shape.sparse else {}
    ours = {
        "kernels": "portable",
        "draft_weights": "bf16",
        "drafter": None if model in SMALL else write_drafter(folder, shape),
    }
    kernels = ours if (sm, shape.family.NAME) == (80, "glm-5.3-flash") else stock
    options = PlanOptions(tp=tp, layers=layers, mtp=drafts, context=CONTEXT, kv_bytes=CACHE_BYTES, **kernels)
    proposal = planner.plan_or_estimate(rig, shape, options, runners_up=False)
    return rig, as_served(shape, options.kernels, options.drafter), proposal


@pytest.fixture(scope="module")
def vllms_sizes(tmp_path_factory):
    @cache
    def on_card(sm):
        folder, cases, launches = tmp_path_factory.mktemp("sizes"), [case for case in CASES if case[0] == sm], []
        for case in cases:
            (model := folder / case[1]).mkdir(exist_ok=True)
            (model / "config.json").write_text(json.dumps(config_of(case[1])))
            rig, _, proposal = planned(folder, *case)
            launch = Launch(
                plan=proposal.plan, host_settings={"a": HostSettings.of(rig.hosts[0], str(model))}, on_cpu=False
            )
            launches.append((str(model), launch.model_dump(mode="json")))
        (folder / "cases.json").write_text(json.dumps(launches))
        env = users_env(**fake_driver_env(folder, [FakeGpu(bus, capability=divmod(sm, 10)) for bus in range(4)]))
        command = [sys.executable, "-m", "tests.placement.models.vllm_sizes", str(sm), folder / "cases.json"]
        done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=800)
        assert done.returncode == 0, done.stderr[-4000:]
        return dict(zip(cases, json.loads(done.stdout.splitlines()[-1]), strict=True))

    return lambda case: on_card(case[0])[case]


def test_every_family_is_among_the_cases():
    assert {type(shape_from_config(config_of(model)).family) for _, model, *_ in CASES} == set(all_families())


@pytest.mark.engine
@pytest.mark.long
@pytest.mark.parametrize("case", CASES, ids=lambda case: "sm{}-{}-tp{}-cut{}-drafts{}".format(*case))
def test_blocks_pool_weights_and_hop(vllms_sizes, case, tmp_path):
    (rig, shape, proposal), theirs = planned(tmp_path, *case), vllms_sizes(case)
    pipeline = pipeline_of(proposal.plan, rig, shape)
    pool = MemoryModel(shape, pipeline.stage_configs[0], pipeline.engine, stages=len(pipeline.groups)).pool
    assert [pool.block_bytes(*layers) for layers in pairwise(pipeline.cuts)] == theirs["block_bytes"]
    assert pool.request_blocks(CONTEXT) == theirs["request_blocks"]
    # For a model with only paged caches, the planner leaves out the block that vLLM keeps back and still counts.
    kept_back = shape.family.PAGED_ONLY * pool.block_tokens
    assert proposal.kv_pool_tokens + kept_back == pytest.approx(theirs["pool_tokens"], abs=1)  # vLLM floors a float.
    assert [stage.weights for stage in proposal.memory] == pytest.approx(theirs["weights"], rel=0.02)
    has_hop = len(pipeline.groups) > 1 and not proposal.cannot_run  # vLLM builds Flash's stages, but cannot join them.
    if not shape.family.separate_drafter:  # The runner adds the drafter's inputs to the hop later.
        assert theirs["hop_bytes"] == (pytest.approx(shape.family.hop_bytes, rel=0.01) if has_hop else None)
