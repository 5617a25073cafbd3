"""Builds each stage of a plan with vLLM on PyTorch's meta device, and prints the sizes that vLLM works out.

Run it as a program, under `tests/fake_driver.py`, with a file that lists launches. Besides the driver, only the process
groups and the compiled operators are stand-ins: the flags, the models and the cache's planning are the real ones.
"""

import json
import os
import re
import sys
from pathlib import Path
from types import ModuleType, SimpleNamespace

import torch
from torch.overrides import TorchFunctionMode

CACHE_BYTES = 7 * 2**30


class OnMeta(TorchFunctionMode):
    """Sends the tensors that a model asks for on a card to the meta device."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        def moved(value):
            return "meta" if isinstance(value, str | torch.device) and str(value).startswith("cuda") else value

        kwargs = {
            key: "meta" if key == "device" and value == 0 else moved(value) for key, value in (kwargs or {}).items()
        }
        return function(*map(moved, args) if function is torch.Tensor.to else args, **kwargs)


class Idle:
    def __init__(self, *args, **kwargs):
        pass


def stand_in_for_cuda(sm):
    limits = {"multi_processor_count": 70, "shared_memory_per_block_optin": 163 << 10, "total_memory": 64 << 30}
    torch.cuda.get_device_capability = lambda *args: divmod(sm, 10)
    torch.cuda.get_device_properties = lambda *args: SimpleNamespace(major=sm // 10, minor=sm % 10, **limits)
    torch.cuda.current_device = torch.accelerator.current_device_index = lambda: 0
    torch.ops._C.silu_and_mul = torch.ops._C.silu_and_mul_with_clamp = None
    torch.ops._flashkda_C.get_workspace_size = lambda *args: 1
    for name in ("_moe_C_stable_libtorch", "_flashkda_C", "_flashmla_C", "_flashmla_extension_C"):
        sys.modules[f"vllm.{name}"] = ModuleType(name)
    # A DFlash drafter imports the compiler's passes, which name compiled operators.
    sys.modules["vllm.compilation.passes.pass_manager"] = SimpleNamespace(PostGradPassManager=Idle)

    from vllm.distributed.device_communicators import nvlink_fabric
    from vllm.model_executor.models import registry
    from vllm.models.deepseek_v41.nvidia.specialized_decode.ampere import mhc

    torch.cuda.Stream = torch.cuda.Event = Idle
    nvlink_fabric.in_the_same_node_as = lambda *args, **kwargs: [False]  # Then no layer shares memory between cards.
    nvlink_fabric.has_cross_node_nvlink = lambda group: False
    mhc.prepare = Idle  # It compiles a kernel.
    registry._run_in_subprocess = lambda function: function()  # That process would lack these stand-ins.


def join_groups(tp, stages, stage):
    from vllm.distributed import parallel_state

    def group(size, rank):
        return SimpleNamespace(
            **{"world_size": size, "ranks": list(range(size)), "rank": rank, "rank_in_group": rank, "local_rank": 0},
            **{"is_first_rank": rank == 0, "is_last_rank": rank == size - 1, "cpu_group": None},
            device_group=SimpleNamespace(size=lambda: size, rank=lambda: rank),
            device_communicator=SimpleNamespace(ca_comm=None),
        )

    for name in re.findall(r"^(_[A-Z]+): GroupCoordinator", Path(parallel_state.__file__).read_text(), re.MULTILINE):
        setattr(parallel_state, name, group(tp if name in ("_TP", "_EP", "_ETP") else 1, 0))
    parallel_state._PP = group(stages, stage)


def build_stage(config, drafts):
    """Build a stage's models, and return the bytes of its weights and of its hop for one token."""
    from vllm.model_executor.model_loader.utils import initialize_model

    target = initialize_model(config)
    weights = dict(target.named_parameters())
    if drafts:
        layers, speculation = config.compilation_config.static_forward_context, config.speculative_config
        before = set(layers)
        drafter = initialize_model(
            speculation.apply_draft_overrides(config), model_config=speculation.draft_model_config
        )
        for name in layers.keys() - before:
            layers[name].is_draft_layer = True
        # Once loaded, the drafter shares the target's head, and its embedding if the stage has that.
        shared = "head.weight" + "|embed_tokens" * any("embed_tokens" in name for name in weights)
        weights |= {f"drafter.{name}": each for name, each in drafter.named_parameters() if not re.search(shared, name)}
    hop = None
    if config.parallel_config.pipeline_parallel_size > 1 and hasattr(target, "make_empty_intermediate_tensors"):
        hop = sum(
            each.nbytes for each in target.make_empty_intermediate_tensors(1, torch.bfloat16, "meta").tensors.values()
        )
    return sum(each.nbytes for name, each in weights.items() if "ngram_embedding" not in name), hop


def sizes(folder, launch):
    from vllm.config import set_current_vllm_config
    from vllm.platforms import current_platform
    from vllm.utils.torch_utils import set_default_torch_dtype
    from vllm.v1.attention.backends.utils import resolve_kv_cache_layout
    from vllm.v1.core import kv_cache_planning as planning
    from vllm.v1.core.kv_cache_utils import get_kv_cache_capacity
    from vllm.v1.worker.gpu.attn_utils import get_kv_cache_layer_configs
    from vllm.v1.worker.worker_base import WorkerBase

    from rigserve.checkpoint.sample.tokenizer import write_tokenizer
    from rigserve.patches import rebind
    from rigserve.placement.models.config import config_from_folder
    from rigserve.serve_apps.protocol.service import Model
    from rigserve.serve_apps.replica.vllm_server import engine_config, parse_args

    layout = launch.plan.layout
    if layout.stages[0].kernels == "portable":
        rebind.apply("flash")
    write_tokenizer(Path(folder))  # The reasoning parsers need one.
    os.environ.update(launch.engine_env({}))
    # The n-gram table would be pinned, which takes a driver.
    more = ["--engram-config.cpu_offload=false"] * (layout.family == "qwen3.8-flash-next")
    if current_platform.is_device_capability(90):  # There vLLM would choose Humming, which loads the driver's library.
        more += ["--linear-backend=marlin", "--moe-backend=marlin"]
    settings = Model(served_name="m", model=folder, layout=layout, vllm_args=("--enforce-eager", *more))
    args, stages = parse_args(settings, launch, folder, config_from_folder(Path(folder))), len(layout.stages)
    built, caches, cache_layouts = [], [], []
    for stage in range(stages):
        config = engine_config(args, launch)
        join_groups(layout.tp, stages, stage)
        with set_current_vllm_config(config), set_default_torch_dtype(torch.bfloat16), torch.device("meta"), OnMeta():
            built.append(build_stage(config, drafts=layout.mtp and stage == stages - 1))
            current_platform.update_block_size_for_backend(config)
            caches.append(get_kv_cache_layer_configs(config))
            cache_layouts.append(WorkerBase.get_supported_kv_cache_layouts(SimpleNamespace(vllm_config=config)))
    resolve_kv_cache_layout(config, cache_layouts, [each for own in caches for each in own.values()])
    groups = planning.get_global_kv_cache_groups(config, caches)
    pools = planning.get_kv_cache_configs(config, caches, [CACHE_BYTES] * stages, groups)
    return {
        "block_bytes": [stage.bytes_per_block for stage in planning.get_pipeline_stages(config, pools)],
        "request_blocks": sum(group.max_allocated_blocks_per_request(config) for group in groups),
        "pool_tokens": get_kv_cache_capacity(config, pools[0])[0],
        "weights": [weights for weights, _ in built],
        "hop_bytes": built[-1][1],
    }


def main(sm, cases):
    stand_in_for_cuda(sm)
    from rigserve.placement.launch.settings import Launch

    print(json.dumps([sizes(folder, Launch.model_validate(launch)) for folder, launch in cases]))


if __name__ == "__main__":
    main(int(sys.argv[1]), json.loads(Path(sys.argv[2]).read_text()))
