"""Tests the checks of the arguments that a user passes on to vLLM."""

import shlex

import pytest
from pydantic import ValidationError

from rigserve.common.errors import UserError
from rigserve.placement import planner
from rigserve.placement.hardware.rig import Rig
from rigserve.placement.launch import passed_args
from rigserve.placement.launch.passed_args import check_args_for_exl3, options_for_vllm_args
from rigserve.placement.options import PlanOptions
from rigserve.placement.plan import Layout, Stage
from rigserve.serve_apps.protocol.service import Model
from tests.placement.examples import LLAMA, wired

LAYOUT = Layout(tp=1, stages=[Stage(gpu="h100", layers=2)], context=4096, mtp=2)


def options_for(text, **given):
    return options_for_vllm_args(shlex.split(text), PlanOptions(**given))


def planned(text, **given):
    return planner.plan(Rig(hosts=(wired("a", ["a0"], "rtx-4090"),)), LLAMA, options_for(text, **given))


@pytest.mark.parametrize(
    ("args", "remedy"),
    [
        ("-tp 2", "use --tp"),
        ("-t 2", "use --tp"),
        ("--tensor_parallel_size=4", "use --tp"),
        ("--tensor_par=4", "use --tp"),
        ("--max-model 4096", "use --context"),
        ("--additional-config.x=1", "leave it out"),
        ("--config flags.yaml", "the file's flags"),
        ("--device-memory-utilization 0.5", "memory_utilization"),
        ("-n2", "use --hosts"),
        ("-dpl 2", "--min-replicas"),
        ("--disable-chunked-prefill", "--max-batched-tokens"),
        ("--no-async-scheduling", "--scheduler-cls"),
        ("--spec-tokens 3", "use --mtp"),
        ("-sc.draft_sample_method greedy", "use --mtp"),
        ("--hf-overrides.num_hidden_layers 4", "config.json"),
        ("--max-num-batched-tokens many", "a whole number"),
        ("--max-num-batched-tokens 9G", "--max-batched-tokens"),
        ("--kv-cache-memory-bytes", "a whole number"),
    ],
)
def test_arguments_that_would_break_the_plan_are_refused_with_a_remedy(args, remedy):
    with pytest.raises(UserError, match=remedy):
        options_for(f"--max-logprobs 5 {args}")


@pytest.mark.parametrize(
    "args",
    [
        "--max-logprobs -1 --moe-backend=marlin --config-format hf --model-impl vllm --load-format auto",
        "--no-async-scheduling --scheduler-cls=a.B",
        "--chat-template '--tensor-parallel-size and --load-format x'",
    ],
)
def test_other_arguments_leave_the_options_alone(args):
    assert options_for(args) == PlanOptions()


@pytest.mark.parametrize(
    ("args", "name", "demanded", "other"),
    [
        ("--load_format runai_streamer", "draft_weights", "bf16", "int8"),
        ("--load-f runai_streamer", "draft_weights", "bf16", "int8"),
        ("--moe-backend=flashinfer_cutlass", "draft_weights", "bf16", "nvfp4"),
        ("--kernel-config.moe_backend triton", "draft_weights", "bf16", "int8"),
        ("""--hf-overrides '{"head_dtype":"float32"}'""", "draft_weights", "bf16", "int8"),
        ("--dcp-comm-backend a2a", "dcp", 1, 2),
        ("--disable-custom-all-reduce", "all_reduce", "nccl", "custom"),
        ("--no-enable-prefix-caching", "host_cache", 0, 4096),
        ("--enable-lora", "disk_cache", 0, 10**9),
        ("-sc.method mtp -sc.num_speculative_tokens=3", "mtp", 3, 2),
        ("""--speculative-config '{"method": "ngram", "num_speculative_tokens": 3}'""", "mtp", 0, 3),
    ],
)
def test_some_arguments_settle_a_plan_option(args, name, demanded, other):
    assert getattr(options_for(args), name) == demanded
    with pytest.raises(UserError, match=f"goes only with --.* {demanded}"):
        options_for(args, **{name: other})


def test_a_larger_step_is_planned_for():
    usual, wide = planned(""), planned("--max-num-batched-tokens 1 --max_num_batched=16K")
    assert wide.plan.layout.max_batched_tokens == 16384
    assert wide.plan.layout.context < wide.kv_pool_tokens < usual.kv_pool_tokens
    with pytest.raises(UserError, match="differs from --max-batched-tokens"):
        options_for("--max-num-batched-tokens 96", max_batched_tokens=128)
    with pytest.raises(UserError, match="raise --max-batched-tokens to 8"):
        planned("--max-num-batched-tokens 4")


@pytest.mark.parametrize("args", ["--kv-cache-memory-bytes 1G", "--num-gpu-blocks-override=128"])
def test_a_cache_of_a_fixed_size_is_planned_for(args):
    proposal = planned(args)
    assert proposal.plan.layout.context <= proposal.kv_pool_tokens == 127 * 64
    with pytest.raises(UserError, match="fix the KV cache at 8,128 tokens"):
        planned(args, context=16384)


def test_a_fixed_cache_that_the_card_cannot_hold_is_refused():
    with pytest.raises(UserError, match=r"20\.00 cache.*would fit with no --kv-cache-memory-bytes"):
        planned("--kv-cache-memory-bytes 20G")


def test_memory_that_the_planner_cannot_predict_is_warned_of():
    assert len(passed_args.memory_warnings(["--enable-lora", "--dtype=float32", "--dtype=half", "--seed=1"])) == 2


def test_exl3_refuses_an_abbreviation_too():
    with pytest.raises(UserError, match="--enable-expert-parallel"):
        check_args_for_exl3(["--enable-expert-par"])


@pytest.mark.parametrize(
    "args", ["--config flags.yaml", "--max-model 2048", "--device-memory-utilization 0.9", "-sc {} --spec-tokens 2"]
)
def test_a_serve_config_that_once_deployed_still_does_with_a_warning(args):
    model = Model(served_name="m", model="m", layout=LAYOUT, vllm_args=args.split())
    assert passed_args.check_stored_args(model.vllm_args, LAYOUT)
    with pytest.raises(ValidationError, match="use --tp"):
        Model(served_name="m", model="m", layout=LAYOUT, vllm_args=[*args.split(), "-tp", "2"])
