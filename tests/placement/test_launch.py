import json

import pytest

from placement.errors import UserError
from placement.launch import Launch, Site
from placement.options import PlanOptions
from placement.passed_args import options_beside
from placement.plan import Assignment, Layout, Plan, Seat, Stage

BLACKWELL = Stage(gpu="rtx-pro-6000", layers=30, kv_cache="fp8", kernels="stock", all_reduce="custom")
CMP = Stage(gpu="cmp-170hx", layers=24, kv_cache="int8", kernels="portable")


def launch(**changes):
    seats = [
        Seat(host=host, gpus=gpus, uuids=[f"GPU-{host}{gpu}" for gpu in gpus], link="PIX")
        for host, gpus in (("bw", (0, 1)), ("cmp", (4, 6)), ("cmp", (1, 3)))
    ]
    layout = Layout(tp=2, stages=[BLACKWELL, CMP, CMP], context=524288, mtp=2)
    owners = {"NCCL_IB_HCA": "mlx5_0", "NCCL_PROTO": "Simple", "VLLM_PP_LAYER_PARTITION": "39,39"}
    sites = {
        "bw": Site(
            address="192.0.2.11", interface="enp1", model_path="/a", memory_utilization=0.95, p2p=True, env=owners
        ),
        "cmp": Site(address="192.0.2.10", interface="eth1", model_path="/b", memory_utilization=0.97),
    }
    plan = Plan(layout=layout, assignment=Assignment(seats=seats))
    return Launch(**{"plan": plan, "sites": sites, "on_cpu": False, "rdma": True} | changes)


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


@pytest.mark.parametrize("arg", ["-tp", "--tensor_parallel_size=4", "--max-model-len", "--additional-config.x=1"])
def test_arguments_that_would_break_the_plan_are_refused(arg):
    assert options_beside(["--max-logprobs", "5", "--moe-backend=marlin"], PlanOptions()) == PlanOptions()
    with pytest.raises(UserError, match="rigserve sets"):
        options_beside(["--max-logprobs", "5", arg], PlanOptions())


@pytest.mark.parametrize(
    ("args", "name", "demanded", "other"),
    [
        ("--load_format runai_streamer", "draft_weights", "bf16", "int8"),
        ("--moe-backend=flashinfer_cutlass", "draft_weights", "bf16", "nvfp4"),
        ('--hf-overrides {"head_dtype":"float32"}', "draft_weights", "bf16", "int8"),
        ("--dcp-comm-backend a2a", "dcp", 1, 2),
    ],
)
def test_some_arguments_settle_a_plan_option(args, name, demanded, other):
    assert options_beside(args.split(), PlanOptions()) == PlanOptions(**{name: demanded})
    with pytest.raises(UserError, match=f"goes only with --.* {demanded}"):
        options_beside(args.split(), PlanOptions(**{name: other}))
