"""Test the probe on a fake driver."""

import pynvml
import pytest

from rigserve.cli.probe import probe
from rigserve.cluster.host.probe import probe_host
from rigserve.common.errors import UserError
from rigserve.placement.hardware.rig import Rig, load_rig
from rigserve.placement.options import PlanOptions
from rigserve.placement.planner import plan
from tests.fake_nvml import FakeGpu, install
from tests.placement.examples import LLAMA

OPTIONAL = (
    "MemoryInfo_v2 MaxPcieLinkGeneration CurrPcieLinkWidth EnforcedPowerLimit PowerManagementDefaultLimit PciInfo_v3 "
    "MemoryBusWidth NumGpuCores MaxClockInfo MemoryAffinity TopologyCommonAncestor P2PStatus NvLinkState"
)


def test_cards_come_in_bus_order_with_their_wiring(monkeypatch):
    gpus = [FakeGpu(0x81, numa=1), FakeGpu(0x02), FakeGpu(0x41, switch=1), FakeGpu(0x01, power_cap_w=150)]
    library = install(monkeypatch, gpus, p2p=True)
    host = probe_host("rig")
    assert host.uuids == ("GPU-00000001", "GPU-00000002", "GPU-00000041", "GPU-00000081")
    assert host.topology.links[0] == ("X", "PIX", "NODE", "SYS")
    assert host.topology.numa == (0, 0, 0, 1)
    assert (host.gpu_types, host.cards[0].memory_mib) == (("cmp-170hx",) * 4, 64_910)
    assert (host.pcie, host.p2p, host.power_cap_w) == ("gen2x16", True, 150)
    assert library.sessions == 0


def test_the_printed_entry_is_a_rig_file(monkeypatch, capsys, tmp_path):
    shrunk, narrow = FakeGpu(2, total_mib=8192), FakeGpu(3, pcie=(1, 4))
    install(monkeypatch, [FakeGpu(1), shrunk, narrow, FakeGpu(4, name="NVIDIA L40S", capability=(8, 9))], p2p=True)
    probe("a")
    (tmp_path / "rig.yaml").write_text(capsys.readouterr().out)
    (host,) = load_rig(tmp_path / "rig.yaml").hosts
    assert host == probe_host("a")
    assert (host.cards[1].memory_mib, host.cards[2].pcie, host.gpu_types[3]) == (8192 - 626, "gen1x4", "l40s")


@pytest.mark.parametrize(
    ("gpu", "name"),
    [
        (FakeGpu(1, name="NVIDIA H100 80GB HBM3"), "h100"),
        (FakeGpu(1, name="NVIDIA H200"), "h200"),
        (FakeGpu(1, name="NVIDIA GH200"), "gh200"),
        (FakeGpu(1, name="NVIDIA GeForce RTX 3090 Ti"), "rtx-3090-ti"),
        (FakeGpu(1, name="NVIDIA RTX PRO 6000 Blackwell Server Edition"), "rtx-pro-6000"),
        (FakeGpu(1, name="NVIDIA Graphics Device", device_id=0x20C2), "cmp-170hx"),
    ],
)
def test_products_get_their_type_name(monkeypatch, gpu, name):
    install(monkeypatch, [gpu])
    host = probe_host()
    assert (host.gpu_types, host.p2p) == ((name,), None)


def test_an_unknown_card_gets_a_spec(monkeypatch):
    install(monkeypatch, [FakeGpu(1, name="NVIDIA RTX 6000 Ada Generation", capability=(8, 9))])
    (card,) = probe_host().cards
    assert (card.sm, card.bandwidth_gb_s, card.tflops, card.power_w) == (89, 960, 100, 300)


def test_nvlink_by_bridge_and_by_switch(monkeypatch):
    install(monkeypatch, [FakeGpu(1, nvlinks=[3] * 4), FakeGpu(2), FakeGpu(3, nvlinks=[1] * 4)])
    assert probe_host().topology.links[0] == ("X", "PIX", "NV4")
    install(monkeypatch, [FakeGpu(bus, nvlinks=[None] * 18) for bus in (1, 2, 3)])
    assert probe_host().topology.summary() == "NV18x3"


def test_a_virtual_machine_that_refuses_every_optional_query_can_still_plan(monkeypatch):
    install(monkeypatch, [FakeGpu(bus, name="NVIDIA L4") for bus in (1, 2)], unsupported=OPTIONAL.split())
    host = probe_host()
    assert (host.topology.link(0, 1), host.p2p, host.pcie, host.power_cap_w) == ("SYS", None, None, None)
    proposal = plan(Rig(hosts=(host,)), LLAMA, PlanOptions(tp=2))
    assert proposal.predicted is None
    assert proposal.kv_pool_tokens >= proposal.plan.layout.context


def test_no_driver_or_no_card(monkeypatch):
    install(monkeypatch, [FakeGpu(1)], errors={"InitWithFlags": pynvml.NVML_ERROR_DRIVER_NOT_LOADED})
    assert probe_host() is None
    install(monkeypatch, [])
    assert probe_host() is None
    with pytest.raises(UserError, match="no NVIDIA GPU"):
        probe()


@pytest.mark.parametrize(
    ("errors", "name", "message"),
    [
        ({"HandleByIndex_v2": pynvml.NVML_ERROR_GPU_IS_LOST}, None, "lost"),
        ({"InitWithFlags": pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH}, None, "reboot"),
        ({}, "my rig", "not a valid name"),
    ],
)
def test_failures_are_not_mistaken_for_an_empty_host(monkeypatch, errors, name, message):
    library = install(monkeypatch, [FakeGpu(1)], errors=errors)
    with pytest.raises(UserError, match=message):
        probe_host(name)
    assert library.sessions == 0
