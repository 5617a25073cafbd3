"""Samples in the forms of GLM-5.3-Flash's published builds go through vLLM's loading for an sm_80 card."""

import json
import re
import shutil
import subprocess
import sys

import pytest
from safetensors.torch import load_file, save_file

from rigserve.placement import planner
from rigserve.placement.hardware.rig import Host, Rig
from rigserve.placement.launch.settings import HostSettings, Launch
from rigserve.placement.models.config import shape_from_folder
from rigserve.placement.models.shards import INDEX
from rigserve.placement.options import PlanOptions
from tests.checkpoint.by_hand import checkpoint
from tests.fake_driver import fake_driver_env
from tests.fake_nvml import FakeGpu
from tests.servers import users_env

pytestmark = [pytest.mark.engine, pytest.mark.long]

LAYERS = 4
_LAYER = "model.language_model.layers"
_UNUSED = r"^([qkv]|prob)_(scale|zero_point)$|weight_shape$|input_global_scale$"
"""These parameters describe a quantised cache or quantised activations, or only repeat a shape."""


def described(sample, folder, block):
    shutil.copytree(sample, folder)
    config = json.loads((folder / "config.json").read_text())
    del config["quantization_config"]
    (folder / "config.json").write_text(json.dumps(config | ({"quantization_config": block} if block else {})))
    return folder


def compressed(packing, targets, ignore, **weights):
    group = {"format": packing, "targets": targets, "weights": {"num_bits": 4, "symmetric": True, **weights}}
    return {
        **{"quant_method": "compressed-tensors", "format": packing, "quantization_status": "compressed"},
        **{"config_groups": {"group_0": group}, "ignore": ["lm_head", rf"re:.*\.layers\.{LAYERS}\..*", *ignore]},
    }


def as_wtdcode(sample, folder):
    """Its one group targets every linear layer, and patterns take out all but the routed experts."""
    kept = ["re:.*self_attn.*", "re:.*shared_experts.*", r"re:.*layers\.0\.mlp.*", r"re:.*mlp\.gate$"]
    block = compressed("pack-quantized", ["Linear"], kept, type="int", strategy="group", group_size=128)
    return described(sample, folder, block)


def as_nvidia(sample, folder):
    """The block is in a file of its own, declares an FP8 cache, and does not list the BF16 MTP layer."""
    kept = [f"{_LAYER}.{n}.{part}" for n in range(LAYERS) for part in ("self_attn*", "mlp.gate", "mlp.shared_experts*")]
    block = {"quant_algo": "NVFP4", "kv_cache_quant_algo": "FP8", "group_size": 16}
    block["exclude_modules"] = ["lm_head", "model.language_model.embed_tokens", f"{_LAYER}.0.mlp*", *kept]
    described(sample, folder, None)
    (folder / "hf_quant_config.json").write_text(json.dumps({"producer": {"name": "modelopt"}, "quantization": block}))
    return folder


def as_mbehr90(sample, folder):
    """Its NVFP4 is in compressed-tensors' form, with 16-bit activations."""
    targets = [r"re:.*mlp\.experts\..*(gate|up|down)_proj$"]
    block = compressed("nvfp4-pack-quantized", targets, [], type="float", strategy="tensor_group", group_size=16)
    weights = {}
    for shard in described(sample, folder, block).glob("*.safetensors"):
        weights |= {name: each.clone() for name, each in load_file(shard).items() if not name.endswith("input_scale")}
        shard.unlink()
    for module in [name.removesuffix("_scale_2") for name in weights if name.endswith("_scale_2")]:
        weights[f"{module}_packed"] = weights.pop(module)
        weights[f"{module}_global_scale"] = 1 / weights.pop(f"{module}_scale_2").reshape(1)
    save_file(weights, folder / "model.safetensors")
    (folder / INDEX).unlink()
    return folder


def test_every_weight_is_loaded_and_the_drafter_is_quantised(tmp_path):
    for form in ("int4", "nvfp4"):
        options = ("--family", "glm-5.3-flash", "--format", form, "--layers", LAYERS)
        assert checkpoint("sample", tmp_path / form, *options).status == 0
    builds = {as_wtdcode: "int4", as_nvidia: "nvfp4", as_mbehr90: "nvfp4"}
    rig, cases = Rig(hosts=[Host(name="a", gpu="cmp-170hx", count=1)]), []
    for describe, form in builds.items():
        folder = describe(tmp_path / form, tmp_path / describe.__name__)
        plan = planner.plan(rig, shape_from_folder(folder), PlanOptions(kernels="portable", mtp=3)).plan
        assert (plan.layout.draft_weights, plan.layout.stages[0].kv_cache) == ("int8", "bf16")
        launch = Launch(plan=plan, host_settings={"a": HostSettings.of(rig.hosts[0], str(folder))}, on_cpu=False)
        cases.append((str(folder), launch.model_dump(mode="json")))
    (tmp_path / "cases.json").write_text(json.dumps(cases))
    command = [sys.executable, "-m", "tests.checkpoint.load_on_meta", tmp_path / "cases.json"]
    env = users_env(**fake_driver_env(tmp_path, [FakeGpu(0, capability=(8, 0))]))
    done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=800)
    assert done.returncode == 0, done.stderr[-4000:]
    methods = ("CompressedTensorsWNA16MoEMethod", "ModelOptNvFp4FusedMoE", "CompressedTensorsW4A4Nvfp4MoEMethod")
    for method, (target, drafter) in zip(methods, json.loads(done.stdout.splitlines()[-1]), strict=True):
        assert (target["experts"], drafter["experts"]) == ([method], [methods[0]])
        assert [name for name in target["unloaded"] + drafter["unloaded"] if not re.search(_UNUSED, name)] == []
