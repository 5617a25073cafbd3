"""Decide which of a host's cards may be used, from the kernel's log, the driver and the quarantine."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import pynvml

from rigserve.cluster.checks.findings import Finding
from rigserve.cluster.host.probe import try_nvml
from rigserve.cluster.host.quarantine import open_quarantine
from rigserve.cluster.host.xid_catalogue import RECOVERIES, Recovery, advice
from rigserve.cluster.host.xids import LOG_VARIABLE, Xid, pci_address
from rigserve.placement.hardware.rig import Host

_GONE = (pynvml.NVML_ERROR_NOT_FOUND, pynvml.NVML_ERROR_GPU_IS_LOST, pynvml.NVML_ERROR_UNKNOWN)
_RECOVERY_FIELD = 230
"""This is NVML_FI_DEV_GET_GPU_RECOVERY_ACTION, which older releases of pynvml do not name."""


class CardHealth(NamedTuple):
    barred: dict[int, str]
    """This maps the index of each card that no replica may take to the reason."""
    unusable: str | None
    """If it is set, it says why no replica may use this host."""


def card_handle(uuid: str) -> Any:
    """Return the card's NVML handle, or None if the driver has lost the card."""
    try:
        gpu = pynvml.nvmlDeviceGetHandleByUUID(uuid)
        pynvml.nvmlDeviceGetMemoryInfo(gpu)
        return gpu
    except pynvml.NVMLError as error:
        if error.value not in _GONE:
            raise
    # A look-up by UUID visits other cards too, and can fail because one of those is lost.
    for index in range(pynvml.nvmlDeviceGetCount()):
        gpu = try_nvml(pynvml.nvmlDeviceGetHandleByIndex, index)
        if gpu and try_nvml(pynvml.nvmlDeviceGetUUID, gpu) == uuid and try_nvml(pynvml.nvmlDeviceGetMemoryInfo, gpu):
            return gpu
    return None


def _address(gpu: Any) -> str | None:
    pci = try_nvml(pynvml.nvmlDeviceGetPciInfo, gpu)
    return pci and pci_address(pci.domain, f"{pci.bus:02x}:{pci.device:02x}")


def _recovery(gpu: Any) -> Recovery | None:
    """Return the recovery that the driver asks for, or None if it asks for none or is too old to say."""
    fields = try_nvml(pynvml.nvmlDeviceGetFieldValues, gpu, [_RECOVERY_FIELD])
    return RECOVERIES.get(fields[0].value.uiVal) if fields and fields[0].nvmlReturn == pynvml.NVML_SUCCESS else None


def card_health(host: Host, gpus: dict[int, Any], xids: Sequence[Xid] | None) -> CardHealth:
    """Quarantine the cards that are lost, and say what may not be used. `gpus` holds the other cards' handles."""
    present = {host.uuids[index]: address for index, gpu in gpus.items() if (address := _address(gpu))}
    asked = {index: _recovery(gpu) for index, gpu in gpus.items()}
    with open_quarantine() as record:
        pending, unusable = record.pending(xids), None
        if "reboot" in (*asked.values(), *(xid.recovery for xid in pending)):
            unusable = "the driver asks for a reboot. Reboot the host"
        elif not gpus and len(set(host.uuids)) > 1:
            unusable = "the driver has lost every card. Power-cycle the host, and check `uuids` in the rig file"
        # A driver in either state also loses sound cards. One that is really gone is still missing after the reboot.
        missing = [] if unusable else [uuid for index, uuid in enumerate(host.uuids) if index not in gpus]
        record.observe_cards(present, missing)
    resets, barred = {xid.pci: xid.code for xid in pending if xid.recovery == "reset"}, {}
    for index, place in enumerate(map(record.place_of, host.uuids)):
        card, clear = f"GPU {index} ({place})", f"there run `rigserve node clear {place}`"
        if reason := record.quarantined.get(place):
            barred[index] = (
                f"{card} is quarantined: {reason}. Check its power and riser, power-cycle the host, and {clear}"
            )
        elif place in resets:
            barred[index] = (
                f"{card} needs a reset after Xid {resets[place]}. "
                f"Reboot the host, or reset the card with `nvidia-smi -r` and {clear}"
            )
        elif asked.get(index) == "reset":
            barred[index] = f"{card} needs a reset, says the driver. Reboot the host, or reset it with `nvidia-smi -r`"
    return CardHealth(barred, unusable)


def xid_findings(xids: Sequence[Xid] | None) -> Iterator[Finding]:
    """Yield a warning for each kind of Xid on each card. `xids` is None if the kernel's log cannot be read."""
    if xids is None:
        how = f"Set the sysctl kernel.dmesg_restrict=0, or name a readable log in {LOG_VARIABLE}"
        yield Finding("xids", "warn", f"the kernel's log cannot be read, so no Xid can quarantine a card. {how}")
        return
    for (pci, code), count in Counter((xid.pci, xid.code) for xid in xids).items():
        yield Finding("xids", "warn", f"{pci} has had Xid {code} {count} time(s). {advice(code)}")
    if not xids:
        yield Finding("xids", "ok", "none in the kernel's log")
