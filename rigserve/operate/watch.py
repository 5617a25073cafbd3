"""Follow a rig from its install to its first ready replica, and print each change."""

import time
from collections.abc import Callable, Iterator
from typing import Any

from rigserve.common.errors import StartError, UserError

POLL_S = 2
IDLE_S = 900
"""The watch ends if nothing is deployed or installed for this long, or if the head does not answer for as long."""
LIMIT_S = 50 * 3600
INSTALL_FAILED = "the install failed"
_RETRY_S = 120
"""A failure from before the watch may be an earlier install's. The head begins a host's new one within this time."""
_INSTALL_S = 2 * 3600

Status = dict[str, Any]


def _lines(status: Status) -> Iterator[tuple[str, str]]:
    """Yield what each host, and the start as a whole, is doing."""
    yield from ((card["host"], "joined") for card in status["cards"])
    yield from ((host, f"left out: {why}") for host, why in status["left_out"].items())
    yield "replica", ", ".join(sorted(set(status["starting"].values()))) or "waiting for `serve deploy`"
    for replica in (each for each in status["replicas"] if each["state"] == "loading"):
        phases: dict[str, list[str]] = {}
        cards = [stage["host"] for stage in replica["stages"] for _ in stage["gpus"]]
        for rank, host in enumerate(cards):
            # JSON has turned the ranks into text if the status came over SSH.
            phase = replica["ranks"].get(rank) or replica["ranks"].get(str(rank)) or replica["phase"]
            phases.setdefault(host, []).append(phase or "starting")
        for host, own in phases.items():
            counted = (f"{phase} ({own.count(phase)} of {len(own)} cards)" for phase in dict.fromkeys(own))
            yield host, ", ".join(counted)
    yield from status["downloads"].items()


def watch(
    read_status: Callable[[], Status],
    read_installs: Callable[[], dict[str, str]] = dict,
    clock: Callable[[], float] = time.monotonic,
) -> list[str]:
    """Print changes until every application serves, and return their URLs. A failure raises `StartError`."""
    began_s = busy_s = clock()
    shown: dict[str, str] = {}
    earlier: set[str] | None = None
    while True:
        lines, status = read_installs(), None
        try:
            status = read_status()
            lines |= _lines(status)
        except UserError as error:
            lines["cluster"] = str(error)
        for host, line in lines.items():
            if line.startswith(INSTALL_FAILED) and (shown.get(host, line) != line or clock() - began_s > _RETRY_S):
                raise StartError(f"Host {host}: {line}")
        states = set(status["applications"].values()) if status else set()
        if status and states == {"RUNNING"} and any(each["state"] == "serving" for each in status["replicas"]):
            return list(status["urls"].values())
        if status:
            # A failure that was there at the start may belong to an earlier deploy.
            failures, earlier = status["failures"], set(status["failures"]) if earlier is None else earlier
            causes = [cause for name, cause in failures.items() if name not in earlier or "DEPLOY_FAILED" in states]
            if causes or "DEPLOY_FAILED" in states:
                raise StartError(" ".join(dict.fromkeys(causes or status["messages"])))
            if states and not status["starting"]:
                lines["replica"] = "waiting for Serve"
        for name, line in lines.items():
            if shown.get(name) != line:
                print(f"[{clock() - began_s:4.0f} s] {name}: {line}", flush=True)
        shown = lines
        installing = any(line.startswith("installing") for line in lines.values())
        if states or (installing and clock() - began_s < _INSTALL_S):
            busy_s = clock()
        if clock() - busy_s > IDLE_S or clock() - began_s > LIMIT_S:
            raise StartError(f"gave up after {clock() - began_s:.0f} s: {lines.get('cluster') or lines['replica']}")
        time.sleep(POLL_S)
