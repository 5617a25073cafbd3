"""Test what each Xid and recovery action does to a host of three cards, on a fake driver and kernel log."""

import shutil
from pathlib import Path

import pynvml
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from rigserve.cluster.checks.preflight import preflight
from rigserve.cluster.host.node import Node
from rigserve.cluster.host.probe import probe_host
from rigserve.cluster.host.quarantine import open_quarantine
from rigserve.cluster.host.this_host import described_host
from rigserve.common.errors import UserError
from tests import fake_nvml
from tests.fake_nvml import FakeGpu

BUSES = (0x17, 0x65, 0xB3)
BOOT = "[    0.000000] Linux version 6.8.0-51-generic (buildd@lcy02) #52-Ubuntu SMP\n"


def xid(gpu, code, text="pid=77, name=ray::Rank", at=60):
    return f"[{at:5}.250000] NVRM: Xid (PCI:0000:{BUSES[gpu]:02x}:00): {code}, {text}\n"


def asks(gpu, action, at=61):
    return xid(gpu, 154, f"GPU recovery action changed from 0x1 (Before) to {action:#x} (After)", at)


@pytest.fixture
def check(monkeypatch, tmp_path):
    """Return a function that runs the host's preflight. `cards` maps a card's index to its changed fields."""
    monkeypatch.setenv("RIGSERVE_STATE_DIR", str(tmp_path))
    monkeypatch.setenv("RIGSERVE_KERNEL_LOG", str(tmp_path / "log"))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    fake_nvml.install(monkeypatch, [FakeGpu(bus) for bus in BUSES])
    node = Node(host=probe_host("rig"), on_cpu=False)

    def run(log="", cards=None, **driver):
        gpus = [FakeGpu(bus, **(cards or {}).get(gpu, {})) for gpu, bus in enumerate(BUSES)]
        fake_nvml.install(monkeypatch, gpus, **driver)
        (tmp_path / "log").write_text(log)
        return preflight(node)

    run()
    return run


def state(report):
    return sorted(report.barred), bool(report.unusable)


def said(report):
    return " ".join(each.message for each in report.findings if each.check == "xids")


@pytest.mark.parametrize("kept", [False, True], ids=["dmesg", "a log that outlives the reboot"])
def test_after_one_card_falls_the_host_waits_for_its_reboot_and_then_lacks_only_that_card(check, kept):
    log = xid(2, 79) + "".join(asks(gpu, 2) for gpu in range(3))
    assert "reboot" in check(log, {0: {"lost": True}, 2: {"lost": True}}).unusable
    assert state(check(log + BOOT if kept else "")) == ([2], False)


@pytest.mark.parametrize(
    "form", ["[ 9.1] {}\n       {}\n       {}\n", "May 02 10:00:01 rig kernel: {}\n" * 3, "rig kernel: {}#012{}#012{}"]
)
@pytest.mark.parametrize(
    ("end", "barred"), [("has\nfallen off the bus and is not responding.", [1]), ("is not\nsupported.", [])]
)
def test_a_fall_that_is_reported_on_three_lines_with_no_xid(check, form, end, barred):
    lines = f"The NVIDIA GPU 0000:65:00.0\n(PCI ID: 10de:2082) installed in this system {end}".split("\n")
    check(form.format(*(f"NVRM: {line}" for line in lines)))
    assert state(check()) == (barred, False)


@pytest.mark.parametrize("line", [*(xid(1, code) for code in (46, 74, 109, 158)), asks(1, 1), asks(1, 4)])
def test_a_card_that_needs_a_reset_is_not_used_until_it_has_had_one(check, line):
    assert "needs a reset" in check(line).barred[1]
    assert state(check(line + asks(0, 0, at=70))) == ([1], False)
    assert state(check(line + asks(1, 0, at=70))) == state(check(line + BOOT)) == state(check()) == ([], False)
    assert state(check(line)) == ([1], False)
    with open_quarantine() as record:
        assert (record.clear("17:00.0"), record.clear("65:00.0"), record.clear("65:00.0")) == (False, True, False)
    assert state(check(line)) == ([], False)
    assert state(check(line + xid(1, 110, at=90))) == ([1], False)


def test_a_reset_that_was_stored_as_cleared_stays_so(check, tmp_path):
    shutil.copy(Path(__file__).parents[1] / "stored/cards-v1-cleared.json", tmp_path / "cards.json")
    assert state(check(xid(0, 109) + xid(1, 109))) == ([0], False)


@pytest.mark.parametrize(
    ("code", "words"),
    [(94, "stays in use"), (31, "only the program"), (63, "no action"), (54, "power"), (146, "NVLink")],
)
def test_other_xids_only_warn(check, code, words):
    report = check(xid(0, code))
    assert (state(report), words in said(report)) == (([], False), True)


@pytest.mark.parametrize("code", [1, 149, 175, 9999])
def test_an_unknown_code_blames_neither_a_program_nor_the_card(check, code):
    report = check(xid(0, code))
    assert (state(report), f"Xid {code}" in said(report), "program" in said(report)) == (([], False), True, False)


@pytest.mark.parametrize(
    ("action", "expected"), [(0, ([], False)), (1, ([2], False)), (2, ([], True)), (4, ([2], False)), (99, ([], False))]
)
def test_nvmls_recovery_action_counts_while_the_driver_gives_it(check, action, expected):
    assert state(check(cards={2: {"recovery": action}})) == expected
    assert state(check(cards={2: {"recovery": action}}, unsupported=["FieldValues"])) == ([], False)


def test_one_lost_card_that_breaks_every_look_up_by_uuid_is_quarantined_alone(check):
    errors = {"HandleByUUID": pynvml.NVML_ERROR_GPU_IS_LOST}
    assert state(check(cards={1: {"lost": True}}, errors=errors)) == state(check()) == ([1], False)


def test_a_driver_that_loses_every_card_quarantines_none(check):
    assert check(cards={gpu: {"lost": True} for gpu in range(3)}).unusable
    assert state(check()) == ([], False)


@pytest.mark.parametrize("call", ["InitWithFlags", "HandleByUUID", "MemoryInfo"])
def test_a_fatal_xid_outlives_the_reboot_though_nvml_fails(check, call):
    assert "NVML fails" in check(xid(1, 119), errors={call: pynvml.NVML_ERROR_TIMEOUT}).unusable
    assert "Xid 119" in check().barred[1]


def test_a_fatal_xid_is_recorded_by_a_host_that_cannot_join(check, monkeypatch, tmp_path):
    fake_nvml.install(monkeypatch, [FakeGpu(BUSES[0], lost=True)])
    (tmp_path / "log").write_text(xid(0, 79))
    with pytest.raises(UserError, match="NVML cannot read"):
        described_host(None, "rig")
    assert state(check()) == ([0], False)


@settings(max_examples=30, suppress_health_check=list(HealthCheck))
@given(st.lists(st.tuples(st.integers(0, 2), st.sampled_from([13, 45, 48, 79, 94, 109, 154, 200]), st.integers(0, 7))))
def test_a_reboot_leaves_only_the_cards_that_failed_themselves(check, tmp_path, events):
    (tmp_path / "cards.json").unlink()
    lines = [
        asks(gpu, action, at) if code == 154 else xid(gpu, code, at=at) for at, (gpu, code, action) in enumerate(events)
    ]
    check("".join(lines))
    assert state(check()) == (sorted({gpu for gpu, code, _ in events if code in (48, 79)}), False)
