"""A stand-in for libnvidia-ml. It sits below pynvml, so pynvml's real wrappers and structures are exercised."""

import ctypes
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

import pynvml
import pytest

IN_RAYS_WORKERS = """
import sys

if any("default_worker" in word for word in sys.orig_argv):
    from pytest import MonkeyPatch
    from tests.fake_nvml import FakeGpu, install

    install(MonkeyPatch(), [FakeGpu(bus, celsius=88) for bus in range(3)])
"""
"""As a `sitecustomize.py`, this gives a host three cards."""


@dataclass
class FakeGpu:
    bus: int
    name: str = "NVIDIA CMP 170HX"
    total_mib: int = 65_536
    reserved_mib: int = 626
    capability: tuple[int, int] = (8, 0)
    device_id: int = 0
    switch: int = 0
    numa: int = 0
    pcie: tuple[int, int] = (2, 16)
    power_cap_w: int = 160
    celsius: int = 40
    slowdowns: int = 0
    holders: Sequence[int] = ()
    recovery: int = 0
    """This is the recovery action that the driver asks for."""
    lost: bool = False
    """It has fallen off the bus. The driver still counts it, and gives no handle."""
    nvlinks: Sequence[int | None] = field(default_factory=tuple)
    """The bus at the far end of each live lane, or None for an NVSwitch."""


def _set(target: Any, **fields: Any) -> None:
    for name, value in fields.items():
        setattr(getattr(target, "_obj", target), name, value)


def _lane(gpu: FakeGpu, lane: int) -> int | None:
    if lane >= len(gpu.nvlinks):
        raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)
    return gpu.nvlinks[lane]


def _ancestor(a: FakeGpu, b: FakeGpu) -> int:
    if a.numa != b.numa:
        return pynvml.NVML_TOPOLOGY_SYSTEM
    return pynvml.NVML_TOPOLOGY_SINGLE if a.switch == b.switch else pynvml.NVML_TOPOLOGY_NODE


class FakeLibrary:
    def __init__(self, gpus: Sequence[FakeGpu], p2p: bool, errors: dict[str, int], driver: str, cuda: int) -> None:
        self._gpus, self._errors = gpus, errors
        self.sessions, buses = 0, [gpu.bus for gpu in gpus]

        def handle(index: Any, out: Any) -> None:
            if gpus[index.value].lost:
                raise pynvml.NVMLError(pynvml.NVML_ERROR_GPU_IS_LOST)
            ctypes.cast(out, ctypes.POINTER(ctypes.c_void_p))[0] = index.value + 1

        def by_uuid(uuid: Any, out: Any) -> None:
            if (bus := int(uuid.value[4:], 16)) not in buses:
                raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_FOUND)
            handle(ctypes.c_uint(buses.index(bus)), out)

        def holders(gpu: FakeGpu, count: Any, out: Any) -> None:
            _set(count, value=len(gpu.holders))
            if gpu.holders and out is None:
                raise pynvml.NVMLError(pynvml.NVML_ERROR_INSUFFICIENT_SIZE)
            for index, pid in enumerate(gpu.holders):
                _set(out[index], pid=pid, usedGpuMemory=1 << 30)

        def fields(gpu: FakeGpu, count: Any, out: Any) -> None:
            for each in out._obj:
                known = each.fieldId == pynvml.NVML_FI_DEV_GET_GPU_RECOVERY_ACTION
                each.nvmlReturn = pynvml.NVML_SUCCESS if known else pynvml.NVML_ERROR_NOT_SUPPORTED
                each.value.uiVal = gpu.recovery

        def peer(a: FakeGpu, b: FakeGpu, capability: int, out: Any) -> None:
            ctypes.c_int(capability)  # ctypes would refuse anything else.
            _set(out, value=pynvml.NVML_P2P_STATUS_OK if p2p else pynvml.NVML_P2P_STATUS_GPU_NOT_SUPPORTED)

        self._calls: dict[str, Callable[..., object]] = {
            "InitWithFlags": lambda flags: setattr(self, "sessions", self.sessions + 1),
            "Shutdown": lambda: setattr(self, "sessions", self.sessions - 1),
            "Count_v2": lambda out: _set(out, value=len(gpus)),
            "HandleByIndex_v2": handle,
            "HandleByUUID": by_uuid,
            "Index": lambda gpu, out: _set(out, value=buses.index(gpu.bus)),
            "ComputeRunningProcesses_v3": holders,
            "SystemGetCudaDriverVersion_v2": lambda out: _set(out, value=cuda),
            "Temperature": lambda gpu, sensor, out: _set(out, value=gpu.celsius),
            "PowerUsage": lambda gpu, out: _set(out, value=gpu.power_cap_w * 900),
            "CurrentClocksEventReasons": lambda gpu, out: _set(out, value=gpu.slowdowns),
            "SystemGetDriverVersion": lambda out, size: _set(out, value=driver.encode()),
            "UtilizationRates": lambda gpu, out: _set(out, gpu=70),
            "Name": lambda gpu, out, size: _set(out, value=gpu.name.encode()),
            "UUID": lambda gpu, out, size: _set(out, value=f"GPU-{gpu.bus:08x}".encode()),
            "PciInfo_v3": lambda gpu, out: _set(out, bus=gpu.bus, pciDeviceId=gpu.device_id << 16 | 0x10DE),
            "MemoryInfo": lambda gpu, out: _set(out, total=gpu.total_mib << 20),
            "MemoryInfo_v2": lambda gpu, out: _set(out, total=gpu.total_mib << 20, reserved=gpu.reserved_mib << 20),
            "CudaComputeCapability": lambda gpu, major, minor: (
                _set(major, value=gpu.capability[0]),
                _set(minor, value=gpu.capability[1]),
            ),
            "MaxPcieLinkGeneration": lambda gpu, out: _set(out, value=gpu.pcie[0]),
            "CurrPcieLinkWidth": lambda gpu, out: _set(out, value=gpu.pcie[1]),
            "EnforcedPowerLimit": lambda gpu, out: _set(out, value=gpu.power_cap_w * 1000),
            "PowerManagementDefaultLimit": lambda gpu, out: _set(out, value=300_000),
            "MemoryBusWidth": lambda gpu, out: _set(out, value=384),
            "NumGpuCores": lambda gpu, out: _set(out, value=10_000),
            "MaxClockInfo": lambda gpu, kind, out: _set(
                out, value=10_000 if kind.value == pynvml.NVML_CLOCK_MEM else 2500
            ),
            "MemoryAffinity": lambda gpu, size, out, scope: out._obj.__setitem__(0, 1 << gpu.numa),
            "TopologyCommonAncestor": lambda a, b, out: _set(out, value=_ancestor(a, b)),
            "P2PStatus": peer,
            "FieldValues": fields,
            "NvLinkState": lambda gpu, lane, out: (_lane(gpu, lane), _set(out, value=1)),
            "NvLinkRemoteDeviceType": lambda gpu, lane, out: _set(out, value=2 if _lane(gpu, lane) is None else 0),
            "NvLinkRemotePciInfo_v2": lambda gpu, lane, out: _set(out, bus=_lane(gpu, lane) or 0xFF),
        }

    def __getattr__(self, symbol: str) -> Callable[..., int]:
        name = symbol.removeprefix("nvml").removeprefix("DeviceGet")
        if name not in self._calls:
            raise AttributeError(symbol)

        def call(*arguments: Any) -> int:
            if name in self._errors:
                return self._errors[name]
            try:
                self._calls[name](*map(self._resolve, arguments))
            except pynvml.NVMLError as error:
                return error.value
            return pynvml.NVML_SUCCESS

        return call

    def _resolve(self, argument: Any) -> Any:
        if type(argument).__name__ == pynvml.c_nvmlDevice_t.__name__:  # vLLM has its own copy of the class.
            return self._gpus[ctypes.cast(argument, ctypes.c_void_p).value - 1]
        return argument


def install(
    monkeypatch: pytest.MonkeyPatch,
    gpus: Sequence[FakeGpu],
    *,
    p2p: bool = False,
    unsupported: Collection[str] = (),
    errors: dict[str, int] | None = None,
    driver: str = "580.65.06",
    cuda: int = 13000,
    bindings: Any = pynvml,
) -> FakeLibrary:
    """Calls are named without `nvml` or `nvmlDeviceGet`. `bindings` may be vLLM's copy of pynvml."""
    errors = dict.fromkeys(unsupported, pynvml.NVML_ERROR_NOT_SUPPORTED) | (errors or {})
    library = FakeLibrary(gpus, p2p, errors, driver, cuda)
    monkeypatch.setattr(bindings, "nvmlLib", library)
    monkeypatch.setattr(bindings, "_nvmlGetFunctionPointer_cache", {})
    return library
