"""Describe a host as a Ray node: the record that it publishes, and the settings that its raylet starts with."""

import os
import socket
import sysconfig
from importlib.metadata import version
from typing import Any, Self

import psutil
from pydantic import Field

from rigserve.common.errors import UserError
from rigserve.placement.hardware.rig import Host
from rigserve.placement.plan import Frozen

RECORD_VARIABLE = "RIGSERVE_NODE"
"""This variable holds a raylet's Node as JSON, and its workers inherit it. A Ray label is too short for a topology."""
HOST_RESOURCE = "rigserve_host"
"""Only our nodes have this Ray resource, so an actor that asks for a tiny amount of it runs on one of them."""
HOST_LABEL = "rigserve/host"
OBJECT_STORE_BYTES = 512 << 20
"""Only request bodies pass through Ray's store, which would otherwise take 30% of the host's memory."""
_ROTATION = {"RAY_ROTATION_MAX_BYTES": str(32 << 20), "RAY_ROTATION_BACKUP_COUNT": "3"}


class Node(Frozen):
    """A Node is a host together with what Ray and the replicas need to know about it."""

    host: Host
    on_cpu: bool
    """If it is true, the GPUs are logical, and engines on this host run on the CPU."""
    release: str = Field(default_factory=lambda: version("rigserve"))
    id: str = ""
    """This is Ray's node id, which is known once the node has joined."""
    barred: frozenset[int] = frozenset()
    """These are the indices of the cards that failed their last preflight."""

    @classmethod
    def at(cls, address: str, host: Host, on_cpu: bool) -> Self:
        """Build the Node of this machine at `address`. Its interface is looked up unless `host` names one."""
        interface = host.interface or interface_of(address)
        if interface not in psutil.net_if_addrs():
            raise UserError(f"this host has no network interface {interface!r}; correct `interface` in the rig file")
        return cls(host=host.model_copy(update={"address": address, "interface": interface}), on_cpu=on_cpu)

    @classmethod
    def here(cls) -> Self:
        """Return the Node that this Ray worker runs on."""
        return cls.model_validate_json(os.environ[RECORD_VARIABLE])

    @property
    def usable_gpus(self) -> list[int]:
        return [gpu for gpu in range(self.host.gpu_count) if gpu not in self.barred]

    @property
    def _uses_uuids(self) -> bool:
        """Say whether Ray knows the cards by UUID, which it does unless they are logical or shared."""
        return not self.on_cpu and len(set(self.host.uuids)) == self.host.gpu_count

    def raylet_env(self) -> dict[str, str]:
        # With UUIDs, every Ray job on the host gets the card that it reserved, whatever order CUDA counts cards in.
        cards = self.host.uuids if self._uses_uuids else map(str, range(self.host.gpu_count))
        # Ray starts each worker through bash. As the first shell under SSH, bash would read ~/.bashrc, whose old
        # exports would then replace the rank's settings.
        own = {RECORD_VARIABLE: self.model_dump_json(), "CUDA_VISIBLE_DEVICES": ",".join(cards), "SHLVL": "2"}
        # vLLM's just-in-time builds run `ninja`, and under systemd nothing has put our environment on the PATH.
        own["PATH"] = os.pathsep.join([*os.get_exec_path(), sysconfig.get_path("scripts")])
        return own | {name: os.environ.get(name, value) for name, value in _ROTATION.items()}

    def raylet_options(self) -> dict[str, Any]:
        kinds = set(self.host.gpu_types)
        labels = {
            HOST_LABEL: self.host.name,
            "rigserve/gpu": kinds.pop() if len(kinds) == 1 else "mixed",
            "rigserve/topology": self.host.topology.summary(),
        }
        return {"num_gpus": self.host.gpu_count, "labels": labels, "resources": {HOST_RESOURCE: 1}}

    def index_of(self, ray_gpu_id: str) -> int:
        """Convert an id from `ray.get_gpu_ids` to the card's index on this host."""
        return self.host.uuids.index(ray_gpu_id) if self._uses_uuids else int(ray_gpu_id)


def local_addresses() -> dict[str, str]:
    """Map each of this host's IPv4 addresses to its interface."""
    return {
        entry.address: interface
        for interface, entries in psutil.net_if_addrs().items()
        for entry in entries
        if entry.family == socket.AF_INET
    }


def interface_of(address: str) -> str:
    addresses = local_addresses()
    if address not in addresses:
        raise UserError(f"{address} is not an address of this host, which has {', '.join(addresses)}")
    return addresses[address]
