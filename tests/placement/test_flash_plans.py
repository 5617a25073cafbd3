"""Plans for GLM-5.3-Flash on our kernels: snapshots, the host cache, planning again, and a separate drafter."""

import json

import pytest

from rigserve.common.errors import UserError
from rigserve.placement import planner
from rigserve.placement.cost.deployed import Deployed
from rigserve.placement.hardware.rig import Host, Rig, load_rig
from rigserve.placement.launch.settings import HostSettings, Launch
from rigserve.placement.models.config import shape_from_config
from rigserve.placement.models.drafter import read_drafter
from rigserve.placement.models.presets import PRESETS
from rigserve.placement.models.shards import shard_faults
from rigserve.placement.options import PlanOptions
from rigserve.placement.plan import Layout
from rigserve.placement.replanner import plan_again
from tests.placement.examples import GLM, RIGS, dflash_config

CONFIG = PRESETS["glm-5.3-flash"]
FLASH, FOUR, MIB = shape_from_config(CONFIG), load_rig(RIGS / "cmp4.yaml"), 2**20
KERNELS = (None, "auto", "portable")
PIPELINE = {"tp": 1, "layers": (13, 12, 12, 8), "mtp": 3, "context": 262144}


def planned(shape=FLASH, **options):
    return planner.plan(FOUR, shape, PlanOptions(**PIPELINE | options), runners_up=False)


def drafter_in(folder, **changes):
    (folder / "config.json").write_text(json.dumps(dflash_config(4096, 154880, [5, 24, 42], **changes)))
    return read_drafter(folder)


def test_four_stages_get_every_kind_of_draft_and_all_but_the_last_hold_three_snapshots():
    deep, plain = planned(), planned(pipespec=False)
    layout = deep.plan.layout
    assert (layout.pipespec, layout.context_drafts, layout.draft_weights) == (True, True, "int8")
    more = [with_it.buffers - without.buffers for with_it, without in zip(deep.memory, plain.memory, strict=True)]
    # A linear layer saves four states of 4 MiB and a window, and a sparse layer saves its ring.
    assert more == [3 * (linear * (16 * MIB + 6 * 49152) + 3 * 4096) for linear in (10, 9, 9)] + [0]


@pytest.mark.parametrize("gpu", ["cmp-170hx", "h200", "rtx-pro-6000"])
def test_the_default_is_our_kernels_which_need_no_nvcc(gpu):
    rig = Rig(hosts=(Host(name="a", gpu=gpu, count=4),))
    default, *others = (planner.plan(rig, FLASH, PlanOptions(kernels=each), False).plan for each in KERNELS)
    assert (others, default.layout.stages[0].kernels) == ([default] * 2, "portable")


def test_the_host_cache_is_sized_by_whole_blocks():
    (why,) = (why for what, why in planned(host_cache=2**20).reasons if what.startswith("Host cache"))
    assert (
        "pins 13.3 GiB" in why
    )  # A block of 4,608 tokens holds 4 states on the first stage, and 3 layers on the others.


def test_planning_again_keeps_our_kernels():
    old = planned().plan.layout.model_copy(update={"context": 65536})
    new = plan_again(old, FOUR, FLASH, PlanOptions(), chosen=())
    assert {stage.kernels for stage in new.layout.stages} == {"portable"}


def test_a_separate_drafter_replaces_mtp_and_travels_in_the_layout(tmp_path):
    drafter = drafter_in(tmp_path)
    proposal = planned(drafter=drafter, mtp=None)
    layout = Layout.model_validate_json(proposal.plan.layout.model_dump_json())
    assert (layout.drafter, layout.mtp, layout.pipespec, layout.draft_weights) == (drafter, 3, False, "bf16")
    assert proposal.memory[-1].weights < planned().memory[-1].weights - 6 * 2**30
    launch = Launch(plan=proposal.plan, host_settings={"cmp": HostSettings.of(FOUR.hosts[0], "/m")}, on_cpu=False)
    (flag,) = (each for each in launch.vllm_args(CONFIG) if each.startswith("--speculative-config="))
    assert json.loads(flag.partition("=")[2]) == {
        "method": "dflash",
        "num_speculative_tokens": 3,
        "model": str(tmp_path),
    }
    deployed = Deployed.of(proposal.plan, FOUR, CONFIG, 1)
    assert str(tmp_path) not in deployed.model_dump_json()
    assert deployed.pipeline().pool_tokens(262144) == proposal.kv_pool_tokens
    assert plan_again(layout, FOUR, FLASH, PlanOptions(), chosen=()).layout.drafter == drafter


def test_only_the_last_stages_host_needs_the_drafters_weights(tmp_path):
    layout = planned(drafter=drafter_in(tmp_path)).plan.layout
    assert shard_faults("owner/model", layout, {0, 1}) == []
    assert "lacks the drafter's weights" in shard_faults("owner/model", layout, {3})[0]
    (tmp_path / "config.json").unlink()
    assert "lacks the drafter's config.json" in shard_faults("owner/model", layout, {0})[0]


@pytest.mark.parametrize(
    ("changes", "options", "why"),
    [
        ({"architectures": ["Qwen3ForCausalLM"]}, {}, "does not describe a DFlash"),
        ({"dflash_config": []}, {}, "does not describe a DFlash"),
        ({"dflash_config": {}}, {}, "target_layer_ids"),
        ({"dflash_config": {"target_layer_ids": [45]}}, {}, "another width, vocabulary or depth"),
        ({"hidden_size": 2048}, {}, "another width, vocabulary or depth"),
        ({"num_hidden_layers": "many"}, {}, "num_hidden_layers"),
        ({"sliding_window": None}, {}, "sliding_window"),
        ({"layer_types": 7}, {}, "not a list"),
        ({"layer_types": ["sliding_attention", "full_attention"]}, {}, "mixes kinds of attention"),
        ({"quantization_config": {"quant_method": "fp8"}}, {}, "use its BF16 build"),
        ({}, {"kernels": "stock"}, "only for GLM-5.3-Flash, and not with --kernels stock"),
        ({}, {"shape": GLM}, "only for GLM-5.3-Flash"),
        ({}, {"mtp": 0}, "needs draft tokens"),
        ({}, {"context_drafts": True}, "--context-drafts does not work with --drafter"),
        ({}, {"host_cache": 4096}, "--host-cache does not work with --drafter"),
        ({}, {"draft_weights": "int8"}, "--draft-weights int8 is impossible"),
    ],
)
def test_a_drafter_that_cannot_serve_is_refused_with_the_cause(tmp_path, changes, options, why):
    with pytest.raises(UserError, match=why):
        planned(drafter=drafter_in(tmp_path, **changes), **options)
