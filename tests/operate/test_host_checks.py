"""Test the checks of one host, on a fake driver."""

import json
import os
import shutil
import threading
from pathlib import Path

import pytest

from rigserve.cluster.checks.preflight import preflight, version_differences
from rigserve.cluster.host import this_host
from rigserve.cluster.host.node import Node
from rigserve.cluster.host.probe import probe_host
from rigserve.cluster.host.quarantine import open_quarantine
from rigserve.cluster.host.xids import parse_xids
from rigserve.common.errors import UserError
from rigserve.operate.doctor import examine, rdma
from rigserve.placement.hardware.rig import Rig
from tests import fake_nvml
from tests.fake_nvml import FakeGpu
from tests.servers import rigserve

OWN_FAULTS = """\
[  812.104410] NVRM: Xid (PCI:0000:02:00): 13, Graphics SM Warp Exception on (GPC 1, TPC 2, SM 0): Misaligned Address
[  812.106002] NVRM: Xid (PCI:0000:02:00): 43, pid=7979, name=python3, channel 0x00000008
[  900.000001] NVRM: Xid (PCI:0000:01:00): 31, pid=4879, name=python3, MMU Fault
[  901.000001] NVRM: Xid (PCI:0000:01:00): 154, GPU recovery action changed from 0x1 (GPU Reset Required) to 0x0 (None)
[  902.000001] nvidia-nvswitch0: SXid (PCI:0000:01:00.0): 79, Fatal, Link 3
"""
FELL = "[ 1000.500000] NVRM: Xid (PCI:0000:02:00): 79, pid='<unknown>', name=<unknown>, GPU has fallen off the bus.\n"


@pytest.fixture
def machine(monkeypatch, tmp_path):
    """Probe two cards, and return a function that checks any cards and kernel log against that probe."""
    monkeypatch.setenv("RIGSERVE_STATE_DIR", str(tmp_path))
    monkeypatch.setenv("RIGSERVE_KERNEL_LOG", str(tmp_path / "log"))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    fake_nvml.install(monkeypatch, [FakeGpu(1), FakeGpu(2)])
    node = Node(host=probe_host("rig"), on_cpu=False)

    def check(*gpus, log=""):
        fake_nvml.install(monkeypatch, gpus or [FakeGpu(1), FakeGpu(2)])
        (tmp_path / "log").write_text(log)
        return preflight(node)

    check.host = node.host
    return check


def troubles(report):
    found = {each.check: each.message for each in report.findings if each.level in ("warn", "fail")}
    return {check: text for check, text in found.items() if check not in ("variables", "shared memory", "memlock")}


@pytest.mark.parametrize(
    ("change", "check", "words", "barred"),
    [
        ({"total_mib": 8192}, "memory", "unlock is lost", {1}),
        ({"total_mib": 40_960}, "memory", "not 64,910", {1}),
        ({"pcie": (2, 4)}, "pcie", "gen2x4, not gen2x16", set()),
        ({"power_cap_w": 250}, "power cap", "250 W, not 160", set()),
        ({"holders": [os.getpid()]}, "processes", f"process {os.getpid()}", set()),
    ],
    ids=range(5),
)
def test_a_changed_card_is_named_and_counts_no_more_once_mended(machine, change, check, words, barred):
    report = machine(FakeGpu(1), FakeGpu(2, **change))
    assert (list(troubles(report)), words in troubles(report)[check], set(report.barred)) == ([check], True, barred)
    assert (troubles(machine()), machine().barred) == ({}, {})


def test_an_old_driver_fails_only_cards_that_must_compile_marlin(machine, monkeypatch):
    fake_nvml.install(monkeypatch, [FakeGpu(1, name="NVIDIA H200", capability=(9, 0))])
    hopper = Node(host=probe_host("hopper"), on_cpu=False)
    assert "Install 595" in troubles(preflight(hopper))["driver"]


def test_a_fatal_xid_quarantines_across_reboots_until_it_is_cleared(machine):
    assert machine(log=OWN_FAULTS).barred == {}
    assert "rigserve node clear 0000:02:00" in machine(log=OWN_FAULTS + FELL).barred[1]
    assert list(machine().barred) == list(machine(log=FELL).barred) == [1]
    assert rigserve("node", "clear", "01:00.0").returncode == 2
    assert rigserve("node", "clear", "00000000:02:00.0").returncode == 0
    assert machine(log=FELL).barred == {}
    assert list(machine(log=FELL + FELL.replace("1000.5", "2000.5")).barred) == [1]


def test_a_card_that_has_gone_is_quarantined_by_its_address_and_its_host_still_joins(machine):
    machine()
    assert "(0000:01:00) is quarantined: the driver lost it" in machine(FakeGpu(2)).barred[0]
    entry = machine.host.model_copy(update={"uuids": ()})
    assert this_host.described_host(Rig(hosts=(entry,)), "rig") == (machine.host, False)
    assert list(machine().barred) == [0]


def test_one_card_can_stand_in_for_all_that_the_rig_file_lists(machine, monkeypatch):
    fake_nvml.install(monkeypatch, [FakeGpu(1)])
    entry = machine.host.model_copy(update={"uuids": (), "p2p": True})
    host, on_cpu = this_host.described_host(Rig(hosts=(entry,)), "rig", share_gpu=True)
    assert (host.uuids, host.p2p, on_cpu) == (machine.host.uuids[:1] * 2, False, False)


def test_the_doctor_reports_the_settings_that_break_peer_access(machine):
    found = {each.check for each in examine(Node(host=machine.host, on_cpu=False), quick=True).findings}
    assert {"iommu", "acs", "uvm_disable_hmm"} <= found


def test_a_quarantine_stored_with_a_release_still_holds(machine, tmp_path):
    shutil.copy(Path(__file__).with_name("stored") / "cards-v1.json", tmp_path / "cards.json")
    assert {index: "Xid 79" in reason for index, reason in machine().barred.items()} == {1: True}


def test_a_damaged_record_stops_the_host_and_is_kept(machine, tmp_path):
    (tmp_path / "cards.json").write_text("{")
    assert "is damaged" in machine().unusable
    with pytest.raises(UserError), open_quarantine():
        pass
    assert (tmp_path / "cards.json").read_text() == "{"


@pytest.mark.parametrize(
    "stamp", ["[Mon Mar  3 08:01:02 2025]", "2025-03-03T08:01:02.5 rig kernel: [7.1]", "Mar 03 08:01:02 rig kernel:"]
)
def test_every_form_of_the_kernels_log_is_read(stamp):
    lines = ["Xid (PCI:0000:9B:00): 119, pid=13, Timeout", "GPU 0000:9b:00.0: GPU has fallen off the bus."]
    xids = list(parse_xids("\r\n".join(f"{stamp} \x1b[33mNVRM: \x1b[0m{line}" for line in lines)))
    assert [(xid.pci, xid.code, xid.fatal) for xid in xids] == [("0000:9b:00", 119, True), ("0000:9b:00", 79, True)]


def test_hosts_may_differ_in_pythons_patch_level_alone():
    ours = {"python": "3.11.7", "vllm": "0.35.0"}
    assert version_differences(ours, ours | {"python": "3.11.9"}) == ""
    assert version_differences(ours, {"python": "3.11.7"}) == "vllm none and not 0.35.0"


def test_rdma_counts_only_if_a_port_carries_data(tmp_path):
    assert "no RDMA port is active" in rdma(True, True, 0, tmp_path).message
    (port := tmp_path / "mlx5_0/ports/1").joinpath("counters").mkdir(parents=True)
    for name, text in {"state": "4: ACTIVE", "counters/port_xmit_data": "5", "counters/port_rcv_data": "5"}.items():
        (port / name).write_text(text)
    assert [rdma(True, spanning, 0, tmp_path).level for spanning in (True, False)] == ["fail", "skipped"]
    threading.Timer(0.2, (port / "counters/port_rcv_data").write_text, ["9"]).start()
    assert rdma(True, True, 5, tmp_path).level == "ok"


@pytest.mark.long
@pytest.mark.alone  # The doctor would find another test's cluster, and examine that.
def test_the_doctor_alone_runs_the_kernels_and_names_missing_weights(tmp_path):
    rig = {"hosts": [{"name": "a", "gpu": "cpu", "topology": " GPU0\nGPU0 X", "model_path": "nowhere"}]}
    (tmp_path / "rig.yaml").write_text(json.dumps(rig))
    done = rigserve("doctor", "--rig", tmp_path / "rig.yaml", "--name", "a", "--json", CUDA_VISIBLE_DEVICES="")
    levels = {each["check"]: each["level"] for each in json.loads(done.stdout)["findings"]}
    assert (done.returncode, levels["weights"], levels["kernels"], levels["pynccl"]) == (1, "fail", "ok", "ok"), done
