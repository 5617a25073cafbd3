"""vLLM builds a replica's config for CUDA cards, on a fake driver that has lost its first card.

Run as a program, this file is the replica's process.
"""

import json
import subprocess
import sys

import pytest

from rigserve.placement.launch.settings import HostSettings, Launch
from rigserve.placement.plan import Assignment, Layout, Plan, Stage, StagePlacement
from rigserve.serve_apps.protocol.service import Model
from tests.fake_driver import fake_driver_env
from tests.fake_nvml import FakeGpu
from tests.servers import users_env

pytestmark = [pytest.mark.engine, pytest.mark.long]

LLAMA = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "dtype": "bfloat16",
    "hidden_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    # NVIDIA's NVFP4 builds ask for an FP8 cache in this way.
    "quantization_config": {
        "quant_method": "modelopt",
        "quant_algo": "NVFP4",
        "kv_cache_scheme": {"dynamic": False, "num_bits": 8, "type": "float"},
    },
}


def launch_of(model):
    layout = Layout(tp=1, stages=[Stage(gpu="cmp-170hx", layers=2)], context=256)
    plan = Plan(
        layout=layout,
        assignment=Assignment(placements=[StagePlacement(host="a", gpus=[1], uuids=["GPU-00000002"], link="X")]),
    )
    settings = HostSettings(address="127.0.0.1", interface="lo", model_path=model, memory_utilization=0.9)
    return Launch(plan=plan, host_settings={"a": settings}, on_cpu=False)


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    (folder / "config.json").write_text(json.dumps(LLAMA))
    env = users_env(
        **launch_of(str(folder)).engine_env({}),
        **fake_driver_env(folder, [FakeGpu(1, lost=True), FakeGpu(2), FakeGpu(3)]),
        CUDA_VISIBLE_DEVICES="GPU-00000002",
    )
    done = subprocess.run([sys.executable, __file__, folder], env=env, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr[-4000:]
    return json.loads(done.stdout.splitlines()[-1])


def test_a_lost_card_stops_vllms_own_platform_and_not_ours(built):
    assert (built["stock platform"], built["platform"]) == ("NVMLError_GpuIsLost", "GpuPlatform")


def test_the_plan_and_not_the_checkpoint_decides_the_cache_type(built):
    assert built["caches"] == {"left to vLLM": "fp8_e4m3", "planned": "bfloat16", "with --dtype": "float16"}


def test_vllm_takes_the_planned_backends_and_leaves_flashinfer_alone(built):
    assert (built["backends"], built["flashinfer samples"]) == (["marlin", "marlin"], False)


def build(model):
    from vllm.platforms import current_platform
    from vllm.platforms.cuda import CudaPlatform
    from vllm.utils.torch_utils import resolve_kv_cache_dtype_string
    from vllm.v1.sample.ops.topk_topp_sampler import flashinfer_sampler_supported

    from rigserve.serve_apps.replica.vllm_server import engine_config, parse_args

    def config_with(*args):
        settings = Model(
            served_name="m", model=model, layout=launch.plan.layout, vllm_args=("--skip-tokenizer-init", *args)
        )
        return engine_config(parse_args(settings, launch, model, LLAMA), launch)

    launch = launch_of(model)
    config = config_with()
    with pytest.raises(Exception, match="GPU is lost") as stock:
        CudaPlatform.log_warnings()
    return {
        "stock platform": stock.typename,
        "platform": type(current_platform).__name__,
        "caches": {
            "left to vLLM": resolve_kv_cache_dtype_string("auto", config.model_config),
            "planned": config.cache_config.cache_dtype,
            "with --dtype": config_with("--dtype=half").cache_config.cache_dtype,
        },
        "backends": [config.kernel_config.moe_backend, config.kernel_config.linear_backend],
        "flashinfer samples": flashinfer_sampler_supported(),
    }


if __name__ == "__main__":
    print(json.dumps(build(sys.argv[1])))
