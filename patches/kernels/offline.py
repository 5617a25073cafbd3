"""Compile kernels for a card that is not present, and report the registers and shared memory that they would use."""

import re
import subprocess
import tempfile
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, NamedTuple

import triton
from triton.backends.compiler import GPUTarget

from rigserve.patches.kernels.card import DeviceLimits
from rigserve.patches.kernels.compiling import compiling_only

# Shared memory is the CUDA programming guide's limit for a block. SM counts only steer the choice of tiling: they
# are the CMP 170HX's, the RTX 3090's and 4090's, the H100's and the RTX PRO 6000's.
ARCHITECTURES = {
    "sm_80": DeviceLimits(70, 163 << 10),
    "sm_86": DeviceLimits(82, 99 << 10),
    "sm_89": DeviceLimits(128, 99 << 10),
    "sm_90": DeviceLimits(132, 227 << 10),
    "sm_120": DeviceLimits(188, 99 << 10),
}


class Build(NamedTuple):
    """A build records the resources that one compiled kernel uses on one architecture."""

    name: str
    arch: str
    registers: int
    spill_bytes: int
    shared_bytes: int


class _AbsentDriver:
    """This stands in for Triton's CUDA driver, and describes one of ARCHITECTURES."""

    def __init__(self, arch: str) -> None:
        self.capability, limits = int(arch.removeprefix("sm_")), ARCHITECTURES[arch]
        properties = {"multiprocessor_count": limits.sms, "max_shared_mem": limits.shared_bytes}
        self.utils = SimpleNamespace(get_device_properties=lambda device: properties)

    def get_current_target(self) -> GPUTarget:
        return GPUTarget("cuda", self.capability, 32)

    def get_current_device(self) -> int:
        return self.capability  # Triton keeps a target for each device number.

    def get_current_stream(self, device: int) -> int:
        return 0


def compile_launches(arch: str, work: Callable[[], object]) -> list[Any]:
    """Call `work`, and return the kernels that it launches, compiled but not run. Its inputs may be meta tensors."""
    triton.runtime.driver.set_active(_AbsentDriver(arch))
    try:
        with compiling_only() as kernels:
            work()
    finally:
        triton.runtime.driver.set_active(None)
    return kernels


def inspect(kernel: Any, name: str, arch: str) -> Build:
    """Read a compiled kernel's resource usage with cuobjdump. Its stack size counts as spills."""
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(kernel.asm["cubin"])
        cubin.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", cubin.name]
        report = subprocess.run(command, capture_output=True, text=True, check=True, timeout=60).stdout
    usage = dict(re.findall(r"(REG|STACK):(\d+)", report))
    return Build(name, arch, int(usage["REG"]), int(usage["STACK"]), kernel.metadata.shared)
