"""Lets a process import vLLM's CUDA platform on a machine without a card."""

from pathlib import Path

_SITECUSTOMIZE = """
import sys, types
import wrapt

def install_nvml(bindings):
    from pytest import MonkeyPatch
    from tests.fake_nvml import FakeGpu, install

    install(MonkeyPatch(), {gpus}, bindings=bindings)

def install_operators(torch):
    for name in ("cutlass_scaled_mm_supports_fp8", "cutlass_scaled_mm_supports_block_fp8"):
        setattr(torch.ops._C, name, lambda capability: False)

wrapt.register_post_import_hook(install_nvml, "vllm.third_party.pynvml")
wrapt.register_post_import_hook(install_operators, "torch")
# These link against the driver's library.
for name in ("vllm._C_stable_libtorch", "vllm.vllm_flash_attn._vllm_fa2_C"):
    sys.modules[name] = types.ModuleType(name)
"""


def fake_driver_env(folder, gpus):
    """Write a `sitecustomize.py` that gives a process these FakeGpus, and return the variables that load it."""
    (folder / "sitecustomize.py").write_text(_SITECUSTOMIZE.format(gpus=repr(gpus)))
    return {"PYTHONPATH": f"{folder}:{Path(__file__).parents[1]}", "VLLM_CACHE_ROOT": str(folder)}
