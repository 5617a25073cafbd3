"""Describe this host from NVML. The probe changes no clock, limit or mode, and creates no CUDA context."""

import re
import socket
from collections import Counter
from collections.abc import Callable
from itertools import permutations
from typing import Any

import pynvml
from pydantic import ValidationError

from rigserve.common.errors import UserError
from rigserve.common.invalid import InvalidValue
from rigserve.placement.hardware.cards import CATALOGUE, to_label
from rigserve.placement.hardware.rig import Host

# The first match wins. Variants with other figures (Max-Q, NVL, Ti, laptop) get a spec from NVML.
CATALOGUE_NAMES = {
    r"CMP 170HX": "cmp-170hx",
    r"RTX PRO 6000 Blackwell (Server|Workstation)": "rtx-pro-6000",
    r"RTX 3090$": "rtx-3090",
    r"RTX 4090$": "rtx-4090",
    r"RTX 5090$": "rtx-5090",
    r"\bA100-SXM4-80GB": "a100",
    r"\bA100 80GB PCIe": "a100-pcie",
    r"\bA100-\w+-40GB": "a100-40gb",
    r"\bH100 80GB HBM3": "h100",
    r"\bH100 PCIe": "h100-pcie",
    r"\bH200$": "h200",
}
CMP_170HX_DEVICES = (0x20C2, 0x2082)
"""Some drivers call this card only "NVIDIA Graphics Device"."""
LOCKED_CMP_MIB = 11_000
"""A CMP 170HX that shows less memory than this has not been unlocked."""

BF16_OPS_PER_CORE = {80: 32, 90: 32, 100: 64}
"""This gives, by sm, the dense tensor operations per clock and CUDA core. GeForce generations do 4."""

LINKS = {
    pynvml.NVML_TOPOLOGY_INTERNAL: "PIX",
    pynvml.NVML_TOPOLOGY_SINGLE: "PIX",
    pynvml.NVML_TOPOLOGY_MULTIPLE: "PXB",
    pynvml.NVML_TOPOLOGY_HOSTBRIDGE: "PHB",
    pynvml.NVML_TOPOLOGY_NODE: "NODE",
}
P2P_READ = 0
"""This replaces pynvml's NVML_P2P_CAPS_INDEX_READ, which a stray comma has made a tuple."""
SWITCH = "switch"


def try_nvml(call: Callable[..., Any], *arguments: Any) -> Any:
    """Return the call's result, or None if NVML refuses it.

    Virtual machines, containers and older drivers refuse many queries.
    """
    try:
        return call(*arguments)
    except pynvml.NVMLError:
        return None


def _address(pci: Any) -> tuple[int, int, int]:
    return pci.domain, pci.bus, pci.device


def memory_mib(gpu: Any) -> int:
    """Return the card's memory, less the driver's reserve if NVML reports one."""
    memory = try_nvml(pynvml.nvmlDeviceGetMemoryInfo, gpu, pynvml.nvmlMemory_v2)
    return (memory.total - memory.reserved if memory else pynvml.nvmlDeviceGetMemoryInfo(gpu).total) // 2**20


def link_of(gpu: Any) -> tuple[int, int] | None:
    """Return the card's PCIe generation and width, or None if NVML does not give both."""
    # An idle card drops to a lower generation but keeps its width, which a riser may have narrowed.
    generation = try_nvml(pynvml.nvmlDeviceGetMaxPcieLinkGeneration, gpu)
    width = try_nvml(pynvml.nvmlDeviceGetCurrPcieLinkWidth, gpu)
    return (generation, width) if generation in range(1, 7) and width in (1, 2, 4, 8, 16) else None


def catalogue_name(product: str, pci_device_id: int) -> str | None:
    if pci_device_id >> 16 in CMP_170HX_DEVICES:
        return "cmp-170hx"
    return next((name for pattern, name in CATALOGUE_NAMES.items() if re.search(pattern, product)), None)


def other_name(product: str) -> str:
    """Name a card that is not in the catalogue."""
    name = to_label(re.sub(r"^(nvidia |geforce |tesla )+", "", product.lower())) or "gpu"
    return f"{name}-other" if name in CATALOGUE else name


def _card(gpu: Any) -> dict[str, Any]:
    """Return the card's entry for a rig file. A card that is not in the catalogue gets its figures from NVML."""
    product = pynvml.nvmlDeviceGetName(gpu)
    pci = try_nvml(pynvml.nvmlDeviceGetPciInfo, gpu)
    name = catalogue_name(product, pci.pciDeviceId if pci else 0)
    spec: dict[str, Any] = {"name": name, "memory_mib": memory_mib(gpu)}
    if link := link_of(gpu):
        spec["pcie"] = f"gen{link[0]}x{link[1]}"
    if name:
        return spec
    major, minor = pynvml.nvmlDeviceGetCudaComputeCapability(gpu)
    spec |= {"name": other_name(product), "sm": 10 * major + minor}
    bus_bits = try_nvml(pynvml.nvmlDeviceGetMemoryBusWidth, gpu)
    memory_mhz = try_nvml(pynvml.nvmlDeviceGetMaxClockInfo, gpu, pynvml.NVML_CLOCK_MEM)
    if bus_bits and memory_mhz:
        spec["bandwidth_gb_s"] = round(2 * memory_mhz * bus_bits / 8 / 1e3)
    cores = try_nvml(pynvml.nvmlDeviceGetNumGpuCores, gpu)
    core_mhz = try_nvml(pynvml.nvmlDeviceGetMaxClockInfo, gpu, pynvml.NVML_CLOCK_SM)
    if cores and core_mhz:
        spec["tflops"] = max(1, round(cores * core_mhz * BF16_OPS_PER_CORE.get(spec["sm"], 4) / 1e6))
    if milliwatts := try_nvml(pynvml.nvmlDeviceGetPowerManagementDefaultLimit, gpu):
        spec["power_w"] = milliwatts // 1000
    return spec


def _nvlink_lanes(gpu: Any) -> Counter[object]:
    """Count the card's active NVLink lanes by what is at their far end: a PCI address, or a switch."""
    lanes: Counter[object] = Counter()
    for lane in range(pynvml.NVML_NVLINK_MAX_LINKS):
        if not try_nvml(pynvml.nvmlDeviceGetNvLinkState, gpu, lane):
            continue
        if try_nvml(pynvml.nvmlDeviceGetNvLinkRemoteDeviceType, gpu, lane) == pynvml.NVML_NVLINK_DEVICE_TYPE_SWITCH:
            lanes[SWITCH] += 1
        elif remote := try_nvml(pynvml.nvmlDeviceGetNvLinkRemotePciInfo, gpu, lane):
            lanes[_address(remote)] += 1
    return lanes


def _links(gpus: list[Any], addresses: list[Any]) -> list[list[str]]:
    lanes = [_nvlink_lanes(gpu) for gpu in gpus]

    def link(a: int, b: int) -> str:
        if count := lanes[a][addresses[b]] + min(lanes[a][SWITCH], lanes[b][SWITCH]):
            return f"NV{count}"
        return LINKS.get(try_nvml(pynvml.nvmlDeviceGetTopologyCommonAncestor, gpus[a], gpus[b]), "SYS")

    return [["X" if a == b else link(min(a, b), max(a, b)) for b in range(len(gpus))] for a in range(len(gpus))]


def _numa(gpu: Any) -> int | None:
    # nvmlDeviceGetNumaNodeId is the node of the card's own memory, which only Grace systems have.
    mask = try_nvml(pynvml.nvmlDeviceGetMemoryAffinity, gpu, 1, pynvml.NVML_AFFINITY_SCOPE_NODE)
    return mask[0].bit_length() - 1 if mask and mask[0].bit_count() == 1 else None


def _describe(name: str) -> dict[str, Any] | None:
    gpus = [pynvml.nvmlDeviceGetHandleByIndex(index) for index in range(pynvml.nvmlDeviceGetCount())]
    if not gpus:
        return None
    buses = [try_nvml(pynvml.nvmlDeviceGetPciInfo, gpu) for gpu in gpus]
    addresses = [_address(pci) if pci else (0, 0, index) for index, pci in enumerate(buses)]
    order = sorted(range(len(gpus)), key=addresses.__getitem__)
    gpus, addresses = [gpus[index] for index in order], sorted(addresses)
    cards = [_card(gpu) for gpu in gpus]
    peers = [try_nvml(pynvml.nvmlDeviceGetP2PStatus, a, b, P2P_READ) for a, b in permutations(gpus, 2)]
    caps = [cap // 1000 for gpu in gpus if (cap := try_nvml(pynvml.nvmlDeviceGetEnforcedPowerLimit, gpu))]
    pcie = cards[0].get("pcie") if len({card.get("pcie") for card in cards}) == 1 else None
    if pcie:
        cards = [{key: value for key, value in card.items() if key != "pcie"} for card in cards]
    return {
        "name": name,
        "gpu": cards[0] if all(card == cards[0] for card in cards) else cards,
        "topology": {"links": _links(gpus, addresses), "numa": [_numa(gpu) for gpu in gpus]},
        "uuids": [pynvml.nvmlDeviceGetUUID(gpu) for gpu in gpus],
        "pcie": pcie,
        "p2p": set(peers) == {pynvml.NVML_P2P_STATUS_OK} or None,  # False would turn off the pairs that NVLink joins.
        "power_cap_w": min(caps, default=None),
    }


def probe_host(name: str | None = None) -> Host | None:
    """Describe this host, or return None if it has no driver or no GPU.

    The result lists every card in PCI bus order, whatever CUDA_VISIBLE_DEVICES says.
    """
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError as error:
        if error.value == pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH:
            raise UserError("the NVIDIA driver and its library differ in version; reboot after an update") from None
        return None
    try:
        entry = _describe(name or to_label(socket.gethostname().partition(".")[0]) or "host")
        return Host.model_validate(entry) if entry else None
    except pynvml.NVMLError as error:
        raise UserError(f"NVML cannot read one of this host's GPUs ({error}); see nvidia-smi and dmesg") from None
    except ValidationError as invalid:
        raise UserError(f"cannot describe this host: {InvalidValue(invalid).problem}") from None
    finally:
        try_nvml(pynvml.nvmlShutdown)
