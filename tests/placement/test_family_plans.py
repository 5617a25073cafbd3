"""Plans for models with states and windows, for cards on which a model cannot run, and for sessions."""

from itertools import combinations, pairwise, product

import pytest

from rigserve.common.errors import UserError
from rigserve.placement import planner
from rigserve.placement.cost.blocks import BlockPool
from rigserve.placement.cost.deployed import pipeline_of
from rigserve.placement.hardware.rig import Host, Rig, load_rig
from rigserve.placement.launch.settings import HostSettings, Launch
from rigserve.placement.models.config import shape_from_config
from rigserve.placement.models.layers import CacheSettings
from rigserve.placement.models.presets import PRESETS
from rigserve.placement.options import PlanOptions, Sessions
from tests.placement.examples import GLM, LLAMA, RIGS
from tests.placement.models.small_configs import SMALL

FLASH, NEXT, FLASH_NEXT, V4, V41 = (
    shape_from_config(PRESETS[name])
    for name in ("glm-5.3-flash", "qwen3-next-80b", "qwen3.8-flash-next", "deepseek-v4-flash", "deepseek-v4.1-flash")
)
EIGHT = load_rig(RIGS / "cmp8.yaml")


def rig_of(**counts):
    return Rig(hosts=[Host(name=gpu, gpu=gpu.replace("_", "-"), count=count) for gpu, count in counts.items()])


def planned(rig, shape, **options):
    return planner.plan_or_estimate(rig, shape, PlanOptions(**options), runners_up=False)


def test_flash_is_grouped_as_vllm_groups_it():
    """With three drafts, each of three groups of states takes six blocks, and a ring takes one."""
    pool = BlockPool(FLASH, CacheSettings("bf16", drafts=3), in_flight_tokens=0)
    assert (pool.block_tokens, pool.request_blocks(2**20)) == (4480, 235 + 3 * 6 + 1)
    sizes = [pool.block_bytes(*layers) for layers in pairwise((0, 13, 25, 37, 45))]
    assert sizes == pytest.approx([4 * 4480 * 1024, *[3 * 4480 * 1057] * 3], rel=0.002)


def test_states_and_windows_leave_fewer_tokens_for_short_requests():
    for rig, shape in ((rig_of(cmp_170hx=1), NEXT), (EIGHT, V41)):
        long = planned(rig, shape, context=200_000)
        layout = long.plan.layout
        short = planned(rig, shape, context=8192, tp=layout.tp, layers=layout.split, mtp=layout.mtp)
        assert short.kv_pool_tokens < 0.5 * long.kv_pool_tokens


@pytest.mark.parametrize(("model", "goal"), list(product(("qwen3.5", "deepseek-v4.1"), ("prefill", "context"))))
def test_the_search_takes_the_best_split_that_vllm_allows(model, goal):
    rig, shape, found = rig_of(cmp_170hx=3), shape_from_config(SMALL[model]), []
    fixed = {"tp": 1, "mtp": 0, "context": 32_768, "optimize": goal}

    def score(proposal):
        return proposal.predicted.prefill_tok_s if goal == "prefill" else proposal.kv_pool_tokens

    for cuts in combinations(range(1, shape.layers), 2):
        layers = tuple(end - start for start, end in pairwise((0, *cuts, shape.layers)))
        if any(shape.family.stage_problem(*each) for each in pairwise((0, *cuts, shape.layers))):
            with pytest.raises(UserError, match="--layers gives a stage the layers"):
                planned(rig, shape, layers=layers, **fixed)
        else:
            found.append(score(planned(rig, shape, layers=layers, **fixed)))
    assert score(planned(rig, shape, hosts=("cmp_170hx",) * 3, **fixed)) == pytest.approx(max(found))


@pytest.mark.parametrize(
    ("shape", "options", "message"),
    [
        (V41, {"tp": 2, "layers": (10, 10, 10, 10)}, "may begin only at layer 0, 1, 2, 8, 14, 20$"),
        (V41, {"hosts": ("cmp",) * 7}, "at most 6 stages"),
        (V41, {"kv_cache": "bf16"}, "needs --kv-cache nvfp4"),
        (NEXT, {"layers": (3, 45)}, "needs a layer with full attention"),
        (NEXT, {"pipespec": True}, "--pipespec does not work with Qwen"),
        (NEXT, {"host_cache": 1000}, "--host-cache does not work with Qwen"),
        (NEXT, {"disk_cache": "1GB"}, "--disk-cache does not work with Qwen"),
        (NEXT, {"dcp": 2}, "only for GLM-5"),
    ],
)
def test_what_vllm_or_our_scheduler_cannot_do_is_refused(shape, options, message):
    with pytest.raises(UserError, match=message):
        planned(EIGHT, shape, **options)


def test_flash_runs_as_a_pipeline_on_sm_80_unless_stock_kernels_are_asked_for():
    rig = rig_of(cmp_170hx=4)
    with pytest.raises(UserError, match="ours, which `--kernels auto` gives"):
        planner.plan(rig, FLASH, PlanOptions(kernels="stock"))
    proposal = planner.plan(rig, FLASH, PlanOptions(tp=1, context=262144), runners_up=False)
    assert [(stage.kernels, stage.kv_cache) for stage in proposal.plan.layout.stages] == [("portable", "bf16")] * 4
    assert not proposal.cannot_run
    assert any("only with random weights" in note for note in proposal.notes)
    assert pipeline_of(proposal.plan, rig, FLASH).pool_tokens(262144) == proposal.kv_pool_tokens
    with pytest.raises(UserError, match="needs --kv-cache bf16"):
        planner.plan(rig, FLASH, PlanOptions(kernels="portable", kv_cache="int8"))


@pytest.mark.parametrize(
    ("rig", "shape", "options", "why"),
    [
        (EIGHT, FLASH, {"kernels": "stock"}, "cmp-170hx is sm_80"),
        (EIGHT, V4, {}, "cmp-170hx is sm_80"),
        (rig_of(rtx_pro_6000=4), FLASH, {"kernels": "stock", "layers": (24, 21)}, "only as one stage"),
    ],
)
def test_a_model_that_cannot_run_gets_an_estimate_and_no_plan_to_deploy(rig, shape, options, why):
    estimate = planned(rig, shape, **options)
    assert estimate.kv_pool_tokens
    assert why in estimate.notes[0]
    with pytest.raises(UserError, match=why):
        planner.plan(rig, shape, PlanOptions(**options))


def test_on_a_mixed_rig_a_model_keeps_to_the_cards_that_run_it_and_to_one_cache_format():
    rig = rig_of(cmp_170hx=8, rtx_pro_6000=4)
    for shape in (FLASH, V4):
        proposal = planned(rig, shape, kernels="stock", optimize="context")
        assert (proposal.plan.assignment.hosts, proposal.cannot_run) == (("rtx_pro_6000",), ())
    assert len({stage.kv_cache for stage in planned(rig, V41, optimize="context").plan.layout.stages}) == 1


def test_only_a_layout_that_names_its_family_gets_the_familys_flags():
    plan, config = planned(EIGHT, FLASH_NEXT, mtp=5).plan, PRESETS["qwen3.8-flash-next"]

    def flags(**changes):
        changed = plan.model_copy(update={"layout": plan.layout.model_copy(update=changes)})
        settings = {"cmp": HostSettings.of(EIGHT.hosts[0], "/model")}
        return set(Launch(plan=changed, host_settings=settings, on_cpu=False).vllm_args(config))

    assert {"--block-size=192", "--gdn-prefill-backend=triton", "--language-model-only"} <= flags() - flags(family=None)
    assert flags(family=None) - flags() == {"--block-size=64"}


def test_tables_in_host_memory_are_named_and_not_put_on_a_card():
    proposal = planned(rig_of(cmp_170hx=2), FLASH_NEXT)
    assert "The model's n-gram tables stay in host memory, and take 95 GiB on cmp_170hx." in proposal.warnings


def test_error_bars_appear_only_where_published_runs_back_them():
    backed = [planned(*case).checked for case in ((EIGHT, GLM), (EIGHT, NEXT), (EIGHT, LLAMA), (rig_of(h200=8), GLM))]
    assert backed == [True, False, False, False]


@pytest.mark.parametrize(("rig", "shape"), [(EIGHT, GLM), (rig_of(cmp_170hx=2), NEXT), (EIGHT, V41)])
@pytest.mark.parametrize(("count", "tokens"), [(5, 200 * 1024), (24, 8192)])
def test_the_pool_holds_the_sessions_and_their_speed_is_for_their_length(rig, shape, count, tokens):
    proposal = planned(rig, shape, sessions=Sessions(conversations=count, tokens=tokens))
    layout, speeds, pipeline = proposal.plan.layout, proposal.predicted.sessions, pipeline_of(proposal.plan, rig, shape)
    assert (layout.max_seqs, layout.context >= tokens) == (max(8, count), True)
    assert pipeline.pool_tokens(tokens) >= count * tokens
    assert 0.3 * pipeline.decode_tok_s(count) < count * speeds.decode_tok_s < pipeline.decode_tok_s(count)
    assert speeds.first_token_s == pytest.approx(tokens / proposal.predicted.prefill_tok_s)


def test_too_many_sessions_are_refused_with_the_most_that_fit():
    rig, options = rig_of(cmp_170hx=1), {"sessions": Sessions(conversations=8, tokens=200 * 1024)}
    with pytest.raises(UserError, match=r"8 session\(s\) of 204,800 .* --sessions 3x204800, or with --sessions 8x8\dK"):
        planned(rig, NEXT, **options)
    for more, message in (({"max_seqs": 4}, "--max-seqs is 4"), ({"context": 4096}, "--context is 4,096")):
        with pytest.raises(UserError, match=message):
            planned(rig, NEXT, **options, **more)
