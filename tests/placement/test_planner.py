import re

import pytest

from rigserve.common.errors import UserError
from rigserve.placement.hardware.logical import gpus_wanted, logical_host
from rigserve.placement.hardware.rig import Rig, load_rig
from rigserve.placement.models.config import shape_from_config
from rigserve.placement.models.families.glm5 import HYBRID
from rigserve.placement.models.presets import PRESETS
from rigserve.placement.options import PlanOptions
from rigserve.placement.planner import plan
from tests.placement.examples import GLM, LLAMA, RIGS, meshed, short_glm, wired

EIGHT = load_rig(RIGS / "cmp8.yaml")
TEN = load_rig(RIGS / "cmp8-blackwell2.yaml")
EXL3 = shape_from_config(PRESETS["glm-5.2-exl3"])
PUBLISHED = {"tp": 2, "kv_cache": "int8", "mtp": 2, "context": 524_288, "dcp": 1, "draft_weights": "bf16"}


def planned(rig, shape=GLM, **options):
    return plan(rig, shape, PlanOptions(**options))


def one_host(*arguments, **keys):
    return Rig(hosts=(wired("a", *arguments, **keys),))


def test_eight_cards_get_the_published_layout():
    proposal = planned(EIGHT, context=524_288)
    layout = proposal.plan.layout
    assert (layout.tp, layout.dcp, layout.split, layout.mtp) == (2, 1, (22, 20, 20, 16), 2)
    assert {(s.link, s.kv_cache, s.kernels, s.all_reduce) for s in layout.stages} == {
        ("PIX", "int8", "portable", "custom")
    }
    assert proposal.kv_pool_tokens == pytest.approx(569_792, rel=0.03)
    assert proposal.predicted.step_ms == pytest.approx(36.2, rel=0.1)
    assert proposal.warnings == ()
    shared = {other.label: other.plan.layout.dcp for other in proposal.runners_up if other.plan.layout.dcp > 1}
    assert shared
    assert all(label.endswith(f", DCP{dcp}") for label, dcp in shared.items())
    beyond, unmeasured = proposal.caveats
    assert "a quantised drafter" in beyond
    assert "unmeasured" in unmeasured


def test_a_million_tokens_take_context_parallelism_and_show_its_price():
    proposal = planned(EIGHT, context=2**20)
    assert (proposal.plan.layout.tp, proposal.plan.layout.dcp) == (2, 2)
    assert re.search(r"exchanges take [1-9]\d*\.\d ms of a step", dict(proposal.reasons)["DCP2"])
    alone, shared = (planned(EIGHT, layers=(22, 20, 20, 16), **PUBLISHED | {"dcp": dcp}) for dcp in (1, 2))
    assert 1.8 < shared.kv_pool_tokens / alone.kv_pool_tokens < 2  # Its buffers take a little room.
    assert shared.predicted.step_ms > alone.predicted.step_ms


def test_an_nvfp4_cache_and_a_quantised_drafter_give_back_what_they_save():
    asked = PUBLISHED | {"layers": (22, 20, 20, 16)}
    plain, small, eight, four = (
        planned(EIGHT, **asked | change)
        for change in ({}, {"kv_cache": "nvfp4"}, {"draft_weights": "int8"}, {"draft_weights": "nvfp4"})
    )
    assert plain.memory[1].token_bytes - small.memory[1].token_bytes == 20 * (656 - 352)
    experts, head = 256 * 3 * 6144 * 2048 / 2, 154_880 * 6144 / 2
    for proposal, each in ((eight, 1 + 2 / 128), (four, 0.5 + 1 / 16)):
        saved = plain.memory[-1].weights - proposal.memory[-1].weights
        assert saved == pytest.approx(experts * (2 - each) - head * each, rel=0.05)
        assert proposal.memory[:-1] == plain.memory[:-1]


def test_a_drafter_whose_experts_are_quantised_already_is_left_alone():
    config = PRESETS["glm-5.3"] | {"quantization_config": HYBRID | {"ignore": ["lm_head", "indexer"]}}
    layout = planned(EIGHT, shape_from_config(config), mtp=2, context=262_144).plan.layout
    assert (layout.draft_weights, layout.dcp) == ("bf16", 1)


def test_four_blackwells_hold_the_exl3_checkpoint_as_published():
    four = load_rig(RIGS / "blackwell4.yaml")
    chosen = planned(four, EXL3, context=524_288).plan.layout
    assert (chosen.dcp, chosen.mtp > 0) == (4, True)  # Less would fit too, but only without drafts.
    assert planned(four, EXL3).plan.layout.dcp == 1
    layout = planned(four, EXL3, context=524_288, dcp=4, kv_cache="nvfp4", mtp=1).plan.layout
    assert (layout.tp, layout.split, layout.stages[0].kernels) == (4, (78,), "portable")
    assert EXL3.blocks[-1].nbytes.experts == 256 * 14_315_568  # One expert's size in the published headers.


def test_the_default_context_is_not_given_up_for_a_sliver_of_speed():
    short, default = planned(EIGHT, context=131_072), planned(EIGHT)
    assert short.kv_pool_tokens < 200_000 < 524_288 < default.plan.layout.context
    assert 1 < short.predicted.decode_tok_s[1] / default.predicted.decode_tok_s[1] < 1.02


@pytest.mark.parametrize(
    ("options", "on"),
    [({}, True), ({"pipespec": False}, False), ({"context_drafts": False}, False), ({"dcp": 2}, False)],
)
def test_context_drafts_come_with_pipespec_by_default(options, on):
    assert planned(EIGHT, **PUBLISHED | options).plan.layout.context_drafts is on


def test_context_drafts_bring_pipespec_and_speed_up_only_edits():
    on, off = (planned(EIGHT, context_drafts=given, **PUBLISHED) for given in (True, False))
    assert on.plan.layout == off.plan.layout.model_copy(update={"context_drafts": True, "pipespec": True})
    ours, plain = on.predicted.workloads.by_name(True), off.predicted.workloads.by_name(False)
    assert off.predicted.decode_tok_s[1] == plain["prose"] < plain["code"] == plain["edits"] < ours["edits"]
    assert (ours["prose"], ours["code"]) == (plain["prose"], plain["code"])


def test_pipespec_and_spreading_are_predicted_apart_from_what_was_measured():
    on, off = (planned(EIGHT, layers=(22, 20, 20, 16), pipespec=given, **PUBLISHED) for given in (None, False))
    assert (on.plan.layout.pipespec, off.plan.layout.pipespec) == (True, False)
    assert on.predicted.decode_tok_s[1] > on.predicted.plain_tok_s == pytest.approx(off.predicted.decode_tok_s[1])
    assert on.predicted.step_ms == off.predicted.step_ms
    assert on.predicted.spread_tok_s[8] > on.predicted.decode_tok_s[8]


@pytest.mark.parametrize(
    ("goal", "figure"),
    [
        ("latency", lambda proposal: proposal.predicted.decode_tok_s[1]),
        ("throughput", lambda proposal: proposal.predicted.decode_tok_s[8]),
        ("prefill", lambda proposal: proposal.predicted.prefill_tok_s),
        ("context", lambda proposal: proposal.kv_pool_tokens),
    ],
)
def test_ten_cards_do_at_least_as_well_as_the_published_layout(goal, figure):
    published = planned(TEN, layers=(30, 12, 12, 12, 12), hosts=("bw", *["cmp"] * 4), **PUBLISHED)
    assert published.kv_pool_tokens == pytest.approx(817_024, rel=0.03)
    assert figure(planned(TEN, context=524_288, optimize=goal)) >= figure(published)


def test_what_is_spelled_out_is_kept():
    hosts = ("cmp", "cmp", "bw", "cmp", "cmp")
    given = {"tp": 2, "mtp": 1, "context": 5000, "max_seqs": 3}
    found = planned(TEN, hosts=hosts, kv_cache="fp8", kernels="portable", all_reduce="nccl", **given).plan
    assert found.layout.model_dump(include=set(given)) == given
    assert tuple(placement.host for placement in found.assignment.placements) == hosts
    assert {(s.kv_cache, s.kernels, s.all_reduce) for s in found.layout.stages} == {("fp8", "portable", "nccl")}


@pytest.mark.parametrize(
    ("gpu", "options", "expected"),
    [
        ("h200", {"context": 4096}, ("bf16", "portable")),
        ("h200", {"context": 4096, "kernels": "stock"}, ("bf16", "stock")),
        ("h200", {"kv_cache": "fp8"}, ("fp8", "portable")),
        ("h200", {"kv_cache": "fp8", "kernels": "stock"}, ("fp8", "stock")),
        ("rtx-pro-6000", {"kv_cache": "fp8", "kernels": "auto"}, ("fp8", "portable")),
        ("h200", {"kv_cache": "int8"}, ("int8", "portable")),
        ("rtx-pro-6000", {"kv_cache": "bf16"}, ("bf16", "portable")),
        ("rtx-pro-6000", {"kernels": "stock"}, ("fp8", "stock")),
        ("a100", {"kv_cache": "fp8"}, ("fp8", "portable")),
    ],
)
def test_kernels_follow_the_card_and_the_cache(gpu, options, expected):
    (stage,) = planned(one_host(["a0"], gpu), short_glm(4), **options).plan.layout.stages
    assert (stage.kv_cache, stage.kernels) == expected


def test_only_stock_kernels_pay_for_gathered_keys():
    stock, portable = (
        planned(one_host(["a0"], "rtx-pro-6000"), short_glm(4), kv_cache="fp8", kernels=kernels, context=524_288, mtp=0)
        for kernels in ("stock", "portable")
    )
    assert stock.memory[0].buffers - portable.memory[0].buffers == 2 * 524_288 * 1056 - 384 * 2**20


@pytest.mark.parametrize(
    ("host", "tp", "all_reduce"),
    [
        (wired("a", ["a0"] * 2, p2p=True), 2, "custom"),
        (wired("a", ["a0"] * 2), 2, "nccl"),
        (wired("a", ["a0", "b0"], p2p=True), 2, "nccl"),
        (wired("a", ["a0"] * 4, p2p=True), 4, "nccl"),
        (meshed("a", 4, {(a, b): 12 for a in range(4) for b in range(a)}), 4, "custom"),
    ],
)
def test_custom_all_reduce_stays_inside_a_switch(host, tp, all_reduce):
    assert planned(Rig(hosts=(host,)), LLAMA, tp=tp).plan.layout.stages[0].all_reduce == all_reduce


def test_a_forced_all_reduce_that_vllm_will_not_run_is_flagged():
    assert "vLLM will use NCCL" in planned(EIGHT, tp=8, all_reduce="custom").warnings[0]


def test_a_slow_card_is_left_out_and_extrapolation_is_flagged():
    proposal = planned(one_host(["a0"] * 2, ["rtx-3090", "h100"]), LLAMA)
    assert [placement.gpus for placement in proposal.plan.assignment.placements] == [(1,)]
    assert proposal.plan.layout.context == LLAMA.max_context
    assert "1 card(s) idle" in dict(proposal.reasons)
    assert "h100, this model" in proposal.caveats[0]


def test_without_a_context_the_plan_takes_nearly_all_of_the_pool():
    proposal = planned(EIGHT, layers=(22, 20, 20, 16))
    assert 0.96 < proposal.plan.layout.context / proposal.kv_pool_tokens <= 0.97


def test_every_remedy_offered_for_a_plan_that_does_not_fit_works():
    asked = PUBLISHED | {"layers": (21, 20, 20, 17)}
    with pytest.raises(UserError, match=r"stage 3 on cmp needs 6\d\.\d+ GiB .* has 61\.49 GiB") as caught:
        planned(EIGHT, **asked)
    remedies = dict(re.findall(r"--([\w-]+) ([\w,]*\d)", str(caught.value)))
    assert remedies.keys() == {"layers", "context", "mtp", "dcp", "draft-weights", "kv-cache"}
    for name, value in remedies.items():
        proposal = planned(EIGHT, **asked | {name.replace("-", "_"): value.split(",") if name == "layers" else value})
        assert proposal.kv_pool_tokens >= proposal.plan.layout.context


def test_the_context_offered_counts_on_context_parallelism():
    four = load_rig(RIGS / "blackwell4.yaml")
    with pytest.raises(UserError, match="--kv-cache nvfp4") as caught:
        planned(four, EXL3, context=2**20, mtp=2)
    offered = int(re.search(r"--context (\d+)", str(caught.value))[1])
    assert 0.95 < offered / planned(four, EXL3, context=offered, mtp=2).kv_pool_tokens <= 0.97
    with pytest.raises(UserError, match="--kernels auto"):
        planned(four, EXL3, context=2**19, kernels="stock")


def test_a_whole_model_in_exl3_is_refused():
    with pytest.raises(UserError, match="with a hybrid_tr3_tail block"):
        shape_from_config(PRESETS["glm-5.2"] | {"quantization_config": {"quant_method": "exl3"}})


@pytest.mark.parametrize("change", [{"codebook": "mul1"}, {"mcg_multiplier": 7}, {"rotation_layout": "shared_h_v2"}])
def test_an_unknown_kind_of_exl3_is_refused_by_name(change):
    config, ((key, value),) = PRESETS["glm-5.2-exl3"], change.items()
    with pytest.raises(UserError, match=f"cannot read this hybrid_tr3_tail: {key}: should be .*, but is {value!r}"):
        shape_from_config(config | {"hybrid_tr3_tail": config["hybrid_tr3_tail"] | change})


@pytest.mark.parametrize(
    ("rig", "shape", "options", "message"),
    [
        (EIGHT, GLM, {"layers": (40, 40)}, "adds up to 80, but the model has 78"),
        (EIGHT, GLM, {"tp": 3}, "64 attention heads are not divisible by 3"),
        (EIGHT, GLM, {"tp": 4, "layers": (26, 26, 26)}, "need 12 GPUs, and the rig has 8"),
        (EIGHT, GLM, {"hosts": ("cpm",)}, "did you mean cmp"),
        (EIGHT, GLM, {"hosts": ("cmp",), "layers": (39, 39)}, "one host a stage"),
        (EIGHT, GLM, {"kernels": "stock"}, "does not run on cmp-170hx"),
        (EIGHT, GLM, {"context": 2**21}, "model's limit"),
        (EIGHT, GLM, {"tp": 2, "dcp": 4}, "must divide the TP size"),
        (EIGHT, GLM, {"dcp": 3}, "heads are not divisible by 3"),
        (EIGHT, GLM, {"dcp": 4, "layers": (26, 26, 26)}, "TP4, the least for --dcp 4,"),
        (EIGHT, GLM, {"dcp": 2, "kernels": "stock"}, "needs the portable kernels"),
        (EIGHT, GLM, {"kv_cache": "nvfp4", "kernels": "stock"}, "only the portable kernels read the nvfp4"),
        (EIGHT, EXL3, {"tp": 2}, "cut for TP4, not TP2; use 4"),
        (EIGHT, LLAMA, {"dcp": 2}, "only for GLM-5"),
        (EIGHT, LLAMA, {"draft_weights": "int8"}, "only the MTP layer of GLM-5"),
        (EIGHT, LLAMA, {"mtp": 1}, "has none"),
        (EIGHT, LLAMA, {"kv_cache": "fp8"}, "needs --kv-cache bf16"),
        (one_host(["a0"] * 4), GLM, {}, "does not fit .* Add at least 3 more cmp-170hx"),
        (one_host(["a0"] * 2), LLAMA, {"tp": 2, "all_reduce": "custom"}, "needs P2P"),
        (one_host(["a0"] * 2, ["h100", "a100"]), LLAMA, {"tp": 2}, "of one type"),
        (one_host(["a0"] * 2, ["h100", "cpu"]), LLAMA, {}, "cannot mix"),
        (one_host(["a0"], {"name": "t4", "memory_mib": 15_000, "sm": 75}), short_glm(2), {}, "sm_80 or later"),
        (one_host(["a0"], "cpu"), GLM, {"kernels": "stock"}, "does not run on cpu"),
    ],
)
def test_impossible_requests(rig, shape, options, message):
    with pytest.raises(UserError, match=message):
        planned(rig, shape, **options)


def test_the_cpu_engine_uses_the_cards_asked_for():
    options = PlanOptions(tp=2, hosts=("a",) * 4)
    proposal = plan(Rig(hosts=(logical_host("a", gpus_wanted(options)),)), GLM, options)
    layout = proposal.plan.layout
    assert (layout.ranks, layout.split, layout.context, layout.mtp) == (8, (20, 20, 19, 19), 8192, 2)
    assert {(s.gpu, s.kv_cache, s.kernels, s.all_reduce) for s in layout.stages} == {
        ("cpu", "bf16", "portable", "nccl")
    }
    assert proposal.predicted is proposal.kv_pool_tokens is None


def test_the_cpu_engine_pairs_cards_by_their_wiring():
    found = planned(one_host(["a0", "b0", "b0", "a0"], "cpu"), LLAMA, tp=2, layers=(19, 13)).plan
    assert [placement.gpus for placement in found.assignment.placements] == [(0, 3), (1, 2)]
    assert (found.layout.split, found.layout.mtp, found.layout.stages[0].kernels) == ((19, 13), 0, "stock")
