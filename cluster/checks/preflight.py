"""A host's fast checks, which a replica runs before each load and `rigserve doctor` begins with."""

import os
import resource
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import pynvml

from rigserve.cluster.checks.card_checks import CardReport, check_cards
from rigserve.cluster.checks.findings import Finding, each_or_ok
from rigserve.cluster.host.installed import versions
from rigserve.cluster.host.node import Node
from rigserve.common.errors import UserError

INFINIBAND = Path("/sys/class/infiniband")
_SHM_BYTES, _MEMLOCK_BYTES = 1 << 30, 1 << 30
_OUR_VARIABLES = ("VLLM_NO_USAGE_STATS",)


class Preflight(NamedTuple):
    findings: list[Finding]
    barred: dict[int, str]
    versions: dict[str, str]
    unusable: str | None = None
    """Why no replica may use this host."""


def _stale_variables(node: Node) -> Iterator[str]:
    names = {name for name in os.environ if name.startswith("VLLM_")} - {*_OUR_VARIABLES, *node.host.env}
    if names:
        advice = "Unset what is left from another set-up, and move the rest to the host's `env`"
        yield f"{', '.join(sorted(names))} would reach vLLM. {advice}"


def _shared_memory() -> Finding:
    free = shutil.disk_usage("/dev/shm").free
    if free < _SHM_BYTES:
        return Finding("shared memory", "warn", f"/dev/shm has {free >> 20} MiB free. Make it 1 GiB or more")
    return Finding("shared memory", "ok", f"{free >> 30} GiB free")


def _memlock() -> Finding:
    limit = resource.getrlimit(resource.RLIMIT_MEMLOCK)[1]
    if not any(INFINIBAND.glob("*")):
        return Finding("memlock", "skipped", "only RDMA needs it, and there is no such device")
    if limit != resource.RLIM_INFINITY and limit < _MEMLOCK_BYTES:
        return Finding("memlock", "warn", f"{limit >> 10:,} KiB is too little for RDMA. Set it to unlimited")
    return Finding("memlock", "ok", "enough for RDMA")


def preflight(node: Node) -> Preflight:
    cards, unusable = CardReport([Finding("cards", "skipped", "this host's GPUs are logical")], {}), None
    try:
        if node.host.uuids:
            cards = check_cards(node.host)
    except (pynvml.NVMLError, UserError) as error:
        if not node.on_cpu:
            unusable = str(error) if isinstance(error, UserError) else f"NVML fails ({error}). Mend `nvidia-smi`"
            cards = CardReport([Finding("cards", "fail", unusable)], {})
    software = [
        *each_or_ok("variables", "warn", _stale_variables(node), "no stray VLLM_*"),
        _shared_memory(),
        _memlock(),
    ]
    return Preflight([*cards.findings, *software], cards.barred, versions(), unusable)


def preflight_here() -> Preflight:
    return preflight(Node.here())


def version_differences(ours: dict[str, str], theirs: dict[str, str]) -> str:
    """Empty if they can share a replica. Ray takes any patch level of one Python."""

    def level(name: str, installed: dict[str, str]) -> str:
        version = installed.get(name, "none")
        return version.rpartition(".")[0] if name == "python" else version

    differing = (name for name in ours | theirs if level(name, ours) != level(name, theirs))
    return ", ".join(f"{name} {theirs.get(name, 'none')} and not {ours.get(name, 'none')}" for name in differing)
