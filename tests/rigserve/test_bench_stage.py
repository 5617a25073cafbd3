"""Test `bench stage` and `bench pool`. Only the last test needs a card."""

import json
from typing import get_args

import pytest
import torch

from rigserve.bench.stage import pool
from rigserve.bench.stage.config import bytes_read, planned_memory
from rigserve.bench.stage.engine import Engine, flags_for, one_card_launch, profile_kernels
from rigserve.bench.stage.speed import extra_tables, workload
from rigserve.placement.models.config import shape_from_config
from rigserve.placement.models.presets import PRESETS
from tests.servers import rigserve

needs_a_card = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA card")


@pytest.mark.filterwarnings("ignore:CUDA is not available")
@pytest.mark.parametrize("refuses", [False, True])
def test_a_card_without_cupti_gets_a_sentence_in_place_of_a_profile(monkeypatch, refuses):
    def refuse(self):
        raise RuntimeError("CUPTI_ERROR_CMP_DEVICE_NOT_SUPPORTED")

    if refuses:
        monkeypatch.setattr(torch.profiler.profile, "start", refuse)
    (said,) = extra_tables({"profiles": {"ours": {"Decode": profile_kernels(lambda: None, 1)}}})
    assert "CUPTI does not work" in said


def test_stock_vllm_gets_the_same_work_on_marlin_and_with_its_own_defaults():
    config, layout = pool.stand_in(last=True)
    serving = one_card_launch("model", layout, 1).vllm_args(config)
    ours, stock, defaults = ({flag.partition("=")[0] for flag in flags_for(each, serving)} for each in get_args(Engine))
    assert ours - stock == {"--worker-cls", "--scheduler-cls"}
    assert {"--moe-backend", "--linear-backend", "--kv-cache-dtype", "--max-num-batched-tokens"} <= stock - defaults
    assert {"--max-model-len", "--speculative-config"} <= defaults


def test_the_stage_of_flash_has_the_real_layers_and_only_our_side_gets_our_blocks():
    config, ours, stock = workload("glm-5.3-flash", "int8")
    real, stage = (shape_from_config(each) for each in (PRESETS["glm-5.3-flash"], config))
    assert (stage.blocks, stage.mtp) == (real.blocks[4:12], real.mtp)
    assert planned_memory(config, ours).need < 50 * 2**30
    flags = [set(one_card_launch("model", layout, 1).vllm_args(config)) for layout in (ours, stock)]
    linear_attention = (f"--kda-{step}-backend=triton" for step in ("prefill", "decode"))
    assert flags[0] ^ flags[1] == {"--block-size=256", "--block-size=64", *linear_attention}
    assert "--language-model-only" in flags_for("defaults", list(flags[1]))
    assert 7e9 < bytes_read(config, ours, 1, 4, 3) < 12e9


def test_the_tables_give_each_ratio_and_a_dash_for_a_side_that_did_not_run():
    row = {"work": "Decode", "step_us": 9, "launches": 3, "kernels_us": 8, "floor_us": 5, "stock_kernels_us": 10}
    extras = {"card_times": [row | {"defaults_kernels_us": None}], "defaults_problem": "no kernel"}
    ours, peers, problem = extra_tables(extras)
    assert [str(next(column.cells)) for column in ours.columns] == ["Decode", "9", "3", "8", "5", "1.60"]
    assert [str(next(column.cells)) for column in peers.columns] == ["Decode", "8", "10", "-", "1.25", "-"]
    assert problem.endswith("its own defaults: no kernel")


@pytest.mark.parametrize("last", [False, True])
def test_the_rehearsed_stage_weighs_what_the_shipped_plans_does(last):
    real, stand_in = pool.planned_stage(last), planned_memory(*pool.stand_in(last))
    assert stand_in.token_bytes == real.token_bytes
    assert 0 <= stand_in.weights - real.weights < 32 << 20


def test_the_rehearsed_stage_is_the_tightest_of_the_shipped_plan():
    options = "--model glm-5.3 --tp 2 --mtp 2 --layers 22,20,20,16 --kv-cache int8 --context 524288 --json"
    plan = json.loads(rigserve("plan", "ray_configs/rigs/cmp8.yaml", *options.split()).stdout)
    assert plan["kv_pool_tokens"] == pool.planned_stage(last=False).tokens


@needs_a_card
@pytest.mark.gpu
@pytest.mark.engine
def test_the_real_size_pool_is_within_one_percent_of_the_planners_and_a_full_prompt_goes_through():
    ampere = ["--as-ampere"] * (torch.cuda.get_device_capability() == (9, 0))
    done = rigserve("bench", "pool", *ampere, "--json", timeout=900)
    assert done.returncode == 0, done.stderr[-4000:]
    print(found := json.loads(done.stdout))
    assert found["pool_tokens"] == pytest.approx(found["planned_tokens"], rel=0.01)
    assert found["prompt_tokens"] == pool.CONTEXT - 64
