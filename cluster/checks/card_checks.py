"""Run the fast checks of a host's cards against its entry in the rig file, and update its quarantine."""

import os
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import psutil
import pynvml

from rigserve.cluster.checks.card_health import card_handle, card_health, xid_findings
from rigserve.cluster.checks.findings import Finding, each_or_ok
from rigserve.cluster.host.probe import LOCKED_CMP_MIB, link_of, memory_mib, try_nvml
from rigserve.cluster.host.quarantine import record_xids
from rigserve.cluster.host.readings import driver_cuda_version, driver_version
from rigserve.cluster.host.toolkit import loaded_cuda_version
from rigserve.placement.hardware.cards import GpuSpec, pcie_gb_s
from rigserve.placement.hardware.rig import Host

MARLIN_CUDA = 13020
"""On cards from sm_90 on, the driver must compile vLLM's Marlin kernels from CUDA 13.2's PTX."""


class CardReport(NamedTuple):
    findings: list[Finding]
    barred: dict[int, str]
    """This maps the index of each card that no replica may take to the reason."""
    unusable: str | None = None
    """If it is set, it says why no replica may use this host."""


def _low_memory(host: Host, gpus: dict[int, Any]) -> Iterator[tuple[int, str]]:
    for index, gpu in gpus.items():
        card, found = host.cards[index], memory_mib(gpu)
        has = f"GPU {index} has {found:,} MiB"
        if card.name.startswith("cmp-170hx") and found < LOCKED_CMP_MIB:
            yield index, f"{has}, so its unlock is lost. Power-cycle the host; a reboot is not enough"
        elif found < 0.97 * card.memory_mib:
            yield index, f"{has}, not {card.memory_mib:,}. Power-cycle the host, or correct the rig file"


def _slow_links(host: Host, gpus: dict[int, Any]) -> Iterator[str]:
    for index, gpu in gpus.items():
        wanted, link = host.pcie or host.cards[index].pcie, link_of(gpu)
        if link and pcie_gb_s(found := f"gen{link[0]}x{link[1]}") < 0.9 * pcie_gb_s(wanted):
            yield f"GPU {index} runs at {found}, not {wanted}. Reseat it and its riser, or set `pcie` in the rig file"


def _changed_caps(cap_w: float, gpus: dict[int, Any]) -> Iterator[str]:
    for index, gpu in gpus.items():
        if (found := try_nvml(pynvml.nvmlDeviceGetEnforcedPowerLimit, gpu)) and abs(found / 1000 - cap_w) > 1:
            yield (
                f"GPU {index} is capped at {found / 1000:.0f} W, not {cap_w:g}. Reloading the driver clears caps; "
                "set it with `nvidia-smi -pl`, or correct `power_cap_w`"
            )


def _other_processes(gpus: dict[int, Any]) -> Iterator[str]:
    for index, gpu in gpus.items():
        for holder in try_nvml(pynvml.nvmlDeviceGetComputeRunningProcesses, gpu) or ():
            try:
                name = psutil.Process(holder.pid).name()
            except psutil.Error:
                name = "unknown"
            if not name.startswith("ray::Rank"):
                mib = (holder.usedGpuMemory or 0) >> 20
                yield f"process {holder.pid} ({name}) holds {mib:,} MiB of GPU {index}. End it before a load"


def _cuda_text(version: int) -> str:
    return f"CUDA {version // 1000}.{version % 1000 // 10}"


def driver_problem(host: Host, cards: Sequence[GpuSpec]) -> str | None:
    """Return why the driver cannot run Marlin on these cards of the host, or None if it can."""
    cuda = driver_cuda_version()
    if not cuda or cuda >= MARLIN_CUDA or all(card.sm < 90 for card in cards):
        return None
    library_path = host.env.get("LD_LIBRARY_PATH", os.environ.get("LD_LIBRARY_PATH", ""))
    if library_path and loaded_cuda_version(library_path) >= MARLIN_CUDA:
        return None
    return (
        f"driver {driver_version()}, with {_cuda_text(cuda)}, cannot load quantised weights on Hopper or Blackwell "
        f"cards. Install 595 or later, or put NVIDIA's compatibility libraries for {_cuda_text(MARLIN_CUDA)} on "
        "LD_LIBRARY_PATH in the host's `env`"
    )


def _driver(host: Host) -> Finding:
    if not (cuda := driver_cuda_version()):
        return Finding("driver", "skipped", "NVML does not give the driver's CUDA version")
    if problem := driver_problem(host, host.cards):
        return Finding("driver", "fail", problem)
    return Finding("driver", "ok", f"driver {driver_version()}, {_cuda_text(cuda)}")


def check_cards(host: Host) -> CardReport:
    """Run every fast check of the host's cards. Raise `pynvml.NVMLError` if the driver does not answer."""
    xids = record_xids()
    pynvml.nvmlInit()
    try:
        gpus = {index: gpu for index, uuid in enumerate(host.uuids) if (gpu := card_handle(uuid))}
        health, low_memory = card_health(host, gpus, xids), dict(_low_memory(host, gpus))
        problems = filter(None, [health.unusable, *health.barred.values()])
        findings = [
            *each_or_ok("cards", "fail", problems, f"all {host.gpu_count} answer"),
            *each_or_ok("memory", "fail", low_memory.values(), "as expected"),
            *each_or_ok("pcie", "warn", _slow_links(host, gpus), "no link is slower than expected"),
            *each_or_ok("processes", "warn", _other_processes(gpus), "no other process is seen on a card"),
            *xid_findings(xids),
            _driver(host),
        ]
        if cap_w := host.power_cap_w:
            findings += each_or_ok("power cap", "warn", _changed_caps(cap_w, gpus), f"{cap_w:g} W")
        else:
            findings.append(Finding("power cap", "skipped", "the rig file gives no `power_cap_w`"))
        return CardReport(findings, low_memory | health.barred, health.unusable)
    finally:
        try_nvml(pynvml.nvmlShutdown)
