"""Test the IOMMU, ACS and HMM checks on a stand-in for /sys."""

import pytest

from rigserve.cluster.checks.peer_settings import peer_settings


def config_space(acs_control):
    """Build a PCI configuration space whose error-reporting capability links to an ACS capability."""
    space = bytearray(4096)
    space[0x100:0x104] = (0x0001 | 0x148 << 20).to_bytes(4, "little")
    space[0x148:0x150] = (0x000D).to_bytes(4, "little") + b"\x5f\x00" + acs_control.to_bytes(2, "little")
    return bytes(space)


def read(root, iommu="identity", switch=None, hmm="Y", p2p=True):
    port = root / "devices/pci0000:00/0000:00:01.0"
    (card := port / "0000:01:08.0/0000:02:00.0").mkdir(parents=True)
    (port / "config").write_bytes(config_space(0)[: len(switch or config_space(0))])
    (card.parent / "config").write_bytes(switch or config_space(0b0001))
    (root / "bus/pci/devices").mkdir(parents=True)
    (root / "bus/pci/devices/0000:02:00.0").symlink_to(card)
    for path, text in (
        (card / "iommu_group/type", iommu),
        (root / "module/nvidia_uvm/parameters/uvm_disable_hmm", hmm),
    ):
        if text:
            path.parent.mkdir(parents=True)
            path.write_text(f"{text}\n")
    return {each.check: (each.level, each.message) for each in peer_settings(["0000:02:00"], p2p, root)}


@pytest.mark.parametrize(
    ("settings", "check", "level", "words"),
    [
        ({}, "iommu", "ok", "passthrough"),
        ({"iommu": None}, "iommu", "ok", "it is off"),
        ({"iommu": "DMA-FQ"}, "iommu", "warn", "iommu=pt"),
        ({"iommu": "DMA-FQ", "p2p": False}, "iommu", "ok", "DMA-FQ"),
        ({"switch": config_space(0b11101)}, "acs", "warn", "0000:01:08.0 send peer traffic through the CPU"),
        ({"switch": bytes(64)}, "acs", "skipped", "only root"),
        ({"switch": b"\xff" * 4096}, "acs", "ok", "none of 2 bridges"),
        ({"hmm": "N"}, "uvm_disable_hmm", "warn", "uvm_disable_hmm=1"),
        ({"hmm": None}, "uvm_disable_hmm", "skipped", "not loaded"),
    ],
    ids=range(9),
)
def test_each_setting_is_reported_with_its_remedy(tmp_path, settings, check, level, words):
    found = read(tmp_path, **settings)
    found_level, message = found.pop(check)
    assert (found_level, words in message) == (level, True), message
    assert {each for each, _ in found.values()} == {"ok"}
