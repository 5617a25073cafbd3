"""Test how a host is described from its cards, CUDA_VISIBLE_DEVICES and the rig file."""

import shutil
import socket

import pytest

from rigserve.cluster.host import this_host
from rigserve.cluster.host.node import Node
from rigserve.cluster.host.this_host import own_entry, visible_host, with_real_cards
from rigserve.common.errors import UserError
from rigserve.placement.hardware.logical import logical_host
from rigserve.placement.hardware.rig import Rig
from tests.fake_nvml import FakeGpu, install


@pytest.fixture
def three_cards(monkeypatch):
    install(monkeypatch, [FakeGpu(1), FakeGpu(2, switch=1), FakeGpu(3)])
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    return visible_host("rig")


def test_cuda_visible_devices_narrows_the_host_and_ray_is_given_its_uuids(three_cards, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "GPU-00000003, 1")
    host = visible_host()
    assert (host.uuids, host.topology.link(0, 1)) == (("GPU-00000002", "GPU-00000003"), "NODE")
    node = Node.at("127.0.0.1", host, on_cpu=False)
    assert node.raylet_env()["CUDA_VISIBLE_DEVICES"] == "GPU-00000002,GPU-00000003"
    assert (node.index_of("GPU-00000003"), node.host.interface) == (1, "lo")

    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3")
    with pytest.raises(UserError, match="names '3'"):
        visible_host()


def test_a_card_without_its_driver_is_not_taken_for_a_cpu_host(monkeypatch, tmp_path):
    install(monkeypatch, [])
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(this_host, "PCI_DEVICES", tmp_path)
    (tmp_path / "0000:01:00.0").mkdir()
    (tmp_path / "0000:01:00.0/vendor").write_text("0x8086\n")
    assert visible_host() is None
    (tmp_path / "0000:01:00.0/vendor").write_text("0x10de\n")
    with pytest.raises(UserError, match="driver does not show"):
        visible_host()


def test_a_rig_entry_must_match_the_cards_that_are_here(three_cards):
    assert with_real_cards(logical_host("rig", 3), three_cards).uuids == three_cards.uuids
    with pytest.raises(UserError, match="4 cards, and 3 are here"):
        with_real_cards(logical_host("rig", 4), three_cards)
    one = logical_host("rig", 1)
    assert with_real_cards(one.model_copy(update={"uuids": ("GPU-00000002",)}), three_cards).uuids == ("GPU-00000002",)
    with pytest.raises(UserError, match="GPU-gone, which is not here"):
        with_real_cards(one.model_copy(update={"uuids": ("GPU-gone",)}), three_cards)


def test_a_host_finds_its_entry_by_address_before_its_name(monkeypatch):
    monkeypatch.setattr(socket, "gethostname", lambda: "named.example")
    named, addressed = logical_host("named", 1), logical_host("other", 1).model_copy(update={"address": "127.0.0.1"})
    assert own_entry(Rig(hosts=(named, addressed))) == addressed
    assert own_entry(Rig(hosts=(named, logical_host("other", 1)))) == named
    assert own_entry(Rig(hosts=(logical_host("other", 1),))) is None


def test_an_address_or_interface_that_is_not_this_hosts_is_refused():
    with pytest.raises(UserError, match="not an address of this host"):
        Node.at("192.0.2.99", logical_host("rig", 1), on_cpu=True)
    with pytest.raises(UserError, match="no network interface 'nic9'"):
        Node.at("127.0.0.1", logical_host("rig", 1).model_copy(update={"interface": "nic9"}), on_cpu=True)


def test_ranks_find_the_environments_programs_on_systemds_path(three_cards, monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    path = Node.at("127.0.0.1", three_cards, on_cpu=False).raylet_env()["PATH"]
    assert path.startswith(f"{tmp_path}:")
    assert shutil.which("ninja", path=path)
