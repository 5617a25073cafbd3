"""Describe this machine as a Host, by combining what NVML finds with what the rig file says."""

import os
import socket
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from rigserve.cluster.host.node import local_addresses
from rigserve.cluster.host.probe import probe_host
from rigserve.cluster.host.quarantine import open_quarantine, record_xids
from rigserve.common.errors import UserError
from rigserve.placement.hardware.rig import Host, Rig
from rigserve.placement.hardware.topology import Topology

PCI_DEVICES = Path("/sys/bus/pci/devices")
_NVIDIA = "0x10de"


def visible_host(name: str | None = None) -> Host | None:
    """Describe this host with only the cards that CUDA_VISIBLE_DEVICES allows, or return None if there are none.

    A number in that variable means the card that `nvidia-smi` shows under it.
    """
    listed = os.environ.get("CUDA_VISIBLE_DEVICES")
    if listed is not None and listed.strip() in ("", "-1"):
        return None
    host = probe_host(name)
    # Otherwise a rig whose driver did not load would begin to load its model on the CPU.
    if host is None and any(path.read_text().strip() == _NVIDIA for path in PCI_DEVICES.glob("*/vendor")):
        raise UserError(
            "this host has an NVIDIA card that the driver does not show; make `nvidia-smi` work, "
            "or set CUDA_VISIBLE_DEVICES to nothing to run on the CPU"
        )
    if host is None or listed is None:
        return host
    names = {alias: index for index, uuid in enumerate(host.uuids) for alias in (uuid, str(index))}
    entries = [entry.strip() for entry in listed.split(",")]
    if unknown := [entry for entry in entries if entry not in names]:
        raise UserError(
            f"CUDA_VISIBLE_DEVICES names {unknown[0]!r}, which is not one of this host's {host.gpu_count} cards"
        )
    return only_cards(host, sorted({names[entry] for entry in entries}))


def only_cards(host: Host, gpus: Sequence[int]) -> Host:
    """Return the host with only the cards `gpus`, numbered from 0."""
    links = tuple(tuple(host.topology.link(a, b) for b in gpus) for a in gpus)
    cards, uuids, numa = (
        tuple(each[gpu] for gpu in gpus if each) for each in (host.cards, host.uuids, host.topology.numa)
    )
    return host.model_copy(update={"gpu": cards, "uuids": uuids, "topology": Topology(links=links, numa=numa)})


def sharing_first_card(host: Host, ranks: int) -> Host:
    """Return the host with `ranks` GPUs, all of which are its first card."""
    changes = {
        "gpu": host.cards[:1],
        "uuids": host.uuids[:1] * ranks,
        "topology": Topology.uniform(ranks),
        "p2p": False,
    }
    return host.model_copy(update=changes)


def own_entry(rig: Rig, name: str | None = None) -> Host | None:
    """Return the rig's entry called `name`. With no name, look for this machine's address and then its host name."""
    if name is not None:
        if name not in (names := [host.name for host in rig.hosts]):
            raise UserError(f"the rig file has no host {name!r}; it has {', '.join(names)}")
        return rig.host(name)
    addresses, hostname = local_addresses(), socket.gethostname()
    by_address = (host for host in rig.hosts if host.address in addresses)
    by_name = (host for host in rig.hosts if host.name in (hostname, hostname.partition(".")[0]))
    return next(by_address, None) or next(by_name, None)


def with_real_cards(entry: Host, found: Host) -> Host:
    """Check the rig file's entry against the cards found, and fill in their UUIDs.

    An entry that lists UUIDs may leave cards out.
    """
    if missing := [uuid for uuid in entry.uuids if uuid not in found.uuids]:
        raise UserError(f"the rig file gives host {entry.name} the card {missing[0]}, which is not here")
    if not entry.uuids and entry.gpu_count != found.gpu_count:
        raise UserError(
            f"the rig file gives host {entry.name} {entry.gpu_count} cards, and {found.gpu_count} are here; "
            "`rigserve probe` prints a fresh entry"
        )
    return entry.model_copy(update={"uuids": entry.uuids or found.uuids})


def described_host(rig: Rig | None, name: str | None, share_gpu: bool = False) -> tuple[Host | None, bool]:
    """Return the Host with which this machine joins a cluster, and whether its GPUs are logical.

    A card that was here before and is now lost keeps its index, to be quarantined, so that the host can still join.
    """
    with suppress(UserError):  # The preflight reports a record that cannot be kept.
        record_xids()
    found = visible_host(name)
    if not rig:
        return found, found is None
    if not (entry := own_entry(rig, name)):
        raise UserError("no host in the rig file has this machine's address or name; add it, or give --name")
    if not found:
        return entry, True
    if share_gpu:
        return entry.model_copy(update={"uuids": found.uuids[:1] * entry.gpu_count, "p2p": False}), False
    with open_quarantine() as record:
        known = tuple(sorted(record.known, key=record.place_of))
    expected = entry.uuids or known
    if len(expected) == entry.gpu_count and set(expected) <= set(known) and set(found.uuids) < set(expected):
        return entry.model_copy(update={"uuids": expected}), False
    return with_real_cards(entry, found), False
