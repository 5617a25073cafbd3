"""Run a host's fast checks. A replica runs them before each load, and `rigserve doctor` begins with them."""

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
    """A Preflight holds the results of one host's fast checks."""

    findings: list[Finding]
    barred: dict[int, str]
    """This maps the index of each card that no replica may take to the reason."""
    versions: dict[str, str]
    unusable: str | None = None
    """If it is set, it says why no replica may use this host."""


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
    """Check the cards and the environment of this host, which `node` describes."""
    cards = CardReport([Finding("cards", "skipped", "this host's GPUs are logical")], {})
    try:
        if node.host.uuids:
            cards = check_cards(node.host)
    except (pynvml.NVMLError, UserError) as error:
        if not node.on_cpu:
            unusable = str(error) if isinstance(error, UserError) else f"NVML fails ({error}). Repair the driver"
            cards = CardReport([Finding("cards", "fail", unusable)], {}, unusable)
    software = [
        *each_or_ok("variables", "warn", _stale_variables(node), "no stray VLLM_*"),
        _shared_memory(),
        _memlock(),
    ]
    return Preflight([*cards.findings, *software], cards.barred, versions(), cards.unusable)


def preflight_here() -> Preflight:
    """Check the host that this Ray worker runs on."""
    return preflight(Node.here())


def version_differences(ours: dict[str, str], theirs: dict[str, str]) -> str:
    """List the versions in `theirs` that differ from `ours`.

    The text is empty if the two hosts can share a replica. Python's patch level is ignored, because Ray is set to
    accept any.
    """

    def level(name: str, installed: dict[str, str]) -> str:
        version = installed.get(name, "none")
        return version.rpartition(".")[0] if name == "python" else version

    differing = (name for name in ours | theirs if level(name, ours) != level(name, theirs))
    return ", ".join(f"{name} {theirs.get(name, 'none')} and not {ours.get(name, 'none')}" for name in differing)
