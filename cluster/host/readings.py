"""Read the live sensors of a host's cards, and the driver's version, from NVML."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import NamedTuple, TypeVar

import pynvml

Answer = TypeVar("Answer")

SLOWDOWNS = {
    "hardware": pynvml.nvmlClocksEventReasonHwSlowdown,
    "hardware_thermal": pynvml.nvmlClocksEventReasonHwThermalSlowdown,
    "power_brake": pynvml.nvmlClocksEventReasonHwPowerBrakeSlowdown,
    "software_thermal": pynvml.nvmlClocksEventReasonSwThermalSlowdown,
    "power_cap": pynvml.nvmlClocksEventReasonSwPowerCap,
}


def _slowed(bit: int) -> Callable[[object], float]:
    return lambda gpu: float(bool(pynvml.nvmlDeviceGetCurrentClocksEventReasons(gpu) & bit))


_READERS: dict[str, Callable[[object], float]] = {
    "temperature_celsius": lambda gpu: pynvml.nvmlDeviceGetTemperature(gpu, pynvml.NVML_TEMPERATURE_GPU),
    "power_watts": lambda gpu: pynvml.nvmlDeviceGetPowerUsage(gpu) / 1000,
    "power_limit_watts": lambda gpu: pynvml.nvmlDeviceGetEnforcedPowerLimit(gpu) / 1000,
    "utilization_ratio": lambda gpu: pynvml.nvmlDeviceGetUtilizationRates(gpu).gpu / 100,
    "memory_used_bytes": lambda gpu: pynvml.nvmlDeviceGetMemoryInfo(gpu).used,
    "memory_total_bytes": lambda gpu: pynvml.nvmlDeviceGetMemoryInfo(gpu).total,
    **{f"slowdown_{name}": _slowed(bit) for name, bit in SLOWDOWNS.items()},
}
READINGS = tuple(_READERS)


class GpuReading(NamedTuple):
    host: str
    gpu: int
    readings: dict[str, float]
    """This holds only the readings that the card gives. A card that has fallen off the bus gives none."""


def read_cards(host: str, uuids: Sequence[str]) -> list[GpuReading]:
    cards = [GpuReading(host, index, {}) for index in range(len(uuids))]
    with suppress(pynvml.NVMLError):
        pynvml.nvmlInit()
        for card, uuid in zip(cards, uuids, strict=True):
            for name, reader in _READERS.items():
                with suppress(pynvml.NVMLError):
                    card.readings[name] = reader(pynvml.nvmlDeviceGetHandleByUUID(uuid))
        pynvml.nvmlShutdown()
    return cards


def _ask_nvml(question: Callable[[], Answer]) -> Answer | None:
    with suppress(pynvml.NVMLError):
        pynvml.nvmlInit()
        try:
            return question()
        finally:
            pynvml.nvmlShutdown()
    return None


def driver_version() -> str | None:
    return _ask_nvml(pynvml.nvmlSystemGetDriverVersion)


def driver_cuda_version() -> int | None:
    """Return the newest CUDA version that the driver supports, such as 13020 for 13.2."""
    return _ask_nvml(pynvml.nvmlSystemGetCudaDriverVersion_v2)


def card_name(uuid: str) -> str:
    """Return the card's product name, which is the same in CUDA, or its UUID if NVML does not answer."""
    return _ask_nvml(lambda: pynvml.nvmlDeviceGetName(pynvml.nvmlDeviceGetHandleByUUID(uuid))) or uuid
