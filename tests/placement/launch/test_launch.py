import json

import pytest

from rigserve.common.errors import UserError
from rigserve.placement.launch.pool import require_pool
from rigserve.placement.launch.settings import HostSettings, Launch
from rigserve.placement.models.presets import PRESETS
from rigserve.placement.plan import Assignment, Layout, Plan, Stage, StagePlacement

BLACKWELL = Stage(gpu="rtx-pro-6000", layers=30, kv_cache="fp8", kernels="stock", all_reduce="custom")
CMP = Stage(gpu="cmp-170hx", layers=24, kv_cache="int8", kernels="portable")


def launch(**changes):
    placements = [
        StagePlacement(host=host, gpus=gpus, uuids=[f"GPU-{host}{gpu}" for gpu in gpus], link="PIX")
        for host, gpus in (("bw", (0, 1)), ("cmp", (4, 6)), ("cmp", (1, 3)))
    ]
    layout = Layout(tp=2, stages=[BLACKWELL, CMP, CMP], context=524288, mtp=2)
    owners = {"NCCL_IB_HCA": "mlx5_0", "NCCL_PROTO": "Simple", "VLLM_PP_LAYER_PARTITION": "39,39"}
    host_settings = {
        "bw": HostSettings(
            address="192.0.2.11", interface="enp1", model_path="/a", memory_utilization=0.95, p2p=True, env=owners
        ),
        "cmp": HostSettings(address="192.0.2.10", interface="eth1", model_path="/b", memory_utilization=0.97),
    }
    plan = Plan(layout=layout, assignment=Assignment(placements=placements))
    return Launch(**{"plan": plan, "host_settings": host_settings, "on_cpu": False, "rdma": True} | changes)


def flags(model_type, **changes):
    return dict(
        arg.removeprefix("--").partition("=")[::2] for arg in launch(**changes).vllm_args({"model_type": model_type})
    )


def test_glm_gets_the_published_defaults_and_other_models_do_not():
    glm, other = flags("glm_moe_dsa"), flags("deepseek_v32")
    assert (glm["reasoning-parser"], glm["tool-call-parser"]) == ("glm45", "glm47")
    assert json.loads(glm["override-generation-config"]) == {"repetition_penalty": 1.0}
    assert json.loads(glm["speculative-config"])["draft_sample_method"] == "probabilistic"
    assert json.loads(other["speculative-config"]) == {"method": "mtp", "num_speculative_tokens": 2}
    assert "reasoning-parser" not in other


def test_mixed_cards_agree_on_everything_that_they_would_pick_differently():
    mixed = flags("glm_moe_dsa")
    assert (mixed["kv-cache-dtype"], mixed["block-size"], mixed["moe-backend"]) == ("fp8_ds_mla", "64", "marlin")
    assert "no-enable-flashinfer-autotune" in mixed
    assert mixed["attention-config.sparse_mla_force_mqa"] == "true"


def test_the_plan_names_marlin_on_every_card_unless_marlin_cannot_run_the_checkpoint():
    alike = launch().on_host("cmp")
    assert {"--moe-backend=marlin", "--linear-backend=marlin"} <= set(alike.vllm_args(PRESETS["glm-5.3"]))
    int8 = {"type": "int", "num_bits": 8}
    w8a8 = {"quantization_config": {"config_groups": {"all": {"weights": int8, "input_activations": int8}}}}
    assert not [arg for arg in alike.vllm_args(w8a8) if "marlin" in arg]


@pytest.mark.parametrize(
    ("config", "named"), [({}, "bfloat16"), ({"dtype": "float32"}, "bfloat16"), ({"torch_dtype": "float16"}, "float16")]
)
def test_an_unquantised_cache_is_passed_by_name(config, named):
    plan = launch().plan
    layout = plan.layout.model_copy(update={"stages": (CMP.model_copy(update={"kv_cache": "bf16"}),) * 3})
    assert f"--kv-cache-dtype={named}" in launch(plan=Plan(layout=layout, assignment=plan.assignment)).vllm_args(config)


def test_flashinfer_neither_samples_nor_downloads_unless_the_owner_says_so():
    names = ("VLLM_USE_FLASHINFER_SAMPLER", "VLLM_ALLREDUCE_USE_FLASHINFER", "FLASHINFER_NO_DOWNLOAD")
    for env in (launch().rank_env(0), launch().rank_env(5), launch().engine_env({})):
        assert [env[name] for name in names] == ["0", "0", "1"]
    owners = dict(zip(names, ("1", "1", ""), strict=True))
    host_settings = launch().host_settings | {"cmp": launch().host_settings["cmp"].model_copy(update={"env": owners})}
    assert (
        owners.items() <= launch(host_settings=host_settings).rank_env(5).items() & launch().engine_env(owners).items()
    )


def test_a_short_pool_names_the_tightest_stage_and_a_context_that_fits():
    enough = 524288 // 64 + 1
    require_pool(launch().plan, [enough] * 6)
    with pytest.raises(UserError) as refusal:
        require_pool(launch().plan, [enough, enough, 8000, enough, enough, 7000])
    assert str(refusal.value).startswith("stage 2 (host cmp, GPU 3) has room for 447,936 tokens")
    assert "`--context 443392`" in str(refusal.value)
    with pytest.raises(UserError, match=r"room for 0 tokens .* 524,288\. Give that stage fewer layers"):
        require_pool(launch().plan, [-3] * 6)


def test_each_rank_gets_its_own_hosts_network_and_settings():
    first, last = launch().rank_env(1), launch().rank_env(5)
    names = ("VLLM_HOST_IP", "GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME", "NCCL_P2P_DISABLE", "NCCL_IB_DISABLE")
    assert [first[name] for name in names] == ["192.0.2.11", "enp1", "=enp1", "0", "0"]
    assert [last[name] for name in names] == ["192.0.2.10", "eth1", "=eth1", "1", "0"]
    assert first["PYTORCH_CUDA_ALLOC_CONF"] == "expandable_segments:False"
    assert "NCCL_IB_HCA" not in last
    assert launch(rdma=False).rank_env(0)["NCCL_IB_DISABLE"] == "1"


def test_the_owner_overrides_our_defaults_but_not_the_plan():
    env = launch().rank_env(0)
    assert (env["NCCL_PROTO"], env["VLLM_PP_LAYER_PARTITION"]) == ("Simple", "30,24,24")


def test_a_rank_sees_its_own_stage_first_and_no_card_of_another_replica():
    assert launch().visible_cards(0) == "GPU-bw0,GPU-bw1"
    assert launch().visible_cards(5) == "GPU-cmp1,GPU-cmp3,GPU-cmp4,GPU-cmp6"
    assert [launch().uuid_of(rank) for rank in (2, 5)] == ["GPU-cmp4", "GPU-cmp3"]


def test_two_starts_on_the_same_cards_give_vllm_the_same_config_to_hash():
    first, second = (launch(progress_key=name, keeper=name, bundles=[len(name)] * 6) for name in ("a", "bb"))
    assert first.lasting_config() == second.lasting_config() == launch().additional_config()
    assert [first.store_of(rank) for rank in (1, 2, 5)] == ["a-0", "a-1", "a-1"]
    assert launch().store_of(0) is None
