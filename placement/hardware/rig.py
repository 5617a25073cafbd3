"""Defines hosts and rigs, and reads and writes rig files. docs/rig-files.md explains each key."""

import os
import re
from collections import Counter
from collections.abc import Iterable
from functools import lru_cache
from pathlib import Path
from typing import Any, Self

from pydantic import Field, ValidationInfo, field_serializer, field_validator, model_validator

from rigserve.common.errors import UserError
from rigserve.common.files import read_text
from rigserve.common.yaml_file import dump_yaml, load_yaml
from rigserve.placement.hardware.cards import GpuSpec, Label, Pcie
from rigserve.placement.hardware.topology import Topology
from rigserve.placement.hardware.topology_text import MAX_GPUS, parse_matrix
from rigserve.placement.plan import FileSection

MAX_RIG_GPUS = 256
MAX_TOPOLOGY_BYTES = 256 * 1024
MIN_READ_MB_S = 0.1


def _folder(info: ValidationInfo) -> Path | None:
    return (info.context or {}).get("folder")


_made_up = lru_cache(Topology.behind_switches)
"""Every host of a rig file may ask for the same large matrix."""


def _repeated(values: Iterable[str]) -> str | None:
    return next((value for value, count in Counter(values).items() if count > 1), None)


class Host(FileSection):
    name: Label
    address: str | None = None
    interface: str | None = None
    """The network interface for NCCL and Gloo."""
    gpu: tuple[GpuSpec, ...] = Field(min_length=1)
    """This has one entry for all the cards, or one for each. The property `cards` always has one for each."""
    count: int | None = Field(None, ge=1, le=MAX_GPUS, exclude=True)
    per_switch: int | None = Field(None, ge=1, le=MAX_GPUS, exclude=True)
    """This and `count` stand in for a topology, which is then made from them."""
    topology: Topology = Field(None, validate_default=True)
    uuids: tuple[str, ...] = ()
    pcie: Pcie | None = None
    """The link that every card runs at, where it is not the one in their specs."""
    p2p: bool | None = None
    """True turns peer access on, and False turns it off. With None, only cards that NVLink joins have it."""
    power_cap_w: float | None = Field(None, ge=10, le=1e4)
    memory_utilization: float = Field(0.95, gt=0, le=1)
    model_path: str | None = None
    read_mb_s: float | None = Field(None, ge=MIN_READ_MB_S, le=1e6)
    """The most that a replica reads from `model_path` in a second while it loads."""
    env: dict[str, str] = Field(default_factory=dict)

    @field_validator("gpu", mode="before")
    @classmethod
    def _one_or_many(cls, value: Any) -> Any:
        # Validated here so that a mistake is reported at `gpu`, where the user wrote it, and not at `gpu[0]`.
        return value if isinstance(value, list | tuple) else (GpuSpec.model_validate(value),)

    @field_serializer("gpu")
    def _one_if_alike(self, cards: tuple[GpuSpec, ...]) -> Any:
        return cards[0].model_dump() if len(cards) == 1 else [card.model_dump() for card in cards]

    @field_validator("topology", mode="before")
    @classmethod
    def _inline_or_file(cls, value: Any, info: ValidationInfo) -> Any:
        folder, count, per_switch = _folder(info), info.data.get("count"), info.data.get("per_switch")
        if value is None and count:
            return _made_up(count, per_switch or 1)
        if value is None:
            raise ValueError("give this key, or else the number of cards as `count`")
        if per_switch:
            raise ValueError("it says which cards share a switch, so leave out either it or `per_switch`")
        if folder is None:
            return value
        if not isinstance(value, str):
            raise ValueError("give the name of a file saved from 'nvidia-smi topo -m', or its text")
        inline = "\n" in value.strip() or re.search(r"GPU0\s", value)
        path = folder / value.strip()
        # Every host may name the same large matrix, by any spelling of its path or through an alias.
        parsed = (info.context or {}).setdefault("topologies", {})
        if (key := value if inline else os.path.realpath(path)) not in parsed:
            try:
                links, numa = parse_matrix(value if inline else read_text(path, MAX_TOPOLOGY_BYTES))
                parsed[key] = Topology(links=links, numa=numa)
            except UserError as error:
                raise ValueError(f"{error} (paths are relative to the rig file)") from None
            except ValueError as error:
                raise ValueError(f"{'in the inline matrix' if inline else path}, {error}") from None
        return parsed[key]

    @field_validator("model_path")
    @classmethod
    def _beside_the_file(cls, value: str | None, info: ValidationInfo) -> str | None:
        folder = _folder(info)
        # `~` is the home folder on that host, which this one cannot know.
        return str(folder.absolute() / value) if folder and value and not value.startswith("~") else value

    @field_validator("env")
    @classmethod
    def _settable(cls, env: dict[str, str]) -> dict[str, str]:
        for name, value in env.items():
            if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name) or "\0" in value:
                raise ValueError(f"{name[:60]!r} cannot be set in an environment; write NAME: value")
        return env

    @model_validator(mode="after")
    def _counts_agree(self) -> Self:
        if self.count not in (None, self.gpu_count):
            raise ValueError(f"count is {self.count} but the topology has {self.gpu_count} cards; leave out `count`")
        for key, count, spare in (("gpu", len(self.gpu), 1), ("uuids", len(self.uuids), 0)):
            if count not in (spare, self.gpu_count):
                raise ValueError(f"{key} lists {count} cards but the topology has {self.gpu_count}; list one for each")
        return self

    def __hash__(self) -> int:
        return hash((self.name, self.gpu, self.topology))

    @property
    def gpu_count(self) -> int:
        return self.topology.gpu_count

    @property
    def cards(self) -> tuple[GpuSpec, ...]:
        return self.gpu * self.gpu_count if len(self.gpu) == 1 else self.gpu

    @property
    def gpu_types(self) -> tuple[str, ...]:
        return tuple(card.name for card in self.cards)


class Network(FileSection):
    gbit_s: float = Field(10, ge=0.01, le=1e5)
    rdma: bool = False


class Rig(FileSection):
    hosts: tuple[Host, ...] = Field(min_length=1, fail_fast=True)
    network: Network = Network()

    @field_validator("hosts", mode="before")
    @classmethod
    def _not_too_many(cls, hosts: Any) -> Any:
        if isinstance(hosts, list | tuple) and len(hosts) > MAX_RIG_GPUS:
            raise ValueError(f"{len(hosts)} hosts are more than the limit of {MAX_RIG_GPUS} GPUs a rig allows")
        return hosts

    @field_validator("hosts")
    @classmethod
    def _named_once(cls, hosts: tuple[Host, ...]) -> tuple[Host, ...]:
        if name := _repeated(host.name for host in hosts):
            raise ValueError(f"two hosts are named {name!r}; give each its own name")
        if (gpus := sum(host.gpu_count for host in hosts)) > MAX_RIG_GPUS:
            raise ValueError(f"{gpus} GPUs are more than the limit of {MAX_RIG_GPUS} a rig")
        return hosts

    def host(self, name: str) -> Host:
        return next(host for host in self.hosts if host.name == name)


def load_rig(path: Path) -> Rig:
    rig = load_yaml(path, Rig)
    if uuid := _repeated(uuid for host in rig.hosts for uuid in host.uuids):
        raise UserError(f"{path}: the card {uuid!r} is listed twice; run 'rigserve probe' on each host")
    return rig


def dump_rig(rig: Rig) -> str:
    """Return the text of a rig file, with topologies inline and defaults left out."""
    return dump_yaml(rig.model_dump(mode="json", exclude_defaults=True))
