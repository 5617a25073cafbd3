"""Read the three host settings that most often break peer access between cards. rigserve changes none of them."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from rigserve.cluster.checks.findings import Finding, Level

_ACS_CAPABILITY, _EXTENDED_START = 0x000D, 0x100
_REDIRECTS = 0b1100
"""These bits of the ACS control register send peer requests and completions up to the root complex."""


def peer_settings(addresses: Sequence[str], p2p: bool, sysfs: Path = Path("/sys")) -> list[Finding]:
    """Check the IOMMU, ACS and HMM settings.

    `addresses` are the cards' PCI addresses, such as 0000:01:00. A setting gives a warning only on a host that uses
    P2P.
    """
    cards = [(sysfs / "bus/pci/devices" / f"{address}.0").resolve() for address in addresses]
    level: Level = "warn" if p2p else "ok"
    return [_iommu(cards, level), _acs(cards, level), _hmm(sysfs, level)]


def _text(path: Path) -> str | None:
    with suppress(OSError):
        return path.read_text().strip()
    return None


def _iommu(cards: list[Path], level: Level) -> Finding:
    if not any(card.exists() for card in cards):
        return Finding("iommu", "skipped", "the cards are not in /sys")
    modes = {_text(card / "iommu_group/type") for card in cards}
    if translating := sorted(mode for mode in modes if mode and mode != "identity"):
        advice = "If peer access hangs or corrupts, boot with `iommu=pt` or `iommu=off`"
        return Finding("iommu", level, f"it translates the cards' addresses ({', '.join(translating)}). {advice}")
    return Finding("iommu", "ok", "it is in passthrough mode" if "identity" in modes else "it is off")


def _acs(cards: list[Path], level: Level) -> Finding:
    bridges = sorted({parent for card in cards for parent in card.parents if (parent / "config").exists()})
    spaces = {bridge.name: (bridge / "config").read_bytes() for bridge in bridges}
    if not spaces:
        return Finding("acs", "skipped", "/sys shows no PCI bridge above the cards")
    if all(len(space) <= _EXTENDED_START for space in spaces.values()):
        return Finding("acs", "skipped", "only root may read it; look for ACSCtl in `sudo lspci -vv`")
    if redirecting := [name for name, space in spaces.items() if any(_acs_redirects(space))]:
        advice = "If peer access is slow or hangs, turn ACS off in the BIOS or with `setpci`"
        return Finding("acs", level, f"{', '.join(redirecting)} send peer traffic through the CPU. {advice}")
    return Finding("acs", "ok", f"none of {len(spaces)} bridges above the cards redirects peer traffic")


def _acs_redirects(space: bytes) -> Iterator[bool]:
    """Walk the linked list of PCIe extended capabilities in a device's configuration space."""
    offset, seen = _EXTENDED_START, set()
    while _EXTENDED_START <= offset < len(space) and offset not in seen:
        seen.add(offset)
        header = int.from_bytes(space[offset : offset + 4], "little")
        if header & 0xFFFF == _ACS_CAPABILITY:
            yield bool(int.from_bytes(space[offset + 6 : offset + 8], "little") & _REDIRECTS)
        offset = header >> 20 & 0xFFC


def _hmm(sysfs: Path, level: Level) -> Finding:
    value = _text(sysfs / "module/nvidia_uvm/parameters/uvm_disable_hmm")
    if value is None:
        return Finding("uvm_disable_hmm", "skipped", "nvidia_uvm is not loaded, or has no such option")
    if value in ("Y", "1"):
        return Finding("uvm_disable_hmm", "ok", "it is set")
    advice = "If peer access hangs, load nvidia_uvm with `uvm_disable_hmm=1`"
    return Finding("uvm_disable_hmm", level, f"it is not set. {advice}")
