"""Make a Hopper card look like an sm_80 card to this process, to test and time the code that a CMP 170HX would run.

Triton then writes sm_80 code, with `mma.sync` and no `wgmma`, and assembles it for the real card. Nothing on the card
changes. Its bandwidth, caches and SM count stay Hopper's, and so do native libraries such as cuBLAS and Marlin.
Each patch is applied when its module is imported, so these functions import neither torch nor Triton.
"""

from typing import Any

import wrapt

_AMPERE, _HOPPER = (8, 0), 90
_SHARED_BYTES = 163 << 10


def compile_as_ampere() -> None:
    """Make Triton generate sm_80 code. vLLM still sees Hopper, so a peer that needs Hopper runs in this process."""
    _change("triton.backends.nvidia.driver", "CudaDriver.get_current_target", _ampere_target)
    _change("triton.backends.nvidia.driver", "CudaUtils.__init__", _limit_shared_memory)
    _change("triton.backends.nvidia.compiler", "CUDABackend.make_cubin", _assemble_for_hopper)
    # A different hash and card name keep these compiled kernels and tuning files apart from the card's native ones.
    _change("triton.backends.nvidia.compiler", "CUDABackend.hash", _mark)
    _change("torch.cuda", "get_device_name", _mark)


def run_as_ampere() -> None:
    """Make Triton generate sm_80 code, and make vLLM take its sm_80 branches."""
    compile_as_ampere()
    _change("torch.cuda", "get_device_capability", _ampere_capability)
    for nvml in ("pynvml", "vllm.third_party.pynvml"):
        _change(nvml, "nvmlDeviceGetCudaComputeCapability", _ampere_capability)
        _change(nvml, "nvmlDeviceGetName", _mark)


def _change(module: str, name: str, wrapper: Any) -> None:
    wrapt.register_post_import_hook(lambda loaded: wrapt.wrap_function_wrapper(loaded, name, wrapper), module)


def _ampere_capability(original: Any, instance: Any, args: Any, kwargs: Any) -> tuple[int, int]:
    return _AMPERE


def _mark(original: Any, instance: Any, args: Any, kwargs: Any) -> str:
    return f"{original(*args, **kwargs)} as Ampere"


def _ampere_target(original: Any, instance: Any, args: Any, kwargs: Any) -> Any:
    target = original(*args, **kwargs)
    return type(target)(target.backend, 10 * _AMPERE[0] + _AMPERE[1], target.warp_size)


def _limit_shared_memory(original: Any, utils: Any, args: Any, kwargs: Any) -> None:
    original(*args, **kwargs)
    properties = utils.get_device_properties
    utils.get_device_properties = lambda device: properties(device) | {"max_shared_mem": _SHARED_BYTES}


def _assemble_for_hopper(original: Any, instance: Any, args: Any, kwargs: Any) -> bytes:
    *others, _capability = args
    return bytes(original(*others, _HOPPER))
