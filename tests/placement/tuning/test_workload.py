"""What is tuned for a model and a plan."""

from rigserve.placement.models.families.glm5 import GLM_5
from rigserve.placement.models.presets import PRESETS
from rigserve.placement.plan import Layout, Stage
from rigserve.placement.tuning import tuning_file
from rigserve.placement.tuning.workload import ExpertShape, kernel_shapes_of

PORTABLE = Stage(gpu="cmp-170hx", layers=78, kv_cache="int8", kernels="portable")


def workload(config, stage=PORTABLE, **settings):
    return kernel_shapes_of(config, Layout(stages=[stage], context=64, **settings), stage)


def test_the_hybrid_checkpoint_is_tuned_at_one_ranks_shapes():
    found = workload(PRESETS["glm-5.3"], tp=2, mtp=2, draft_weights="int8")
    assert found.projections == {
        "latents": (6144, 2624),
        "queries": (2048, 8192),
        "output": (8192, 6144),
        "dense up": (6144, 12288),
        "dense down": (6144, 6144),
        "shared up": (6144, 2048),
        "shared down": (1024, 6144),
        "draft input": (12288, 6144),
        "draft head": (6144, 77440),
    }
    assert found.experts == ExpertShape(experts=256, per_token=8, hidden=6144, width=1024)
    assert (found.attention.heads, found.attention.token_counts) == (32, (1, 2, 3, 4, 6, 8, 9, 12, 18, 24))


def test_only_what_the_stage_would_run_on_our_kernels_is_tuned():
    exl3 = workload(PRESETS["glm-5.2-exl3"], tp=4, dcp=4)
    assert (exl3.projections, exl3.experts, exl3.attention.heads) == ({}, None, 64)
    assert list(workload(GLM_5, tp=8, mtp=1, draft_weights="int8").projections) == ["queries", "output", "draft input"]
    assert workload(GLM_5, tp=2, mtp=1, draft_weights="nvfp4").experts.width == 1024
    assert not workload(GLM_5, Stage(gpu="h200", layers=78, kv_cache="fp8"), tp=8)
    assert not workload(PRESETS["glm-5.3"] | {"index_topk": 0}, tp=2)


def test_flash_is_tuned_for_its_int4_experts_and_its_attention_on_our_kernels_only():
    config, ours = PRESETS["glm-5.3-flash"], Stage(gpu="cmp-170hx", layers=45, kernels="portable")
    found = workload(config, ours, tp=2, mtp=3)
    assert found.experts == ExpertShape(
        experts=288, per_token=8, hidden=4096, width=1024, format="int4", swiglu_limit=10
    )
    assert (found.attention.heads, found.attention.top_k, found.attention.rotary) == (32, 2052, False)
    assert workload(config | {"quantization_config": {"quant_algo": "NVFP4"}}, ours, tp=4).experts.format == "nvfp4"
    assert workload(config | {"quantization_config": {}}, ours, tp=4).experts is None
    assert not workload(config, Stage(gpu="h200", layers=45), tp=4)


def test_a_new_tuning_replaces_its_own_entries_in_a_stored_file_and_keeps_the_rest(monkeypatch, request, tmp_path):
    monkeypatch.setenv("RIGSERVE_STATE_DIR", str(request.path.parents[2] / "patches/stored"))
    stored = tuning_file.load("Card v1 workloads")
    assert stored.workloads == {"0123456789abcdef": "0.1.0+0123456789ab"}
    monkeypatch.setenv("RIGSERVE_STATE_DIR", str(tmp_path))
    tuning_file.update("card", stored.model_dump(exclude={"version"}))
    tuning_file.update(
        "card", {"projections": {"4 x 6144 x 2624": None, "8 x 64 x 64": (32, 2)}, "workloads": {"b": "c"}}
    )
    merged = tuning_file.load("card")
    assert (merged.projections, list(merged.workloads)) == ({"8 x 64 x 64": (32, 2)}, ["0123456789abcdef", "b"])
